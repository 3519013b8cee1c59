"""The `env_args` of `env: external`."""

from collections.abc import Mapping
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from pydantic import Field, PlainValidator

from reinforge.core.settings import Count, Positive, Settings, listed, refuse_unknown, suggestion
from reinforge.spaces.json_form import space_from_json, space_to_json
from reinforge.spaces.leaves import Space

LEAST_EPISODES = 8
"""The default `num_envs` is at least this, since a simulator that vanishes holds its place for a while."""
_REQUIRED = object()
_KEYS: dict[str, dict[str, Any]] = {
    "Box": {"shape": _REQUIRED, "low": -np.inf, "high": np.inf, "dtype": "float32"},
    "Discrete": {"n": _REQUIRED, "start": 0, "dtype": "int64", "shape": []},
    "MultiDiscrete": {"n": _REQUIRED, "start": None, "dtype": "int64", "shape": []},
    "MultiBinary": {"shape": _REQUIRED, "dtype": "int8"},
    "Simplex": {"shape": _REQUIRED, "dtype": "float32"},
    "Text": {"max_length": _REQUIRED, "min_length": 0, "charset": "".join(map(chr, range(32, 127)))},
    "Dict": {"items": _REQUIRED},
    "Tuple": {"items": _REQUIRED},
    "OneOf": {"items": _REQUIRED},
    "Sequence": {"item": _REQUIRED, "stack": False},
    "Graph": {"node": _REQUIRED, "edge": None},
}


def _completed(given: Any) -> dict[str, Any]:
    """Returns a space in its stored form, given one in which defaults may be left out."""
    if not isinstance(given, Mapping) or "type" not in given:
        raise ValueError(f"should be a Gymnasium space or like {{type: Discrete, n: 2}}, but is {given!r:.80}")
    kind = str(given["type"])
    keys = _KEYS.get(kind)
    if keys is None:
        raise ValueError(f"there is no space of type '{kind}'. {suggestion(kind, _KEYS)}")
    refuse_unknown(given, ["type", *keys], kind)
    space = keys | dict(given)
    missing = [key for key, value in space.items() if value is _REQUIRED]
    if missing:
        raise ValueError(f"a {kind} needs `{missing[0]}`")
    if "shape" in space:
        space["shape"] = list(listed(space["shape"]))
    if kind == "Dict":
        space["items"] = [(key, _completed(item)) for key, item in dict(space["items"]).items()]
    elif "items" in space:
        space["items"] = list(map(_completed, space["items"]))
    return space | {key: _completed(space[key]) for key in ("item", "node", "edge") if space.get(key) is not None}


def _read_space(given: Any) -> Space:
    try:
        return space_from_json(_completed(given))
    except (AssertionError, TypeError, OverflowError) as error:
        raise ValueError(f"is no valid space: {error}") from None


def with_spaces_in_json(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments with each Gymnasium space in the form that a run stores."""
    return {name: space_to_json(value) if isinstance(value, gym.Space) else value for name, value in arguments.items()}


class External(Settings):
    """The spaces of the simulators, and the server that they call."""

    observation_space: Annotated[Space, PlainValidator(_read_space)]
    action_space: Annotated[Space, PlainValidator(_read_space)]
    action_mask: bool = False
    """Whether each step brings an `action_mask`."""
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    idle_seconds: Positive = 600
    max_body_bytes: Count = 4 * 2**20
