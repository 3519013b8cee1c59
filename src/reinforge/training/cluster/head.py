"""Notices that the cluster's head is gone. Ray's own calls would only wait, and then end the process unsaved."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import ray
from ray.experimental import internal_kv

from reinforge.core.errors import EnvError

_SECONDS_FOR_A_PROBE = 5
# Probes are counted instead of seconds, so that a trainer that was suspended does not blame the head.
_PROBES = 6


class ClusterLost(EnvError):
    """The cluster cannot go on. The trainer's own state is whole, so it saves that as it does when an env fails."""


@dataclass
class _Contact:
    heard: float = -math.inf
    loss: str | None = None


@cache
def _contact(node: str, job: str) -> _Contact:
    """Each connection to Ray has its own."""
    return _Contact()


def _probe(node: str) -> str | None:
    """Returns what is wrong, if anything."""
    client = internal_kv.internal_kv_get_gcs_client()  # type: ignore[no-untyped-call]
    for _ in range(_PROBES):
        with suppress(ray.exceptions.RpcError, ray.exceptions.GetTimeoutError):
            (is_alive,) = client.check_alive([ray.NodeID.from_hex(node)], timeout=_SECONDS_FOR_A_PROBE)
            return None if is_alive else "the cluster's head has given up the trainer's node."
    return f"the cluster's head at {client.address} does not answer."


def require_head(now: bool = False) -> None:
    """Raises if the head is lost. It asks only every few seconds, or with `now` at once."""
    context = ray.get_runtime_context()
    contact = _contact(context.get_node_id(), context.get_job_id())
    if not contact.loss and (now or time.monotonic() - contact.heard > _SECONDS_FOR_A_PROBE):
        contact.loss = _probe(context.get_node_id())
        contact.heard = time.monotonic()
    if contact.loss:
        raise ClusterLost(contact.loss)


@contextmanager
def using_ray() -> Iterator[None]:
    """Goes around calls that need Ray on the trainer's own node, which may have ended with the head."""
    require_head()
    try:
        yield
    except (ray.exceptions.RayError, OSError) as error:
        require_head(now=True)
        raise ClusterLost(f"Ray has failed on the trainer's node ({error}).") from None
