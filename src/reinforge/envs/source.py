"""Turns the `env` setting into envs, and chooses the adapter for them."""

import inspect
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from reinforge.core.errors import EnvError, ReinforgeError, SettingsError
from reinforge.core.limits import Growth
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import Adapter, another_copy, set_attributes
from reinforge.envs.constructor import Constructor
from reinforge.envs.copies import refuse_shared_simulator
from reinforge.envs.gym.envpool import PoolTask, following_seeds
from reinforge.envs.gym.goal_envs import GoalEnvs, KeepsInfos, needs_infos
from reinforge.envs.gym.old_gym import advice_for_env
from reinforge.envs.gym.single import SingleEnvs
from reinforge.envs.gym.vector import VectorEnvs, set_vector_attributes
from reinforge.envs.gym.vector_blocks import VectorEnvsInBlocks
from reinforge.envs.isolation import may_share_state
from reinforge.envs.misleading import refuse_hidden_mask, refuse_misleading_layers, refuse_misplaced_mask
from reinforge.envs.module_state import ModuleState
from reinforge.envs.multi.adapter import MultiAgentEnvs
from reinforge.envs.multi.apis import Game, game_class
from reinforge.envs.multi.tuples import TupleGame, holds_agents
from reinforge.envs.randomness import seed_globals, seed_own_generators
from reinforge.envs.registry import factory_for
from reinforge.envs.seeded import SeededWhole, seed_whole
from reinforge.envs.tensor.kinds import Scenario, is_stateful, is_tensor_env, is_vmas
from reinforge.envs.wrappers import Wrapper
from reinforge.language.envs.adapter import TextEnvs
from reinforge.language.envs.prompts import PROMPTS, Prompts, with_reward_function


@dataclass(frozen=True)
class EnvSource:
    """A description of how to make an env: an id, `module:callable` or a callable, with its keyword arguments."""

    env: str | Callable[..., Any]
    arguments: Mapping[str, Any]
    with_state: bool = False
    """Whether rows also hold the env's global state, for a central critic or a mixer."""
    wrappers: tuple[Wrapper, ...] = ()
    first_index: int = 0
    """The `env_index` that the constructor of env 0 is given."""
    max_steps: int | None = None
    """The step at which episodes are truncated, if any."""
    observer: Callable[[Any], Any] | None = None
    """A function that wraps the adapter's first env, in order to record or examine it."""

    group_size: int = 1
    """If the actions are text, the number of envs in a row that are reset with the same seed."""
    label: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Env attributes that are set before the first reset, so that a replaced worker follows a curriculum at once."""
    in_teams: bool = False
    """Whether an algorithm joins the rows that the agents have in one step."""
    keeps_infos: KeepsInfos = "never"
    """Whether rows hold each step's info, for hindsight replay."""
    stride: int = 0
    """For playing numbered episodes, the number of envs that share them. Episode k then has the seed plus k."""
    modules: ModuleState | None = None
    """The variables of the user's modules, for another process."""

    def portable(self) -> "EnvSource":
        """Returns a copy that works in another process, where this process's registered ids and names are unknown."""
        arguments = with_reward_function(self.arguments) if self.env == PROMPTS else self.arguments
        factory, wrappers = self._factory, tuple(it.portable() for it in self.wrappers)
        modules = self.modules or ModuleState.of([factory, *(wrapper.name for wrapper in wrappers)])
        return replace(self, env=factory, arguments=arguments, label=self._name, wrappers=wrappers, modules=modules)

    @property
    def draws_for_whole_batch(self) -> bool:
        """Whether all envs take their random numbers from one stream, in which each has a fixed place."""
        return is_tensor_env(self._factory) or isinstance(self._factory, Scenario)

    @property
    def _factory(self) -> Callable[..., Any]:
        return factory_for(self.env) if isinstance(self.env, str) else self.env

    @property
    def _name(self) -> str:
        named = inspect.isfunction(self.env) or inspect.isclass(self.env)
        return self.label or (self.env.__name__ if named else str(self.env))  # type: ignore[union-attr]

    def takes(self, argument: str) -> bool:
        return Constructor(self._factory, self._name).takes(argument)

    def make(self, env_index: int = 0) -> Any:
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
            _close(env)
            raise
        return env

    def open(self, num_envs: int, seed: int, first_env: int = 0) -> Adapter:
        """Makes `num_envs` envs and returns an adapter for them. A vector env chooses its own number of envs."""
        sized = isinstance(self._factory, PoolTask | Scenario) and "num_envs" not in self.arguments
        source = replace(self, arguments={**self.arguments, "num_envs": num_envs}) if sized else self
        made = [source._make_seeded(seed, first_env)]
        try:
            refuse_misleading_layers(made[0])
            adapter = self._adapt(made, num_envs, seed, first_env)
            refuse_hidden_mask(made[0], adapter.groups)
            refuse_misplaced_mask(made[0], adapter.groups[0])
        except Exception as error:
            for env in made:
                _close(env)
            if isinstance(error, ReinforgeError):
                raise
            raise EnvError(f"starting {self._name} raised {type(error).__name__}: {error}") from error
        adapter.sets_num_envs &= not sized
        adapter.max_steps = self.max_steps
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

    def _first_seed(self, seed: int, env_index: int) -> int:
        return seed + env_index if self.stride else derive_seed(seed, env_index)

    def _adapt(self, made: list[Any], num_envs: int, seed: int, first_env: int) -> Adapter:
        """Makes the remaining envs and chooses their adapter.

        `made` starts with the first env. The others are appended to it, so that the caller can close them on failure.
        """
        first, first_seed = made[0], self._first_seed(seed, first_env)
        if is_vmas(first):
            from reinforge.envs.tensor.vmas import VmasEnvs

            self._prepare(made, lambda env, attributes: set_attributes(env.scenario, attributes))
            return VmasEnvs(first, first_seed, first_env, self.with_state, self.max_steps)
        is_batch = isinstance(first, VectorEnv) or is_tensor_env(first) or is_stateful(first)
        game = None if is_batch else self._game_class(first, first_seed)
        if self.with_state and game is None:
            raise SettingsError(
                f"algorithm: a central critic or a mixer needs several agents, but {self._name} has one. "
                "For inputs that only its critic sees, there is network.critic_keys."
            )
        if is_tensor_env(first):
            from reinforge.envs.tensor.adapter import TensorEnvs

            self._prepare(made, set_attributes)
            return TensorEnvs(first, num_envs, first_seed, first_env, self.max_steps)
        if is_stateful(first):
            from reinforge.envs.tensor.stateful import StatefulEnvs

            if self.max_steps:
                raise SettingsError(f"max_steps: {self._name} resets its envs itself. Set its own time limit instead.")
            self._prepare(made, set_attributes)
            return StatefulEnvs(first, first_seed, first_env)
        if taken_apart := type(first) is SyncVectorEnv:
            # Stepping the inner envs directly lets them resume exactly, and keeps a reused array from overwriting a
            # final observation.
            made[:] = first.envs
        elif isinstance(first, VectorEnv):
            # This comes before the observer is attached, since seeding replaces an EnvPool and the observer would be
            # left with the old one.
            made[0] = following_seeds(first)
            self._prepare(made, set_vector_attributes)
            if self.stride or self.max_steps:
                return VectorEnvsInBlocks(made[0], first_seed, first_env, self.max_steps)
            return VectorEnvs(made[0], first_seed, first_env)
        else:
            growth = Growth("num_envs", "envs", num_envs)
            for env_index in range(first_env + 1, first_env + num_envs):
                growth.note(len(made))
                try:
                    made.append(self._make_seeded(seed, env_index))
                except EnvError as error:
                    raise another_copy(error) from error.__cause__
        if len({id(getattr(env, "unwrapped", env)) for env in made}) < len(made):
            raise SettingsError(
                f"env: {self._name} returns the same env each time. It should make a new one. "
                "If there can be only one, set num_envs=1."
            )
        self._prepare(made, set_attributes)
        if game is None and isinstance(first.action_space, gym.spaces.Text):
            return TextEnvs(self._limited(made), seed, first_env, self.group_size, self.stride)
        # A vector env that was taken apart shares the numbered episodes among its own number of envs.
        source = replace(self, stride=len(made)) if taken_apart and self.stride else self
        adapter = source._tried_side_by_side(made, game, seed, first_env)
        adapter.sets_num_envs = taken_apart
        return adapter

    def _tried_side_by_side(self, envs: list[Any], game: type[Game] | None, seed: int, first_env: int) -> Adapter:
        """Returns the adapter for these envs, unless they disturb each other."""
        seeds = [self._first_seed(seed, first_env + env_index) for env_index in range(len(envs))]
        adapter = self._one_by_one(envs, game, seeds, first_env)
        may_share = may_share_state(envs[0], envs[1] if len(envs) > 1 else None)
        if may_share and len(envs) > 1:
            plain = replace(self, stride=0)
            refuse_shared_simulator(lambda env, seed: plain._one_by_one([env], game, [seed], 0), envs[:2])
            adapter = self._one_by_one(envs, game, seeds, first_env)
        adapter.may_share_state = may_share
        return adapter

    def _limited(self, envs: list[Any]) -> list[Any]:
        # Prompts end after one step, and a wrapper would keep their rewards from being computed together.
        if not self.max_steps or type(envs[0]) is Prompts:
            return envs
        return [gym.wrappers.TimeLimit(env, self.max_steps) for env in envs]

    def _one_by_one(self, envs: list[Any], game: type[Game] | None, seeds: list[int], first_env: int) -> Adapter:
        """Returns the adapter for envs that are each stepped by a call of their own."""
        stride = self.stride
        if game is not None:
            games = [game(env) for env in envs]
            seeded = [seed_whole(own) for own in games if stride]
            adapter: Adapter = MultiAgentEnvs(
                games, seeds, first_env, self.with_state, self.max_steps, stride, self.in_teams
            )
        elif stride:
            wrapped = [SeededWhole(env) for env in self._limited(envs)]
            seeded = [env.calls for env in wrapped]
            adapter = SingleEnvs(wrapped, seeds, first_env, stride)
        else:
            kind = GoalEnvs if needs_infos(envs[0], self.keeps_infos) else SingleEnvs
            return kind(self._limited(envs), seeds, first_env)
        adapter.first_seeded = next(iter(seeded), None)
        return adapter

    def _game_class(self, env: Any, seed: int) -> type[Game] | None:
        game = game_class(env) or (TupleGame if holds_agents(env, seed) else None)
        if game is None and not isinstance(env, gym.Env):
            problem = f"env: {self._name} gave a {type(env).__name__}, which is not a Gymnasium or PettingZoo env."
            if advice := advice_for_env(env):
                raise SettingsError(f"{problem} {advice}")
            raise SettingsError(f"{problem} Derive it from gymnasium.Env." if hasattr(env, "step") else problem)
        return game

    def _prepare(self, made: list[Any], assign: Callable[[Any, Mapping[str, Any]], None]) -> None:
        for env in made:
            for name, value in self.attributes.items():
                # An attribute that only a reset creates is set later, by `Adapter.configure`.
                with suppress(SettingsError):
                    assign(env, {name: value})
        if self.observer:
            made[0] = self.observer(made[0])


def _close(env: Any) -> None:
    getattr(env, "close", lambda: None)()
