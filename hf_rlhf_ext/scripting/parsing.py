"""Reading a recipe's command line.

Flags win over a JSON first argument, which wins over `--config file.yaml`, which wins over the recipe's defaults.
"""

import argparse
import difflib
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils import broadcast_object_list, set_seed
from transformers import TrainingArguments
from transformers.integrations import is_tensorboard_available
from trl import TrlParser
from yaml import YAMLError

from ..cli.pages import PAGES
from ..compat import trlx
from ..rl.config import PPOConfig
from ..runtime.checkpoints import asks_to_resume, locked, read_marker, starting_point
from ..runtime.devices import fill_in_device, take_one_gpu
from ..runtime.processes import check_launch, failing_together
from ..runtime.secrets import protect_secrets
from .arguments import RecipeArguments
from .run_folders import claim_new_folder, last_used_folder
from .warm_up import began_with_warm_up

Script = TypeVar("Script")
DefaultsFor = Callable[[argparse.Namespace], Mapping[str, Any]]

_NO_OUTPUT_DIR = "runs/*"
"""The default of `--output_dir`, until a folder is chosen."""
_ROLLOUT_SIZES = ("num_rollouts", "per_device_train_batch_size", "gradient_accumulation_steps")
_GRPO_NAMES = {"num_ppo_epochs": "num_iterations", "cliprange": "epsilon", "num_rollouts": "generation_batch_size"}
_COUNTERPARTS = {
    **_GRPO_NAMES,
    **{grpo_name: ppo_name for ppo_name, grpo_name in _GRPO_NAMES.items()},
    "beta": "kl_coef",
    "steps_per_generation": "num_rollouts",
    "dataset_name": "dataset",
    "torch_dtype": "dtype",
}
"""For a setting that one trainer lacks, the setting that does its job there."""


class UnknownSettingError(ValueError):
    """A flag, or a key of the JSON or YAML, that the recipe does not have."""


def parse_arguments(
    script_class: type[Script],
    config_class: type | Callable[[Script], type],
    argv: Sequence[str] | None = None,
    *,
    name: str,
    defaults: Mapping[str, Any] | None = None,
    defaults_for: DefaultsFor | None = None,
) -> tuple[Script, Any]:
    """Read a recipe's command line, and check it before anything is downloaded.

    It also finds the device and the precision, and sets the seed.

    Args:
        script_class: A dataclass of the recipe's own flags, usually a subclass of `RecipeArguments`.
        config_class: A subclass of `TrainingArguments`, or a function that picks one, given the recipe's own flags.
        argv: By default, `sys.argv[1:]`.
        name: With no `--output_dir`, each run gets a folder of its own: runs/`name`, runs/`name`-2, and so on.
        defaults: They replace the defaults of either class.
        defaults_for: Is given all settings as attributes, and returns the defaults that depend on them.

    Returns:
        An instance of `script_class`, and one of `config_class`.

    Example:
        >>> script, config = parse_arguments(RecipeArguments, PPOConfig, name="mine", defaults={"kl_coef": 0.1})
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    if name in PAGES and {"-h", "--help"} & set(argv):
        print(PAGES[name])
        sys.exit()
    argv = ["--help" if word == "--help-all" else word for word in argv]
    if not isinstance(config_class, type):
        config_class = config_class(_Parser([script_class], defaults, skips_unknown=True).read(argv)[0])

    def dependent_defaults(given: argparse.Namespace) -> Mapping[str, Any]:
        # What the resumed run has settled comes first, as the recipe's other defaults may depend on it.
        settled = _settled_by_resumed_run(name, given)
        vars(given).update({key: value for key, value in settled.items() if getattr(given, key, None) is None})
        return {**(defaults_for(given) if defaults_for else {}), **settled}

    script, config = _Parser([script_class, config_class], defaults, dependent_defaults).read(argv)

    take_one_gpu(config)
    if isinstance(script, RecipeArguments):
        script._follow_config(config)
    protect_secrets(config)
    check_launch(config)
    if "tensorboard" in config.report_to and not is_tensorboard_available():
        raise ValueError("--report_to tensorboard needs it installed: pip install tensorboard")
    _choose_and_check_output_dir(config, name)
    set_seed(config.seed)
    return script, config


def _choose_and_check_output_dir(config: TrainingArguments, name: str) -> None:
    is_main_process = config.process_index == 0
    if config.output_dir == _NO_OUTPUT_DIR:
        choose = last_used_folder if str(config.resume_from_checkpoint).lower() == "true" else claim_new_folder
        config.output_dir = broadcast_object_list([str(choose(name)) if is_main_process else None])[0]
    # Fail now if another run is using the folder, or if this run would overwrite one.
    folder = Path(config.output_dir)
    with failing_together(), locked(folder) if is_main_process and folder.is_dir() else nullcontext():
        starting_point(folder, config.resume_from_checkpoint)


def _settled_by_resumed_run(name: str, given: argparse.Namespace) -> dict[str, Any]:
    """Defaults that give a resumed run the model and the rows with which it began, if the recipe has those flags."""
    if not asks_to_resume(given.resume_from_checkpoint):
        return {}
    folder = last_used_folder(name) if given.output_dir == _NO_OUTPUT_DIR else given.output_dir
    checkpoint = starting_point(folder, given.resume_from_checkpoint)
    if checkpoint is None:
        return {}
    settled: dict[str, Any] = {}
    if "warm_up" in given:
        settled["warm_up"] = began_with_warm_up(checkpoint)
    split = read_marker(checkpoint).get("split", {})
    if all(flag in given for flag in split):
        settled |= split
    return settled


class _Parser(TrlParser):
    """TRL's parser, with a JSON first argument, defaults that depend on other settings, and shorter errors.

    Args:
        skips_unknown: Pass over the settings that `classes` do not have, where they would be an error.
    """

    def __init__(
        self,
        classes: list[Any],
        defaults: Mapping[str, Any] | None,
        defaults_for: DefaultsFor | None = None,
        *,
        skips_unknown: bool = False,
    ) -> None:
        # Set before the constructor, which calls `add_argument`.
        self._refused = {name for kind in classes if issubclass(kind, PPOConfig) for name in kind._refused_settings()}
        super().__init__(classes, allow_abbrev=False, add_help=not skips_unknown)
        self._names = [field.name for kind in classes for field in fields(kind) if field.init]
        self._defaults_for = defaults_for
        self._skips_unknown = skips_unknown
        self._from_json: dict[str, Any] = {}
        self._given_in_files: set[str] = set()
        """The settings that the JSON or the YAML gave. argparse knows them only as defaults."""
        # None leaves the device and the precision to `fill_in_device`.
        defaults = {"output_dir": _NO_OUTPUT_DIR, "use_cpu": None, "bf16": None, "fp16": None, **(defaults or {})}
        self.set_defaults(**{key: value for key, value in defaults.items() if key in self._names or not skips_unknown})

    def read(self, argv: list[str]) -> tuple[Any, ...]:
        """An instance of each class."""
        if argv and argv[0].lstrip().startswith("{"):
            self._take_json(argv[0])
            argv = argv[1:]
        words = []
        for word in argv:  # TRL finds `--config` only as a word of its own.
            words += word.split("=", 1) if word.startswith("--config=") else [word]
        if words[-1:] == ["--config"]:
            raise ValueError("--config needs a YAML file.")
        try:
            return self.parse_args_and_config(words, return_remaining_strings=self._skips_unknown)
        except YAMLError as error:
            raise ValueError(f"The --config file is not YAML: {error}") from None

    def _fit_minibatch_to_rollout(self, settings: argparse.Namespace) -> None:
        """On many processes, a recipe's default minibatch may be larger than its default rollout. It then shrinks.

        If the user has chosen any of the sizes, they stand, and the trainer refuses them.
        """
        sizes = {name: getattr(settings, name, None) for name in _ROLLOUT_SIZES}
        are_defaults = all(
            size is not None and size == self.get_default(name) and name not in self._given_in_files
            for name, size in sizes.items()
        )
        if not are_defaults:
            return
        per_process = settings.num_rollouts // int(os.environ.get("WORLD_SIZE", "1"))
        batch_size = settings.per_device_train_batch_size
        if 0 < per_process < batch_size * settings.gradient_accumulation_steps:
            batch_size = max(size for size in range(1, batch_size + 1) if per_process % size == 0)
            settings.per_device_train_batch_size = batch_size
            settings.gradient_accumulation_steps = per_process // batch_size

    def _take_json(self, text: str) -> None:
        try:
            self._from_json = trlx.translate_settings(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"The first argument is not JSON: {error}.") from None
        self.set_defaults_with_config()

    # Methods of argparse and TRL

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        value_type = options.get("type")
        if names[0].removeprefix("--").removeprefix("no_") in self._refused:
            options["help"] = argparse.SUPPRESS
        # A switch whose default is None needs no value either. It is known by name, as TRL has its own copy of that.
        if getattr(value_type, "__name__", None) == "string_to_bool":
            options |= {"nargs": "?", "const": True}
        elif value_type in (int, float) and options.get("default", 0) is None:
            options["type"] = _number_or_none(value_type)
        if options.get("action") == "extend":
            options["action"] = _Extend
        return super().add_argument(*names, **options)

    def set_defaults_with_config(self, **settings: Any) -> list[str]:
        """TRL calls this with the YAML's settings."""
        settings |= self._from_json
        self._given_in_files |= settings.keys()
        for key in settings:
            if key not in self._names and not self._skips_unknown:
                raise UnknownSettingError(f"There is no setting {key!r}. {_hint(key, [*self._names, *trlx.NAMES])}")
        return super().set_defaults_with_config(**settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[argparse.Namespace, list[str]]:
        namespace, unknown = super().parse_known_args(args, namespace)
        if self._skips_unknown:
            return namespace, unknown
        if unknown:
            flag = unknown[0].split("=")[0]
            raise UnknownSettingError(f"There is no flag {flag}. {_hint(flag, (f'--{name}' for name in self._names))}")
        if self._defaults_for is not None:
            # Parse again, with the defaults that follow from the first reading.
            defaults = self._defaults_for(namespace)
            self.set_defaults(**{key: value for key, value in defaults.items() if key not in self._given_in_files})
            namespace = super().parse_known_args(args)[0]
        self._fit_minibatch_to_rollout(namespace)
        fill_in_device(namespace)
        return namespace, unknown

    def error(self, message: str) -> None:
        """Without the usage, which runs to pages."""
        self.exit(2, f"error: {message}\n")


class _Extend(argparse.Action):
    """A flag that may be repeated. Unlike argparse's own "extend", it replaces what a config file gave."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        earlier = getattr(namespace, self.dest)
        if earlier is self.default:
            earlier = []
        setattr(namespace, self.dest, [*earlier, *values])


def _number_or_none(number_type: Callable[[str], float]) -> Callable[[str], float | None]:
    """Lets a flag take back a recipe's default, as in `--kl_target None`."""

    @wraps(number_type, assigned=["__name__"], updated=[])  # argparse names the type in its errors.
    def parse(text: str) -> float | None:
        return None if text.lower() == "none" else number_type(text)

    return parse


def _hint(unknown: str, known: Iterable[str]) -> str:
    """A sentence that names the flag or key that was probably meant."""
    known = list(known)
    dashes = "--" if unknown.startswith("--") else ""
    counterpart = dashes + _COUNTERPARTS.get(unknown.removeprefix("--"), "")
    if counterpart in known:
        return f"Its counterpart here is {counterpart}."
    nearest = difflib.get_close_matches(unknown, known, n=1, cutoff=0.3)
    return f"The nearest is {nearest[0]}." if nearest else "--help lists them."
