"""From the `env` setting to an adapter."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv
from pettingzoo.env_registry.exceptions import FailedToImport

from reinforge.envs.adapter import Adapter, set_attributes
from reinforge.envs.games import game_class
from reinforge.envs.multi import MultiAgentEnvs
from reinforge.envs.registry import factory_for
from reinforge.envs.single import SingleEnvs
from reinforge.envs.vector import VectorEnvs, set_vector_attributes
from reinforge.errors import EnvError, ReinforgeError, SettingsError
from reinforge.seeding import derive_seed


@dataclass(frozen=True)
class EnvSource:
    """A recipe for envs: an id, `module:callable` or a callable, with its keyword arguments."""

    env: str | Callable[..., Any]
    arguments: Mapping[str, Any]
    with_state: bool = False
    """Whether rows hold the state of the whole world too."""

    label: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Set before the first reset, so that a replacement's first episodes already follow a curriculum."""

    def portable(self) -> "EnvSource":
        """For another process, which lacks whatever this one has registered."""
        return replace(self, env=factory_for(self.env), label=self.env) if isinstance(self.env, str) else self

    def make(self) -> Any:
        factory = factory_for(self.env) if isinstance(self.env, str) else self.env
        try:
            return factory(**self.arguments)
        except ReinforgeError:
            raise
        except (gym.error.DependencyNotInstalled, FailedToImport, ImportError) as error:
            raise SettingsError(f"env: {self._name} needs a package that is missing: {error}") from error
        except Exception as error:
            if isinstance(error, TypeError) and "argument" in str(error):
                raise SettingsError(f"env_args {dict(self.arguments)} do not fit {self._name}: {error}") from error
            raise EnvError(f"making {self._name} raised {type(error).__name__}: {error}") from error

    @property
    def _name(self) -> str:
        named = inspect.isfunction(self.env) or inspect.isclass(self.env)
        return self.label or (self.env.__name__ if named else str(self.env))  # type: ignore[union-attr]

    def _preset(self, envs: list[Any], assign: Callable[[Any, Mapping[str, Any]], None]) -> None:
        for env in envs:
            for name, value in self.attributes.items():
                with suppress(SettingsError):  # One that a reset creates is left to `Adapter.configure`.
                    assign(env, {name: value})

    def open(self, worlds: int, seed: int, first_world: int = 0) -> Adapter:
        """An adapter over that many envs. A vector env brings its own number."""
        made = [self.make()]
        try:
            game = game_class(made[0])
            if self.with_state and game is None:
                raise SettingsError(
                    f"algorithm: a central critic or a mixer needs several agents, but {self._name} has one. "
                    "For inputs that only its critic sees, there is network.critic_keys."
                )
            if taken_apart := type(made[0]) is SyncVectorEnv:
                # Stepped directly, its envs resume exactly, and a reused array cannot spoil a final observation.
                made = list(made[0].envs)
            elif isinstance(made[0], VectorEnv):
                self._preset(made, set_vector_attributes)
                return VectorEnvs(made[0], derive_seed(seed, first_world), first_world)
            elif game or isinstance(made[0], gym.Env):
                made += [self.make() for _ in range(worlds - 1)]
            else:
                found = type(made.pop()).__name__
                raise SettingsError(f"env: {self._name} gave a {found}, which is not a Gymnasium or PettingZoo env")
            if len({id(getattr(env, "unwrapped", env)) for env in made}) < len(made):
                raise SettingsError(f"env: {self._name} returns the same env each time. It should make a new one.")
            self._preset(made, set_attributes)
            seeds = [derive_seed(seed, first_world + world) for world in range(len(made))]
            if game is None:
                singles = SingleEnvs(made, seeds, first_world)
                singles.brings_worlds = taken_apart
                return singles
            return MultiAgentEnvs([game(env) for env in made], seeds, first_world, self.with_state)
        except Exception as error:
            for env in made:
                getattr(env, "close", lambda: None)()
            if isinstance(error, ReinforgeError):
                raise
            raise EnvError(f"starting {self._name} raised {type(error).__name__}: {error}") from error
