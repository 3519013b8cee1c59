"""The table of all that can act for an agent."""

from typing import Any

from reinforge.collect import Player
from reinforge.core.errors import SettingsError
from reinforge.core.registry import import_path
from reinforge.players.seat import PlayerKind, Seat

# The path of each `PlayerKind`. The first that recognises a thing makes its player, so any callable comes last.
KINDS = (
    "reinforge.players.policies:NETWORK_POLICY",
    "reinforge.language.player:LANGUAGE_POLICY",
    "reinforge.players.uniform:RANDOM_PLAY",
    "reinforge.players.searchers:SEARCHER",
    "reinforge.players.predictor:PREDICTOR",
    "reinforge.players.scripted:SCRIPT",
    "reinforge.players.controller:CONTROLLER",
)

WHAT_PLAYS = "a function, an object with `act` or `predict`, module:name of one, a run, `random`, `mcts` or `minimax`"


def kind_of(given: Any) -> PlayerKind | None:
    """Returns the first kind that recognises the thing, or None if it cannot act."""
    kinds: list[PlayerKind] = [import_path(path) for path in KINDS]
    return next((kind for kind in kinds if kind.recognises(given)), None)


def player_for(given: Any, seat: Seat) -> Player:
    """Returns the player that acts by a policy, a script, or anything else that a kind recognises."""
    kind = kind_of(given)
    if kind is None:
        raise SettingsError(f"{seat.label} should be {WHAT_PLAYS}, but is {given!r:.80}")
    return kind.build(given, seat)
