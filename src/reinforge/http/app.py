"""The HTTP app with which clients play episodes, against a trained policy or against one in training."""

from collections.abc import Sequence
from typing import Any, Protocol

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer

from reinforge.http.gate import Gate
from reinforge.http.messages import Answer, Limits, Opened, Step, check_batch


class Service(Protocol):
    """What answers the app's requests. Only the event loop calls it. It refuses one by an `HTTPException`."""

    def describe(self) -> dict[str, Any]: ...

    def health(self) -> dict[str, Any]: ...

    def open(self) -> str:
        """Starts an episode, and returns its id."""

    def close(self, episode: str) -> None: ...

    async def act(self, steps: Sequence[Step]) -> list[Answer]:
        """Returns an action for each step. If any step is refused, no episode advances."""


def _guarded_app(title: str, token: str | None, limits: Limits) -> FastAPI:
    # `Gate` checks the token. This dependency only declares it in the OpenAPI document.
    declared = [Depends(HTTPBearer(auto_error=False))] if token else []
    app = FastAPI(title=title, version="1", docs_url=None, redoc_url=None, dependencies=declared)
    app.add_middleware(Gate, token=token, body_bytes=limits.body_bytes)

    @app.exception_handler(RequestValidationError)
    async def _malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        causes = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:5]]
        return JSONResponse({"detail": "; ".join(causes)}, 422)

    return app


def episode_app(title: str, service: Service, token: str | None, limits: Limits) -> FastAPI:
    """Returns the app whose routes call `service`. Without a token, it answers only requests for a loopback host."""
    app = _guarded_app(title, token, limits)

    @app.get("/policy")
    async def describe_policy() -> dict[str, Any]:
        """Returns the spaces, the fields that a step must have, and the server's limits."""
        return service.describe()

    @app.post("/episodes", status_code=201)
    async def open_episode() -> Opened:
        """Starts one agent's episode, with fresh memory."""
        return Opened(episode=service.open())

    @app.delete("/episodes/{episode}", status_code=204)
    async def close_episode(episode: str) -> None:
        """Abandons an episode. Its last action has no outcome."""
        service.close(episode)

    @app.post("/act", response_model_exclude_unset=True)
    async def act(step: Step) -> Answer:
        (answer,) = await service.act([step])
        return answer

    @app.post("/act/batch", response_model_exclude_unset=True)
    async def act_on_batch(steps: list[Step]) -> list[Answer]:
        """Acts on one step from each of several episodes. If any step is refused, no episode advances."""
        check_batch(steps)
        return await service.act(steps)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return service.health()

    return app
