"""The usual kind of policy: a network that is built from its spec, with the user's own modules in it."""

from typing import Self

from torch import Tensor

from reinforge.capture import Noise, watch_builtin_modules
from reinforge.core.registry import import_path
from reinforge.policy.attributes import (
    ATTRIBUTES,
    Attributes,
    Snapshot,
    attributes_of,
    changed_attributes,
    restore_attributes,
    without_attributes,
)
from reinforge.policy.description import describe
from reinforge.policy.fitting import fitted_to
from reinforge.policy.forms import form_for
from reinforge.policy.network import PolicyNetwork
from reinforge.policy.network_stepper import NetworkStepper
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.stepper import Stepper
from reinforge.policy.unsaved import UnsavedState
from reinforge.spaces import AgentSpec


class NetworkPolicy(PolicyNetwork):
    """Any policy but a language model: connectors, a body and a head. Your own parts and algorithms get one."""

    def __init__(self, spec: PolicySpec, trust_code: bool = True) -> None:
        super().__init__(spec, trust_code)
        self._initial_attributes = attributes_of(self)
        self._unsaved = UnsavedState(self)

    def refuse_unsaved_state(self) -> None:
        self._unsaved.refuse_if_changed(self)

    @property
    def saved_parameters(self) -> list[Tensor]:
        return list(self.parameters())

    def snapshot(self) -> Snapshot:
        """Returns the `state_dict`, with the Python attributes that are no longer as the constructors left them."""
        changed = changed_attributes(self, self._initial_attributes)
        snapshot = dict(self.state_dict())
        if changed:
            snapshot[ATTRIBUTES] = changed
        return snapshot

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

    def fitted_to(self, env: AgentSpec) -> Self:
        return fitted_to(env, self)

    def describe(self, name: str) -> list[str]:
        return describe(name, self)

    def stepper(self, explore: bool, noise: Noise, batch: int | None = None, values: bool = True) -> Stepper:
        return NetworkStepper(self, form_for(self.spec, batch), explore, noise, values)

    def searching_stepper(self, simulations: int, temperature: float, noise: Noise) -> Stepper:
        # Search needs envs, of which this package knows nothing.
        stepper: Stepper = import_path("reinforge.search.stepper:SearchStepper")(self, simulations, temperature, noise)
        return stepper
