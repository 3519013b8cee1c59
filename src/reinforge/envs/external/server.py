"""The HTTP server that simulators call, which runs in a thread beside the trainer."""

import asyncio
import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import uvicorn
from fastapi import FastAPI

from reinforge.core.errors import EnvError
from reinforge.envs.external.arrival import Arrival
from reinforge.envs.external.episodes import Episodes
from reinforge.envs.external.settings import External
from reinforge.http.app import Limits, guarded_app
from reinforge.http.listening import UVICORN_SETTINGS, listen
from reinforge.http.messages import Answer, Opened, Step, describe, plain
from reinforge.spaces import AgentSpec, ObservationReader


def _create_app(episodes: Episodes, agent: AgentSpec, limits: Limits, token: str | None) -> FastAPI:
    app = guarded_app("Reinforge trainer", token, limits)

    @app.get("/policy")
    async def describe_policy() -> dict[str, Any]:
        """Returns the spaces, the fields that a step must have, and the server's limits."""
        return describe(agent, limits, needs_episode=True, needs_reward=True)

    @app.post("/episodes", status_code=201)
    async def open_episode() -> Opened:
        return Opened(episode=episodes.open())

    @app.delete("/episodes/{episode}", status_code=204)
    async def close_episode(episode: str) -> None:
        """Abandons an episode. Its last action has no outcome, and is not learned from."""
        episodes.close(episode)

    @app.post("/act", response_model_exclude_unset=True)
    async def act(step: Step) -> Answer:
        return (await episodes.act([step]))[0]

    @app.post("/act/batch", response_model_exclude_unset=True)
    async def act_on_batch(steps: list[Step]) -> list[Answer]:
        """Acts on one step from each of several episodes. If any step is refused, no episode advances."""
        return await episodes.act(steps)

    @app.get("/health")
    async def health() -> dict[str, int]:
        return {"episodes": episodes.count()}

    return app


class Server:
    def __init__(self, settings: External, agent: AgentSpec, most_episodes: int) -> None:
        token = os.environ.get("REINFORGE_TOKEN") or None
        limits = Limits(settings.max_body_bytes, most_episodes, settings.idle_seconds)
        self.arrivals = SimpleQueue[list[Arrival]]()
        self._episodes = Episodes(ObservationReader(agent), limits, self.arrivals.put)
        app = _create_app(self._episodes, agent, limits, token)
        # Without `log_config=None`, uvicorn would set up the logging of the whole program.
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, **UVICORN_SETTINGS)
        self._listener, self.address = listen(settings.host, settings.port, token, "env_args.host")
        self._uvicorn, self._loop = uvicorn.Server(config), asyncio.new_event_loop()
        serving = self._uvicorn.serve([self._listener])
        self.thread = threading.Thread(target=self._loop.run_until_complete, args=[serving], daemon=True)
        self.thread.start()

    def answer(self, slots: Sequence[int], actions: Sequence[Any]) -> None:
        try:
            in_json = plain(actions)
        except ValueError:
            raise EnvError("a simulator's observation is so large that the action is not finite.") from None
        self._loop.call_soon_threadsafe(self._episodes.answer, slots, in_json)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._episodes.end)
        self._uvicorn.should_exit = True
        self.thread.join()
        self._loop.close()
        self._listener.close()
