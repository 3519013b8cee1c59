"""The kinds of env with several agents that are each stepped by a call of their own."""

from collections.abc import Sequence
from typing import Any

from reinforge.envs.adapter import Adapter
from reinforge.envs.multi.adapter import MultiAgentEnvs
from reinforge.envs.multi.apis import Game, game_class
from reinforge.envs.multi.tuples import TupleGame, holds_agents
from reinforge.envs.opening import EnvKind, Opening
from reinforge.envs.seeded import seed_whole


def adapt_games(opening: Opening, game: type[Game]) -> Adapter:
    """Returns the adapter for envs whose API this `Game` class reads."""

    def build(opening: Opening, envs: list[Any], seeds: Sequence[int]) -> Adapter:
        options = opening.options
        games = [game(env) for env in envs]
        seeded = []
        if options.stride:
            seeded = [seed_whole(own, keeps_episode=place == 0) for place, own in enumerate(games)]
        adapter = MultiAgentEnvs(games, seeds, opening.first_env, options)
        adapter.first_seeded = next(iter(seeded), None)
        return adapter

    return opening.side_by_side(opening.copies(), build)


def _adapt_known_api(opening: Opening) -> Adapter:
    game = game_class(opening.first)
    assert game is not None
    return adapt_games(opening, game)


GAME = EnvKind(lambda opening: game_class(opening.first) is not None, _adapt_known_api, has_several_agents=True)
TUPLE_GAME = EnvKind(
    lambda opening: holds_agents(opening.first, opening.seed_of(0)),
    lambda opening: adapt_games(opening, TupleGame),
    has_several_agents=True,
)
