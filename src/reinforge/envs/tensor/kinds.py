"""The kinds of env on tensors. Their adapters import PyTorch, so each is imported only when it is needed."""

from reinforge.core.errors import SettingsError
from reinforge.envs.adapter import Adapter
from reinforge.envs.attributes import set_attributes
from reinforge.envs.opening import EnvKind, Opening
from reinforge.envs.tensor.recognising import is_stateful, is_tensor_env, is_vmas


def _adapt_vmas(opening: Opening) -> Adapter:
    from reinforge.envs.tensor.vmas import VmasEnvs

    env = opening.first
    opening.prepared(lambda env, attributes: set_attributes(env.scenario, attributes))
    return VmasEnvs(env, opening.seed_of(0), opening.first_env, opening.options)


def _adapt_tensor_env(opening: Opening) -> Adapter:
    from reinforge.envs.tensor.adapter import TensorEnvs

    env = opening.first
    opening.prepared()
    return TensorEnvs(env, opening.num_envs, opening.seed_of(0), opening.first_env, opening.options)


def _adapt_stateful(opening: Opening) -> Adapter:
    from reinforge.envs.tensor.stateful import StatefulEnvs

    if opening.options.max_steps:
        raise SettingsError(f"max_steps: {opening.name} resets its envs itself. Set its own time limit instead.")
    env = opening.first
    opening.prepared()
    return StatefulEnvs(env, opening.seed_of(0), opening.first_env, opening.options.info_columns)


VMAS = EnvKind(lambda opening: is_vmas(opening.first), _adapt_vmas, has_several_agents=True)
TENSOR_ENV = EnvKind(lambda opening: is_tensor_env(opening.first), _adapt_tensor_env)
STATEFUL = EnvKind(lambda opening: is_stateful(opening.first), _adapt_stateful)
