"""A language model as a policy, for envs whose observations and actions are text."""
