"""Keeping the secrets in a run's settings out of `training_args.bin`, trackers and logs.

`Trainer` pickles its arguments beside every model that it saves, and trackers record `args.to_dict()`. Both need a copy
without secrets, while the run itself needs the real values.
"""

import copy
from functools import cache
from typing import Any

from transformers import TrainingArguments

from ..terminal import redacted


def protect_secrets(args: TrainingArguments) -> None:
    """From now on, `args` shows no secret when it is pickled, printed or made a dict. Its attributes stay as they are.

    Arguments that hold no secret are left alone, so call this again after they may have changed.
    """
    settings = vars(args)
    if not isinstance(args, _HidesSecrets) and redacted(settings) is not settings:
        plain_class: type = type(args)
        args.__class__ = _subclass_that_hides_secrets(plain_class)


@cache
def _subclass_that_hides_secrets(plain_class: type) -> type:
    return type(plain_class.__name__, (_HidesSecrets, plain_class), {"_plain_class": plain_class})


class _HidesSecrets:
    """A mixin for any subclass of `TrainingArguments`."""

    _plain_class: Any

    def to_dict(self) -> dict[str, Any]:
        return redacted(self._plain_class.to_dict(self))

    def __repr__(self) -> str:
        return repr(_instance_with(self._plain_class, redacted(vars(self))))

    __str__ = __repr__

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        # The pickle names only the plain class. With None for a token, whoever loads it falls back on their own login.
        return object.__new__, (self._plain_class,), redacted(vars(self), placeholder=None)

    # Without these two, `copy` would go through `__reduce_ex__` and lose the secrets.
    def __copy__(self) -> Any:
        return _instance_with(type(self), vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _instance_with(type(self), copy.deepcopy(vars(self), memo))


def _instance_with(kind: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    vars(instance).update(attributes)
    return instance
