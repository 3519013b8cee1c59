# It needs the packages shimmy and dm_control. Each action is taken twice, so the simulator takes 100,000 steps.
env: shimmy:dm_control/walker-walk-v0
wrappers: [{name: RepeatAction, num_repeats: 2}]
steps: 50_000
algorithm:
  name: dreamer
  # The small model is right for only about seven steps, and the actor exploits its errors beyond them.
  horizon: 5
  imagined_starts: 16
