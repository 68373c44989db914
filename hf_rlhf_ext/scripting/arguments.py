"""A recipe's command line: flags, over a JSON first argument, over `--config file.yaml`, over its defaults."""

import argparse
import atexit
import difflib
import inspect
import json
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial, wraps
from itertools import count, takewhile
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar, cast

import torch
from accelerate.utils import broadcast_object_list, set_seed
from datasets import Dataset
from transformers import TrainingArguments
from transformers.integrations import is_tensorboard_available
from transformers.utils import find_adapter_config_file
from trl import ModelConfig, TrlParser, get_peft_config, get_quantization_config
from yaml import YAMLError

from ..compat import trlx
from ..compat.games import GEM, TextArena
from ..data.loading import load_rows
from ..models.loading import HUB_SETTINGS, QUANTISED_WITHOUT_ADAPTER, bitsandbytes_config, load_model, tokenizer_of
from ..models.model_classes import Task
from ..pages import PAGES
from ..rewards import MathAnswer, from_verl
from ..rewards import __all__ as BUILT_IN
from ..rewards.dense import PARTS, Dense
from ..rewards.protocol import ARGUMENTS, RewardFunction
from ..rl.config import PPOConfig, loading_kwargs
from ..runtime.checkpoints import locked, read_marker, starting_point
from ..runtime.devices import fill_in_device, frozen_dtype, take_one_gpu
from ..runtime.migrations import earlier_defaults
from ..runtime.processes import check_launch, failing_together
from ..runtime.secrets import protect_secrets
from ..terminal import get_logger

logger = get_logger(__name__)

Script = TypeVar("Script")
_UNCHOSEN = "runs/*"
_COUNTERPARTS = {"num_ppo_epochs": "num_iterations", "cliprange": "epsilon", "num_rollouts": "generation_batch_size"}
_COUNTERPARTS |= {trls: ours for ours, trls in _COUNTERPARTS.items()}
_COUNTERPARTS |= {"beta": "kl_coef", "steps_per_generation": "num_rollouts", "dataset_name": "dataset"}


@dataclass
class RecipeArguments(ModelConfig):
    """TRL's model flags and the data. Subclass it to add a recipe's own flags, or to change a default."""

    model_name_or_path: str = field(default="distilbert/distilgpt2", metadata={"help": "A Hub id or a folder."})
    dataset: list[str] | None = field(
        default=None, metadata={"help": "One or more Hub ids, files, folders or globs, each with an optional ::ratio."}
    )
    merge_adapter: bool = field(
        default=False, metadata={"help": "With --use_peft, also save the adapter merged into its model, in merged/."}
    )
    dtype: str | None = field(
        default=None,
        metadata={
            "help": "The dtype of all weights. By default float32, but 16 bits for an adapter's frozen base on a GPU.",
            "choices": ["auto", "bfloat16", "float16", "float32"],
        },
    )
    # No flag: `parse_arguments` sets it from the run's device and precision.
    _frozen_dtype = cast(torch.dtype | None, None)
    # No flag: `parse_arguments` sets it from the config's `model_init_kwargs` and `trust_remote_code`.
    _loading_kwargs = cast(Mapping[str, Any], MappingProxyType({}))

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dataset, str | dict):
            self.dataset = [self.dataset]
        if (self.load_in_8bit or self.load_in_4bit) and not self.use_peft:
            raise ValueError(QUANTISED_WITHOUT_ADAPTER)
        if self.merge_adapter and not self.use_peft:
            raise ValueError("--merge_adapter needs --use_peft.")
        if self.lora_task_type != ModelConfig.lora_task_type:
            logger.warning("lora_task_type has no effect here: an adapter's task follows from what the recipe trains.")

    def load_tokenizer(self, **from_pretrained_kwargs: Any) -> Any:
        hub = {name: value for name, value in self._loading_kwargs.items() if name in HUB_SETTINGS}
        return tokenizer_of(self.model_name_or_path, **{"revision": self.model_revision} | hub | from_pretrained_kwargs)

    def load_for(
        self, config: TrainingArguments, task: Task = "causal_lm", **from_pretrained_kwargs: Any
    ) -> tuple[Any, Any]:
        """The model and its tokenizer. Uses up `config`'s `model_init_kwargs`."""
        kwargs = _loading_kwargs(config) | from_pretrained_kwargs
        if hasattr(config, "model_init_kwargs"):
            config.model_init_kwargs = None  # A trainer that is given a loaded model would refuse them.
        hub = {name: value for name, value in kwargs.items() if name in HUB_SETTINGS}
        return self.load_model(task, **kwargs), self.load_tokenizer(**hub)

    def load_model(self, task: Task = "causal_lm", **from_pretrained_kwargs: Any) -> Any:
        """`hf_rlhf_ext.load_model` with these flags."""
        compute_dtype = self.dtype if self.dtype not in ("auto", None) else self._frozen_dtype or "float32"
        in_4bit = get_quantization_config(replace(cast(Any, self), dtype=compute_dtype))
        settings = {
            "dtype": self.dtype,
            "frozen_dtype": self._frozen_dtype,
            "revision": self.model_revision,
            "attn_implementation": self.attn_implementation,
            "quantization_config": bitsandbytes_config(in_8bit=True, compute_dtype=None)
            if self.load_in_8bit
            else in_4bit,
        }
        given = {name: value for name, value in settings.items() if value is not None}
        given |= {**self._loading_kwargs, **from_pretrained_kwargs}
        adapter, name = get_peft_config(self), self.model_name_or_path
        if adapter == get_peft_config(ModelConfig(use_peft=True)) and find_adapter_config_file(
            name, token=given.get("token")
        ):
            adapter = None  # --use_peft alone goes on with a saved adapter, whatever its rank
        return load_model(name, task=task, peft_config=adapter, **given)


@dataclass
class RewardArguments(RecipeArguments):
    """For a recipe that scores the completions of prompts."""

    reward_funcs: list[str] | None = field(
        default=None, metadata={"help": "Each is file.py:name, module:name or MathAnswer.", "action": "extend"}
    )
    reward_model_name_or_path: list[str] | None = field(
        default=None, metadata={"help": "Reward models. In --reward_weights they come last.", "action": "extend"}
    )
    dense_by: list[str] | None = field(
        default=None, metadata={"help": f"One for each reward, to make it dense: {', '.join(PARTS)} or none."}
    )
    text_environment: str | None = field(
        default=None, metadata={"help": "Answers each turn, and scores it: file.py:name, gem:ID or textarena:ID."}
    )
    system_prompt: str | None = field(default=None, metadata={"help": "For each prompt that has none of its own."})
    as_chat: bool | None = field(default=None, metadata={"help": "Whether prompts go through the chat template."})

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("reward_funcs", "reward_model_name_or_path", "dense_by"):
            if isinstance(getattr(self, name), str):
                setattr(self, name, [getattr(self, name)])
        if self.system_prompt and self.as_chat is False:
            raise ValueError("A --system_prompt needs a chat, so it does not go with --as_chat false.")

    def load_rewards(self) -> list[Any]:
        """The functions, then the names of the models."""
        rewards = [*load_rewards(self.reward_funcs or []), *(self.reward_model_name_or_path or [])]
        if len(parts := self.dense_by or ["none"] * len(rewards)) != len(rewards):
            raise ValueError(
                f"--dense_by has {len(parts)} entries for {len(rewards)} rewards. Give none for one to keep."
            )
        return [x if str(by).lower() == "none" else Dense(x, str(by)) for x, by in zip(rewards, parts, strict=True)]

    def load_text_environment(self) -> Callable[[], Any] | None:
        if not (spec := self.text_environment):
            return None
        package, _, name = spec.partition(":")
        if adapter := {"gem": GEM, "textarena": TextArena}.get(package):
            return partial(adapter, name)
        return _named(spec, _run_file, "an environment")

    def load_prompts(self, sources: Any, seed: int, count: int = 0) -> Dataset:
        """With no `sources`, `count` rows that leave the prompt to the text environment."""
        if not sources:
            system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
            return Dataset.from_list([{"prompt": [*system, {"role": "user", "content": ""}]}] * count)
        as_chat = bool(self.system_prompt or self.text_environment) or self.as_chat
        rows = load_rows(sources, kind="prompt", as_chat=as_chat, seed=seed)
        if self.as_chat is None and isinstance(rows[0]["prompt"], str) and self.load_tokenizer().chat_template:
            print("The prompts are plain text, so the chat template is not used. --as_chat uses it.", file=sys.stderr)
        if not self.system_prompt:
            return rows
        if own := sum(prompt[0]["role"] == "system" for prompt in rows["prompt"]):
            print(f"{own:,} of {len(rows):,} prompts keep a system message of their own.", file=sys.stderr)
        first = [{"role": "system", "content": self.system_prompt}]
        return rows.map(
            lambda chat: {"prompt": chat if chat[0]["role"] == "system" else first + chat}, input_columns="prompt"
        )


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
    either class; `defaults_for` is given all settings as attributes, and returns defaults that depend on them. Device
    and precision are found, the seed is set, and with no `--output_dir` each run gets its own: runs/`name`,
    runs/`name`-2, and so on.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    if name in PAGES and {"-h", "--help"} & set(argv):
        print(PAGES[name])
        sys.exit()
    argv = ["--help" if word == "--help-all" else word for word in argv]
    if not isinstance(config_class, type):
        config_class = config_class(_Parser([script_class], defaults, partial=True).read(argv)[0])

    def own_defaults(given: Any) -> Mapping[str, Any]:
        earlier = _defaults_of_resumed_run(name, given.output_dir, given.resume_from_checkpoint)
        vars(given).update({key: value for key, value in earlier.items() if getattr(given, key, None) is None})
        return {**(defaults_for(given) if defaults_for else {}), **earlier}

    script, config = (parser := _Parser([script_class, config_class], defaults, own_defaults)).read(argv)
    if isinstance(config, PPOConfig):
        sizes = ("num_rollouts", "per_device_train_batch_size", "gradient_accumulation_steps")
        config.takes_short_steps = all(
            x not in parser.given and getattr(config, x) == parser.get_default(x) for x in sizes
        )

    take_one_gpu(config)
    if isinstance(script, RecipeArguments):
        script._frozen_dtype = frozen_dtype(config)
        script._loading_kwargs = _loading_kwargs(config)
    protect_secrets(config)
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


def _loading_kwargs(config: TrainingArguments) -> dict[str, Any]:
    """The arguments for `from_pretrained` that a trainer's config holds. A plain `TrainingArguments` has none."""
    return loading_kwargs(cast(Any, config)) if hasattr(config, "model_init_kwargs") else {}


class _Parser(TrlParser):
    """A `partial` one passes over the settings that it does not know."""

    def __init__(
        self,
        classes: list[Any],
        defaults: Mapping[str, Any] | None,
        defaults_for: Callable[[Any], Mapping[str, Any]] | None = None,
        partial: bool = False,
    ) -> None:
        self.refused = {name for kind in classes if issubclass(kind, PPOConfig) for name in kind._refused_settings()}
        super().__init__(classes, allow_abbrev=False, add_help=not partial)
        self.names = [field.name for kind in classes for field in fields(kind) if field.init]
        self.defaults_for, self.partial = defaults_for, partial
        self.from_json: dict[str, Any] = {}
        self.given: set[str] = set()
        defaults = {"output_dir": _UNCHOSEN, "use_cpu": None, "bf16": None, "fp16": None, **(defaults or {})}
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
        if names[0].removeprefix("--").removeprefix("no_") in self.refused:
            options["help"] = argparse.SUPPRESS
        if getattr(kind, "__name__", None) == "string_to_bool":  # TRL has its own copy of that function
            options |= {"nargs": "?", "const": True}
        elif kind in (int, float) and options.get("default", 0) is None:
            options["type"] = wraps(kind, ["__name__"], [])(lambda text: None if text.lower() == "none" else kind(text))
        if options.get("action") == "extend":
            options["action"] = _Extend
        return super().add_argument(*names, **options)

    def take_json(self, text: str) -> None:
        try:
            self.from_json = trlx.translate_settings(json.loads(text))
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
    known, dashes = list(known), "--" * word.startswith("--")
    if (ours := dashes + _COUNTERPARTS.get(word.removeprefix("--"), "")) in known:
        return f" Its counterpart here is {ours}."
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.3)
    return f" The nearest is {nearest[0]}." if nearest else " --help lists them."


def _defaults_of_resumed_run(name: str, output_dir: str, resume: str | bool | None) -> dict[str, Any]:
    if str(resume).lower() in ("none", "false"):
        return {}
    folder = _default_folder(name, resuming=True) if output_dir == _UNCHOSEN else output_dir
    checkpoint = starting_point(folder, resume)
    return {} if checkpoint is None else earlier_defaults(name, read_marker(checkpoint))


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


def load_rewards(places: Sequence[str]) -> list[RewardFunction]:
    """Each of `places` is `file.py:name`, `module:name`, or a built-in reward such as `MathAnswer`.

    A class is called with no arguments, but `MathAnswer` requires a mark where the prompt asks for one. A function in
    verl's style goes through `from_verl`.
    """
    run_once = cache(_run_file)
    functions = []
    for spec in places:
        spec += ":compute_score" * spec.endswith(".py")
        found = _named(f"hf_rlhf_ext.rewards:{spec}" if spec in BUILT_IN else spec, run_once, "a reward")
        if inspect.isclass(found):
            found = _made(found, spec)
        functions.append(from_verl(found) if _is_verls(found) else found)
    return functions


def _run_file(path: Path) -> dict[str, Any]:
    sys.path.append(str(path.parent))  # it may import the files beside it
    return runpy.run_path(str(path))


def _named(spec: str, run_file: Callable[[Path], dict[str, Any]], what: str) -> Any:
    """The function or class at `file.py:name` or `module:name`."""
    if ".py:" in spec:
        path, name = spec.rsplit(":", 1)
        if not Path(path).is_file():
            raise ValueError(f"There is no file {path} to take {what} from.")
        if not callable(found := run_file(Path(path)).get(name)):
            raise ValueError(f"{path} has no function {name}; name {what} as file.py:name.")
        return found
    try:
        if callable(found := pkgutil.resolve_name(spec)):
            return found
        cause = "it is not a function"
    except (ImportError, AttributeError, ValueError) as error:
        cause = str(error)
    raise ValueError(f"Cannot load the {what.split()[1]} {spec!r}: {cause}. Name it as file.py:name or module:name.")


def _made(kind: type, spec: str) -> Any:
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise ValueError(f"{spec} is {error}. Make it in a file of your own, and name it as file.py:name.") from None
    return MathAnswer(require_marked="if_asked") if kind is MathAnswer else kind()


def _is_verls(function: RewardFunction) -> bool:
    """A function in TRL's style must reach the completions: by one of our names, or through `**kwargs`."""
    parameters = inspect.signature(function).parameters
    if not parameters.keys().isdisjoint(["solution_str", "solution_strs"]):
        return True
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return parameters.keys().isdisjoint(ARGUMENTS) and len(parameters) > (4 if takes_any else 1)
