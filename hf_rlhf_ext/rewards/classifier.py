"""Running a sequence-classification model on many texts."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from accelerate import PartialState
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from ..data.errors import count_and_warn
from ..models.linear import faster_linear_layers
from ..models.loading import load_with_its_head, longest_input, unsharded_loading
from ..records import Model

_TOKENS_IN_A_BATCH = {"cpu": 256, "other": 16384}
_LOADED: WeakValueDictionary[str, Any] = WeakValueDictionary()


def move_to_accelerator(model: Model) -> None:
    """Called on use, not on loading: a reward is built before the trainer has chosen this process's device."""
    if model.device.type == "cpu" and PartialState().device.type != "cpu":
        model.to(PartialState().device)


def _identity(name: Path) -> str:
    """Changes when a folder's files are written again."""
    files = sorted((path.name, path.stat()) for path in name.glob("*") if path.is_file())
    return f"{name} {[(file, stat.st_ino, stat.st_size, stat.st_ctime_ns) for file, stat in files]}"


class Classifier:
    """`model` is a Hub id, a folder or a loaded model. Rewards that name the same one share its weights."""

    def __init__(self, model: str | Model, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        if isinstance(model, str | Path):
            name, key = str(model), _identity(Path(model))
            load = (
                load_with_its_head
                if find_adapter_config_file(name)
                else AutoModelForSequenceClassification.from_pretrained
            )
            with unsharded_loading():
                model = _LOADED.get(key) or load(name)
            _LOADED[key] = model
        self.model = model.eval()
        self.name = getattr(model, "loaded_from", None) or model.config.name_or_path or type(model).__name__
        self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(self.name)
        self.max_length = longest_input(model.config, self.tokenizer)
        self._cut: Counter[str] = Counter()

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
        cut = Counter({f"cut to its {self.max_length} tokens": sum(len(ids) == self.max_length for ids in rows)})
        count_and_warn(self.name, self._cut, +cut)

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
