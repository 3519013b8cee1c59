"""Plays a run's policies and writes the episodes as a Minari dataset."""

import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from reinforge.collect import PolicyRouter
from reinforge.collect.episode_log import EpisodeLogger, Trajectory
from reinforge.collect.play import play
from reinforge.core.errors import DatasetError, SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.data.datasets.minari_files import MinariWriter, id_in_minari, versioned
from reinforge.envs import EnvInfo
from reinforge.multiagent.policy_map import PolicyMap
from reinforge.policy import Policy
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Arrays, has_ragged_column, is_text
from reinforge.spaces.ragged import stacked
from reinforge.training.evaluation import EvaluationConfig
from reinforge.training.experiment import Experiment
from reinforge.training.settings import EvaluationSettings


def _stacked(rows: list[Arrays], agent: AgentSpec) -> Arrays:
    ragged = {leaf.name for leaf in (*agent.observation_leaves, *agent.state_leaves) if has_ragged_column(leaf.space)}
    return {name: stacked([row[name] for row in rows], name in ragged) for name in rows[0]}


def _folder_of(policy: str, out: Path) -> Path:
    """Returns the folder of one policy's dataset. Among Minari's own, a name needs a version or breaks the listing."""
    if id_in_minari(out):
        return out / versioned(re.sub(r"[^-\w]", "-", policy))
    return out / quote(policy, safe="")


def record(
    experiment: Experiment, settings: EvaluationSettings, policies: Mapping[str, Policy], out: Path, data_format: str
) -> list[Path]:
    """Records episodes, and returns the folders of the datasets.

    If there are several agent groups, each gets its own dataset, in a folder named after its first policy.
    """
    if data_format not in ("hdf5", "arrow"):
        raise SettingsError(f"format: should be hdf5 or arrow, but is {data_format!r}")
    if any(is_text(policy.spec.agent.action_space) for policy in policies.values()):
        raise SettingsError("record: a dataset cannot hold actions that are text")
    if out.exists() and (
        not out.is_dir() or any(path.is_file() and ".data.partial" not in path.parts for path in out.rglob("*"))
    ):
        raise SettingsError(f"out: {out} is not empty. Choose another folder.")
    config = EvaluationConfig.of(experiment, settings)
    seed = derive_seed(experiment.seed, "recording")
    games: dict[int, dict[int, Trajectory]] = {}

    def logging_router(env: EnvInfo) -> PolicyRouter:
        router = config.router(env, policies, seed)
        groups = PolicyMap(experiment.policies, env.agents).groups
        loggers = {
            name: EpisodeLogger(name, player, env.groups[groups[name]], games)
            for name, player in router.players.items()
        }
        return PolicyRouter(loggers, router.assign)

    with closing(config.host), play(config.host, settings.episodes, seed, logging_router) as runner:
        env = runner.env.info
        policy_map = PolicyMap(experiment.policies, env.agents)
        names = {group: name for name, group in reversed(policy_map.groups.items())}
        folders = {group: _folder_of(name, out) if len(names) > 1 else out for group, name in sorted(names.items())}
        try:
            writers = {group: MinariWriter(folder, env.groups[group], data_format) for group, folder in folders.items()}
            for episode in runner.play(settings.episodes):
                for trajectory in games.pop(episode.game, {}).values():
                    if trajectory.agent >= 0:
                        agent = list(env.agents)[trajectory.agent]
                    else:
                        agent = trajectory.policy
                    group = policy_map.groups[trajectory.policy]
                    seen = _stacked(trajectory.seen, env.groups[group])
                    actions = _stacked(trajectory.actions, env.groups[group])
                    writers[group].add(agent, seen, actions, bool(trajectory.seen[-1]["terminated"]))
            for writer in writers.values():
                writer.finish()
        except OSError as error:
            raise DatasetError(f"cannot write {out}: {error}.") from None
    return list(folders.values())
