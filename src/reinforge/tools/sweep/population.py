"""Population-based training (Jaderberg et al. 2017). In each generation, every member is a fork of an earlier run."""

import json
import logging
import math
import random
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from reinforge.core.errors import ReinforgeError, SettingsError
from reinforge.core.files import replace_text
from reinforge.core.limits import SWEEP_RUNS, refuse_above
from reinforge.core.merge import with_word
from reinforge.storage.metrics import read_metrics
from reinforge.storage.yaml_form import read_settings, yaml_text
from reinforge.tools.sweep.ranking import Trial, in_words
from reinforge.tools.sweep.search import Choices, Grid, Merit, Range, Space, corners, read_space
from reinforge.tools.sweep.sweep import Sweep, check_samples, opened, score_of
from reinforge.training.experiment import Experiment
from reinforge.training.forking import refuse_unforkable

logger = logging.getLogger("reinforge")

_REPLACED = 0.25
_RESAMPLED = 0.25
_PERTURBATION = 0.15
"""The fraction of its range by which a value moves."""


@dataclass(frozen=True)
class Member:
    """One run of a generation, with its values of the searched settings."""

    number: int
    choices: Choices
    parent: int | None = None
    """The member of the previous generation that it goes on from."""
    score: float | None = None
    """It is None if the run failed."""
    steps: int = 0
    excess: float = 0.0
    """How far it is from keeping its limits."""

    @property
    def merit(self) -> Merit:
        if self.score is None:
            return -math.inf, -math.inf
        return -self.excess, self.score


def _sampled(values: list[Any] | Range, generator: random.Random) -> Any:
    if isinstance(values, list):
        return generator.choice(values)
    return values.at(generator.random())


def mutated(values: list[Any] | Range, old: Any, generator: random.Random) -> Any:
    """Draws the value anew, or else moves it a little up or down, within its range or its list."""
    if generator.random() < _RESAMPLED:
        return _sampled(values, generator)
    direction = generator.choice((-1, 1))
    if isinstance(values, Range):
        return values.at(values.fraction_of(old) + direction * _PERTURBATION)
    return values[min(max(values.index(old) + direction, 0), len(values) - 1)]


def ranked(members: Sequence[Member]) -> list[Member]:
    """Returns the members from the best to the worst, with those that failed last."""
    return sorted(members, key=lambda member: member.merit, reverse=True)


def _best(history: Sequence[Sequence[Member]]) -> tuple[int, Member]:
    """Returns the best member of all generations, and its generation. Among equals, the latest wins."""
    leaders = [ranked(members)[0] for members in history]
    generation = max(range(len(leaders)), key=lambda own: (leaders[own].merit, own))
    return generation, leaders[generation]


def next_generation(members: Sequence[Member], space: Space, generator: random.Random) -> list[Member]:
    """The worst quarter, and any that failed, are replaced by mutated copies of members of the best quarter."""
    order = ranked(members)
    count = math.ceil(_REPLACED * len(members))
    best = [member for member in order[:count] if member.score is not None]
    following = []
    for member in members:
        if member.score is None or (member in order[-count:] and member not in best):
            source = generator.choice(best)
            choices = {name: mutated(values, source.choices[name], generator) for name, values in space.items()}
            following.append(Member(member.number, choices, source.number))
        else:
            following.append(Member(member.number, member.choices, member.number))
    return following


def _first_generation(sweep: Sweep, space: Space, size: int) -> list[Member]:
    """Values come from the grid where it has them, and at random otherwise."""
    generator = random.Random(sweep.base.get("seed", 0))
    starts = Grid(sweep.grid).samples
    for name, given in sweep.grid.items():
        if name not in space or not all(value in space[name] for value in given):
            raise SettingsError(f"--grid: gives a population's first values of {name}, which must lie in its --search")
    drawn = [{name: _sampled(values, generator) for name, values in space.items()} for _ in range(size)]
    return [Member(number, choices | starts[number % len(starts)]) for number, choices in enumerate(drawn)]


@dataclass(frozen=True)
class Population:
    """Trains `size` members for a number of generations, in the folder `out`."""

    sweep: Sweep
    out: Path
    size: int
    generations: int

    def folder(self, generation: int, member: int | None = None) -> Path:
        folder = self.out / f"generation-{generation:03}"
        if member is None:
            return folder
        return folder / f"member-{member:03}"

    @cached_property
    def _base(self) -> Experiment:
        return Experiment(**self.sweep.base)

    def _steps(self, generation: int, member: int) -> int:
        return int(read_metrics(self.folder(generation, member))[-1]["steps"])

    def _train(self, run: Callable[..., None], generation: int, member: Member) -> Member:
        settings = self.sweep.settings(member.choices, member.number)
        parent = None
        until = max(self._base.steps * (generation + 1) // self.generations, 1)
        if member.parent is None and self._base.dataset and self._base.dataset.seed is None:
            # Members are compared on the same episodes, which none of them has learned from.
            if isinstance(settings["dataset"], dict):
                group = settings["dataset"]
            else:
                group = {"path": settings["dataset"]}
            settings["dataset"] = group | {"seed": self._base.seed}
        if member.parent is not None:
            # The parent's last rollout may have passed this generation's end already.
            until = max(until, self._steps(generation - 1, member.parent) + 1)
            # The parent's config cannot name every callable, such as a lambda, so that is passed again.
            kept = ["seed", "env", "env_args"] if callable(settings.get("env")) else ["seed"]
            settings = {name: settings[name] for name in kept if name in settings}
            parent = self.folder(generation - 1, member.parent)
            for name, value in member.choices.items():
                settings = with_word(settings, name, value)
        run = partial(run, parent=parent, until=until)
        try:
            score, excess = score_of(run, settings, self.folder(generation, member.number), self.sweep.episodes)
        except ReinforgeError as error:
            logger.warning(f"Member {member.number} failed in generation {generation}: {error}")
            return member
        return replace(member, score=score, excess=excess, steps=self._steps(generation, member.number))

    def _scored(self, pool: Executor, run: Callable[..., None], generation: int, members: list[Member]) -> list[Member]:
        """A generation's file is written once all its runs have ended, and a resumed sweep then goes by it."""
        file = self.folder(generation) / "members.yaml"
        if file.exists():
            return [Member(**stored) for stored in read_settings(file)["members"]]
        members = list(pool.map(partial(self._train, run, generation), members))
        best = ranked(members)[0]
        if best.score is None:
            raise ReinforgeError(f"every member failed in generation {generation}.")
        replace_text(file, yaml_text({"members": list(map(asdict, members))}))
        logger.info(f"Generation {generation}: member {best.number} leads with {best.score:.4g}.")
        return members

    def train(self, jobs: int, ray: str | None) -> list[list[Member]]:
        """Returns the members of each generation."""
        sweep = self.sweep
        refuse_above("--population and --generations", self.size * self.generations, SWEEP_RUNS, " runs")
        if not sweep.search or {"steps", "seed"} & sweep.search.keys():
            raise SettingsError("--population: needs --search, with settings other than steps and seed")
        space = read_space(sweep.search, sweep.takes_fractions)
        samples = corners(space)
        check_samples(sweep, samples, ray is not None)
        first = Experiment(**sweep.settings(samples[0], 0))
        for choices in samples:
            refuse_unforkable(first, Experiment(**sweep.settings(choices, 0)))
        members = _first_generation(sweep, space, self.size)
        history = []
        claim = vars(sweep) | {"population": self.size, "generations": self.generations}
        with opened(claim, self.out, jobs, ray) as (pool, run):
            for generation in range(self.generations):
                members = self._scored(pool, run, generation, members)
                history.append(members)
                self._delete_checkpoints(history)
                if max(member.steps for member in members) >= self._base.steps:
                    break
                seed = json.dumps([sweep.base.get("seed", 0), generation])
                members = next_generation(members, space, random.Random(seed))
        return history

    def _delete_checkpoints(self, history: Sequence[Sequence[Member]]) -> None:
        """Keeps those of the newest generation, which the next goes on from, and those of the best member so far."""
        winner = self.winner(history)
        for generation in range(len(history) - 1):
            for checkpoints in self.folder(generation).glob("member-*/checkpoints"):
                if checkpoints.parent != winner:
                    shutil.rmtree(checkpoints)

    def winner(self, history: Sequence[Sequence[Member]]) -> Path:
        generation, member = _best(history)
        return self.folder(generation, member.number)

    def as_trial(self, history: Sequence[Sequence[Member]]) -> Trial:
        """Returns the winner, with the values that it trained with last."""
        _, member = _best(history)
        assert member.score is not None
        return Trial(self.winner(history), member.choices, [member.score], excesses=[member.excess])

    def descent(self, history: Sequence[Sequence[Member]]) -> list[str]:
        """Describes the winner's ancestors from the first on, with the settings that each trained with."""
        lines: list[str] = []
        last, member = _best(history)
        for generation in reversed(range(last + 1)):
            steps = f"to step {member.steps:,}"
            lines.insert(0, f"{member.score:>10.4g}  member-{member.number:03}  {steps}  {in_words(member.choices)}")
            if member.parent is not None:
                member = history[generation - 1][member.parent]
        return lines
