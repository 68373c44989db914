"""Ctrl-C and SIGTERM, held back until the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NoReturn

from ..terminal import get_logger

logger = get_logger(__name__)

_CATCHING: ContextVar["Signals | None"] = ContextVar("signals", default=None)


class Stopped(BaseException):
    """A signal, whose number is the argument, came while `interruptible`. A user's `except Exception` lets it by."""


class Signals:
    def __init__(self, processes: int) -> None:
        self.processes, self.received, self.interrupts = processes, 0, False

    @contextmanager
    def catching(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

        def receive(number: int, _frame: FrameType | None) -> None:
            # A launcher passes on a Ctrl-C that its processes may also get from the terminal.
            if self.received and number == signal.SIGINT and self.processes == 1:
                raise KeyboardInterrupt
            self.received = number
            # The data loader's workers may have had the signal too, and torch would raise here as they end.
            if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                earlier.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, receive_nothing))
            if self.interrupts:
                raise Stopped(number)
            logger.warning("Stopping, and saving.")

        def receive_nothing(_number: int, _frame: FrameType | None) -> None: ...

        earlier = {number: signal.signal(number, receive) for number in numbers}
        token = _CATCHING.set(self)
        try:
            yield
        finally:
            _CATCHING.reset(token)
            for number, handler in earlier.items():
                if signal.getsignal(number) in (receive, receive_nothing):  # and not one that the user has set since
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """Around a user's code, which may never return, and only between updates: a signal raises `Stopped` at once."""
    signals = _CATCHING.get() or Signals(1)
    try:
        signals.interrupts = True
        if signals.received:
            raise Stopped(signals.received)
        yield
    finally:
        signals.interrupts = False


def pass_on(number: int) -> NoReturn:
    """Call the program's own handler, which has waited for the save, and end as the signal would have."""
    if callable(handler := signal.getsignal(number)):
        handler(number, None)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
