"""The groups and the types that an experiment's settings are made of."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WrapValidator,
    model_validator,
)

from reinforge.core.arguments import storable, summarized
from reinforge.core.parts import Part
from reinforge.core.registry import path_of, write_function
from reinforge.core.settings import Count, Natural, NonNegative, Positive, Settings, not_bool
from reinforge.envs.registry import with_env_named
from reinforge.envs.wrappers import Wrapper
from reinforge.policy.policy import MOST_SIMULATIONS


def _read_env(given: Any) -> Any:
    if hasattr(given, "step") and not isinstance(given, type):
        raise ValueError("should make envs, not be one: pass its id, its class or a function that returns it")
    if not callable(given) and not (isinstance(given, str) and given.strip()):
        raise ValueError(f"should be an id, module:callable or a callable, but is {given!r}")
    return given


def _read_wrapper(given: Any) -> Wrapper:
    wrapper = Wrapper.read(given)
    return replace(wrapper, arguments=storable(dict(wrapper.arguments)))


def _read_callback(given: Any) -> Any:
    """A callback may also be an object. The trainer checks its class."""
    if hasattr(given, "on_iteration") and not isinstance(given, type):
        return given
    return Part.read("callback", given)


def _write_callback(callback: Any) -> Any:
    if isinstance(callback, Part):
        return callback.write()
    return path_of(type(callback)) + INSTANCE


def _write_env(env: Any) -> Any:
    if isinstance(env, str):
        return env
    return path_of(env)


def _lower_case(given: Any) -> Any:
    if isinstance(given, str):
        return given.lower()
    return given


def _path_as_group(given: Any) -> Any:
    if isinstance(given, str | Path):
        return {"path": given}
    return given


def _read_workers(given: Any, read: Callable[[Any], Any]) -> Any:
    try:
        return read(given)
    except ValidationError:
        raise ValueError(f"should be a whole number from 0 up, or auto, but is {given!r:.200}") from None


INSTANCE = ".<instance>"
"""Follows the stored name of a callback that was given as an object, which a resumed run cannot build again."""
AnyCallback = Annotated[Any, PlainValidator(_read_callback), PlainSerializer(_write_callback)]
EnvName = Annotated[str | Callable[..., Any], PlainValidator(_read_env), PlainSerializer(_write_env)]
OtherEnvName = Annotated[str | Callable[..., Any], PlainValidator(_read_env), PlainSerializer(write_function)]
EnvArguments = Annotated[dict[str, Any], AfterValidator(storable), PlainSerializer(summarized, when_used="json")]
AnyWrapper = Annotated[
    Wrapper, PlainValidator(_read_wrapper), PlainSerializer(lambda wrapper: summarized(wrapper.write()))
]
Limit = Annotated[float, BeforeValidator(not_bool)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower_case)]
Workers = Annotated[Natural | Literal["auto"], WrapValidator(_read_workers)]


class EvaluationSettings(Settings):
    """Evaluation during training. The policy with the best result so far is kept as the checkpoint `best`."""

    every: Count | None = None
    """The number of steps between evaluations. Default: a tenth of the run, or with constraints a twentieth."""
    episodes: Count = 10
    """The number of episodes in each evaluation. With a baseline or constraints the default is 50, and prompts are by
    default each asked once.
    """
    seed: Natural = 0
    """The seed of the evaluation's episodes. Runs that share it are evaluated on the same ones."""
    env: OtherEnvName | None = None
    """Another env to evaluate on. It gets the run's wrappers, and those of its `env_args` that it takes."""
    env_args: EnvArguments = {}
    """Arguments for the evaluation env, which override the run's `env_args`."""
    max_steps: Count | None = None
    """The number of steps after which an episode is truncated."""
    metric: str | None = None
    """A number in the info whose mean is the score: `is_success`, `cost`, `info/NAME` for a final value or
    `info_total/NAME` for a sum. With `-` in front, lower is better.
    """
    explore: bool = False
    """Whether to sample actions instead of taking the best."""
    simulations: Annotated[Natural, Field(le=MOST_SIMULATIONS)] = 0
    """The number of positions that the policy searches before each action. With 0, the network acts alone."""
    runners: Natural = 0
    """The number of Ray actors that evaluate while training goes on. They need `cluster`."""

    @property
    def has_other_env(self) -> bool:
        """Whether its env may differ from training's."""
        return self.env is not None or bool(self.env_args)

    @model_validator(mode="before")
    @classmethod
    def _storable_env(cls, given: Any) -> Any:
        return with_env_named(given)


class ClusterSettings(Settings):
    """Runs runners and learners as Ray actors."""

    address: str = "local"
    """`local` starts Ray on this machine. Anything else is the address of a cluster to join."""
    runners: Natural = 0
    """The number of actors that collect rollouts. They split the envs. With 0, the trainer collects."""
    learners: Natural = 0
    """The number of actors that update the policy. They split each minibatch. With 0, the trainer updates."""
    asynchronous: bool = False
    """Whether runners keep collecting while learners update."""
    max_lag: Count = 8
    """In asynchronous training, a rollout is dropped if its weights are more updates behind than this."""
    queue: Count = 1
    """In asynchronous training, the number of rollouts that each runner may collect ahead."""
    runner_cpus: NonNegative | None = None
    """The CPUs of each runner. Default: 1, or with `address: local` no reservation."""
    runner_gpus: NonNegative = 0
    """The GPUs of each runner."""
    learner_cpus: NonNegative | None = None
    """The CPUs of each learner. Default: 1, or with `address: local` no reservation."""
    learner_gpus: NonNegative = 0
    """The GPUs of each learner."""
    autoscaling: bool = False
    """Whether the cluster can grow. If so, a request beyond its present nodes is waited for instead of refused."""
    start_timeout: Positive = 300
    """The seconds to wait for an actor to start."""

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if not self.runners:
            self.refuse_changed(["asynchronous"], "needs cluster.runners")
        if not self.asynchronous:
            self.refuse_changed(["max_lag", "queue"], "applies only with cluster.asynchronous")
        if not self.learners:
            self.refuse_changed(["learner_cpus", "learner_gpus"], "needs cluster.learners")
        return self


class Imitation(Settings):
    """How long a policy follows its teacher."""

    steps: Count | None = None
    """The env steps in which it only imitates, as its critic warms up. Default: a tenth of the run, up to 100,000."""
    fade: Natural | None = None
    """The env steps after those, over which the pull toward the teacher fades. Default: a third of the run, and for
    SAC at least 1.5 / (`tau` * (1 - `gamma`)) gradient steps.
    """


class InitFrom(Settings):
    """Starts training from the policy of another run."""

    path: Path
    """A run, a checkpoint's folder, or the zip file of a Stable-Baselines3 model."""
    checkpoint: str | int | None = None
    """Which checkpoint to use: `latest`, `best` or its number of steps. Default: latest, or with constraints best."""
    critic_warmup: Natural = 0
    """The number of steps at the start in which only the critic learns."""


AnyInitFrom = Annotated[InitFrom | None, BeforeValidator(_path_as_group)]
