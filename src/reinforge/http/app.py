"""An HTTP app that checks tokens, limits the size of requests, and explains malformed ones."""

import secrets
from dataclasses import dataclass

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reinforge.http.listening import is_loopback


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    episodes: int
    idle_seconds: float


class _Gate:
    """Middleware that rejects unauthorised requests before reading their body, and bodies that grow too large."""

    def __init__(self, app: ASGIApp, token: str | None, body_bytes: int) -> None:
        self._app, self._token, self._body_bytes = app, token, body_bytes

    def _refusal(self, request: Request) -> JSONResponse | None:
        if self._token is None:
            # Checking the Host header stops a web page from reaching loopback through DNS rebinding.
            local = is_loopback(request.url.hostname)
            return None if local else JSONResponse({"detail": "without a token, the Host must be loopback"}, 403)
        if secrets.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {self._token}".encode()):
            return None
        return JSONResponse(
            {"detail": "send the header Authorization: Bearer TOKEN"}, 401, {"WWW-Authenticate": "Bearer"}
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._body_bytes:
                raise HTTPException(413, f"the body is larger than {self._body_bytes:,} bytes")
            return message

        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, limited, send)


def guarded_app(title: str, token: str | None, limits: Limits) -> FastAPI:
    # `_Gate` checks the token. This dependency only declares it in the OpenAPI document.
    declared = [Depends(HTTPBearer(auto_error=False))] if token else []
    app = FastAPI(title=title, version="1", docs_url=None, redoc_url=None, dependencies=declared)
    app.add_middleware(_Gate, token=token, body_bytes=limits.body_bytes)

    @app.exception_handler(RequestValidationError)
    async def _malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        causes = [f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors()[:5]]
        return JSONResponse({"detail": "; ".join(causes)}, 422)

    return app
