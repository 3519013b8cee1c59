env: reinforge.presets.deep_sea:DeepSea
env_args: {size: 16}
# These are 10,000 episodes.
steps: 160_000
algorithm:
  name: ppo
  curiosity: rnd
