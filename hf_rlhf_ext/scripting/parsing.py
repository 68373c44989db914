"""A recipe's command line: flags, over a JSON first argument, over `--config file.yaml`, over its defaults."""

import argparse
import atexit
import difflib
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import fields
from functools import wraps
from itertools import count, takewhile
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils import broadcast_object_list, set_seed
from transformers.integrations import is_tensorboard_available
from trl import TrlParser
from yaml import YAMLError

from ..compat import trlx
from ..runtime.checkpoints import locked, read_marker, starting_point
from ..runtime.devices import check_launch, fill_in_device
from ..runtime.processes import failing_together

Script = TypeVar("Script")

_UNCHOSEN = "runs/*"


def parse_arguments(
    script_class: type[Script],
    config_class: type | Callable[[Script], type],
    argv: Sequence[str] | None = None,
    *,
    name: str,
    defaults: Mapping[str, Any] | None = None,
    defaults_for: Callable[[Any], Mapping[str, Any]] | None = None,
) -> tuple[Script, Any]:
    """The recipe's own arguments and its `TrainingArguments`, all checked before anything is downloaded.

    `config_class` may be a function that picks the class by the recipe's own arguments. `defaults` replace those of
    either class; `defaults_for` is given all settings as attributes, and returns defaults that depend on them. Among
    them is `began_in_format`: the checkpoint format in which the run to be resumed began, or None. Device and precision
    are found, the seed is set, and with no `--output_dir` each run gets its own: runs/`name`, runs/`name`-2, and so on.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    if not isinstance(config_class, type):
        config_class = config_class(_Parser([script_class], defaults, partial=True).read(argv)[0])

    def own_defaults(given: Any) -> Mapping[str, Any]:
        began = _began_in_format(name, given.output_dir, given.resume_from_checkpoint)
        return defaults_for(argparse.Namespace(**vars(given), began_in_format=began)) if defaults_for else {}

    script, config = _Parser([script_class, config_class], defaults, own_defaults).read(argv)

    check_launch(config)
    if "tensorboard" in config.report_to and not is_tensorboard_available():
        raise ValueError("--report_to tensorboard needs it installed: pip install tensorboard")
    if config.output_dir == _UNCHOSEN:
        resuming = str(config.resume_from_checkpoint).lower() == "true"
        chosen = _default_folder(name, resuming) if config.process_index == 0 else None
        config.output_dir = broadcast_object_list([chosen])[0]
    with failing_together():
        is_there = config.process_index == 0 and Path(config.output_dir).is_dir()
        with locked(Path(config.output_dir)) if is_there else nullcontext():
            starting_point(config.output_dir, config.resume_from_checkpoint)
    set_seed(config.seed)
    return script, config


class _Parser(TrlParser):
    """A `partial` one passes over the settings that it does not know."""

    def __init__(
        self,
        classes: list[Any],
        defaults: Mapping[str, Any] | None,
        defaults_for: Callable[[Any], Mapping[str, Any]] | None = None,
        partial: bool = False,
    ) -> None:
        super().__init__(classes, allow_abbrev=False, add_help=not partial)
        self.names = [field.name for kind in classes for field in fields(kind) if field.init]
        self.defaults_for, self.partial = defaults_for, partial
        self.from_json: dict[str, Any] = {}
        self.given: set[str] = set()
        defaults = {"output_dir": _UNCHOSEN, "use_cpu": None, "bf16": None, **(defaults or {})}
        self.set_defaults(**{key: value for key, value in defaults.items() if key in self.names or not partial})

    def read(self, argv: list[str]) -> tuple[Any, ...]:
        if argv and argv[0].lstrip().startswith("{"):
            self.take_json(argv[0])
            argv = argv[1:]
        argv = [part for word in argv for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
        if argv[-1:] == ["--config"]:
            raise ValueError("--config needs a YAML file.")
        try:
            return self.parse_args_and_config(argv, return_remaining_strings=self.partial)
        except YAMLError as error:
            raise ValueError(f"The --config file is not YAML: {error}") from None

    def add_argument(self, *names: str, **options: Any) -> Any:
        """Settings that default to None: a switch needs no value, and a number can be given as None again."""
        kind = options.get("type")
        if getattr(kind, "__name__", None) == "string_to_bool":  # TRL has its own copy of that function
            options |= {"nargs": "?", "const": True}
        elif kind in (int, float) and options.get("default", 0) is None:
            options["type"] = wraps(kind, ["__name__"], [])(lambda text: None if text.lower() == "none" else kind(text))
        if options.get("action") == "extend":
            options["action"] = _Extend
        return super().add_argument(*names, **options)

    def take_json(self, text: str) -> None:
        try:
            self.from_json = trlx.translated(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"The first argument is not JSON: {error}.") from None
        self.set_defaults_with_config()

    def set_defaults_with_config(self, **settings: Any) -> list[str]:
        settings |= self.from_json
        self.given |= settings.keys()
        for key in settings:
            if key not in self.names and not self.partial:
                raise ValueError(f"There is no setting {key!r}.{_nearest(key, [*self.names, *trlx.NAMES])}")
        return super().set_defaults_with_config(**settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        namespace, unknown = super().parse_known_args(args, namespace)
        if self.partial:
            return namespace, unknown
        if unknown:
            word = unknown[0].split("=")[0]
            raise ValueError(f"There is no flag {word}.{_nearest(word, (f'--{name}' for name in self.names))}")
        if self.defaults_for is not None:
            self.set_defaults(**{key: x for key, x in self.defaults_for(namespace).items() if key not in self.given})
            namespace = super().parse_known_args(args)[0]
        fill_in_device(namespace)
        return namespace, unknown

    def error(self, message: str) -> None:
        """Without the usage, which runs to pages."""
        self.exit(2, f"error: {message}\n")


class _Extend(argparse.Action):
    """A flag that may be repeated. Unlike argparse's own, it replaces what a config file gave."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [*([] if earlier is self.default else earlier), *values])


def _nearest(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.3)
    return f" The nearest is {nearest[0]}." if nearest else " --help lists them."


def _began_in_format(name: str, output_dir: str, resume: str | bool | None) -> int | None:
    """A recipe whose defaults have changed needs this to resume a run as it began."""
    if str(resume).lower() in ("none", "false"):
        return None
    folder = _default_folder(name, resuming=True) if output_dir == _UNCHOSEN else output_dir
    checkpoint = starting_point(folder, resume)
    return None if checkpoint is None else read_marker(checkpoint)["began_in_format"]


def _default_folder(name: str, resuming: bool) -> str:
    def folder(number: int) -> Path:
        return Path("runs", name if number == 1 else f"{name}-{number}")

    if resuming:
        used = [path for path in takewhile(Path.exists, map(folder, count(1))) if any(path.iterdir())]
        return str(used[-1] if used else folder(1))
    for number in count(1):
        with suppress(FileExistsError):  # made now, so that a run started beside this one takes another
            folder(number).mkdir(parents=True)
            break
    atexit.register(_remove_if_empty, folder(number).resolve())
    return str(folder(number))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
