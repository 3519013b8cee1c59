"""Lets the pages of named sites call a server. A browser keeps every other page from reading its answers."""

import re
from collections.abc import Sequence

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from reinforge.core.errors import SettingsError


def refuse_bad_origins(origins: Sequence[str]) -> None:
    """Raises unless each is what a browser sends as `Origin`. With `*` or `null`, any site could call the server."""
    for origin in origins:
        if not re.fullmatch(r"https?://([a-z0-9.-]+|\[[0-9a-f:]+\])(:\d+)?", origin):
            raise SettingsError(
                f"--allow-origin: should be a site in lower case and without a path, as in https://example.com or "
                f"http://localhost:3000, but is {origin!r:.80}"
            )


def allow_origins(app: FastAPI, origins: Sequence[str]) -> None:
    """Call it after adding all other middleware, since a browser's first request comes without the token."""
    if origins:
        methods = "GET", "POST", "DELETE"
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=methods, allow_headers=["Authorization"]
        )
