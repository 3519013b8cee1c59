"""The table of the env APIs that the library knows."""

from reinforge.core.errors import SettingsError
from reinforge.core.registry import import_path
from reinforge.envs.adapter import Adapter
from reinforge.envs.gym.old_gym import advice_for_env
from reinforge.envs.opening import EnvKind, Opening

# The path of each `EnvKind`. The first that recognises an env adapts it, so the general ones come last.
# Workers import these modules, and start several times faster if none of them imports PyTorch.
KINDS = (
    "reinforge.envs.tensor.kinds:VMAS",
    "reinforge.envs.tensor.kinds:TENSOR_ENV",
    "reinforge.envs.tensor.kinds:STATEFUL",
    "reinforge.envs.gym.kinds:SYNC_VECTOR",
    "reinforge.envs.gym.kinds:VECTOR",
    "reinforge.envs.multi.kinds:GAME",
    "reinforge.envs.multi.kinds:TUPLE_GAME",
    "reinforge.language.envs.kind:TEXT",
    "reinforge.envs.gym.kinds:SINGLE",
)


def _kind_of(opening: Opening) -> EnvKind:
    for path in KINDS:
        kind: EnvKind = import_path(path)
        if kind.recognises(opening):
            return kind
    env = opening.first
    problem = f"env: {opening.name} gave a {type(env).__name__}, which is not a Gymnasium or PettingZoo env."
    advice = advice_for_env(env)
    if not advice and hasattr(env, "step"):
        advice = "Derive it from gymnasium.Env."
    if advice:
        problem += f" {advice}"
    raise SettingsError(problem)


def adapter_for(opening: Opening) -> Adapter:
    """Returns the adapter of the kind that the first env has."""
    kind = _kind_of(opening)
    if opening.options.with_state and not kind.has_several_agents:
        raise SettingsError(
            f"algorithm: a central critic or a mixer needs several agents, but {opening.name} has one. "
            "For inputs that only its critic sees, there is network.critic_keys."
        )
    return kind.adapt(opening)
