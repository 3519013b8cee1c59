"""What a kind of env is, and what it gets in order to make its adapter."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.machine import Growth
from reinforge.core.seeding import derive_seed
from reinforge.envs.adapter import Adapter
from reinforge.envs.attributes import set_attributes
from reinforge.envs.copies import refuse_shared_simulator
from reinforge.envs.errors import another_copy
from reinforge.envs.info_columns import InfoColumns
from reinforge.envs.isolation import may_share_state

Assign = Callable[[Any, Mapping[str, Any]], None]
"""Sets attributes of an env."""


@dataclass(frozen=True)
class EnvOptions:
    """What a run asks of its envs, whatever their kind."""

    with_state: bool = False
    """Whether rows also hold the env's global state, for a central critic or a mixer."""
    max_steps: int | None = None
    """The step at which episodes are truncated, if any."""
    stride: int = 0
    """For playing numbered episodes, the number of envs that share them. Episode k then has the seed plus k."""
    group_size: int = 1
    """The number of envs in a row that are reset with the same seed."""
    groups: int = 0
    """The number of such groups in training, in all processes together."""
    rounds: int = 1
    """For envs that play in rounds, how many each iteration has."""
    in_teams: bool = False
    """Whether an algorithm joins the rows that the agents have in one step."""
    keeps_infos: Literal["never", "if_read", "always"] = "never"
    """Whether rows hold each step's info, for hindsight replay. `if_read` asks the env's own reward function."""
    info_columns: InfoColumns = InfoColumns()  # noqa: RUF009


@dataclass(frozen=True)
class Opening:
    """A request for an adapter. The first env has been made, and the kind that recognises it asks for the others."""

    name: str
    """The env's name, for messages."""
    made: list[Any]
    """The envs so far, which are closed if opening fails."""
    num_envs: int
    seed: int
    first_env: int
    """The index of the first env, among all those of the run."""
    options: EnvOptions
    make: Callable[[int], Any]
    """Makes the env with this index."""
    attributes: Mapping[str, Any]
    observer: Callable[[Any], Any] | None

    @property
    def first(self) -> Any:
        return self.made[0]

    def seed_of(self, place: int) -> int:
        """Returns the seed for the first reset of the env at this place in the batch."""
        env_index = self.first_env + place
        if self.options.stride:
            return self.seed + env_index
        return derive_seed(self.seed, env_index)

    def with_stride(self, stride: int) -> "Opening":
        """Returns the same request for another number of envs that share numbered episodes."""
        return replace(self, options=replace(self.options, stride=stride))

    def prepared(self, assign: Assign = set_attributes) -> list[Any]:
        """Returns the envs that have been made, after giving them the run's attributes and the first its observer."""
        if len({id(getattr(env, "unwrapped", env)) for env in self.made}) < len(self.made):
            raise SettingsError(
                f"env: {self.name} returns the same env each time. It should make a new one. "
                "If there can be only one, set num_envs=1."
            )
        for env in self.made:
            for name, value in self.attributes.items():
                # An attribute that only a reset creates is set later, by `Adapter.configure`.
                with suppress(SettingsError):
                    assign(env, {name: value})
        if self.observer:
            self.made[0] = self.observer(self.made[0])
        return self.made

    def copies(self) -> list[Any]:
        """Makes the remaining envs, and returns all `num_envs` of them, prepared."""
        growth = Growth("num_envs", "envs", self.num_envs)
        for env_index in range(self.first_env + 1, self.first_env + self.num_envs):
            growth.note(len(self.made))
            try:
                self.made.append(self.make(env_index))
            except EnvError as error:
                raise another_copy(error) from error.__cause__
        return self.prepared()

    def side_by_side(self, envs: list[Any], build: "Callable[[Opening, list[Any], Sequence[int]], Adapter]") -> Adapter:
        """Returns the adapter that `build` makes of envs and their seeds, unless those envs disturb each other."""
        seeds = [self.seed_of(place) for place in range(len(envs))]
        adapter = build(self, envs, seeds)
        may_share = may_share_state(envs[0], envs[1] if len(envs) > 1 else None)
        if may_share and len(envs) > 1:
            alone = replace(self.with_stride(0), first_env=0)
            refuse_shared_simulator(lambda env, seed: build(alone, [env], [seed]), envs[:2])
            adapter = build(self, envs, seeds)
        adapter.info = replace(adapter.info, may_share_state=may_share)
        return adapter


class EnvKind(NamedTuple):
    """One env API. `kinds.py` has the table of them."""

    recognises: Callable[[Opening], bool]
    """Returns whether `opening.first` has this API."""
    adapt: Callable[[Opening], Adapter]
    has_several_agents: bool = False
