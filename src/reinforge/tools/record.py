"""Plays a run's policies, or any other player, and writes the episodes as a Minari dataset."""

import re
from pathlib import Path
from urllib.parse import quote

from reinforge.collect.episode_log import EpisodeLog
from reinforge.core.errors import DatasetError, SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.data.datasets.minari_files import MinariWriter, id_in_minari, versioned
from reinforge.multiagent.policy_map import PolicyMap
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Arrays, has_ragged_column, is_text
from reinforge.spaces.ragged import stacked
from reinforge.tools.lineup import Lineup
from reinforge.training.settings import EvaluationSettings


def _stacked(rows: list[Arrays], agent: AgentSpec) -> Arrays:
    ragged = {leaf.name for leaf in (*agent.observation_leaves, *agent.state_leaves) if has_ragged_column(leaf.space)}
    return {name: stacked([row[name] for row in rows], name in ragged) for name in rows[0]}


def _folder_of(policy: str, out: Path) -> Path:
    """Returns the folder of one policy's dataset. Among Minari's own, a name needs a version or breaks the listing."""
    if id_in_minari(out):
        return out / versioned(re.sub(r"[^-\w]", "-", policy))
    return out / quote(policy, safe="")


def record(lineup: Lineup, settings: EvaluationSettings, out: Path, data_format: str) -> list[Path]:
    """Records episodes, and returns the folders of the datasets.

    If there are several agent groups, each gets its own dataset, in a folder named after its first policy.
    """
    if data_format not in ("hdf5", "arrow"):
        raise SettingsError(f"format: should be hdf5 or arrow, but is {data_format!r}")
    if any(is_text(policy.spec.agent.action_space) for policy in lineup.policies.values()):
        raise SettingsError("record: a dataset cannot hold actions that are text")
    if out.exists() and (
        not out.is_dir() or any(path.is_file() and ".data.partial" not in path.parts for path in out.rglob("*"))
    ):
        raise SettingsError(f"out: {out} is not empty. Choose another folder.")
    experiment = lineup.experiment
    seed = derive_seed(experiment.seed, "recording")
    log = EpisodeLog()
    with lineup.config(settings).play(lineup.policies, seed, settings.episodes, log) as runner:
        env = runner.env.info
        policy_map = PolicyMap(experiment.policies, env.agents)
        names = {group: name for name, group in reversed(policy_map.groups.items())}
        folders = {group: _folder_of(name, out) if len(names) > 1 else out for group, name in sorted(names.items())}
        try:
            writers = {group: MinariWriter(folder, env.groups[group], data_format) for group, folder in folders.items()}
            for episode in runner.play(settings.episodes):
                for trajectory in log.take(episode):
                    spec = env.groups[trajectory.group]
                    leaves = [leaf.name for leaf in spec.action_leaves]
                    actions = _stacked([dict(zip(leaves, own, strict=True)) for own in trajectory.actions], spec)
                    terminated = bool(trajectory.seen[-1]["terminated"])
                    writers[trajectory.group].add(
                        trajectory.agent, _stacked(trajectory.seen, spec), actions, terminated
                    )
            for writer in writers.values():
                writer.finish()
        except OSError as error:
            raise DatasetError(f"cannot write {out}: {error}.") from None
    return list(folders.values())
