"""The flags that recipes share, with methods that load what the flags name."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, cast

import torch
from datasets import Dataset
from peft import PeftConfig
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, TrainingArguments
from transformers.utils import find_adapter_config_file
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..compat.games import GEM, TextArena
from ..data.loading import load_rows
from ..data.sources import Source, parse_sources
from ..data.splitting import split_rows
from ..models.loading import HUB_SETTINGS, QUANTISED_WITHOUT_ADAPTER, bitsandbytes_config, load_model, tokenizer_of
from ..models.model_classes import Task
from ..records import Model
from ..rewards.dense import PARTS, Dense
from ..rewards.protocol import RewardFunction
from ..rl.config import loading_kwargs
from ..runtime.devices import frozen_dtype
from ..terminal import get_logger
from .user_code import load_named, load_rewards

logger = get_logger(__name__)


@dataclass
class RecipeArguments(ModelConfig):
    """TRL's model flags, and `--dataset`. Subclass it to add a recipe's own flags, or to change a default.

    Example:
        >>> script, config = parse_arguments(RecipeArguments, PPOConfig, name="mine")
        >>> model, tokenizer = script.load_for(config)
    """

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
    # These two are no flags. They follow from the trainer's config; see `_follow_config`.
    _frozen_dtype = cast(torch.dtype | None, None)
    _loading_kwargs = cast(Mapping[str, Any], MappingProxyType({}))

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.dataset, str | dict):  # YAML and JSON may give one source in place of a list.
            self.dataset = [self.dataset]
        if (self.load_in_8bit or self.load_in_4bit) and not self.use_peft:
            raise ValueError(QUANTISED_WITHOUT_ADAPTER)
        if self.merge_adapter and not self.use_peft:
            raise ValueError("--merge_adapter needs --use_peft.")
        if self.lora_task_type != ModelConfig.lora_task_type:
            logger.warning("lora_task_type has no effect here: an adapter's task follows from what the recipe trains.")

    def load_for(self, config: TrainingArguments, **load_model_kwargs: Any) -> tuple[Model, PreTrainedTokenizerBase]:
        """Load the model and its tokenizer for a trainer that has this `config`.

        The config's `model_init_kwargs` are applied and then cleared, since a trainer that is given a loaded model
        would refuse them. `load_model_kwargs`, such as `task`, go to `load_model`.
        """
        kwargs = _loading_kwargs(config) | load_model_kwargs
        if hasattr(config, "model_init_kwargs"):
            config.model_init_kwargs = None
        hub = {name: value for name, value in kwargs.items() if name in HUB_SETTINGS}
        return self.load_model(**kwargs), self.load_tokenizer(**hub)

    def load_model(self, task: Task = "causal_lm", **from_pretrained_kwargs: Any) -> Model:
        """Call `hf_rlhf_ext.load_model` with these flags."""
        flags = {
            "dtype": self.dtype,
            "frozen_dtype": self._frozen_dtype,
            "revision": self.model_revision,
            "attn_implementation": self.attn_implementation,
            "quantization_config": self._quantization_config(),
        }
        kwargs = {name: value for name, value in flags.items() if value is not None}
        kwargs |= {**self._loading_kwargs, **from_pretrained_kwargs}
        peft_config = self._peft_config(kwargs.get("token"))
        return load_model(self.model_name_or_path, task=task, peft_config=peft_config, **kwargs)

    def load_tokenizer(self, **from_pretrained_kwargs: Any) -> PreTrainedTokenizerBase:
        """Load the tokenizer that is saved with the model."""
        return tokenizer_of(self.model_name_or_path, **self._hub_settings() | from_pretrained_kwargs)

    def dataset_names(self) -> list[str]:
        """The Hub ids, files or URLs of the training data, for the model's card."""
        paths = [source.path for source in parse_sources(self.dataset, Source(None))] if self.dataset else []
        return [str(path) for path in paths if isinstance(path, str | Path)]

    def _follow_config(self, config: TrainingArguments) -> None:
        """Take from the trainer's config what loading a model depends on. `parse_arguments` calls this."""
        self._frozen_dtype = frozen_dtype(config)
        self._loading_kwargs = _loading_kwargs(config)

    def _hub_settings(self) -> dict[str, Any]:
        """The revision, the token, and whatever else says where the model's files are found."""
        settings = {"revision": self.model_revision, **self._loading_kwargs}
        return {name: value for name, value in settings.items() if name in HUB_SETTINGS}

    def _quantization_config(self) -> BitsAndBytesConfig | None:
        if self.load_in_8bit:
            return bitsandbytes_config(in_8bit=True, compute_dtype=None)
        compute_dtype = self._frozen_dtype or "float32" if self.dtype in ("auto", None) else self.dtype
        return get_quantization_config(replace(cast(Any, self), dtype=compute_dtype))

    def _peft_config(self, token: str | None) -> PeftConfig | None:
        config = get_peft_config(self)
        has_default_settings = config == get_peft_config(ModelConfig(use_peft=True))
        if has_default_settings and find_adapter_config_file(self.model_name_or_path, token=token):
            return None  # --use_peft alone goes on with a saved adapter, whatever its rank.
        return config


def _loading_kwargs(config: TrainingArguments) -> dict[str, Any]:
    """The arguments for `from_pretrained` that a trainer's config holds. A plain `TrainingArguments` has none."""
    return loading_kwargs(cast(Any, config)) if hasattr(config, "model_init_kwargs") else {}


@dataclass
class HeldOutArguments(RecipeArguments):
    """The flags of a recipe that holds out some of its rows, to evaluate on them."""

    eval_share: float = field(default=0.1, metadata={"help": "The fraction of the rows to hold out; 0 for none."})
    eval_size: int | None = field(default=None, metadata={"help": "The most rows to hold out."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.eval_share < 1:
            raise ValueError(f"--eval_share is {self.eval_share}; it must be at least 0 and below 1.")
        if self.eval_size is not None and self.eval_size < 0:
            raise ValueError(f"--eval_size is {self.eval_size}; it must be 0 or more.")

    def hold_out(self, rows: Dataset, seed: int) -> tuple[Dataset, Dataset]:
        """Split `rows` into those to train on and those to evaluate on. The second part may be empty."""
        if self.eval_size is not None and self.eval_size < self.eval_share * len(rows):
            parts = split_rows(rows, len(rows) - self.eval_size, self.eval_size, 0, seed=seed)
        else:
            parts = split_rows(rows, 1.0 - self.eval_share, float(self.eval_share), 0, seed=seed)
        return parts["train"], parts["eval"]


@dataclass
class RewardArguments(RecipeArguments):
    """The flags of a recipe that scores the completions of prompts."""

    reward_funcs: list[str] | None = field(
        default=None,
        metadata={"help": "Reward functions, each as file.py:name, module:name or MathAnswer.", "action": "extend"},
    )
    reward_model_name_or_path: list[str] | None = field(
        default=None,
        metadata={"help": "Reward models. In --reward_weights they follow the functions.", "action": "extend"},
    )
    dense_by: list[str] | None = field(
        default=None,
        metadata={"help": f"For each reward, the unit by which it is made dense: {', '.join(PARTS)} or none."},
    )
    text_environment: str | None = field(
        default=None,
        metadata={"help": "An environment that answers and scores each turn: file.py:name, gem:ID or textarena:ID."},
    )
    system_prompt: str | None = field(
        default=None, metadata={"help": "A system message for each prompt that has none of its own."}
    )
    as_chat: bool | None = field(default=None, metadata={"help": "Whether prompts go through the chat template."})

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("reward_funcs", "reward_model_name_or_path", "dense_by"):
            if isinstance(getattr(self, name), str):  # YAML and JSON may give one value in place of a list.
                setattr(self, name, [getattr(self, name)])
        if self.system_prompt and self.as_chat is False:
            raise ValueError("A --system_prompt needs a chat, so it does not go with --as_chat false.")

    def load_rewards(self) -> list[RewardFunction | str]:
        """The reward functions, then the names of the reward models. Each is wrapped in `Dense` if that is asked."""
        rewards: list[RewardFunction | str] = [
            *load_rewards(self.reward_funcs or []),
            *(self.reward_model_name_or_path or []),
        ]
        units = [str(unit) for unit in self.dense_by or ["none"] * len(rewards)]
        if len(units) != len(rewards):
            raise ValueError(
                f"--dense_by has {len(units)} entries for {len(rewards)} rewards. Give none for a reward that is to "
                "stay as it is."
            )
        return [
            reward if unit.lower() == "none" else Dense(reward, unit)
            for reward, unit in zip(rewards, units, strict=True)
        ]

    def load_text_environment(self) -> Callable[[], Any] | None:
        """A function that makes the environment that `--text_environment` names, or None if it names none."""
        if not self.text_environment:
            return None
        package, _, game = self.text_environment.partition(":")
        if adapter := {"gem": GEM, "textarena": TextArena}.get(package):
            return partial(adapter, game)
        return load_named(self.text_environment, "an environment")

    def load_prompts(self, sources: Any, seed: int, count: int = 0) -> Dataset:
        """Load prompts, as chats if the flags ask for that, and give them the system prompt.

        Args:
            sources: Whatever `load_rows` takes. With none, the rows leave the prompt to the text environment.
            count: How many such rows to make.
        """
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        if not sources:
            return Dataset.from_list([{"prompt": [*system, {"role": "user", "content": ""}]}] * count)

        as_chat = True if self.system_prompt or self.text_environment else self.as_chat
        rows = load_rows(sources, kind="prompt", as_chat=as_chat, seed=seed)
        if self.as_chat is None and isinstance(rows[0]["prompt"], str) and self.load_tokenizer().chat_template:
            print("The prompts are plain text, so the chat template is not used. --as_chat uses it.", file=sys.stderr)
        if not system:
            return rows
        if with_system := sum(prompt[0]["role"] == "system" for prompt in rows["prompt"]):
            print(f"{with_system:,} of {len(rows):,} prompts keep a system message of their own.", file=sys.stderr)
        return rows.map(
            lambda chat: {"prompt": chat if chat[0]["role"] == "system" else system + chat}, input_columns="prompt"
        )
