"""Running a user's functions so that one that hangs cannot keep the run from saving and ending."""

import asyncio
import signal
import threading
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

Result = TypeVar("Result")


class EventLoop:
    """An asyncio event loop that lasts for a whole run, in a thread of its own.

    It lasts because users' HTTP clients are tied to the loop that first used them. It has a thread because a notebook's
    main thread already runs a loop.
    """

    def __init__(self) -> None:
        self.running = ""
        """The name of the task that is executing at this moment, if that task uses `busy_with`."""
        self._lock = threading.Lock()

    @contextmanager
    def busy_with(self, name: str) -> Iterator[None]:
        """Wrap a task's code between two awaits in this, so that a task that blocks the loop can be named."""
        self.running = name
        try:
            yield
        finally:
            self.running = ""

    def start(self, awaitable: Awaitable[Result]) -> Future[Result]:
        """Schedule `awaitable` on the loop, from any thread. Cancelling the returned future cancels the task."""
        future: Future[Result] = Future()

        async def run() -> None:
            with suppress(InvalidStateError):  # the future was cancelled
                try:
                    future.set_result(await awaitable)
                except BaseException as error:  # asyncio would let a SystemExit end the loop, and tell nobody
                    future.set_exception(error)

        def pass_on_cancellation(_: Future[Result]) -> None:
            if future.cancelled():
                task.cancel()

        with self._lock:  # two threads must not each make a loop
            task = asyncio.run_coroutine_threadsafe(run(), self._loop)
        future.add_done_callback(pass_on_cancellation)
        return future

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """The loop and its thread start on first use."""
        loop = asyncio.new_event_loop()

        def run_forever() -> None:
            while True:
                # A task that the user made may raise SystemExit. Whoever awaits that task gets the exception too.
                with suppress(SystemExit):
                    loop.run_forever()

        threading.Thread(target=run_forever, daemon=True).start()
        return loop


@types.coroutine
def resumed_within(
    awaitable: Awaitable[Result], context: Callable[[], AbstractContextManager[object]]
) -> Generator[Any, Any, Result]:
    """Await `awaitable`, and enter a new `context()` each time that its code resumes.

    A plain `with` around the await would stay entered while other tasks run. This context covers only the awaitable's
    own code.
    """
    coroutine = awaitable.__await__()
    resume: Callable[[Any], object] = coroutine.send
    value = None
    while True:
        with context():
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
        # Hand what the coroutine waits for to the event loop, and pass the loop's answer back.
        try:
            value = yield awaited
            resume = coroutine.send
        except BaseException as error:  # such as a cancellation
            value = error
            resume = coroutine.throw


def in_a_thread(function: Callable[[], Result]) -> Future[Result]:
    """Start `function` in a daemon thread. Python would wait for a pool's thread before it exits."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return future


class _TimeIsUp(BaseException):
    """Not an `Exception`, so that a user's `except Exception` does not catch it."""


def on_this_thread(function: Callable[[], Result], timeout: float) -> Future[Result]:
    """Run `function` until it ends, or for `timeout` seconds.

    The function is interrupted by SIGVTALRM, which leaves SIGALRM free for the user's code. Where no signal can be
    sent (off the main thread, or on Windows), the function gets a thread of its own and runs on after the timeout.

    Returns:
        A future with the function's result or exception. After a timeout, the future is not done.
    """
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        future = in_a_thread(function)
        wait([future], timeout)
        return future

    future = Future()
    future.set_running_or_notify_cancel()
    is_running = True

    def interrupt(_number: int, _frame: types.FrameType | None) -> None:
        if is_running:  # the signal may arrive just after the function has returned
            raise _TimeIsUp

    seconds = min(timeout, threading.TIMEOUT_MAX)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    earlier_handler = signal.signal(signal.SIGVTALRM, interrupt)
    timer.start()
    try:
        with suppress(_TimeIsUp):
            try:
                future.set_result(function())
            except (Exception, SystemExit) as error:
                future.set_exception(error)
            finally:
                is_running = False
    finally:
        timer.cancel()
        timer.join()  # by default SIGVTALRM kills the process, so none may be sent after the handler is gone
        signal.signal(signal.SIGVTALRM, earlier_handler)
    return future
