"""Checks the token of each request, and limits its size."""

import secrets

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reinforge.http.listening import is_loopback


class Gate:
    """Middleware that rejects unauthorised requests before reading their body, and bodies that grow too large."""

    def __init__(self, app: ASGIApp, token: str | None, body_bytes: int) -> None:
        self._app = app
        self._token = token
        self._body_bytes = body_bytes

    def _refusal(self, request: Request) -> JSONResponse | None:
        if self._token is None:
            # Checking the Host header stops a web page from reaching loopback through DNS rebinding.
            if is_loopback(request.url.hostname):
                return None
            return JSONResponse({"detail": "without a token, the Host must be loopback"}, 403)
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

        if scope["type"] == "http":
            refusal = self._refusal(Request(scope))
            if refusal is not None:
                await refusal(scope, limited, send)
                return
        await self._app(scope, limited, send)
