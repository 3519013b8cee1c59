"""The adapter for simulators that call the trainer. Each open episode takes the place of one env."""

import logging
from collections.abc import Mapping, Sequence
from itertools import count
from queue import Empty
from typing import Any

import numpy as np

from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.extras import need
from reinforge.envs.adapter import Adapter, NewAgent, RolloutProgress, Rows, StepResult
from reinforge.envs.episodes import EpisodeLedger
from reinforge.envs.errors import Interrupted
from reinforge.envs.external.arrival import Arrival
from reinforge.envs.external.settings import External
from reinforge.envs.info import ONLY_AGENT, EnvInfo
from reinforge.envs.stepping import STEPPING
from reinforge.spaces import ActionWriter, AgentSpec, ObservationReader
from reinforge.spaces.leaves import Array, concatenate

logger = logging.getLogger("reinforge")

_POLLS_A_SECOND = 10
_SECONDS_BEFORE_WARNING = 60


def _rows(arrivals: Sequence[Arrival]) -> Rows:
    slots = np.array([arrival.slot for arrival in arrivals])
    return Rows(slots, concatenate([arrival.row for arrival in arrivals]))


class ExternalEnvs(Adapter):
    """An adapter for simulators. A step answers those that wait, and returns as soon as any has called again."""

    def __init__(self, settings: External, num_envs: int) -> None:
        for module in ("fastapi", "uvicorn"):
            need(module, "serve", "env: external")
        from reinforge.envs.external.server import Server

        spaces = settings.observation_space, settings.action_space
        agent = AgentSpec.discover(*spaces, in_info=settings.action_mask, has_method=False)
        self.readers = [ObservationReader(agent)]
        self.info = EnvInfo(num_envs, [agent], steps_itself=True, has_own_starts=True)
        self._writer = ActionWriter(agent)
        self._ready: list[int] = []
        self._ledgers: dict[int, EpisodeLedger] = {}
        """The ledger of each episode in progress, by slot."""
        self._server = Server(settings, agent, num_envs)
        logger.info(f"Waiting for simulators at {self._server.address}")

    def start(self) -> StepResult:
        return StepResult([None])

    def left_in_rollout(self, length: int, progress: RolloutProgress) -> int:
        # A rollout has as many steps as if all envs took part, however they are spread over the simulators.
        return length - progress.steps // self.num_envs

    def _wait(self) -> list[Arrival]:
        """Blocks until a simulator has sent a step, and returns all steps that have arrived."""
        queue = self._server.arrivals
        for polls in count(1):
            if STEPPING.is_interrupted:
                break
            try:
                arrivals = list(queue.get(timeout=1 / _POLLS_A_SECOND))
            except Empty:
                if not self._server.thread.is_alive():
                    raise EnvError("the server for the simulators has stopped.") from None
                if polls == _POLLS_A_SECOND * _SECONDS_BEFORE_WARNING:
                    logger.warning(f"No simulator has sent a step to {self._server.address} for a minute.")
            else:
                for _ in range(queue.qsize()):
                    arrivals += queue.get()
                return arrivals
        raise Interrupted("training was interrupted.")

    def step(self, actions: Sequence[Sequence[Array]]) -> StepResult:
        if self._ready:
            self._server.answer(self._ready, self._writer.split(actions[0]))
        arrivals = self._wait()
        episodes = []
        joined = []
        lost = []
        for slot, step, row, ends, _ in arrivals:
            if step == 0:
                if slot in self._ledgers:
                    lost.append(slot)
                joined.append(NewAgent(slot, slot, ONLY_AGENT, 0))
                self._ledgers[slot] = EpisodeLedger()
            else:
                self._ledgers[slot].add(float(row["reward"][0]), None)
            if ends:
                episodes.append(self._ledgers.pop(slot).episode(slot, {}))
        ready = [arrival for arrival in arrivals if not arrival.ends]
        ended = [arrival for arrival in arrivals if arrival.ends]
        finished = []
        if ended:
            final = _rows(ended)
            final.columns["terminated"] = np.array([arrival.terminated for arrival in ended])
            finished.append((0, final))
        self._ready = [arrival.slot for arrival in ready]
        steps = sum(arrival.step > 0 for arrival in arrivals)
        return StepResult([_rows(ready) if ready else None], steps, finished, episodes, joined, lost)

    def _configure(self, attributes: Mapping[str, Any]) -> None:
        raise SettingsError("set_env: the trainer cannot reach into external simulators")

    def state_dict(self) -> dict[str, Any]:
        return {"lasting": self.lasting_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> StepResult:
        return StepResult([None], lost=range(self.num_envs))

    def close(self) -> None:
        self._server.close()
