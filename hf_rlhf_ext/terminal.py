"""Making text and settings safe to show or save. They may hold a user's data, a model's output, or a password."""

import copy
import logging
import re
from collections.abc import Mapping
from enum import Enum
from types import ModuleType
from typing import Any

UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Control characters and direction overrides, with which text could repaint the terminal."""
HIDDEN = "***"

_URL = re.compile(r"""\b[a-z][a-z0-9+]{0,20}://[^\s"'\\]+""")
_SECRET_IN_URL = re.compile(r"(://)[^/]+(?=@)|([?&][\w-]*(?:token|key|sig|secret|password|credential)\w*=)[^&:]+", re.I)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_QUOTED_ENTRY = re.compile(r"""(?P<start>["'](?P<name>[\w.-]{1,64})["']: ?["'])[^"'\\]+""")
_SECRET_NAME = re.compile(
    r"""
    (?!(?:\w+_)?(?:bos|eos|pad|unk|sep|cls|mask|image|video|audio|stop)_token$)  # A tokenizer's tokens are no secrets.
    (?:.*[_.-])?
    (?:token|password|passwd|passphrase|secret|credentials?|auth|authorization|cookies?|headers|storage_options
    |connection_string|(?:api|access|account|private|secret|license|subscription)[_-]?key(?:_id)?)
    """,
    re.IGNORECASE | re.VERBOSE,
)


def printable(text: str) -> str:
    """`text` with each character that a terminal would obey written as an escape, such as `\\x1b`."""
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def without_secrets(text: str) -> str:
    """`text` with `***` for Hub tokens, passwords and tokens in URLs, and secrets in dicts that it quotes."""
    text = _URL.sub(lambda url: _SECRET_IN_URL.sub(rf"\1\2{HIDDEN}", url[0]), text)
    text = _QUOTED_ENTRY.sub(lambda entry: entry["start"] + HIDDEN if is_secret_name(entry["name"]) else entry[0], text)
    return _HUB_TOKEN.sub(HIDDEN, text)


def is_secret_name(name: object) -> bool:
    """Whether a setting of this name holds a secret, as `token`, `api_key` and `storage_options` do."""
    return isinstance(name, str) and _SECRET_NAME.fullmatch(name) is not None


def redacted(settings: Any, placeholder: str | None = HIDDEN) -> Any:
    """A copy of `settings` without secrets, however deep they lie in its dicts, lists and objects.

    Args:
        settings: Any value. It is not changed, and is itself returned if it holds no secret.
        placeholder: Replaces each string under a name that `is_secret_name`. Other strings go through
            `without_secrets`.

    Example:
        >>> redacted({"model_init_kwargs": {"token": "abc", "revision": "main"}})
        {'model_init_kwargs': {'token': '***', 'revision': 'main'}}
    """

    def walk(value: Any, is_secret: bool, ancestors: frozenset[int]) -> Any:
        if isinstance(value, type | Enum | ModuleType) or callable(value) or id(value) in ancestors:
            return value
        if isinstance(value, str):
            shown = placeholder if is_secret and value else without_secrets(value)
            return value if shown == value else shown
        ancestors |= {id(value)}
        if isinstance(value, Mapping):
            entries = {key: walk(item, is_secret or is_secret_name(key), ancestors) for key, item in value.items()}
            return value if all(entries[key] is item for key, item in value.items()) else entries
        if isinstance(value, list | tuple):
            items = [walk(item, is_secret, ancestors) for item in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        attributes = getattr(value, "__dict__", None)
        if attributes and (cleaned := walk(attributes, is_secret, ancestors)) is not attributes:
            value = copy.copy(value)
            object.__setattr__(value, "__dict__", cleaned)
        return value

    return walk(settings, False, frozenset())


def get_logger(name: str) -> logging.Logger:
    """A logger whose messages go through `printable` and `without_secrets`."""
    logger = logging.getLogger(name)
    logger.addFilter(_make_safe)
    return logger


def _make_safe(record: logging.LogRecord) -> bool:
    record.msg = printable(without_secrets(record.getMessage()))
    record.args = ()
    return True
