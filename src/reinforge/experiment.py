"""All the settings of a run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, PlainValidator
from pydantic_core import PydanticSerializationError, to_jsonable_python

from reinforge.algorithms import PPO
from reinforge.algorithms.base import AnyAlgorithm
from reinforge.envs import EnvSource
from reinforge.league.lineup import AnyPolicySettings
from reinforge.league.pool import AnySelfPlay
from reinforge.parts import ConnectorPart, path_of
from reinforge.policy import Network
from reinforge.settings import Count, InvalidSettings, Natural, Settings
from reinforge.steps import Engine


def _read_env(given: Any) -> Any:
    if hasattr(given, "step") and not isinstance(given, type):
        raise ValueError("should make envs, not be one: pass its id, its class or a function that returns it")
    if not callable(given) and not (isinstance(given, str) and given.strip()):
        raise ValueError(f"should be an id, module:callable or a callable, but is {given!r}")
    return given


def _storable(arguments: dict[str, Any]) -> dict[str, Any]:
    for name, value in arguments.items():
        try:
            stored = to_jsonable_python(value)
        except PydanticSerializationError:
            stored = None
        if stored is None and value is not None:
            advice = "cannot be written to config.yaml. Use plain values, or make the env in a function of your own"
            raise InvalidSettings([((name,), f"a {type(value).__name__} {advice}")])
    return arguments


EnvName = Annotated[
    str | Callable[..., Any],
    PlainValidator(_read_env),
    PlainSerializer(lambda env: env if isinstance(env, str) else path_of(env)),
]
EnvArguments = Annotated[dict[str, Any], AfterValidator(_storable)]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], BeforeValidator(lambda it: it.lower() if isinstance(it, str) else it)
]


class EvaluationSettings(Settings):
    """Evaluation during training. The best result so far is kept as the checkpoint `best`."""

    every: Count | None = None
    """Steps between evaluations. Default: a tenth of the run."""
    episodes: Count = 10
    """Whole episodes in each."""
    env_args: EnvArguments = {}
    """Laid over the run's `env_args`."""
    explore: bool = False
    """Samples actions, instead of taking the best."""


class Experiment(Settings):
    """A setting has one name here, in YAML and on the command line. A dict does for any group of settings."""

    env: EnvName
    """An env id, `module:callable`, or a callable or class that makes the env."""
    env_args: EnvArguments = {}
    """Keyword arguments for the env."""
    algorithm: AnyAlgorithm = PPO()
    """A name, or `{name: ppo, ...}` with settings."""
    network: Network = Network()
    """The policy's layers."""
    connectors: tuple[ConnectorPart, ...] = ()
    """Transforms between env and policy, in order."""
    policies: dict[str, AnyPolicySettings] = {}
    """Which agents use which policy. Default: one for each name stem, such as `player`, and kind of spaces."""
    self_play: AnySelfPlay = None
    """`true`, or settings: trains against frozen snapshots."""
    steps: Count = 100_000
    """Env steps to train for, summed over envs. The last rollout is finished."""
    seed: Natural = 0
    """The same seed gives the same run."""
    num_envs: Count | None = None
    """Envs stepped together. Default: the algorithm's, or a vector env's own."""
    evaluation: EvaluationSettings | None = None
    """Evaluation during training."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. Default: a tenth of the run."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept."""
    engine: Engine = "auto"
    """`auto` captures what it can; `captured` makes it an error if it cannot."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU only for a policy that sees images, as small networks are faster on the CPU."""
    run_dir: Path | None = None
    """Where the run is stored. Default: a new folder under runs/."""
    log_level: LogLevel = "info"
    """Messages below this level, and progress with them, are not shown."""

    def source(self, env_args: Mapping[str, Any] | None = None, training: bool = False) -> EnvSource:
        """Its env, with these arguments laid over its own."""
        algorithms = [self.algorithm, *(it.algorithm for it in self.policies.values() if it.algorithm)]
        with_state = training and any(algorithm.reads_state for algorithm in algorithms)
        return EnvSource(self.env, {**self.env_args, **(env_args or {})}, with_state)
