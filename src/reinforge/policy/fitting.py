"""Fits a policy that learned from a CSV or Parquet file to an env whose Dict keys are the file's columns."""

from itertools import accumulate

import torch

from reinforge.core.contract import AgentSpec
from reinforge.core.contract.keys import in_key_order
from reinforge.core.spaces import children
from reinforge.policy.policy import Policy


def fitted_to(env: AgentSpec, policy: Policy) -> Policy:
    """Returns a copy that takes the env's Dict observation if the names match, and otherwise the policy itself."""
    spec, columns = policy.spec, policy.spec.agent.columns
    if columns is None or columns.words or children(spec.agent.observation_space) is not None:
        return policy
    env = env.with_state(None)
    ordered = in_key_order(columns.observation, env.observation_leaves, "observation")
    if ordered is None or spec.network.critic_leaves(env):
        return policy
    starts = dict(zip(ordered, accumulate((it.size for it in ordered), initial=0), strict=False))
    vector = tuple(starts[it] + at for it in columns.observation for at in range(it.size))
    agent = AgentSpec(
        observation_space=env.observation_space,
        action_space=spec.agent.action_space,
        mask=spec.agent.mask and (env.mask or spec.agent.mask),
        columns=columns.model_copy(update={"observation": tuple(ordered)}),
    )
    settings = {name: getattr(spec, name) for name in type(spec).model_fields} | {"agent": agent, "vector": vector}
    with torch.random.fork_rng(devices=[]):
        fitted = Policy(type(spec)(**settings))
    fitted.load_snapshot(policy.snapshot())
    return fitted.to(policy.device).train(policy.training)
