"""Reward functions as a command line names them."""

import inspect
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..rewards import MathAnswer, from_verl
from ..rewards import __all__ as BUILT_IN
from ..rewards.protocol import ARGUMENTS, RewardFunction


def load_rewards(places: Sequence[str]) -> list[RewardFunction]:
    """Each of `places` is `file.py:name`, `module:name`, or a built-in reward such as `MathAnswer`.

    A class is called with no arguments, but `MathAnswer` requires a mark where the prompt asks for one. A function in
    verl's style goes through `from_verl`.
    """
    run_once = cache(_run_file)
    functions = []
    for place in places:
        if ".py:" in place or place.endswith(".py"):
            path, name = place.rsplit(":", 1) if ".py:" in place else (place, "compute_score")
            if not callable(found := run_once(Path(path)).get(name)):
                raise ValueError(f"{path} has no function {name}; name a reward as file.py:name.")
        else:
            found = _imported(f"hf_rlhf_ext.rewards:{place}" if place in BUILT_IN else place)
        if inspect.isclass(found):
            found = _made(found, place)
        functions.append(from_verl(found) if _is_verls(found) else found)
    return functions


def _run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"There is no file {path} to take a reward from.")
    sys.path.append(str(path.parent))  # it may import the files beside it
    return runpy.run_path(str(path))


def _imported(place: str) -> Any:
    try:
        if callable(found := pkgutil.resolve_name(place)):
            return found
        cause = "it is not a function"
    except (ImportError, AttributeError, ValueError) as error:
        cause = str(error)
    raise ValueError(f"Cannot load the reward {place!r}: {cause}. Name it as file.py:name or module:name.")


def _made(kind: type, place: str) -> Any:
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise ValueError(f"{place} is {error}. Make it in a file of your own, and name it as file.py:name.") from None
    return MathAnswer(require_marked="if_asked") if kind is MathAnswer else kind()


def _is_verls(function: RewardFunction) -> bool:
    """A function in TRL's style must reach the completions: by one of our names, or through `**kwargs`."""
    parameters = inspect.signature(function).parameters
    if not parameters.keys().isdisjoint(["solution_str", "solution_strs"]):
        return True
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return parameters.keys().isdisjoint(ARGUMENTS) and len(parameters) > (4 if takes_any else 1)
