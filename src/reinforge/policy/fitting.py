"""Fits a trained policy to an env whose spaces differ from its own in a way that the weights allow."""

from itertools import accumulate

from reinforge.policy.resizing import AnyPolicy, at_sizes, set_sizes
from reinforge.spaces import AgentSpec
from reinforge.spaces.keys import in_key_order
from reinforge.spaces.leaves import children


def fitted_to(env: AgentSpec, policy: AnyPolicy) -> AnyPolicy:
    """Returns a copy that fits the env if one can be made, and otherwise the policy itself."""
    return _with_env_sizes(env, _with_env_keys(env, policy))


def _with_env_sizes(env: AgentSpec, policy: AnyPolicy) -> AnyPolicy:
    spec = policy.spec
    own = set_sizes(spec, spec.agent)
    wanted = set_sizes(spec, env)
    if own == wanted or own.keys() != wanted.keys():
        return policy
    return at_sizes(policy, wanted)


def _with_env_keys(env: AgentSpec, policy: AnyPolicy) -> AnyPolicy:
    """Lets a policy that learned from a CSV or Parquet file take a Dict observation whose keys are its columns."""
    spec = policy.spec
    columns = spec.agent.columns
    if columns is None or columns.words or children(spec.agent.observation_space) is not None:
        return policy
    env = env.with_state(None)
    ordered = in_key_order(columns.observation, env.observation_leaves, "observation")
    if ordered is None or spec.network.critic_leaves(env):
        return policy
    starts = dict(zip(ordered, accumulate((column.size for column in ordered), initial=0), strict=False))
    vector: list[int] = []
    for column in columns.observation:
        vector += range(starts[column], starts[column] + column.size)
    mask = spec.agent.mask
    if mask and env.mask:
        mask = env.mask
    agent = AgentSpec(
        observation_space=env.observation_space,
        action_space=spec.agent.action_space,
        mask=mask,
        columns=columns.model_copy(update={"observation": tuple(ordered)}),
    )
    return policy.for_spec(spec.changed(agent=agent, vector=tuple(vector)))
