# It needs the packages shimmy and dm_control. Each action is taken twice, so the simulator takes 100,000 steps.
env: shimmy:dm_control/cartpole-swingup-v0
wrappers: [{name: RepeatAction, num_repeats: 2}]
steps: 50_000
algorithm: dreamer
