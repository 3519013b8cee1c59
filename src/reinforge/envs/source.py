"""Turns the `env` setting into envs, and opens an adapter on them."""

import inspect
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from reinforge.core.errors import EnvError, ReinforgeError, SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import Adapter
from reinforge.envs.constructor import Constructor
from reinforge.envs.kinds import adapter_for
from reinforge.envs.layers import close_env
from reinforge.envs.misleading import refuse_hidden_mask, refuse_misleading_layers, refuse_misplaced_mask
from reinforge.envs.module_state import ModuleState
from reinforge.envs.opening import EnvOptions, Opening
from reinforge.envs.randomness import seed_globals, seed_own_generators
from reinforge.envs.registry import factory_for
from reinforge.envs.tensor.recognising import is_tensor_env
from reinforge.envs.wrappers import Wrapper


@dataclass(frozen=True)
class EnvSource:
    """A description of how to make an env: an id, `module:callable` or a callable, with its keyword arguments."""

    env: str | Callable[..., Any]
    arguments: Mapping[str, Any]
    wrappers: tuple[Wrapper, ...] = ()
    options: EnvOptions = field(default_factory=EnvOptions)
    first_index: int = 0
    """The `env_index` that the constructor of env 0 is given."""
    observer: Callable[[Any], Any] | None = None
    """A function that wraps the adapter's first env, in order to record or examine it."""
    label: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Env attributes that are set before the first reset, so that a replaced worker follows a curriculum at once."""
    modules: ModuleState | None = None
    """The variables of the user's modules, for another process."""

    def with_options(self, **changes: Any) -> "EnvSource":
        """Returns a copy with these fields of its `EnvOptions` changed."""
        return replace(self, options=replace(self.options, **changes))

    def portable(self) -> "EnvSource":
        """Returns a copy that works in another process, where this process's registered ids and names are unknown."""
        factory = self._factory
        arguments = getattr(factory, "portable_arguments", dict)(self.arguments)
        wrappers = tuple(wrapper.portable() for wrapper in self.wrappers)
        modules = self.modules or ModuleState.of([factory, *(wrapper.name for wrapper in wrappers)])
        return replace(self, env=factory, arguments=arguments, label=self._name, wrappers=wrappers, modules=modules)

    @property
    def draws_for_whole_batch(self) -> bool:
        """Whether all envs take their random numbers from one stream, in which each has a fixed place."""
        return is_tensor_env(self._factory) or getattr(self._factory, "draws_for_whole_batch", False)

    @property
    def _factory(self) -> Callable[..., Any]:
        return factory_for(self.env) if isinstance(self.env, str) else self.env

    @property
    def _name(self) -> str:
        if self.label:
            return self.label
        if inspect.isfunction(self.env) or inspect.isclass(self.env):
            return self.env.__name__
        return str(self.env)

    def takes(self, argument: str) -> bool:
        """Returns whether an argument of this name reaches the env's constructor."""
        return Constructor(self._factory, self._name).takes(argument)

    def make(self, env_index: int = 0) -> Any:
        """Makes one env, with its wrappers."""
        if "render_mode" in self.arguments and is_tensor_env(self._factory) and not self.takes("render_mode"):
            raise SettingsError(f"env: {self._name} is a TensorEnv, which draws no pictures")
        if self.modules:
            self.modules.apply_once()
        env = Constructor(self._factory, self._name)(self.arguments, self.first_index + env_index)
        try:
            if self.wrappers and is_tensor_env(env):
                raise SettingsError("wrappers: do not apply to a TensorEnv. Subclass it, or use `connectors`.")
            for wrapper in self.wrappers:
                env = wrapper.apply(env, self.first_index + env_index)
        except ReinforgeError:
            close_env(env)
            raise
        return env

    def open(self, num_envs: int, seed: int, first_env: int = 0) -> Adapter:
        """Makes `num_envs` envs and returns an adapter for them. A vector env chooses its own number of envs."""
        sized = getattr(self._factory, "takes_num_envs", False) and "num_envs" not in self.arguments
        source = self
        if sized:
            source = replace(self, arguments={**self.arguments, "num_envs": num_envs})
        made = [source._make_seeded(seed, first_env)]
        make = partial(self._make_seeded, seed)
        opening = Opening(
            self._name, made, num_envs, seed, first_env, self.options, make, self.attributes, self.observer
        )
        try:
            refuse_misleading_layers(made[0])
            adapter = adapter_for(opening)
            refuse_hidden_mask(made[0], adapter.groups)
            refuse_misplaced_mask(made[0], adapter.groups[0])
        except Exception as error:
            for env in made:
                close_env(env)
            if isinstance(error, ReinforgeError):
                raise
            raise EnvError(f"starting {self._name} raised {type(error).__name__}: {error}") from error
        sets_num_envs = adapter.info.sets_num_envs and not sized
        adapter.info = replace(adapter.info, sets_num_envs=sets_num_envs, max_steps=self.options.max_steps)
        return adapter

    def _make_seeded(self, seed: int, env_index: int) -> Any:
        """Makes an env with the same random numbers in any process. A seed that its constructor sets does not last."""
        afterwards = random.getrandbits(31)
        own_seed = derive_seed(seed, "making", env_index)
        seed_globals(own_seed)
        try:
            env = self.make(env_index)
        finally:
            seed_globals(afterwards)
        seed_own_generators(env, own_seed)
        return env
