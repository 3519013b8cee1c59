"""The running statistics of a run: episodes, speed and time."""

import json
import logging
import math
from collections.abc import Mapping
from itertools import groupby
from statistics import fmean
from typing import Any

from reinforge.core.keep import Keep
from reinforge.envs import Episode
from reinforge.envs.info import ONLY_AGENT
from reinforge.envs.infos import COST, is_flag
from reinforge.training.scoring import FINAL, TOTAL

logger = logging.getLogger("reinforge")

_FEWEST_EPISODES = 20
_MOST_FIGURES = 1000
_SAMPLE_TEXTS = 21
_SAMPLE_CHARACTERS = 2000


def _figures(episode: Episode) -> dict[str, float]:
    figures: dict[str, float] = {}
    if not episode.was_skipped:
        figures["episode_return"] = sum(episode.returns.values())
        figures["episode_length"] = float(episode.length)
    if list(episode.returns) != [ONLY_AGENT]:
        by_policy: dict[str, list[float]] = {}
        for agent, name in episode.policies.items():
            by_policy.setdefault(name, []).append(episode.returns[agent])
        figures |= {f"{name}/episode_return": fmean(returns) for name, returns in by_policy.items()}
    return figures


def _mean_of_info(name: str, values: list[float | None]) -> float | None:
    """An absent sum or flag is 0. Any other number is averaged over the episodes that gave it, and not NaN."""
    values = [value for value in values if value is None or not math.isnan(value)]
    given = [value for value in values if value is not None]
    absent_is_zero = name.startswith(TOTAL) or name == FINAL + COST or (bool(given) and is_flag(given))
    count = len(values) if absent_is_zero else len(given)
    return sum(given) / count if count else None


def _turns(conversation: list[dict[str, Any]]) -> list[str]:
    """Returns what the env gave and what the model wrote, in turn."""
    turns = []
    for _, messages in groupby(conversation, lambda own: own["role"] == "assistant" and own.get("weight") != 0):
        lines: list[str] = []
        for message in messages:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
            lines += filter(None, [message["content"], *calls])
        turns.append("\n".join(lines))
    return turns


def _samples(episodes: list[Episode]) -> list[dict[str, Any]]:
    """Returns the conversations of the first and the last env. They are not picked by return, which would flatter."""
    by_env = {episode.world: episode for episode in episodes}
    samples = []
    for env_index in sorted({min(by_env), max(by_env)}):
        episode = by_env[env_index]
        texts = [text[:_SAMPLE_CHARACTERS] for text in _turns(episode.conversation)[:_SAMPLE_TEXTS]]
        samples.append({"return": episode.returns[ONLY_AGENT], "texts": texts})
    return samples


class RunStats:
    """Sums up the iterations since the last row of metrics. Episode means cover at least the last 20 episodes."""

    def __init__(self) -> None:
        self._episodes = 0
        self._overflowed = False
        self._seconds = {"collect_seconds": 0.0, "update_seconds": 0.0}
        self._recent: dict[str, list[float]] = {"episode_return": [], "episode_length": []}
        # An info's number has an entry for each recent episode, which is None if the episode did not give it.
        self._infos: dict[str, list[float | None]] = {}
        self._info_episodes = 0
        self._row_steps = 0
        self._row_tokens = 0
        self._row_seconds = 0.0
        self._conversations: list[dict[str, Any]] = []

    def add(self, episodes: list[Episode], steps: int, collect_seconds: float, update_seconds: float) -> None:
        self._episodes += len(episodes)
        if episodes and episodes[0].conversation:
            self._conversations = _samples(episodes)
            # A round's long episodes end last, and would be the ones that the next row's means take in again.
            episodes = sorted(episodes, key=lambda episode: episode.game)
        for episode in episodes:
            for name, value in _figures(episode).items():
                self._recent.setdefault(name, []).append(value)
            if episode.finals or episode.totals or self._infos:
                self._add_infos(episode)
            self._info_episodes += 1
        self._seconds["collect_seconds"] += collect_seconds
        self._seconds["update_seconds"] += update_seconds
        self._row_steps += steps
        self._row_tokens += sum(episode.tokens for episode in episodes)
        self._row_seconds += collect_seconds + update_seconds

    def add_evaluation(self, seconds: float) -> dict[str, float]:
        """Counts the time that training has waited for an evaluation, and returns the metric."""
        self._seconds["evaluate_seconds"] = self._seconds.get("evaluate_seconds", 0.0) + seconds
        return {"evaluate_seconds": self._seconds["evaluate_seconds"]}

    def _add_infos(self, episode: Episode) -> None:
        numbers = {FINAL + name: value for name, value in (episode.finals | episode.info).items()}
        numbers |= {TOTAL + name: value for name, value in episode.totals.items()}
        for name in numbers:
            # An info with ever new keys, such as ids of orders, would fill memory and the log.
            if name not in self._infos and len(self._infos) < _MOST_FIGURES:
                self._infos[name] = [None] * self._info_episodes
            elif name not in self._infos and not self._overflowed:
                self._overflowed = True
                logger.warning(f"The infos hold over {_MOST_FIGURES:,} names. New ones like {name} are not logged.")
        for name, values in self._infos.items():
            values.append(numbers.get(name))

    def metrics(self) -> dict[str, Any]:
        """Returns the figures for the row of metrics that is being gathered."""
        infos = {name: _mean_of_info(name, values) for name, values in self._infos.items()}
        metrics: dict[str, Any] = {
            "episodes": self._episodes,
            **{name: sum(values) / len(values) if values else None for name, values in self._recent.items()},
            **{name: mean for name, mean in infos.items() if mean is not None},
            "steps_per_second": self._row_steps / max(self._row_seconds, 1e-9),
            **self._seconds,
        }
        if self._conversations:
            metrics["tokens_per_second"] = self._row_tokens / max(self._row_seconds, 1e-9)
            metrics["conversations"] = self._conversations
        return metrics

    def start_row(self) -> None:
        """Starts the next row of metrics, which keeps only the last 20 episodes."""
        self._recent = {name: values[-_FEWEST_EPISODES:] for name, values in self._recent.items()}
        self._infos = {name: values[-_FEWEST_EPISODES:] for name, values in self._infos.items()}
        self._info_episodes = min(self._info_episodes, _FEWEST_EPISODES)
        self._row_steps = 0
        self._row_tokens = 0
        self._row_seconds = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": self._episodes, "seconds": self._seconds, "recent": self._recent | self._infos}

    def load_state_dict(self, state: Mapping[str, Any], keep: Keep) -> None:
        self._episodes = state["episodes"]
        self._seconds = state["seconds"]
        if not keep.episodes:
            return
        self._infos = {name: values for name, values in state["recent"].items() if name.startswith((FINAL, TOTAL))}
        self._recent = {name: values for name, values in state["recent"].items() if name not in self._infos}
        self._info_episodes = max(map(len, state["recent"].values()))
