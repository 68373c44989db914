"""Putting a user's names and text into a public page: as text, with no secret and no local path."""

import re
from pathlib import Path, PureWindowsPath
from urllib.parse import urlsplit

from ..terminal import printable, without_secrets

_HUB_ID = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?", re.ASCII)
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w/:<.])(?:~?/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+")


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form of a Hub id, and is no file or folder on this machine."""
    return _HUB_ID.fullmatch(name) is not None and without_secrets(name) == name and not Path(name).exists()


def public_name(source: str | Path) -> str:
    """A Hub id as it is. Of a path or a URL, only the last part."""
    name = str(source)
    if is_hub_id(name):
        return name
    if "://" in name:
        name = urlsplit(name).path
    elif name in (".", ".."):
        name = str(Path(name).resolve())
    return public_text(PureWindowsPath(name).name)  # That class splits at both kinds of slash.


def public_text(text: object) -> str:
    """`text` on one line, without secrets, control characters, or the folders of any absolute path."""
    line = " ".join(without_secrets(str(text)).split())
    return printable(_FOLDERS_OF_A_PATH.sub("", line))


def as_code(text: object) -> str:
    """`public_text` as a Markdown code span, in which no link, image or HTML acts. It is safe in a table's cell."""
    line = public_text(text).replace("|", "\\|")
    if "`" not in line:
        return f"`{line}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", line))))
    return f"{fence} {line} {fence}"
