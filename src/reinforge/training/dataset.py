"""Turns a dataset into the table that a policy's own rollouts would have given."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reinforge.core.errors import CheckpointError, DatasetError, SettingsError
from reinforge.core.extras import need
from reinforge.data.datasets import frames
from reinforge.data.datasets.copies import has_copies, without_copies
from reinforge.data.datasets.decision_log import read_decision_logs
from reinforge.data.datasets.disk import Dataset, Tell, chunks, mapped_like
from reinforge.data.datasets.doubts import doubts
from reinforge.data.datasets.features import summarise
from reinforge.data.datasets.holding_out import (
    added_since,
    held_out,
    identify,
    seen_earlier,
    settings_digest,
    starts_with,
)
from reinforge.data.datasets.minari_files import read_minari
from reinforge.data.datasets.recognising import fingerprints
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.data.table import OfflineData, Table, count_along
from reinforge.policy import NetworkPolicy, Policy, PolicySpec
from reinforge.spaces import AgentSpec
from reinforge.spaces.learned_from import LearnedFrom
from reinforge.spaces.leaves import Arrays
from reinforge.spaces.ragged import all_padded
from reinforge.storage.loading import load_all
from reinforge.training.experiment import Experiment

logger = logging.getLogger("reinforge")

_EPISODES_TOGETHER = 256
_ANY_SETTINGS = "any"


@dataclass(frozen=True)
class DatasetConfig:
    """How to load the dataset of a run, in any process."""

    settings: DatasetSettings
    policy: str
    """The name of the one policy that learns from it."""
    has_env: bool
    seed: int

    def __getstate__(self) -> tuple[dict[str, Any], list[bytes]]:
        """Data frames travel along, since another process has no file to read them from."""
        return vars(self), list(filter(None, map(frames.content_of, self.settings.path)))

    def __setstate__(self, state: tuple[dict[str, Any], list[bytes]]) -> None:
        fields, contents = state
        vars(self).update(fields)
        for content in contents:
            frames.keep(content)

    def load(
        self, policies: Mapping[str, Policy], dataset: Dataset | None = None, earlier: AgentSpec | None = None
    ) -> OfflineData:
        """Returns the dataset in the policy's own units. It is read from its files unless `dataset` is given."""
        policy = policies[self.policy]
        assert isinstance(policy, NetworkPolicy)
        agent = policy.spec.agent
        if dataset is None:
            earlier = earlier or agent
            dataset = read_dataset(self.settings, agent if self.has_env else None, earlier)
            # A policy that was built for an env learns the names of the dataset's columns only now.
            agent = agent.with_columns(dataset.agent.columns or agent.columns)
        before = earlier.learned_from if earlier else None
        if before is None or before.settings_digest not in (settings_digest(self.settings), _ANY_SETTINGS):
            self._examine(dataset)
        learned_from = self._identify(dataset, before)
        is_held = held_out(dataset, learned_from)
        learned_from = learned_from.changed(fingerprints=fingerprints(dataset, is_held))
        policy.spec = policy.spec.changed(agent=agent.changed(learned_from=learned_from))
        table = in_units_of(policy, dataset)
        training = np.flatnonzero(table.trainable & ~is_held)
        is_held &= ~seen_earlier(dataset, self.settings, learned_from)
        if learned_from.copies_together:
            # Copies are no further evidence, and would make an estimate's interval too narrow.
            is_held = without_copies(dataset, is_held)
        return OfflineData(table, training, np.flatnonzero(table.trainable & is_held))

    def _examine(self, dataset: Dataset) -> None:
        """Looks for the mistakes that `reinforge check` finds, in data that is new to the run."""
        settings = self.settings
        if len(set(settings.path)) < len(settings.path):
            raise SettingsError("dataset.path: lists a file twice, so episodes would be both learned from and held out")
        for level, remark in doubts(settings, dataset, summarise(dataset, settings.reward)):
            logger.log(level, remark)

    def _identify(self, dataset: Dataset, before: LearnedFrom | None) -> LearnedFrom:
        """Raises if a run goes on with changed data. A policy that has learned from this data keeps its split."""
        settings = self.settings
        seed = self.seed
        can_grow = settings.is_log
        is_known = before is not None and starts_with(dataset, settings, before)
        if before and (is_known or before.settings_digest == _ANY_SETTINGS):
            seed = before.seed
            can_grow = before.can_grow
        now = identify(dataset, settings, seed if settings.seed is None else settings.seed, can_grow)
        if before and before.settings_digest == now.settings_digest:
            is_same = (before.episodes, before.rewards_digest) == (now.episodes, now.rewards_digest)
            if not (is_known and (can_grow or is_same)):
                raise DatasetError(
                    f"{', '.join(settings.path)} has changed since the run learned from it. Put the old data back, or "
                    "start a new run on the new data, with this one as `init_from`."
                )
        if before and (before.settings_digest == _ANY_SETTINGS or (is_known and before.episodes == now.episodes)):
            now = now.changed(copies_together=before.copies_together)
        else:
            # A server's log is split by the episodes' numbers, which stay the same while it grows.
            now = now.changed(copies_together=not can_grow and has_copies(dataset))
        if before and before.episodes:
            return _following(before, now, dataset, is_known)
        return now


def _following(before: LearnedFrom, now: LearnedFrom, dataset: Dataset, is_known: bool) -> LearnedFrom:
    """Adds what the policy has learned before. `is_known` says whether the dataset starts with the earlier one."""
    if is_known:
        grown_from = before.grown_from
        if not now.can_grow and now.episodes != before.episodes:
            grown_from += before.episodes
        now = now.changed(grown_from=grown_from)
        is_unseen = held_out(dataset, before) | added_since(dataset.table, before)
        if is_unseen[held_out(dataset, now)].all():
            return now.changed(earlier=before.earlier)
    return now.changed(earlier=(*before.earlier, before.changed(earlier=())))


def earlier_agent(experiment: Experiment, stored: Mapping[str, Any] | None) -> AgentSpec | None:
    """The spaces and columns of the policy that is resumed or started from, if there is exactly one."""
    if stored:
        agents = [PolicySpec(**own["spec"]).agent for own in stored.values() if own["trained"]]
    elif experiment.init_from:
        start = experiment.init_from
        if Path(start.path).is_file():
            # Another library's model knows no columns.
            return None
        try:
            agents = [policy.spec.agent for policy in load_all(start.path, start.checkpoint).values()]
        except (SettingsError, CheckpointError) as error:
            raise SettingsError(f"init_from: {error}") from None
    else:
        return None
    if len(agents) != 1:
        return None
    (agent,) = agents
    learned_from = agent.learned_from
    if stored and learned_from is None:
        # A checkpoint that does not identify its data has held out episodes by the run's seed.
        learned_from = LearnedFrom(seed=experiment.seed, validation=0, settings_digest=_ANY_SETTINGS)
    elif learned_from and not stored:
        learned_from = learned_from.inherited()
    return agent.changed(learned_from=learned_from)


def read_dataset(
    settings: DatasetSettings, env: AgentSpec | None, earlier: AgentSpec | None = None, tell: Tell = logger.log
) -> Dataset:
    """Reads a dataset. A file's columns are matched to those of `earlier`, the policy that will go on learning."""
    try:
        return _read(settings, env, earlier, tell)
    except DatasetError as error:
        is_old_run = earlier and earlier.learned_from and earlier.learned_from.settings_digest == _ANY_SETTINGS
        if not (is_old_run and "dataset." in str(error)):
            raise
        raise DatasetError(f"{error} A resume keeps the run's settings, so give new ones with `fork`.") from None


def _read(settings: DatasetSettings, env: AgentSpec | None, earlier: AgentSpec | None, tell: Tell) -> Dataset:
    if not settings.is_table:
        if settings.is_log:
            dataset = read_decision_logs(settings.path, tell, settings.missing_reward)
        else:
            dataset = read_minari(settings.path, settings.agents)
        if env is not None:
            difference = dataset.agent.difference(env)
            if difference:
                raise SettingsError(f"env: does not fit the dataset, as {difference}")
        return dataset
    for module in ("pyarrow", "dateutil", "chardet"):
        need(module, "offline", "a table as the dataset")
    from reinforge.data.datasets.logs import read_log

    if env is not None:
        settings.refuse_changed(["action_space"], "applies only without `env`, whose action space counts")
        if earlier is not None and earlier.difference(env) is None:
            env = env.with_columns(earlier.columns)
    return read_log(settings, env or earlier, tell)


def _actions(raw: Table, policy: NetworkPolicy) -> Arrays:
    columns = {}
    for name, marginal in policy.head.by_leaf.items():
        column = mapped_like(policy.head.example[name].numpy(force=True), len(raw))
        columns[name] = column
        for rows in chunks(np.arange(len(raw)), {name: raw[name]}):
            column[rows] = marginal.from_env(torch.tensor(raw[name][rows], device=policy.device)).numpy(force=True)
    return columns


def _observed(table: Table, policy: NetworkPolicy) -> Arrays:
    """Returns the inputs that stateful connectors change or add. It steps through many episodes side by side."""
    connectors = policy.connectors
    columns = {}
    names = [*policy.spec.actor_spaces, "reward", *policy.head.by_leaf]
    firsts = np.flatnonzero(table["previous"] < 0)
    for start in range(0, len(firsts), _EPISODES_TOGETHER):
        rows = firsts[start : start + _EPISODES_TOGETHER]
        state = {
            name: initial.to(policy.device).expand(len(rows), *initial.shape)
            for name, initial in connectors.initial_state().items()
        }
        while len(rows):
            stored = all_padded(table.gather(names, rows))
            inputs = {name: torch.tensor(column, device=policy.device) for name, column in stored.items()}
            changed, state = connectors.observe(inputs, state)
            for name, values in changed.items():
                if name not in columns:
                    columns[name] = mapped_like(values.numpy(force=True), len(table))
                columns[name][rows] = values.numpy(force=True)
            going = np.flatnonzero(table["next"][rows] >= 0)
            state = connectors.after_action(state, policy.head.encode(inputs))
            rows = table["next"][rows[going]]
            state = {name: values[going] for name, values in state.items()}
    return columns


@torch.no_grad()
def in_units_of(policy: NetworkPolicy, dataset: Dataset) -> Table:
    """Returns the dataset's table with the actions and inputs that the policy's own rollouts would have stored."""
    table = Table(dataset.table.columns | _actions(dataset.table, policy))
    if policy.connectors.observes:
        table.columns |= _observed(table, policy)
    return table


def fit_statistics(policy: Policy, recorded: OfflineData, gamma: float, observations: bool) -> None:
    """Fits the normalisers to the whole dataset. Once is enough, as the data never changes."""
    table = recorded.table
    returns = np.zeros(len(recorded.table))
    count_along(table["next"], table["reward"], gamma, np.zeros(len(table), np.int64), returns)
    policy.connectors.note_rewards(table["reward"][table["next"][recorded.training]])
    policy.connectors.fit_returns(returns[table["next"][recorded.training]])
    fitted = [policy.critic_connectors]
    if observations:
        fitted.append(policy.connectors)
    for rows in chunks(recorded.training, table.columns):
        for connectors in fitted:
            connectors.fit(table, rows, policy.device)
