"""Running a user's functions beside the main thread, so that one that hangs keeps nothing from ending."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cached_property
from typing import Any


class EventLoop:
    """One for a whole run, in its own thread.

    Users' clients are tied to the loop that first used them, and a notebook's main thread already runs one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def start(self, awaitable: Awaitable[Any]) -> Future[Any]:
        """Cancelling the result cancels the task."""
        outcome: Future[Any] = Future()

        async def wait() -> None:
            with suppress(InvalidStateError):
                try:
                    outcome.set_result(await awaitable)
                except BaseException as error:  # left to asyncio, a SystemExit would end the loop, and nobody be told
                    outcome.set_exception(error)

        with self._lock:
            task = asyncio.run_coroutine_threadsafe(wait(), self._loop)
        outcome.add_done_callback(lambda _: outcome.cancelled() and task.cancel())
        return outcome

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        def run_forever() -> None:
            while True:
                with suppress(SystemExit):  # from a task that a user made. Whoever awaits the task gets it too.
                    loop.run_forever()

        loop = asyncio.new_event_loop()
        threading.Thread(target=run_forever, daemon=True).start()
        return loop


def in_a_thread(function: Callable[[], Any]) -> Future[Any]:
    """Not a pool's thread, for which the program would wait as it ends."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    outcome.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return outcome
