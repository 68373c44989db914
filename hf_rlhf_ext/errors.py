"""Errors in what a run depends on: the user's own functions, and a server that samples."""

from collections.abc import Iterator
from contextlib import contextmanager

from .terminal import printable, without_secrets


class _PrintableError(ValueError):
    def __str__(self) -> str:
        # The message may quote a completion, or a URL with a password.
        return printable(without_secrets(super().__str__()))


class RewardError(_PrintableError):
    """A reward function or an environment raised an error, or returned something that cannot be used."""


class ServerError(_PrintableError):
    """A vLLM server or engine cannot be reached, or does not hold the policy's weights."""


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Turn any error in the block into a `RewardError` that names the user's function, `name`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise RewardError(f"{name} raised {type(error).__name__} ({error}).") from error
