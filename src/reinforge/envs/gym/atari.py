"""Atari games, with the preprocessing of Mnih et al. 2015."""

import re
from typing import Any

import gymnasium as gym

from reinforge.core.extras import need

_MOST_NO_OPS = 30


def is_atari(env: object) -> bool:
    """Returns whether the `env` setting is the id of an Atari game."""
    return isinstance(env, str) and bool(re.fullmatch(r"(ale_py:)?(ALE/\w+(-v\d)?|\w+NoFrameskip-v\d)", env))


def register_games() -> None:
    """Imports ALE, which registers its ids, and silences it. Raises if the `atari` extra is missing."""
    ale = need("ale_py", "atari", "an Atari game")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    need("cv2", "atari", "an Atari game")


def make_atari(env_id: str, frameskip: int = 4, screen_size: int = 84, **arguments: Any) -> gym.Env[Any, Any]:
    """Makes an Atari env that observes four stacked grey frames, whose sides have `screen_size` pixels.

    Each frame is the pixel-wise maximum of the last two screens shown while an action was repeated.
    """
    register_games()
    if arguments.get("obs_type") == "ram":
        return gym.make(env_id, frameskip=frameskip, disable_env_checker=True, **arguments)
    arguments.setdefault("obs_type", "grayscale")
    game = gym.make(env_id, frameskip=1, disable_env_checker=True, **arguments)
    # Backgammon and VideoCheckers have no action that does nothing, so they cannot start with no-ops.
    can_wait = game.unwrapped.get_action_meanings()[0] == "NOOP"  # type: ignore[attr-defined]
    frames = gym.wrappers.AtariPreprocessing(game, _MOST_NO_OPS if can_wait else 0, frameskip, screen_size)
    return gym.wrappers.FrameStackObservation(frames, 4)
