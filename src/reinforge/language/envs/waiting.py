"""Runs a user's async code, and gives up on code that hangs."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

_SECONDS_BETWEEN_ALARMS = 0.1


class TimeIsUp(BaseException):
    """It is no `Exception`, so that the code which it interrupts does not catch it."""


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """All calls share one loop, since a client that they keep is bound to it. A notebook takes the main thread's."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="reinforge-async", daemon=True).start()
    return loop


def in_background(awaitable: Awaitable[Any]) -> Future[Any]:
    """Starts async code, which runs beside all other such code."""

    async def run() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # It would end the loop.
            raise RuntimeError(f"it called exit({error.code})") from None

    return asyncio.run_coroutine_threadsafe(run(), _loop())


def result_within(seconds: float, future: Future[Any]) -> Any:
    """Returns the result, or cancels the work and raises `TimeIsUp`."""
    try:
        future.exception(seconds)
    except TimeoutError:
        future.cancel()
        raise TimeIsUp from None
    return future.result()


def _until_alarm(seconds: float, function: Callable[[], Any]) -> Any:
    is_running = True

    def ring(*_: Any) -> None:
        if is_running:
            raise TimeIsUp

    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, _SECONDS_BETWEEN_ALARMS)
    try:
        return function()
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _in_thread(function: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """Returns the function's result, or raises `TimeIsUp`.

    Only a signal stops a computation such as `9**9**9`. Where there is none, the function is left behind in a thread.
    """
    if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
        return _until_alarm(seconds, function)
    return result_within(seconds, _in_thread(function))
