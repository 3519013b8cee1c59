"""Language models as policies. Workers import `envs` from here, so this file imports nothing."""
