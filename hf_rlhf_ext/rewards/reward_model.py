"""A model that scores prompt and completion together, and the text that it is given, in training and as a reward."""

from collections import Counter
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

from datasets import Dataset
from jinja2 import TemplateError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..data.encoding import pad_id_of, template_options
from ..data.errors import count_and_warn
from ..data.examples import split_pair
from ..data.messages import as_turns, tools_as_text
from ..models.loading import is_value_model, longest_input
from ..records import Content, Message, Row
from ..terminal import get_logger
from .classifier import Classifier, EncodedText
from .protocol import prompt_text, template_columns, model_texts
from .step_model import StepModel

logger = get_logger(__name__)


class RewardModel:
    """Scores a prompt and its completion together.

    A long prompt loses its start. A completion that still does not fit the model's context gets None, and so does one
    that the model's chat template cannot render.

    Args:
        model: A Hub id, a folder or a loaded model. It has a single output, as TRL's `RewardTrainer` makes; or it is
            one of `ValueTrainer`'s, and its value for the whole completion is the score.
        tokenizer: By default, the one that is saved with the model.
    """

    def __init__(self, model: str | Path | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self.classifier = classifier = Classifier(model, tokenizer)
        self.__name__ = Path(classifier.name).name
        self._value_model: StepModel | None = None
        self._counts: Counter[str] = Counter()
        config = classifier.model.config
        if config.num_labels != 1:
            if not is_value_model(config):
                raise ValueError(
                    f"{classifier.name} has the labels {', '.join(config.id2label.values())}, where a reward model has "
                    f"one output. Choose a label with Sentiment(label, model={classifier.name!r})."
                )
            self._value_model = StepModel(classifier.model, tokenizer=classifier.tokenizer)

    def __call__(
        self, prompts: Sequence[Content], completions: Sequence[Content], **columns: object
    ) -> list[float | None]:
        rows = template_columns(columns, len(prompts))
        if self._value_model is not None:
            return self._value_model._whole_values(prompts, model_texts(completions, None), rows)

        counts: Counter[str] = Counter()
        ids = [self._input_ids(*example, counts) for example in zip(prompts, completions, rows, strict=True)]
        count_and_warn(self.classifier.name, self._counts, counts)
        scores = self.classifier.forward(ids)[:, 0].tolist()
        return [score if row_ids else None for score, row_ids in zip(scores, ids, strict=True)]

    def _input_ids(self, prompt: Content, completion: Content, row: Row, counts: Counter[str]) -> list[int]:
        """The model's input, which is empty if the model cannot read all of the completion."""
        try:
            text = self._encode(prompt, completion, row)
        except (TemplateError, TypeError, RecursionError):
            self._encode(prompt, "", row)  # raises again, unless the fault lies in what the policy wrote
            counts["scored None, as the chat template cannot render the completion"] += 1
            return []

        excess = len(text.body) - self.classifier.room(text)
        if excess <= 0:
            return text.enclose(text.body)
        prompt_length = len(commonprefix([text.body, self._encode(prompt, "", row).body]))
        if excess > prompt_length:
            counts[f"scored None, as the completion is longer than {self.classifier.max_length} tokens"] += 1
            return []
        counts[f"cut to its {self.classifier.max_length} tokens, at the start of the prompt"] += 1
        return text.enclose(text.body[excess:])

    def _encode(self, prompt: Content, completion: Content, row: Row) -> EncodedText:
        tokenizer = self.classifier.tokenizer
        text = _text(prompt, completion, row, tokenizer, self.classifier.model.config)
        return self.classifier.encode([text], add_special_tokens=not _is_templated(prompt, tokenizer))[0]


def reward_pairs(
    rows: Dataset, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int | None
) -> Dataset:
    """Preference rows as ids for TRL's `RewardTrainer`: those that the model will later read as a reward.

    A pair that is too long is dropped, as TRL does, and counted. It sets the model's pad token.
    """
    if "weight" in rows.column_names and set(rows["weight"]) - {None, 1}:
        raise ValueError('A reward model cannot weigh its pairs. Leave that column out, with columns={"weight": None}.')
    model.config.get_text_config().pad_token_id = pad_id_of(tokenizer)
    limit = min(max_length or 2**31, longest_input(model.config, tokenizer))

    def encoded(row: Mapping[str, Any]) -> dict[str, Any]:
        sides = split_pair({name: value for name, value in row.items() if value is not None})
        chosen, rejected = (
            tokenizer(
                _text(*side, row, tokenizer, model.config),
                add_special_tokens=not _is_templated(side.prompt, tokenizer),
                verbose=False,
            )["input_ids"]
            for side in sides
        )
        return {"chosen_ids": chosen, "rejected_ids": rejected, "margin": float(row.get("margin") or 0)}

    pairs = rows.map(encoded, remove_columns=rows.column_names)
    kept = pairs.filter(lambda pair: max(len(pair["chosen_ids"]), len(pair["rejected_ids"])) <= limit)
    if len(rows) and not len(kept):
        raise ValueError(f"None of the {len(rows)} pairs fits in {limit} tokens. Raise --max_length.")
    if len(kept) < len(rows):
        logger.warning(f"{len(rows) - len(kept):,} of {len(rows):,} pairs are dropped: a side has over {limit} tokens.")
    return kept


def _is_templated(prompt: Content, tokenizer: PreTrainedTokenizerBase) -> bool:
    return not isinstance(prompt, str) and bool(tokenizer.chat_template)


def _text(
    prompt: Content,
    completion: Content,
    row: Mapping[str, Any],
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
) -> str:
    options = template_options(row)
    if _is_templated(prompt, tokenizer):
        chat = _joined(as_turns(prompt, "user"), as_turns(completion, "assistant"))
        if options["tools"] and "tools" not in tokenizer.chat_template:
            chat = tools_as_text(chat, options.pop("tools"), in_first_turn=True)  # it may lack a system turn too
        return tokenizer.apply_chat_template(chat, tokenize=False, **options)
    prompt = tools_as_text(as_turns(prompt, "user"), options["tools"]) if options["tools"] else prompt
    return prompt_text(prompt) + model_texts([completion], None)[0] + _trained_end(config, tokenizer)


def _joined(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """A prompt that ends in the assistant's turn was continued."""
    if not prompt or prompt[-1]["role"] != "assistant" or prompt[-1].get("tool_calls"):
        return prompt + reply
    return [*prompt[:-1], reply[0] | {"content": prompt[-1]["content"] + reply[0]["content"]}, *reply[1:]]


def _trained_end(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> str:
    """`RewardTrainer` ends raw text with an EOS, and so trains the score there, unless that is also the pad token."""
    eos, pad = tokenizer.eos_token_id, config.get_text_config().pad_token_id
    if eos is None or pad in (None, eos) or is_value_model(config) or tokenizer("a")["input_ids"][-1] == eos:
        return ""
    return tokenizer.eos_token
