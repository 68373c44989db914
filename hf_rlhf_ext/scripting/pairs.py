"""Preference pairs for TRL's `RewardTrainer`, with a count of whatever the reward model cannot read."""

from collections import Counter

from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.encoding import template_options
from ..data.errors import counted
from ..data.examples import split_pair
from ..data.messages import as_turns, left_out, reasoning_of
from ..records import Row
from ..rewards import reward_model
from ..terminal import get_logger

logger = get_logger(__name__)


def reward_pairs(
    rows: Dataset, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int | None
) -> Dataset:
    """Encode preference rows as the model will later read a completion that it scores. Sets the model's pad token.

    A pair is dropped and counted if a side is longer than `max_length`, or if its two sides encode alike. That happens
    when they differ only in reasoning that the chat template leaves out. Other pairs that lose reasoning are counted.

    Returns:
        Rows with `chosen_ids`, `rejected_ids` and `margin`.
    """
    pairs = reward_model.encode_pairs(rows, model, tokenizer, max_length)
    distinct = pairs.filter(lambda pair: pair["chosen_ids"] != pair["rejected_ids"])

    counts: Counter[str] = Counter()
    if tokenizer.chat_template:
        for row in rows:
            counts.update(_lost_to_template(row, tokenizer))
    if len(distinct) < len(pairs):
        counts["dropped (the two sides are the same, as the model reads them)"] = len(pairs) - len(distinct)
    summary = "; ".join(f"{count:,} {what}" for what, count in counts.items())
    if len(pairs) and not len(distinct):
        raise ValueError(
            f"None of {counted(len(rows), 'pair')} is left: {summary}. If the sides differ only in their reasoning, "
            "give the tokenizer a chat template that keeps reasoning."
        )
    if counts:
        logger.warning(f"Of {counted(len(rows), 'pair')}: {summary}.")
    return distinct


def _lost_to_template(row: Row, tokenizer: PreTrainedTokenizerBase) -> set[str]:
    """In words, what the chat template leaves out of those of the pair's answers that have reasoning."""
    lost: set[str] = set()
    for prompt, answer in split_pair({name: value for name, value in row.items() if value is not None}):
        if isinstance(prompt, str):  # Raw text goes through no template.
            continue
        turns = as_turns(answer, "assistant")
        reasoned = [
            turn
            for turn in turns
            if turn["role"] == "assistant" and (reasoning_of(turn) or "</think>" in turn["content"])
        ]
        if reasoned:
            text = tokenizer.apply_chat_template([*prompt, *turns], tokenize=False, **template_options(row))
            lost.update(*(left_out(turn, text) for turn in reasoned))
    return lost
