"""Says how a new total of steps moves the schedules of a resumed run."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from reinforge.core.parts import Part
from reinforge.core.registry import find
from reinforge.core.schedules import Schedule
from reinforge.core.settings import InvalidSettings, Settings
from reinforge.training.plan.plan import Plan


def _schedules(value: Any, path: str) -> Iterator[tuple[str, Schedule]]:
    """Yields each schedule among the settings, with its dotted name."""
    inner: dict[str, Any] = {}
    if isinstance(value, Schedule):
        yield path, value
    elif isinstance(value, Settings):
        inner = dict(value)
        if not inner.get("prioritized", True):
            inner.pop("importance_exponent", None)
    elif isinstance(value, Part):
        # A part's defaults are those of its constructor, and its settings are still plain data.
        parameters = inspect.signature(find(value.kind, value.name)).parameters
        inner = {name: parameter.default for name, parameter in parameters.items()}
        inner |= value.settings
    elif isinstance(value, Mapping) and "start" in value:
        with suppress(InvalidSettings):
            yield path, Schedule(**value)
    for name, setting in inner.items():
        yield from _schedules(setting, f"{path}.{name}")


def moved_schedules(plan: Plan, steps: int, old_total: int) -> Iterator[str]:
    """Yields a sentence for each schedule whose value after `steps` differs between the old total and the new."""
    total = plan.asked.steps
    for policy, algorithm in plan.algorithms.items():
        prefix = "algorithm"
        if len(plan.algorithms) > 1:
            prefix = f"{policy}/algorithm"
        for name, schedule in _schedules(algorithm, prefix):
            before = schedule.at(steps / old_total)
            after = schedule.at(steps / total)
            if before != after:
                yield (
                    f"{name} {'rises' if after > before else 'falls'} from {before:.4g} to {after:.4g}, "
                    f"as its schedule now spans {total:,} steps instead of {old_total:,}."
                )
