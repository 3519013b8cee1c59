"""All the settings of a run."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    model_validator,
)

from reinforge.algorithms import PPO, Auto
from reinforge.algorithms.common.base import Algorithm, AnyAlgorithm
from reinforge.algorithms.dagger import DAgger
from reinforge.capture import Engine
from reinforge.core.errors import SettingsError
from reinforge.core.parts import ConnectorPart, TrackerPart
from reinforge.core.registry import find_function
from reinforge.core.settings import Count, InvalidSettings, Natural, Positive, Settings, listed, under
from reinforge.data.datasets.settings import AnyDataset
from reinforge.envs import EnvSource
from reinforge.envs.external import EXTERNAL
from reinforge.envs.external.settings import LEAST_EPISODES, External, with_spaces_in_json
from reinforge.envs.info_columns import InfoColumns
from reinforge.envs.opening import EnvOptions
from reinforge.envs.registry import with_env_named
from reinforge.language import planning as language
from reinforge.multiagent.given_players import AnyPlayer, Baselines
from reinforge.multiagent.policy_map import Policies, PolicySettings
from reinforge.multiagent.pool import AnySelfPlay
from reinforge.players.searchers import is_searcher
from reinforge.policy import Network
from reinforge.training.devices import Device
from reinforge.training.settings import (
    AnyCallback,
    AnyInitFrom,
    AnyWrapper,
    ClusterSettings,
    EnvArguments,
    EnvName,
    EvaluationSettings,
    Imitation,
    Limit,
    LogLevel,
    Workers,
)


class Experiment(Settings):
    """All settings of a run. Names are the same here, in YAML and on the command line. A group may be a dict."""

    env: EnvName | None = None
    """An env id, `module:callable`, or a function or class that makes the env. Offline, it is used only to evaluate.
    With `external`, simulators call the trainer. `prompts` stands for `Prompts(**env_args)`.
    """
    env_args: EnvArguments = {}
    """Keyword arguments for the env."""
    wrappers: Annotated[tuple[AnyWrapper, ...], BeforeValidator(listed)] = ()
    """Wrappers for each env, in order. Each is a name in `gymnasium.wrappers`, a class, `module:name` or `{name: ...,
    argument: value}`.
    """
    algorithm: AnyAlgorithm = PPO()
    """The algorithm: a name, or `{name: ppo, ...}` with its settings. `auto` chooses one that suits the env."""
    network: Network = Network()
    """The policy's layers."""
    connectors: tuple[ConnectorPart, ...] = ()
    """Transforms of observations and rewards that are saved with the policy, in order."""
    policies: Policies = {}
    """Which agents use which policy. Default: agents share one if they have the same spaces and the same name but for
    its number.
    """
    self_play: AnySelfPlay = None
    """Trains against frozen snapshots of the policies. It is `true`, or a group of settings."""
    dataset: AnyDataset = None
    """Recorded experience for `bc`, `marwil`, `iql`, `cql` or `gail`, or demonstrations for an algorithm with replay:
    a path, a data frame, or a group of settings. For a language model, it holds conversations.
    """
    init_from: AnyInitFrom = None
    """A run whose policy is the starting point: a path, or a group of settings."""
    baseline: Baselines = {}
    """A player to beat, or a dict of named ones. It plays the evaluation's episodes, or in a game is an opponent.
    For a language model, `pretrained` is that model without its training.
    """
    teacher: AnyPlayer | None = None
    """A player that the policy imitates first. PPO and SAC then improve on it, and `dagger` only imitates."""
    imitation: Imitation = Imitation()
    """How long the policy follows its teacher."""
    constraints: dict[str, Limit] = {}
    """For numbers in the env's info, the limit on the mean sum over an episode of the deployed policy."""
    steps: Count = 100_000
    """The env steps to train for, summed over all envs. The last rollout is finished. Offline, these are gradient
    steps.
    """
    seed: Natural = 0
    """The seed of all random numbers. The same seed gives the same run."""
    num_envs: Count | None = None
    """The number of envs that are stepped together. Default: the algorithm's, or a vector env's own."""
    workers: Workers = 0
    """The number of processes that step the envs, on each runner. With 0, envs are stepped in the runner's own process.
    `auto` uses as many of this machine's cores as make the run faster.
    """
    max_restarts: Natural = 10
    """How many failed workers, runners and learners are replaced before the run stops."""
    env_timeout: Positive = 300
    """The seconds that a worker or runner may take for one step of its envs."""
    cluster: ClusterSettings | None = None
    """Runs runners and learners as Ray actors."""
    evaluation: EvaluationSettings | None = None
    """Evaluation during training. Without an env, the return is estimated from the dataset's held-out episodes."""
    checkpoint_every: Count | None = None
    """The number of steps between checkpoints. Default: a tenth of the run."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept."""
    callbacks: tuple[AnyCallback, ...] = ()
    """Code that runs during training, for example to stop it early."""
    trackers: tuple[TrackerPart, ...] = ()
    """Services that get the metrics too, besides metrics.jsonl and TensorBoard."""
    engine: Engine = "auto"
    """How networks run. `auto` captures what it can, `captured` stops if it cannot, and `eager` is plain PyTorch."""
    device: Device = "auto"
    """Where networks run. `auto` takes a GPU only for a language model, or a policy that sees images or whose env
    is on the GPU, as small networks are faster on the CPU.
    """
    precision: Literal["float32", "bfloat16"] = "float32"
    """The precision of encoders and hidden layers in updates. bfloat16 is meant for CNNs, on hardware that has it."""
    run_dir: Path | None = None
    """The folder in which the run is stored. Default: a new folder under runs/."""
    log_level: LogLevel = "info"
    """Messages below this level are not shown. Progress is shown at `info` and `debug`."""

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        cluster = self.cluster
        evaluators = self.evaluation.runners if self.evaluation else 0
        if cluster is None and evaluators:
            raise InvalidSettings.at("evaluation.runners", "needs `cluster`, as in cluster.address=local")
        if cluster and not (cluster.runners or cluster.learners or evaluators):
            raise InvalidSettings.at("cluster", "has nothing to run: set cluster.runners or cluster.learners")
        if cluster and not (cluster.runners or evaluators):
            with under("cluster"):
                cluster.refuse_changed(["runner_cpus", "runner_gpus"], "needs cluster.runners or evaluation.runners")
        if cluster and cluster.learners and self.device == "cuda" and not cluster.learner_gpus:
            raise InvalidSettings.at("device", "is cuda, but the learners get no GPU. Set cluster.learner_gpus")
        if self.workers == "auto" and self.runners:
            raise InvalidSettings.at("workers", "auto knows only this machine. With cluster.runners, give a number")
        if cluster is None and not self.workers:
            self.refuse_changed(["max_restarts", "env_timeout"], "applies only with `workers` or `cluster`")
        if self.num_envs is not None and self.num_envs < self.hosts:
            raise InvalidSettings.at(
                "num_envs", f"should be at least {self.hosts}, one for each worker, runner or learner"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _storable_env(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("env") == EXTERNAL and isinstance(given.get("env_args"), dict):
            return given | {"env_args": with_spaces_in_json(given["env_args"])}
        return with_env_named(given)

    @model_validator(mode="after")
    def _can_be_external(self) -> Self:
        if self.is_external:
            with under("env_args"):
                External(**self.env_args)
            self.refuse_changed(["wrappers", "workers", "cluster", "policies"], "does not apply to `env: external`")
            if self.algorithm.offline or self.algorithm.reads_state:
                if self.algorithm.offline:
                    needed = "learns from a dataset alone"
                else:
                    needed = "needs several agents"
                raise InvalidSettings.at("env", f"cannot be external, as {self.algorithm.label} here {needed}")
            if self.evaluation and self.evaluation.env is None:
                raise InvalidSettings.at("evaluation.env", "is required, as external simulators only train")
        return self

    @model_validator(mode="after")
    def _can_train_language(self) -> Self:
        if any(entry.network and entry.network.language_model for entry in self.entries.values()):
            raise InvalidSettings.at("policies", "a language model is a single policy. Give it as `network`")
        if self.network.language_model:
            self.refuse_changed(["connectors", "policies", "self_play"], "does not apply to a language model")
            if not (self.network.language_model.name or self.init_from):
                raise InvalidSettings.at("network.language_model.name", "this setting is required")
            if self.env is None:
                self.refuse_changed(["evaluation"], "needs `env`, whose rewards judge a language model")
            if self.engine == "captured":
                raise InvalidSettings.at("engine", "cannot be captured, as a language model always runs eagerly")
        elif self.dataset and not self.init_from and (self.dataset.is_json or self.dataset.min_return is not None):
            raise InvalidSettings.at("dataset", "JSON files and min_return are for a network.language_model")
        size = self.algorithm.envs_per_group
        unit = self._envs_in_whole_groups
        if size > 1 and self.total_envs % unit:
            problem = f"should be a multiple of {unit}, so that each process has whole groups of {size} envs"
            raise InvalidSettings.at("num_envs", problem)
        return self

    @model_validator(mode="after")
    def _can_choose_algorithm(self) -> Self:
        if isinstance(self.algorithm, Auto):
            if self.is_external:
                raise InvalidSettings.at("algorithm", "auto cannot try an external env. Name an algorithm")
            if self.cluster and self.cluster.asynchronous:
                raise InvalidSettings.at("cluster.asynchronous", "needs a named algorithm, such as APPO or SAC")
            if len(self.algorithms) > 1:
                raise InvalidSettings.at("algorithm", "auto chooses for all policies, so none may have its own")
            self.refuse_changed(["dataset"], "needs a named algorithm, as auto judges only the env")
        return self

    @model_validator(mode="after")
    def _has_its_data(self) -> Self:
        algorithm = self.algorithm
        label = self.algorithm.label
        if any(entry.algorithm and entry.algorithm.reads_dataset for entry in self.entries.values()):
            raise InvalidSettings.at("policies", "a dataset trains one policy, by the experiment's own algorithm")
        if algorithm.reads_dataset and self.dataset is None:
            raise InvalidSettings.at("dataset", f"{label} needs one")
        if self.dataset and not all(own.reads_dataset or own.takes_demonstrations for own in self.algorithms):
            problem = f"{label} reads none. BC, MARWIL, IQL, CQL and GAIL do, and DQN, SAC and TD3 take demonstrations"
            raise InvalidSettings.at("dataset", problem)
        if self.dataset and self.dataset.reward is None and algorithm.reads_rewards:
            raise InvalidSettings.at("dataset.reward", f"{label} needs rewards. BC and GAIL do not")
        if algorithm.offline:
            self.refuse_changed(["policies", "self_play", "workers"], "does not apply to learning from a dataset")
            if self.runners:
                raise InvalidSettings.at("cluster.runners", "does not apply to learning from a dataset")
        if self.env is None:
            if not algorithm.offline:
                raise InvalidSettings.at("env", "this setting is required")
            self.refuse_changed(["env_args", "wrappers", "num_envs"], "needs `env`")
        return self

    @model_validator(mode="after")
    def _can_play_baseline(self) -> Self:
        if self.env is None:
            self.refuse_changed(["baseline", "teacher", "constraints"], "needs `env`")
        if self.is_external:
            self.refuse_changed(["constraints"], "needs the env's infos, which external simulators do not send")
            if self.baseline and not self.evaluation:
                raise InvalidSettings.at("baseline", "needs evaluation.env, as external simulators only train")
        return self

    @model_validator(mode="after")
    def _can_meet_demands(self) -> Self:
        if self.network.language_model:
            self.refuse_changed(["teacher", "constraints"], "does not apply to a language model")
        if self.teacher is None:
            self.refuse_changed(["imitation"], "needs `teacher`")
        for algorithm in self.algorithms:
            if self.teacher is not None and not algorithm.takes_teacher:
                raise InvalidSettings.at("teacher", f"{algorithm.label} cannot follow one. PPO, SAC and DAgger can")
            if self.teacher is not None and algorithm.trains_agents_as_team:
                raise InvalidSettings.at("teacher", "teaches each agent alone, unlike MAT and joint_ratio")
            if self.constraints and not algorithm.takes_constraints:
                raise InvalidSettings.at("constraints", f"{algorithm.label} cannot keep any. PPO and SAC can")
        only_imitate = [isinstance(algorithm, DAgger) for algorithm in self.algorithms]
        if any(only_imitate):
            if self.teacher is None:
                raise InvalidSettings.at("teacher", "DAgger needs one")
            if not all(only_imitate):
                raise InvalidSettings.at("policies", "all or none must use DAgger, as they share the teacher")
            with under("imitation"):
                self.imitation.refuse_changed(["fade"], "does not apply to DAgger, which never leaves its teacher")
        return self

    @model_validator(mode="after")
    def _can_search(self) -> Self:
        if any(algorithm.searches for algorithm in self.algorithms):
            self.refuse_changed(["self_play"], "does not apply to AlphaZero, which always plays against itself")
            if self.is_external:
                raise InvalidSettings.at("env", "cannot be external, as AlphaZero must copy it")
        return self

    @model_validator(mode="after")
    def _can_estimate(self) -> Self:
        if self.env is None and self.evaluation and self.dataset:
            if self.dataset.reward is None or not self.dataset.validation:
                problem = (
                    "needs `env`, or else a dataset with rewards and held-out episodes to estimate the return from"
                )
                raise InvalidSettings.at("evaluation", problem)
            with under("evaluation"):
                self.evaluation.refuse_changed(
                    EvaluationSettings.model_fields.keys() - {"every", "explore"}, "needs `env`"
                )
        return self

    def as_config(self) -> dict[str, Any]:
        """Returns the settings for config.yaml. Arguments of envs stay as they are, since JSON's types would change
        them.
        """
        config = self.model_dump(mode="json") | {"env_args": self.env_args}
        config["wrappers"] = [wrapper.write() for wrapper in self.wrappers]
        if self.evaluation:
            config["evaluation"]["env_args"] = self.evaluation.env_args
        return config

    @property
    def is_external(self) -> bool:
        """Whether simulators call the trainer, so that there is no env to make."""
        return self.env == EXTERNAL

    @property
    def entries(self) -> dict[str, PolicySettings]:
        return self.policies if isinstance(self.policies, dict) else {}

    @property
    def algorithms(self) -> list[Algorithm]:
        """The experiment's algorithm, and those that policies have of their own."""
        return [self.algorithm, *(entry.algorithm for entry in self.entries.values() if entry.algorithm)]

    @property
    def scripts(self) -> list[Any]:
        """The players that the entries of `policies` name."""
        return [entry.script for entry in self.entries.values() if entry.script is not None]

    @property
    def training_players(self) -> list[Any]:
        """The players that act in the training envs, or are asked there."""
        players = self.scripts
        if self.teacher is not None:
            players.append(self.teacher)
        if self.self_play:
            players += self.self_play.opponents.values()
        return players

    @property
    def runners(self) -> int:
        return self.cluster.runners if self.cluster else 0

    @property
    def learners(self) -> int:
        return self.cluster.learners if self.cluster else 0

    @property
    def fixed_workers(self) -> int:
        """The workers that the envs must have. Those of `auto` serve only speed, and may be none."""
        return 0 if self.workers == "auto" else self.workers

    @property
    def hosts(self) -> int:
        """The fewest envs that leave no process idle. Learners count too, since rows are split among them by env."""
        learners = 0 if self.algorithm.offline else self.learners
        return max(max(self.runners, 1) * max(self.fixed_workers, 1), learners)

    @property
    def _envs_in_whole_groups(self) -> int:
        """The fewest envs that give each runner, worker and learner the same number of groups as its peers."""
        processes = max(self.runners, 1) * max(self.fixed_workers, 1)
        return self.algorithm.envs_per_group * math.lcm(processes, self.learners or 1)

    @property
    def total_envs(self) -> int:
        """The number of training envs, unless a vector env brings its own."""
        least = LEAST_EPISODES if self.is_external else self.hosts
        if self.network.language_model:
            least = math.ceil(language.FEWEST_ENVS / self._envs_in_whole_groups) * self._envs_in_whole_groups
        return self.num_envs or max(least, *(algorithm.default_num_envs for algorithm in self.algorithms))

    @property
    def isolates_envs(self) -> bool:
        """Whether each training env has a process to itself."""
        return self.total_envs <= max(self.runners, 1) * max(self.fixed_workers, 1)

    def source(self, env_args: Mapping[str, Any] | None = None, training: bool = False) -> EnvSource:
        """Returns the recipe for the run's env, in which these arguments override the run's own."""
        if self.env is None:
            raise SettingsError("env: the run has none. Pass one as env=... or --env")
        in_teams = any(algorithm.trains_agents_as_team for algorithm in self.algorithms)
        source = EnvSource(
            self.env, {**self.env_args, **(env_args or {})}, self.wrappers, EnvOptions(in_teams=in_teams)
        )
        if not training:
            return source
        hindsight = [algorithm.her_settings for algorithm in self.algorithms if algorithm.her_settings]
        if hindsight:
            # The env cannot be asked about a reward function that only the learner has.
            has_own_reward = any(getattr(her, "reward", None) for her in hindsight)
            source = source.with_options(keeps_infos="always" if has_own_reward else "if_read")
        with_state = any(algorithm.reads_state for algorithm in self.algorithms)
        searches = any(own.searches for own in self.algorithms) or any(map(is_searcher, self.training_players))
        columns = InfoColumns(tuple(self.constraints), bool(self.training_players), searches)
        if self.network.language_model:
            algorithm = language.for_network(self.algorithm, self.network)
            size = algorithm.envs_per_group
            source = source.with_options(
                group_size=size, groups=self.total_envs // size, rounds=algorithm.rollout_length
            )
        return source.with_options(with_state=with_state, info_columns=columns)

    def evaluation_source(self, settings: EvaluationSettings) -> EnvSource:
        source = self.source().with_options(max_steps=settings.max_steps)
        other = settings.env
        if other is not None:
            if "<" in str(other):
                other = find_function(other)
            source = replace(source, env=other)
            inherited = {} if self.is_external else self.env_args
            source = replace(source, arguments={key: value for key, value in inherited.items() if source.takes(key)})
        return replace(source, arguments={**source.arguments, **settings.env_args})

    def settings_to_play(self, episodes: int, explore: bool, max_steps: int | None = None) -> EvaluationSettings:
        """Returns settings for recording or watching a finished run: its training env, with evaluation's time limit."""
        own = self.evaluation or EvaluationSettings()
        if max_steps is None:
            max_steps = own.max_steps
        return EvaluationSettings(episodes=episodes, explore=explore, max_steps=max_steps)
