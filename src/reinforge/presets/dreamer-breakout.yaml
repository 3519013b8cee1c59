# It needs the package minatar.
env: minatar:MinAtar/Breakout-v1
steps: 200_000
algorithm: {name: dreamer, steps_per_update: 12}
