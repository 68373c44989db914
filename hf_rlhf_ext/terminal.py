"""What we show a person may hold their data, their model's text or their passwords."""

import logging
import re

# Control characters and direction overrides, with which text could repaint the terminal.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_URL = re.compile(r"""\b[a-z][a-z0-9+]{0,20}://[^\s"'\\]+""")
_SECRET_IN_URL = re.compile(r"(://)[^/]+(?=@)|([?&][\w-]*(?:token|key|sig|secret|password|credential)\w*=)[^&:]+", re.I)
HIDDEN = "***"


def printable(text: str) -> str:
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def without_secrets(text: str) -> str:
    """Hides the passwords and tokens in any URLs."""
    return _URL.sub(lambda url: _SECRET_IN_URL.sub(rf"\1\2{HIDDEN}", url[0]), text)


def get_logger(name: str) -> logging.Logger:
    """One whose messages are `printable`, and `without_secrets`."""
    logger = logging.getLogger(name)
    logger.addFilter(_make_safe)
    return logger


def _make_safe(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(without_secrets(record.getMessage())), ()
    return True
