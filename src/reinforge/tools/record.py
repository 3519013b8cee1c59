"""Plays a run's policies, or any other player, and writes the episodes as a Minari dataset or as conversations."""

import json
import re
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from reinforge.collect.episode_log import EpisodeLog, Trajectory
from reinforge.core.errors import DatasetError, SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.data.datasets.minari_files import MinariWriter, id_in_minari, versioned
from reinforge.multiagent.policy_map import PolicyMap
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Arrays, has_ragged_column, is_text
from reinforge.spaces.ragged import stacked
from reinforge.tools.lineup import Lineup
from reinforge.training.evaluation_config import EvaluationConfig
from reinforge.training.settings import EvaluationSettings

_CONVERSATIONS = ".jsonl"


def _stacked(rows: list[Arrays], agent: AgentSpec) -> Arrays:
    ragged = {leaf.name for leaf in (*agent.observation_leaves, *agent.state_leaves) if has_ragged_column(leaf.space)}
    return {name: stacked([row[name] for row in rows], name in ragged) for name in rows[0]}


def _folder_of(policy: str, out: Path) -> Path:
    """Returns the folder of one policy's dataset. Among Minari's own, a name needs a version or breaks the listing."""
    if id_in_minari(out):
        return out / versioned(re.sub(r"[^-\w]", "-", policy))
    return out / quote(policy, safe="")


def _record_conversations(lineup: Lineup, settings: EvaluationSettings, out: Path) -> Path:
    """Writes a line for each episode. They are numbered as an evaluation's are, so each prompt comes once in a pass."""
    if out.exists():
        raise SettingsError(f"out: {out} exists. Choose another file.")
    config = lineup.config(settings.changed(seed=derive_seed(lineup.experiment.seed, "recording")))
    with closing(config.host):
        evaluation, env = config.play_all(lineup.policies)
    if not evaluation.conversations:
        raise SettingsError(f"out: should be a folder. Only episodes of text are written as {_CONVERSATIONS}")
    offered = {"tools": env.groups[0].tools} if env.groups[0].tools else {}
    lines = [
        json.dumps({"messages": messages, **offered, "return": earned}, default=str) + "\n"
        for messages, earned in zip(evaluation.conversations, evaluation.returns, strict=True)
    ]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text("".join(lines), encoding="utf-8")
    except OSError as error:
        raise DatasetError(f"cannot write {out}: {error}.") from None
    return out


def _write(writer: MinariWriter, trajectory: Trajectory, agent: AgentSpec) -> None:
    leaves = [leaf.name for leaf in agent.action_leaves]
    actions = _stacked([dict(zip(leaves, own, strict=True)) for own in trajectory.actions], agent)
    terminated = bool(trajectory.seen[-1]["terminated"])
    writer.add(trajectory.agent, _stacked(trajectory.seen, agent), actions, terminated)


def _record_datasets(lineup: Lineup, config: EvaluationConfig, out: Path, data_format: str) -> list[Path]:
    """If the copies of the env turn out to have played the same episodes, it records again with a single copy."""
    episodes = config.settings.episodes
    log = EpisodeLog()
    with config.play(lineup.policies, derive_seed(lineup.experiment.seed, "recording"), episodes, log) as runner:
        env = runner.env.info
        if is_text(env.groups[0].action_space):
            raise SettingsError(f"out: should end in {_CONVERSATIONS}, as episodes of text are conversations")
        policy_map = PolicyMap(lineup.experiment.policies, env.agents)
        names = {group: name for name, group in reversed(policy_map.groups.items())}
        folders = {group: _folder_of(name, out) if len(names) > 1 else out for group, name in sorted(names.items())}
        writers = {group: MinariWriter(folder, env.groups[group], data_format) for group, folder in folders.items()}
        for episode in runner.play(episodes):
            for trajectory in log.take(episode):
                _write(writers[trajectory.group], trajectory, env.groups[trajectory.group])
        if not runner.env.repeats_episodes():
            for writer in writers.values():
                writer.finish()
            return list(folders.values())
    config.host.most_envs = 1
    return _record_datasets(lineup, config, out, data_format)


def record(lineup: Lineup, settings: EvaluationSettings, out: Path, data_format: str) -> list[Path]:
    """Records episodes, and returns the folders of the datasets.

    If there are several agent groups, each gets its own dataset, in a folder named after its first policy.
    """
    if data_format not in ("hdf5", "arrow"):
        raise SettingsError(f"format: should be hdf5 or arrow, but is {data_format!r}")
    if out.suffix == _CONVERSATIONS:
        return [_record_conversations(lineup, settings, out)]
    if out.exists() and (
        not out.is_dir() or any(path.is_file() and ".data.partial" not in path.parts for path in out.rglob("*"))
    ):
        raise SettingsError(f"out: {out} is not empty. Choose another folder.")
    try:
        return _record_datasets(lineup, lineup.config(settings), out, data_format)
    except OSError as error:
        raise DatasetError(f"cannot write {out}: {error}.") from None
