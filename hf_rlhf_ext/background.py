"""Running a user's functions so that one that hangs keeps nothing from ending."""

import asyncio
import signal
import threading
import types
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any


class EventLoop:
    """One for a whole run, in its own thread.

    Users' clients are tied to the loop that first used them, and a notebook's main thread already runs one.
    """

    def __init__(self) -> None:
        self._lock, self.running = threading.Lock(), ""

    @contextmanager
    def busy_with(self, name: str) -> Iterator[None]:
        """Around a stretch of a task between two awaits, so that one that blocks the loop can be named."""
        self.running = name
        try:
            yield
        finally:
            self.running = ""

    def start(self, awaitable: Awaitable[Any]) -> Future[Any]:
        """Cancelling the result cancels the task."""
        outcome: Future[Any] = Future()

        async def settle() -> None:
            with suppress(InvalidStateError):
                try:
                    outcome.set_result(await awaitable)
                except BaseException as error:  # left to asyncio, a SystemExit would end the loop, and nobody be told
                    outcome.set_exception(error)

        with self._lock:
            task = asyncio.run_coroutine_threadsafe(settle(), self._loop)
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


@types.coroutine
def resumed_within(awaitable: Awaitable[Any], context: Callable[[], AbstractContextManager[Any]]) -> Any:
    """`awaitable`, with each stretch between its awaits run in a new `context`."""
    steps = awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    value = None
    while True:
        with context():
            try:
                waiting_for = resume(value)
            except StopIteration as end:
                return end.value
        try:
            resume, value = steps.send, (yield waiting_for)
        except BaseException as error:  # such as its cancelling
            resume, value = steps.throw, error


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


class _TimeIsUp(BaseException):
    """A user's `except Exception` lets it by."""


def on_this_thread(function: Callable[[], Any], timeout: float) -> Future[Any]:
    """Runs `function` to its end or for `timeout` seconds; then the result is left pending, like a hung thread's.

    It is interrupted by a signal that leaves SIGALRM to the user. Where none can be sent, it gets a thread.
    """
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        wait([outcome := in_a_thread(function)], timeout)
        return outcome
    outcome, is_running = Future(), True
    outcome.set_running_or_notify_cancel()

    def interrupt(*_signal: Any) -> None:
        if is_running:
            raise _TimeIsUp

    timer = threading.Timer(
        min(timeout, threading.TIMEOUT_MAX), signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM)
    )
    earlier = signal.signal(signal.SIGVTALRM, interrupt)
    timer.start()
    try:
        with suppress(_TimeIsUp):
            try:
                outcome.set_result(function())
            except (Exception, SystemExit) as error:
                outcome.set_exception(error)
            finally:
                is_running = False
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, earlier)
    return outcome
