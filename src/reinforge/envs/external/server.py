"""The HTTP server that simulators call, which runs in a thread beside the trainer."""

import asyncio
import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import uvicorn

from reinforge.core.errors import EnvError
from reinforge.envs.external.arrival import Arrival
from reinforge.envs.external.service import TrainerService
from reinforge.envs.external.settings import External
from reinforge.http.app import episode_app
from reinforge.http.listening import UVICORN_SETTINGS, listen
from reinforge.http.messages import Limits, plain
from reinforge.spaces import AgentSpec, ObservationReader


class Server:
    """Listens from the moment it is made. The simulators' checked steps come out of the queue `arrivals`."""

    def __init__(self, settings: External, agent: AgentSpec, most_episodes: int) -> None:
        token = os.environ.get("REINFORGE_TOKEN") or None
        limits = Limits(settings.max_body_bytes, most_episodes, settings.idle_seconds)
        self.arrivals = SimpleQueue[list[Arrival]]()
        self._service = TrainerService(ObservationReader(agent), limits, self.arrivals.put)
        app = episode_app("Reinforge trainer", self._service, token, limits)
        # Without `log_config=None`, uvicorn would set up the logging of the whole program.
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, **UVICORN_SETTINGS)
        self._listener, self.address = listen(settings.host, settings.port, token, "env_args.host")
        self._uvicorn = uvicorn.Server(config)
        self._loop = asyncio.new_event_loop()
        serving = self._uvicorn.serve([self._listener])
        self.thread = threading.Thread(target=self._loop.run_until_complete, args=[serving], daemon=True)
        self.thread.start()

    def answer(self, slots: Sequence[int], actions: Sequence[Any]) -> None:
        """Sends an action to the simulator that waits in each of these slots."""
        try:
            in_json = plain(actions)
        except ValueError:
            raise EnvError("a simulator's observation is so large that the action is not finite.") from None
        self._loop.call_soon_threadsafe(self._service.answer, slots, in_json)

    def close(self) -> None:
        """Tells the waiting simulators that training has ended, and stops the thread."""
        self._loop.call_soon_threadsafe(self._service.end)
        self._uvicorn.should_exit = True
        self.thread.join()
        self._loop.close()
        self._listener.close()
