# First record ten demonstrations:
# reinforge record reinforge.presets.envs:swing --env MountainCarContinuous-v0 --out data/swings
env: MountainCarContinuous-v0
dataset: data/swings
steps: 30_000
network: {hidden: [64, 64]}
algorithm: sac
