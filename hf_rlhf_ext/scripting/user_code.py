"""Loading the rewards and environments that a command line names."""

import inspect
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..rewards import MathAnswer, from_verl
from ..rewards import __all__ as BUILT_IN
from ..rewards.protocol import ARGUMENTS, RewardFunction

_VERL_POSITIONAL_ARGUMENTS = 4
"""`data_source`, `solution_str`, `ground_truth` and `extra_info`, which a function may call by other names."""


def load_rewards(places: Sequence[str]) -> list[RewardFunction]:
    """Load reward functions by name.

    A class is called with no arguments. `MathAnswer` then requires a marked answer where the prompt asks for one. A
    function in verl's style goes through `from_verl`.

    Args:
        places: Each is `file.py:name`, `module:name`, or a built-in reward such as `MathAnswer`. A bare `file.py`
            stands for its `compute_score`, as in verl.

    Returns:
        One function for each of `places`.
    """
    run_file_once = cache(_run_file)  # Two rewards of one file share its variables.
    functions = []
    for place in places:
        if place.endswith(".py"):
            place += ":compute_score"
        found = load_named(f"hf_rlhf_ext.rewards:{place}" if place in BUILT_IN else place, "a reward", run_file_once)
        if inspect.isclass(found):
            found = _instantiate(found, place)
        functions.append(from_verl(found) if _is_in_verls_style(found) else found)
    return functions


def _run_file(path: Path) -> dict[str, Any]:
    sys.path.append(str(path.parent))  # It may import the files beside it.
    return runpy.run_path(str(path))


def load_named(place: str, what: str, run_file: Callable[[Path], dict[str, Any]] = _run_file) -> Callable[..., Any]:
    """The function or class at `file.py:name` or `module:name`. Errors call it `what`, such as "a reward"."""
    if ".py:" in place:
        path, name = place.rsplit(":", 1)
        if not Path(path).is_file():
            raise ValueError(f"There is no file {path} to take {what} from.")
        found = run_file(Path(path)).get(name)
        if not callable(found):
            raise ValueError(f"{path} has no function {name}; name {what} as file.py:name.")
        return found
    try:
        found = pkgutil.resolve_name(place)
        if callable(found):
            return found
        cause = "it is not a function"
    except (ImportError, AttributeError, ValueError) as error:
        cause = str(error)
    noun = what.split()[1]
    raise ValueError(f"Cannot load the {noun} {place!r}: {cause}. Name it as file.py:name or module:name.")


def _instantiate(reward_class: type, place: str) -> RewardFunction:
    try:
        inspect.signature(reward_class).bind()
    except TypeError as error:  # It reads "missing a required argument: ...".
        raise ValueError(f"{place} is {error}. Make it in a file of your own, and name it as file.py:name.") from None
    return MathAnswer(require_marked="if_asked") if reward_class is MathAnswer else reward_class()


def _is_in_verls_style(function: RewardFunction) -> bool:
    """A function in TRL's style must reach the completions: by one of our names for them, or through `**kwargs`."""
    parameters = inspect.signature(function).parameters
    if "solution_str" in parameters or "solution_strs" in parameters:
        return True
    if not parameters.keys().isdisjoint(ARGUMENTS):
        return False
    takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return len(parameters) > (_VERL_POSITIONAL_ARGUMENTS if takes_kwargs else 1)
