"""Opens a server's port, under the rule that only loopback may go without a token."""

import ipaddress
import socket
from functools import lru_cache
from typing import Any

from reinforge.core.errors import SettingsError

UVICORN_SETTINGS: dict[str, Any] = {"ws": "none", "access_log": False, "proxy_headers": False, "server_header": False}
"""Handling HTTP takes most of a request's time, so what nobody reads is switched off."""


@lru_cache(16)
def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, token: str | None, setting: str) -> tuple[socket.socket, str]:
    """Returns the socket and its URL. `setting` is the name under which the user gave the host."""
    if not token and not is_loopback(host):
        raise SettingsError(f"{setting}: {host} is not loopback, so a token is required. Set REINFORGE_TOKEN.")
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise SettingsError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Each connection inherits this option. Without it, a response waits 40 ms between its header and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    in_url = f"[{host}]" if is_ipv6 else host
    return listener, f"http://{in_url}:{listener.getsockname()[1]}"
