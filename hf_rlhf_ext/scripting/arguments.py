"""The flags that all recipes share."""

from dataclasses import dataclass, field, replace
from typing import Any, cast

from transformers import AutoTokenizer
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..models.loading import QUANTISED_WITHOUT_ADAPTER, Task, load_model, quantization
from ..terminal import get_logger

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
