"""The flags that all recipes share."""

import sys
from dataclasses import dataclass, field, replace
from typing import Any, cast

from datasets import Dataset
from transformers import AutoTokenizer
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..data.loading import load_rows
from ..models.loading import QUANTISED_WITHOUT_ADAPTER, Task, load_model, quantization
from ..terminal import get_logger
from .reward_files import load_rewards

logger = get_logger(__name__)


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

    def load_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.model_name_or_path, revision=self.model_revision)

    def load_model(self, task: Task = "causal_lm", **from_pretrained_kwargs: Any) -> Any:
        """`hf_rlhf_ext.load_model` with these flags."""
        dtype = self.dtype or "auto"
        in_4bit = get_quantization_config(replace(cast(Any, self), dtype="float32") if dtype == "auto" else self)
        settings = {
            "revision": self.model_revision,
            "attn_implementation": self.attn_implementation,
            "quantization_config": quantization(True, dtype) if self.load_in_8bit else in_4bit,
        }
        given = {name: value for name, value in settings.items() if value is not None} | from_pretrained_kwargs
        return load_model(self.model_name_or_path, task=task, peft_config=get_peft_config(self), dtype=dtype, **given)


@dataclass
class RewardArguments(RecipeArguments):
    """For a recipe that scores the completions of prompts."""

    reward_funcs: list[str] | None = field(
        default=None, metadata={"help": "Each is file.py:name, module:name or MathAnswer.", "action": "extend"}
    )
    reward_model_name_or_path: list[str] | None = field(
        default=None, metadata={"help": "Reward models. In --reward_weights they come last.", "action": "extend"}
    )
    system_prompt: str | None = field(default=None, metadata={"help": "For each prompt that has none of its own."})
    as_chat: bool | None = field(default=None, metadata={"help": "Whether prompts go through the chat template."})

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("reward_funcs", "reward_model_name_or_path"):
            if isinstance(getattr(self, name), str):
                setattr(self, name, [getattr(self, name)])
        if self.system_prompt and self.as_chat is False:
            raise ValueError("A --system_prompt needs a chat, so it does not go with --as_chat false.")

    def load_rewards(self) -> list[Any]:
        """The functions, then the names of the models."""
        return [*load_rewards(self.reward_funcs or []), *(self.reward_model_name_or_path or [])]

    def load_prompts(self, sources: Any, seed: int) -> Dataset:
        rows = load_rows(sources, kind="prompt", as_chat=bool(self.system_prompt) or self.as_chat, seed=seed)
        if not self.system_prompt:
            return rows
        if own := sum(prompt[0]["role"] == "system" for prompt in rows["prompt"]):
            print(f"{own:,} of {len(rows):,} prompts keep a system message of their own.", file=sys.stderr)
        first = [{"role": "system", "content": self.system_prompt}]
        return rows.map(
            lambda chat: {"prompt": chat if chat[0]["role"] == "system" else first + chat}, input_columns="prompt"
        )
