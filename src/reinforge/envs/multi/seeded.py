"""Makes a game's episode depend on the seed of its reset alone, whichever generators the env draws from."""

from typing import Any

from reinforge.envs.multi.apis import Game, Turn
from reinforge.envs.randomness import OwnRandomness


def seeded_whole(game: Game) -> Game:
    """Returns the game, which from now on has generators of its own in each episode."""
    reset, step = game.reset, game.step
    randomness: OwnRandomness

    def seeded_reset(seed: int) -> Any:
        nonlocal randomness
        randomness = OwnRandomness(game.env, seed)
        return randomness.call(reset, seed)

    def seeded_step(actions: dict[Any, Any]) -> Turn:
        turn: Turn = randomness.call(step, actions)
        return turn

    vars(game).update(reset=seeded_reset, step=seeded_step)
    return game
