# First train the teacher: reinforge train ppo-hopper --run-dir runs/hopper
env: Hopper-v5
# The student sees the height and the four angles, with noise, but no velocity.
wrappers: [{name: "reinforge.presets.robots:PositionSensors", count: 5, noise: 0.001}]
teacher: runs/hopper
steps: 400_000
connectors: [previous_action]
network: {critic_keys: [state], memory: gru, memory_size: 128, hidden: [128]}
algorithm: dagger
