"""A short hash of a reward or an environment, which changes when its code, its settings or its weights change."""

import hashlib
import re
import sysconfig
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..runtime.resuming import description_of_model
from ..terminal import without_secrets

_CREDENTIAL = re.compile(r"api_?key|password|hf_token", re.IGNORECASE)
_PYTHON_AND_THIS_PACKAGE = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])


def fingerprint(function: object) -> str:
    """Hash a function, a class or a callable object, with everything of the user's that it refers to.

    The user's own functions count by their bytecode, so comments and layout make no difference. A library's count by
    name. A variable that holds an API key does not count, and nor do files that the function opens when it runs.
    """
    digest = hashlib.sha256()
    for part in _parts(function, seen={}):
        digest.update(part.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:12]


def _parts(value: object, seen: dict[int, object]) -> Iterator[str]:
    """Texts that together describe `value`. `seen` holds what was described before, so that cycles end."""
    if value is None or isinstance(value, int | float | bytes | PurePath):
        yield repr(value)
    elif isinstance(value, str):
        yield without_secrets(value)
    elif isinstance(value, re.Pattern):
        yield f"{value.pattern!r} {value.flags}"
    elif id(value) not in seen:
        seen[id(value)] = value
        for content in _contents(value):
            yield from _parts(content, seen)


def _contents(value: object) -> list[object]:
    """The values on which the behaviour of `value` depends."""
    if isinstance(value, nn.Module):
        return [description_of_model(value)]
    if isinstance(value, PreTrainedTokenizerBase):
        return [len(value), value.chat_template]
    if isinstance(value, Counter):  # Rewards count in these what they have warned of.
        return []
    if isinstance(value, Mapping):
        return [part for key, item in value.items() if not _CREDENTIAL.search(str(key)) for part in (key, item)]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):  # The order of a set differs from one process to the next.
        return [sorted(fingerprint(item) for item in value)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return _function_contents(value)
    if isinstance(value, type):
        members = {name: item for name, item in vars(value).items() if not name.startswith("__") or callable(item)}
        return [members, value.__bases__] if _is_users_class(value) else [value.__qualname__]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if hasattr(value, "__wrapped__"):  # such as a function under `functools.cache`
        return [value.__wrapped__]
    if hasattr(value, "tolist"):  # an array or a tensor
        return [value.tolist()]
    kind = type(value)
    if _is_users_class(kind) or kind.__module__.startswith("hf_rlhf_ext.") or kind in (Namespace, SimpleNamespace):
        # A class that says how it is pickled thereby says which of its state matters, and which is one process's.
        return [kind, value.__reduce__() if "__reduce__" in vars(kind) else getattr(value, "__dict__", None)]
    return [kind]  # A library's client, lock or process differs in each run.


def _function_contents(function: FunctionType) -> list[object]:
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    arguments = [function.__defaults__, function.__kwdefaults__, closure]
    if not _is_users_file(function.__code__.co_filename):
        return [function.__qualname__, *arguments]
    names = sorted(_names_in(function.__code__))
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    # `helpers.score(text)` refers to the module by one name, and to its function by another.
    modules = [item for item in used.values() if isinstance(item, ModuleType)]
    members = [
        {name: vars(module)[name] for name in names if name in vars(module)}
        for module in modules
        if _is_users_file(getattr(module, "__file__", None))
    ]
    return [function.__code__, *arguments, used, members]


def _names_in(code: CodeType) -> set[str]:
    """The global names and attributes that `code` and the functions inside it use."""
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _is_users_class(kind: type) -> bool:
    methods = (member for member in vars(kind).values() if isinstance(member, FunctionType))
    return not kind.__module__.startswith("hf_rlhf_ext.") and any(
        _is_users_file(method.__code__.co_filename) for method in methods
    )


def _is_users_file(file: str | None) -> bool:
    """False for the files of Python, of installed libraries and of this package."""
    if file is None or file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(Path(file).parts):
        return False
    return not any(Path(file).is_relative_to(folder) for folder in _PYTHON_AND_THIS_PACKAGE)
