"""The policy as users get it: a network that can be saved and can act by itself."""

from typing import Self

from torch import Tensor

from reinforge.capture import watch_builtin_modules
from reinforge.core.errors import InputError
from reinforge.policy.actor import Actor
from reinforge.policy.attributes import (
    ATTRIBUTES,
    Attributes,
    Snapshot,
    attributes_of,
    changed_attributes,
    restore_attributes,
    without_attributes,
)
from reinforge.policy.base import BasePolicy
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.team_actor import TeamActor
from reinforge.policy.unsaved import UnsavedState


class Policy(BasePolicy):
    """A trained policy, with its observation statistics. It is an `nn.Module`, and `actor()` makes it act."""

    def __init__(self, spec: PolicySpec, trust_code: bool = True) -> None:
        super().__init__(spec, trust_code)
        self._initial_attributes, self._unsaved = attributes_of(self), UnsavedState(self)

    def refuse_unsaved_state(self) -> None:
        self._unsaved.refuse_if_changed(self)

    @property
    def saved_parameters(self) -> list[Tensor]:
        return list(self.parameters())

    def snapshot(self) -> Snapshot:
        """Returns the `state_dict`, with the Python attributes that are no longer as the constructors left them."""
        changed = changed_attributes(self, self._initial_attributes)
        return dict(self.state_dict()) | ({ATTRIBUTES: changed} if changed else {})

    def load_snapshot(self, snapshot: Snapshot) -> None:
        self.load_state_dict(without_attributes(snapshot))
        self.load_attributes(snapshot.get(ATTRIBUTES, {}))

    def load_attributes(self, changed: Attributes) -> None:
        if changed:
            watch_builtin_modules()
        restore_attributes(self, self._initial_attributes, changed)

    def for_spec(self, spec: PolicySpec) -> Self:
        other = super().for_spec(spec)
        other.load_attributes(self.snapshot().get(ATTRIBUTES, {}))
        return other

    def actor(self, explore: bool = False, seed: int | None = None, batch: int | None = None) -> Actor:
        """Returns an actor for one agent or a `batch` of them. It takes the best action, or samples with `explore`."""
        if self.team and batch is not None:
            raise InputError("batch does not apply to a team that acts together. Make one actor for each env.")
        return TeamActor(self, explore, seed) if self.team else Actor(self, explore, seed, batch)
