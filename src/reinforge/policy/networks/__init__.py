"""The layers of a policy, from its encoders to its action distributions."""
