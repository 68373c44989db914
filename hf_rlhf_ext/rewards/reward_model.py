"""A model that scores prompt and completion together, and the text that it is given, in training and as a reward."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..data.encoding import pad_id_of, template_options
from ..data.examples import split_pair
from ..data.messages import as_turns, tools_as_text
from ..models.loading import is_value_model, longest_input, span_kinds
from ..records import Content, Message
from ..terminal import get_logger
from .classifier import Classifier
from .protocol import prompt_text, template_columns, texts_of
from .step_model import StepModel

logger = get_logger(__name__)


class RewardModel:
    """One with a single output, as TRL's `RewardTrainer` makes; or one of `ValueTrainer`'s, whose value is paid."""

    def __init__(self, model: str | Path | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self.classifier = classifier = Classifier(model, tokenizer)
        self.__name__, config, self._valuer = Path(classifier.name).name, classifier.model.config, None
        if is_value_model(config) and "ForToken" in config.architectures[0]:
            kind, unit = ("SpanModel", "span") if span_kinds(config) else ("StepModel", "step")
            raise ValueError(f"{classifier.name} values each {unit}. Use it as {kind}({classifier.name!r}).")
        if config.num_labels != 1 and is_value_model(config):
            self._valuer = StepModel(classifier.model, tokenizer=classifier.tokenizer)
        elif config.num_labels != 1:
            raise ValueError(
                f"{classifier.name} has the labels {', '.join(config.id2label.values())}, where a reward model has one "
                f"output. Choose a label with Sentiment(label, model={classifier.name!r})."
            )
        # A prompt that is too long must not push the completion out.
        classifier.tokenizer = copy.deepcopy(classifier.tokenizer)
        classifier.tokenizer.truncation_side = "left"

    def __call__(self, prompts: list[Content], completions: list[Content], **columns: Any) -> list[float]:
        rows = template_columns(columns, len(prompts))
        if self._valuer is not None:
            return self._valuer._whole_values(prompts, texts_of(completions, None), rows)
        tokenizer, config = self.classifier.tokenizer, self.classifier.model.config
        texts = [_text(*each, tokenizer, config) for each in zip(prompts, completions, rows, strict=True)]
        return self.classifier.logits(texts, add_special_tokens=not _is_templated(prompts[0], tokenizer))[:, 0].tolist()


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
    return prompt_text(prompt) + texts_of([completion], None)[0] + _trained_end(config, tokenizer)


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
