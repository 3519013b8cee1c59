"""A player that acts by a model with Stable-Baselines3's `predict`."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.players.one_by_one import OneByOne, Turn
from reinforge.players.seat import PlayerKind, Seat
from reinforge.policy.packing import pack, unpack

_OPTIONS = {"state", "episode_start", "deterministic"}


def _options_of(model: Any) -> set[str]:
    """Returns the names of the keywords that `predict` takes."""
    parameters = inspect.signature(model.predict).parameters
    if any(own.kind is own.VAR_KEYWORD for own in parameters.values()):
        return {*parameters, *_OPTIONS}
    return set(parameters)


class Predictor(OneByOne):
    """Keeps a recurrent model's state for each agent, and gives a maskable one its mask."""

    def __init__(self, model: Any, seat: Seat) -> None:
        super().__init__(seat)
        self._model = model
        self._options = _options_of(model)
        # The model has learned from what its VecNormalize made of the observations.
        self._normalizer = getattr(model, "get_vec_normalize_env", lambda: None)()
        self._states: dict[int, Any] = {}

    def choose(self, turn: Turn) -> Any:
        observation = turn.observation
        if self._normalizer is not None:
            observation = self._normalizer.normalize_obs(observation)
        options = {
            "state": self._states.get(turn.slot) if turn.step else None,
            "episode_start": np.array([turn.step == 0]),
            "deterministic": not self.seat.explore,
            "action_masks": turn.info.get("action_mask"),
        }
        result = self._model.predict(observation, **{name: options[name] for name in self._options & options.keys()})
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"predict should return (action, state), but gave {result!r:.60}")
        action, self._states[turn.slot] = result
        return action

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"states": pack(self._states, set())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._states = unpack(state["states"])


def _is_model(given: Any) -> bool:
    if not hasattr(given, "predict") or hasattr(given, "act") or inspect.isclass(given):
        return False
    return bool(_options_of(given) & _OPTIONS)


PREDICTOR = PlayerKind(_is_model, Predictor)
