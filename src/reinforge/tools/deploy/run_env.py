"""Finds the env that a run trained on, and the wrappers around it, which an exported policy does not contain."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reinforge.core.errors import ReinforgeError
from reinforge.core.parts import read_named
from reinforge.envs import EnvSource
from reinforge.envs.layers import layers_of
from reinforge.envs.wrappers import Wrapper
from reinforge.storage.folder import RunFolder

logger = logging.getLogger("reinforge")

# Libraries add these to most envs, and they change no observation and no legal action.
_ROUTINE = ("gymnasium.wrappers.common", "gymnasium.wrappers.rendering", "pettingzoo.")


def _as_text(stored: Any) -> str:
    name, arguments = read_named(stored)
    if not arguments:
        return str(name)
    listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    return f"{name}({listed})"


def _built_in_wrappers(source: EnvSource) -> list[str]:
    """Returns the wrappers that the env's own constructor applies, as that of an Atari game does."""
    try:
        env = replace(source, wrappers=()).make()
    except (ReinforgeError, ValueError) as error:
        logger.debug(f"No env to look for wrappers in: {error}")
        return []
    kinds = [type(layer) for layer in layers_of(env)[:-1]]
    # An env need not have `close`, or survive it before its first reset.
    with suppress(Exception):
        env.close()
    return [kind.__name__ for kind in reversed(kinds) if not kind.__module__.startswith(_ROUTINE)]


@dataclass(frozen=True)
class RunEnv:
    """What a run's settings say of its env."""

    source: EnvSource | None = None
    """It is None if the run has no env, or none that may be made."""
    needs_trust: bool = False
    named_wrappers: Sequence[str] = ()
    """The `wrappers` setting, as text."""

    @classmethod
    def of(cls, path: Path, trust_code: bool) -> "RunEnv":
        """Reads the settings of a run's folder, or of the run that holds a checkpoint's folder."""
        named: list[str] = []
        try:
            folder = RunFolder.open(RunFolder.holding(path).path)
            named = [_as_text(stored) for stored in folder.read_config().get("wrappers", ())]
            config = folder.read_experiment()
            wrappers = tuple(map(Wrapper.read, config.get("wrappers", ())))
        except (ReinforgeError, ValueError) as error:
            logger.debug(f"No env to check on: {error}")
            return cls(named_wrappers=named)
        if not config["env"]:
            return cls()
        names = [config["env"], *(wrapper.name for wrapper in wrappers)]
        if not trust_code and any(":" in str(name) for name in names):
            return cls(needs_trust=True, named_wrappers=named)
        return cls(EnvSource(config["env"], config["env_args"], wrappers=wrappers), named_wrappers=named)

    def wrappers(self) -> list[str]:
        """Returns the env's wrappers, innermost first. Those of its constructor are known only if it can be made."""
        if self.source is None:
            return list(self.named_wrappers)
        return [*_built_in_wrappers(self.source), *self.named_wrappers]
