env: reinforge.presets.envs:FlipBits
steps: 5_000
network: {hidden: [256]}
algorithm:
  name: dqn
  her: true
  gamma: 0.9
  warmup_steps: 200
  steps_per_update: 0.5
  target_update_every: 50
  dueling: true
  rollout_length: 32
