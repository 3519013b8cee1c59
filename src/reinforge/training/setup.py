"""From an experiment to its working parts."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from reinforge.envs import Adapter, EnvSource
from reinforge.envs.adapter import Life
from reinforge.envs.atari import is_atari
from reinforge.errors import CheckpointError, SettingsError
from reinforge.experiment import Experiment
from reinforge.learner import Learner
from reinforge.parts import Part
from reinforge.policy import Policy, PolicySpec
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.runner import Lane, Learning, Runner
from reinforge.seeding import derive_seed
from reinforge.storage.policies import load_weights

logger = logging.getLogger("reinforge")

DEFAULT_POLICY = "default"


def assign(life: Life) -> str:
    return DEFAULT_POLICY


def open_env(experiment: Experiment, default_worlds: int | None = None) -> Adapter:
    worlds = experiment.num_envs or default_worlds or experiment.algorithm.default_num_envs
    env = EnvSource(experiment.env, experiment.env_args).open(worlds, derive_seed(experiment.seed, "env"))
    if experiment.num_envs not in (None, env.worlds):
        env.close()
        raise SettingsError(f"num_envs: is {worlds}, but the vector env brings {env.worlds}. Leave num_envs out.")
    return env


def _device(setting: str, spec: PolicySpec) -> torch.device:
    if setting == "cuda" and not torch.cuda.is_available():
        raise SettingsError("device: is cuda, but PyTorch finds no GPU")
    if setting == "auto":
        setting = "cuda" if spec.network.sees_images(spec.agent) and torch.cuda.is_available() else "cpu"
    return torch.device(setting)


def _connectors(experiment: Experiment) -> tuple[Part, ...]:
    """Clipping rewards is the part of Atari's standard preprocessing that must not touch the logged score."""
    if is_atari(experiment.env) and not any(part.name in REWARD_SHAPERS for part in experiment.connectors):
        return (*experiment.connectors, Part("connector", "clip_reward"))
    return experiment.connectors


class Setup:
    """The policies, their learners and the runner. The runner acts with the very modules that the learners train."""

    def __init__(self, experiment: Experiment, env: Adapter) -> None:
        algorithm, name = experiment.algorithm, DEFAULT_POLICY
        spec = algorithm.policy_spec(env.kinds[0], experiment.network, _connectors(experiment))
        policy = Policy(spec).to(_device(experiment.device, spec))
        seed, engine = experiment.seed, experiment.engine
        self.policies = {name: policy}
        self.learners = {name: Learner(policy, algorithm, derive_seed(seed, "learner", name), engine)}
        exploration = algorithm.build_exploration(policy)
        lane = Lane(
            policy, exploration, derive_seed(seed, "acting", name), engine, Learning(algorithm.gamma, env.worlds)
        )
        self.runner = Runner(env, {name: lane}, assign)
        self.resolved = experiment.model_copy(update={"network": spec.network, "num_envs": env.worlds})
        """The experiment with the defaults that depend on env and algorithm filled in."""

    @property
    def engine(self) -> str:
        engines = {part.engine for part in self.learners.values()} | {it.engine for it in self.runner.lanes.values()}
        return "eager" if "eager" in engines else "captured"

    def state_dict(self, episodes: bool) -> dict[str, Any]:
        learners = {name: learner.state_dict() for name, learner in self.learners.items()}
        return {"learners": learners, "runner": self.runner.state_dict(episodes)}

    def replay_state(self) -> dict[str, Any]:
        return {name: state for name, it in self.learners.items() if it.replay and (state := it.replay.state_dict())}

    def load_replay(self, stored: Mapping[str, Any]) -> None:
        for name, learner in self.learners.items():
            if learner.replay and name in stored:
                learner.replay.load_state_dict(stored[name])
            elif learner.replay:
                logger.warning(f"The checkpoint holds no replay for '{name}', so it is refilled before updates go on.")

    def load_state_dict(self, state: Mapping[str, Any], policies: Mapping[str, Any]) -> None:
        for name, policy in self.policies.items():
            if difference := PolicySpec(**policies[name]["spec"]).agent.difference(policy.spec.agent):
                raise CheckpointError(f"the env is not the one that '{name}' was trained on: {difference}.")
            load_weights(policy, policies[name])
        if state["runner"]["worlds"] != self.runner.env.worlds:
            raise CheckpointError(
                f"the run had {state['runner']['worlds']} envs, and now has {self.runner.env.worlds}."
            )
        try:
            for name, learner in self.learners.items():
                learner.load_state_dict(state["learners"][name])
        except RuntimeError as error:
            raise CheckpointError(f"the stored state does not fit the algorithm: {error}") from None
        self.runner.load_state_dict(state["runner"])
