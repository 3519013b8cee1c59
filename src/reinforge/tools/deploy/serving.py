"""Opens a port and runs the policy's HTTP server on it."""

import gc
import signal
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.data.datasets.decision_log import DecisionLog
from reinforge.data.datasets.settings import LOG_SUFFIX
from reinforge.http.listening import UVICORN_SETTINGS, listen
from reinforge.policy import Policy
from reinforge.spaces.leaves import is_text


def _stop_on_signals(server: Any) -> None:
    """Lets the server return, so that its log is closed. Uvicorn would end the process by the signal instead."""

    def stop(*_: Any) -> None:
        server.should_exit = True

    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, stop)


def serve(
    policy: Policy,
    host: str,
    port: int,
    token: str | None,
    explore: bool,
    body_bytes: int,
    episodes: int,
    idle_seconds: float,
    log: Path | None = None,
    version: str = "",
    load: Callable[[], tuple[Policy, str]] | None = None,
    origins: Sequence[str] = (),
) -> None:
    """Prints the server's address, and serves the policy until a signal stops it."""
    need("fastapi", "serve", "serve")
    uvicorn = need("uvicorn", "serve", "serve")
    from reinforge.http.messages import Limits
    from reinforge.http.origins import allow_origins, refuse_bad_origins
    from reinforge.tools.deploy.server import create_app

    if log and log.suffix != LOG_SUFFIX:
        raise SettingsError(f"--log: should end in {LOG_SUFFIX}, by which a dataset is known to be such a log")
    if log and policy.spec.acts_as_team:
        raise SettingsError("--log: a dataset holds the decisions of single agents, but this team acts together")
    if log and is_text(policy.spec.agent.action_space):
        raise SettingsError("--log: a dataset cannot hold actions that are text")
    refuse_bad_origins(origins)
    listener, address = listen(host, port, token, "--host")
    with listener, closing(DecisionLog(log, policy.spec.agent)) if log else nullcontext() as opened:
        limits = Limits(body_bytes, episodes, idle_seconds)
        app = create_app(policy, limits, token or None, explore, opened, version, load)
        allow_origins(app, origins)
        # Otherwise each full garbage collection walks through all of PyTorch, while every request waits.
        gc.freeze()
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", **UVICORN_SETTINGS))
        _stop_on_signals(server)
        print(address, flush=True)
        server.run([listener])
