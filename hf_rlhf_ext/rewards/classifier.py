"""Running a sequence-classification model on many texts."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from accelerate import PartialState
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ..engines import unsharded_loading
from ..models.fast.onednn import faster_linear_layers
from ..models.value_settings import is_value_model, longest_input
from ..records import Message
from ..terminal import get_logger
from .protocol import prompt_text, texts_of

logger = get_logger(__name__)

_TOKENS_IN_A_BATCH = {"cpu": 256, "other": 16384}
_LOADED: WeakValueDictionary[str, Any] = WeakValueDictionary()


def move_to_accelerator(model: Any) -> None:
    """Called on use, not on loading: a reward is built before the trainer has chosen this process's device."""
    if model.device.type == "cpu" and PartialState().device.type != "cpu":
        model.to(PartialState().device)


def _identity(name: Path) -> str:
    """Changes when a folder's files are written again."""
    files = sorted((path.name, path.stat()) for path in name.glob("*") if path.is_file())
    return f"{name} {[(file, stat.st_ino, stat.st_size, stat.st_ctime_ns) for file, stat in files]}"


class Classifier:
    """`model` is a Hub id, a folder or a loaded model. Rewards that name the same one share its weights."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if isinstance(model, str | Path):
            name, key = str(model), _identity(Path(model))
            with unsharded_loading():
                model = _LOADED.get(key) or AutoModelForSequenceClassification.from_pretrained(name)
            _LOADED[key] = model
        self.model = model.eval()
        self.name = model.config.name_or_path or type(model).__name__
        self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(self.name)
        self.max_length = longest_input(model.config, self.tokenizer)
        self._warned = False

    def index_of(self, label: str) -> int:
        labels = self.model.config.id2label
        for index, name in labels.items():
            if name.casefold() == label.casefold() and len(labels) > 1:
                return int(index)
        raise ValueError(f"{self.name} has no label {label!r} to choose; its labels are {', '.join(labels.values())}.")

    @torch.no_grad()
    def logits(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> Tensor:
        """(texts, labels), on the CPU. A text that is too long for the model loses its end."""
        logits = torch.zeros(len(texts), self.model.config.num_labels)
        if not texts:
            return logits
        move_to_accelerator(self.model)
        rows = self.tokenizer(
            list(texts), add_special_tokens=add_special_tokens, truncation=True, max_length=self.max_length
        )["input_ids"]
        if (cut := sum(len(ids) == self.max_length for ids in rows)) and not self._warned:
            self._warned = True
            logger.warning(f"{self.name} reads {self.max_length} tokens; {cut} of {len(rows)} texts were cut to that.")

        # A decoder's head finds the last token by its pad id; without one, it can take only a row at a time.
        pad_id = self.model.config.get_text_config().pad_token_id
        budget = 0 if pad_id is None else _TOKENS_IN_A_BATCH["cpu" if self.model.device.type == "cpu" else "other"]
        order = sorted((row for row, ids in enumerate(rows) if ids), key=lambda row: -len(rows[row]))
        while order:
            size = max(budget // len(rows[order[0]]), 1)
            batch, order = order[:size], order[size:]
            ids = [torch.tensor(rows[row], device=self.model.device) for row in batch]
            inputs = {
                "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_id or 0),
                "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
            }
            with faster_linear_layers(self.model):
                logits[batch] = self.model(**inputs).logits.float().cpu()
        return logits


class RewardModel:
    """A model with one output, as TRL's `RewardTrainer` makes, scoring prompt and completion together."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self.classifier = Classifier(model, tokenizer)
        self.__name__ = Path(self.classifier.name).name
        if len(labels := self.classifier.model.config.id2label) != 1:
            raise ValueError(
                f"{self.classifier.name} has the labels {', '.join(labels.values())}, where a reward model has one "
                f"output. Choose a label with Sentiment(label, model={self.classifier.name!r})."
            )
        # A prompt that is too long must not push the completion out.
        self.classifier.tokenizer = copy.deepcopy(self.classifier.tokenizer)
        self.classifier.tokenizer.truncation_side = "left"
        self._end = _trained_end(self.classifier.model.config, self.classifier.tokenizer)

    def __call__(self, prompts: list[Any], completions: list[Any], **_columns: Any) -> list[float]:
        tokenizer, is_chat = self.classifier.tokenizer, not isinstance(prompts[0], str)
        if is_chat and tokenizer.chat_template:
            chats = [_joined(prompt, reply) for prompt, reply in zip(prompts, completions, strict=True)]
            texts = tokenizer.apply_chat_template(chats, tokenize=False)
            return self.classifier.logits(texts, add_special_tokens=False)[:, 0].tolist()
        replies = texts_of(completions, None)
        texts = [prompt_text(prompt) + reply + self._end for prompt, reply in zip(prompts, replies, strict=True)]
        return self.classifier.logits(texts)[:, 0].tolist()


def _joined(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """A prompt that ends in the assistant's turn was continued."""
    if prompt[-1]["role"] != "assistant" or prompt[-1].get("tool_calls"):
        return prompt + reply
    return [*prompt[:-1], reply[0] | {"content": prompt[-1]["content"] + reply[0]["content"]}, *reply[1:]]


def _trained_end(config: Any, tokenizer: Any) -> str:
    """`RewardTrainer` ends raw text with an EOS, and so trains the score there, unless that is also the pad token."""
    eos, pad = tokenizer.eos_token_id, config.get_text_config().pad_token_id
    if eos is None or pad in (None, eos) or is_value_model(config) or tokenizer("a")["input_ids"][-1] == eos:
        return ""
    return tokenizer.eos_token
