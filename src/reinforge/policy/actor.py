"""The actor runs a policy for one agent, a batch of them or a team, one step at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reinforge.core.errors import InputError
from reinforge.policy.decision import Decision
from reinforge.policy.stepper import Stepper
from reinforge.spaces.leaves import Array, Arrays


def _chosen_rows(which: Sequence[int] | Sequence[bool] | int | None, rows: int) -> Array:
    """Returns a flag for each of the rows, given their indices or flags. None stands for all."""
    if which is None:
        return np.ones(rows, np.bool_)
    chosen = np.zeros(rows, np.bool_)
    given = np.asarray(which)
    if not given.size:
        return chosen
    try:
        chosen[given] = True
    except IndexError as error:
        raise InputError(f"which should be indices or flags for {rows} agents: {error}.") from None
    if given.dtype.kind in "iu" and chosen.sum() < given.size:
        raise InputError("which repeats an index. If it has a flag for each agent, give them the dtype bool.")
    return chosen


class Actor:
    """Takes the env's observations and returns its actions. It holds the memory of one agent, or of each in a batch."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._state = stepper.initial_state()

    def reset(self, which: Sequence[int] | Sequence[bool] | int | None = None) -> None:
        """Starts a new episode, in which the memory and the previous action are forgotten.

        For a batch, `which` has the indices of the agents to reset, or a flag for each. Default: all.
        """
        chosen = _chosen_rows(which, self._stepper.batch or 1)
        self._state = self._stepper.restarted(self._state, chosen)

    def act(self, observation: Any, reward: Any = None, info: Mapping[str, Any] | None = None, env: Any = None) -> Any:
        """Returns the action for this observation. Pass the last step's reward and info if the policy needs them.

        An actor with `simulations` also needs the `env` that gave the observation, and leaves it as it is.
        """
        stepper = self._stepper if env is None else self._stepper.in_env(env)
        action, self._state = stepper.act(self._state, observation, reward, info)
        return action

    def decide(
        self, observation: Any, reward: Any = None, info: Mapping[str, Any] | None = None, env: Any = None
    ) -> Decision:
        """Takes the place of `act`, and returns the action with its probabilities and values."""
        stepper = self._stepper if env is None else self._stepper.in_env(env)
        observed = stepper.read(self._state, observation, reward, info)
        (stepped,) = stepper.step([observed], explain=True)
        self._state = stepped.state
        assert stepped.decision is not None
        return stepped.decision

    @property
    def state(self) -> Arrays:
        """A copy of all that the actor remembers of the episode. Assign it to continue from there."""
        return {name: np.array(values) for name, values in self._state.items()}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        self._state = self._stepper.checked_state(state)
