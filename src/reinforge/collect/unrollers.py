"""The two fast paths, which take many steps of single-agent envs with one policy, and give the same rollouts."""

from typing import Protocol

from reinforge.capture import Engine
from reinforge.collect.policy_player import PolicyPlayer
from reinforge.collect.router import PolicyRouter
from reinforge.collect.tensor_unroller import TensorUnroller
from reinforge.envs import Adapter
from reinforge.envs.tensor.batch import TensorBatch
from reinforge.envs.unroll import Unrolled, UnrollingAdapter
from reinforge.spaces.leaves import Arrays


class Unroller(Protocol):
    """Acts and steps the envs many times, without the runner in between."""

    player: PolicyPlayer

    @property
    def engine(self) -> str: ...

    def unroll(self, ready: Arrays, state: Arrays, most: int) -> Unrolled | None:
        """Takes up to `most` steps from the rows that wait and the player's `own_inputs`, all as [envs, ...].

        It returns None if the runner should take one ordinary step instead.
        """


class TapeUnroller:
    """Lends the policy's tape to the adapter. One with workers sends each a copy, so they need no message a step."""

    def __init__(self, env: UnrollingAdapter, player: PolicyPlayer) -> None:
        self._env = env
        self.player = player

    @property
    def engine(self) -> str:
        return self.player.engine

    def unroll(self, ready: Arrays, state: Arrays, most: int) -> Unrolled | None:
        capture = self.player.capture_for(ready | state)
        if not capture:
            return None
        steps = self._env.steps_to_unroll(capture.tape, min(most, capture.unchecked))
        if not steps:
            return None
        with self.player.replaying(capture, steps) as tape:
            return Unrolled(steps, *self._env.unroll(tape, self.player.wiring, state, steps))


def _only_player(router: PolicyRouter) -> PolicyPlayer | None:
    player, *others = router.players.values()
    return player if isinstance(player, PolicyPlayer) and not others else None


def tape_unroller_for(env: Adapter, router: PolicyRouter) -> TapeUnroller | None:
    """Returns the fast path that leaves the env's own steps as they are, if these envs and players have it."""
    player = _only_player(router)
    if player is None or env.info.unrolls_on != "tape":
        return None
    assert isinstance(env, UnrollingAdapter)
    return TapeUnroller(env, player)


def unroller_for(env: Adapter, router: PolicyRouter, engine: Engine) -> Unroller | None:
    """Returns the fast path for these envs and players, if there is one."""
    player = _only_player(router)
    if player is not None and env.info.unrolls_on == "tensors":
        assert isinstance(env, TensorBatch)
        return TensorUnroller(env, player, engine)
    return tape_unroller_for(env, router)
