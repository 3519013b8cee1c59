"""Self-play's pool of frozen snapshots, and their ratings."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple, Self

from openskill.models import PlackettLuce, PlackettLuceRating
from pydantic import BeforeValidator, model_validator

from reinforge.core.settings import Count, Fraction, Settings, from_switch
from reinforge.multiagent.given_players import NamedPlayers
from reinforge.multiagent.sides import Payoff, Teams
from reinforge.policy import Policy
from reinforge.policy.attributes import frozen_copy

_MODEL = PlackettLuce()
# A snapshot's score is a moving average, in which each game has this weight.
_SCORE_RATE = 0.02
_RECENT_GAMES = 200

Weights = dict[str, dict[str, Any]]
"""Each policy's snapshot, by its name."""


class SelfPlay(Settings):
    """The sides take turns to learn against a frozen snapshot of an earlier version of the policies."""

    pool_size: Count = 8
    """The number of snapshots that are kept. They are spread over the run."""
    snapshot_every: Count | None = None
    """The number of env steps between snapshots. Default: a twentieth of the run."""
    sampling: Literal["latest", "uniform", "prioritized"] = "prioritized"
    """How a game's opponent is picked from the snapshots. `prioritized` prefers those that are hard to beat."""
    mirror: Fraction = 0.5
    """The fraction of games in which the learning policies play all sides."""
    opponents: NamedPlayers = {}
    """Players to train against besides the snapshots: one, a list or a dict of named ones."""
    opponent_share: Fraction = 0.25
    """The fraction of all games that is played against those. `mirror` divides the rest."""
    sides: Teams | None = None
    """Lists of agents that play together. Default: those whose names or payoffs show it."""

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if not self.opponents:
            self.refuse_changed(["opponent_share"], "needs self_play.opponents")
        return self


AnySelfPlay = Annotated[SelfPlay | None, BeforeValidator(from_switch)]


class Result(NamedTuple):
    """The end of one game against a snapshot."""

    snapshot: int
    payoff: Payoff
    """How it went for the learning side."""


def _rate(own: PlackettLuceRating, opponent: PlackettLuceRating, outcome: float) -> PlackettLuceRating:
    """Returns a player's rating after a game in which it had this outcome, from 0 to 1."""
    if outcome in (0, 0.5, 1):
        return _MODEL.rate([[own], [opponent]], ranks=[1 - outcome, outcome])[0][0]
    # A small win moves the rating a part of the way that a full one does.
    full = _rate(own, opponent, round(outcome))
    drawn = _rate(own, opponent, 0.5)
    part = abs(2 * outcome - 1)
    return _MODEL.rating(drawn.mu + part * (full.mu - drawn.mu), drawn.sigma + part * (full.sigma - drawn.sigma))


@dataclass
class PoolEntry:
    weights: Weights
    rating: PlackettLuceRating
    score: float = 0.5
    """The learning side's recent mean outcome against this snapshot."""


class Pool:
    """Holds the snapshots, each under the number of steps at which it was taken."""

    def __init__(self, settings: SelfPlay) -> None:
        self._settings = settings
        self.snapshots: dict[int, PoolEntry] = {}
        self._rating = _MODEL.rating()
        self._recent: list[float] = []
        self._recent_returns: list[float] = []
        self._largest_margin = 0.0

    @property
    def weights(self) -> dict[int, Weights]:
        return {steps: snapshot.weights for steps, snapshot in self.snapshots.items()}

    def keep_up(self, steps: int, total: int, policies: Mapping[str, Policy]) -> None:
        """Takes a snapshot if one is due."""
        every = self._settings.snapshot_every or max(total // 20, 1)
        if not self.snapshots or steps // every > max(self.snapshots) // every:
            self.add(steps, policies)

    def add(self, steps: int, policies: Mapping[str, Policy]) -> None:
        """Takes a snapshot, and drops an older one if the pool is full."""
        weights = {name: frozen_copy(own.snapshot()) for name, own in policies.items()}
        self.snapshots[steps] = PoolEntry(weights, _MODEL.rating(self._rating.mu, self._rating.sigma))
        taken = list(self.snapshots)
        if len(taken) > self._settings.pool_size:
            # Drop the snapshot whose neighbours are closest together, so that the first and the newest stay.
            gaps = {own: after - before for before, own, after in zip(taken, taken[1:], taken[2:], strict=False)}
            del self.snapshots[min(gaps, key=gaps.__getitem__, default=taken[0])]

    def chances(self) -> dict[int, float]:
        """Returns each snapshot's probability of being the opponent. Priorities are (1 - score)^2 (Vinyals et al.
        2019).
        """
        if self._settings.sampling == "latest":
            return {max(self.snapshots): 1.0}
        if self._settings.sampling == "prioritized":
            weights = {steps: (1 - snapshot.score) ** 2 + 0.02 for steps, snapshot in self.snapshots.items()}
        else:
            weights = dict.fromkeys(self.snapshots, 1.0)
        return {steps: weight / sum(weights.values()) for steps, weight in weights.items()}

    def record(self, results: list[Result]) -> dict[str, float | None]:
        """Updates scores and the rating from these games, and returns the self-play metrics."""
        for result in results:
            self._largest_margin = max(self._largest_margin, abs(result.payoff.margin))
        # Only the largest win counts as 1, so that in a game with stakes the scores follow the returns.
        outcomes = [0.5 + 0.5 * result.payoff.margin / (self._largest_margin or 1) for result in results]
        for (steps, _), outcome in zip(results, outcomes, strict=True):
            snapshot = self.snapshots.get(steps)
            if snapshot is not None:
                snapshot.score += _SCORE_RATE * (outcome - snapshot.score)
                # A snapshot never changes, so only the learning side's rating moves.
                self._rating = _rate(self._rating, snapshot.rating, outcome)
        self._recent = [*self._recent, *outcomes][-_RECENT_GAMES:]
        self._recent_returns = [*self._recent_returns, *(result.payoff.earned for result in results)][-_RECENT_GAMES:]
        return {
            "self_play/score": fmean(self._recent) if self._recent else None,
            "self_play/return": fmean(self._recent_returns) if self._recent_returns else None,
            "self_play/rating": self._rating.mu if self._recent else None,
            "self_play/snapshots": len(self.snapshots),
        }

    def state_dict(self) -> dict[str, Any]:
        snapshots = []
        for steps, entry in self.snapshots.items():
            rating = [entry.rating.mu, entry.rating.sigma]
            snapshots.append({"steps": steps, "weights": entry.weights, "rating": rating, "score": entry.score})
        return {
            "snapshots": snapshots,
            "rating": [self._rating.mu, self._rating.sigma],
            "recent": self._recent,
            "recent_returns": self._recent_returns,
            "largest_margin": self._largest_margin,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.snapshots = {}
        for stored in state["snapshots"]:
            rating = _MODEL.rating(*stored["rating"])
            self.snapshots[stored["steps"]] = PoolEntry(stored["weights"], rating, stored["score"])
        self._rating = _MODEL.rating(*state["rating"])
        self._recent = list(state["recent"])
        self._recent_returns = list(state["recent_returns"])
        self._largest_margin = state["largest_margin"]
