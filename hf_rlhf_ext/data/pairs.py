"""Preference pairs in any spelling, split into a prompt and an answer for each side."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..records import Content, Message
from .errors import RowError
from .messages import as_content, as_role, as_turns, split_last_answer, turn

PAIR_NUMBERS = {"weight": 1.0, "margin": 0.0, "sft_weight": 1.0}
"""The columns with a number for each pair, and the value that changes nothing."""

CUE = "\n\nAssistant:"
_TRANSCRIPT = re.compile(r"\s*Human:")
_ASSISTANT_HEADER = re.compile(
    r"(<\|im_start\|>assistant|<\|assistant\|>|assistant<\|end_header_id\|>|<start_of_turn>model|\[/INST\])\s*$"
)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")


class Side(NamedTuple):
    prompt: Content
    answer: Content


def split_pair(row: Mapping[str, Any], *, may_repeat: bool = True) -> tuple[Side, Side]:
    """The chosen and the rejected side, both as text or both as messages.

    With `may_repeat`, texts that both start with their prompt are taken to hold it.
    """
    chosen, rejected = (as_content(row.get(key), key) for key in ("chosen", "rejected"))
    first, second = (_prompt(row, key) for key in ("chosen_prompt", "rejected_prompt"))
    if isinstance(chosen, str) and isinstance(rejected, str):
        if not first and not second:
            first = second = _shared_text(chosen, rejected)
            may_repeat = True
        if isinstance(first, str) and isinstance(second, str):
            if may_repeat and chosen.startswith(first) and rejected.startswith(second):
                return Side(first, chosen[len(first) :]), Side(second, rejected[len(second) :])
            return Side(first, chosen), Side(second, rejected)
    whole = _conversation(first, chosen), _conversation(second, rejected)
    at = min(shared_length(*whole), len(whole[0]) - 1, len(whole[1]) - 1)
    if isinstance(first, list) and first == second and all(side[: len(first)] == first for side in whole):
        at = min(at, len(first))
    if all(side[at]["role"] == "assistant" for side in whole):
        return Side(whole[0][:at], whole[0][at:]), Side(whole[1][:at], whole[1][at:])
    sides = Side(*split_last_answer(whole[0])), Side(*split_last_answer(whole[1]))
    for key, side in zip(("chosen", "rejected"), sides, strict=True):
        if not side.answer:
            raise RowError("has no assistant turn", key)
    return sides


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items both start with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def is_transcript(prompt: Content) -> bool:
    """Whether `prompt` is a dialogue in the style of Anthropic's HH data that ends on the assistant's cue."""
    return isinstance(prompt, str) and bool(_TRANSCRIPT.match(prompt)) and prompt.rstrip().endswith(CUE)


def is_rendered(prompt: Content) -> bool:
    """Whether `prompt` has been through a chat template already, and so must not go through a second one."""
    return isinstance(prompt, str) and bool(_ASSISTANT_HEADER.search(prompt[-60:]))


def transcript_turns(prompt: str) -> list[Message]:
    parts = _SPEAKER.split(prompt)[1:-2]
    return [turn(as_role(name, "prompt"), text.strip()) for name, text in zip(parts[::2], parts[1::2], strict=True)]


def _prompt(row: Mapping[str, Any], own: str) -> Content:
    key = own if row.get(own) is not None else "prompt"
    return "" if row.get(key) in (None, []) else as_content(row[key], key)


def _shared_text(chosen: str, rejected: str) -> str:
    """The prompt of two whole texts: up to the last assistant's cue that they share, or else the last whole word."""
    shared = chosen[: shared_length(chosen, rejected)]
    if CUE in shared:
        return shared[: shared.rindex(CUE) + len(CUE)]
    if all(not text[len(shared) : len(shared) + 1].strip() for text in (chosen, rejected)):
        return shared.rstrip(" ")
    words = max(shared.rfind(" "), shared.rfind("\n") + 1)
    return shared[:words] if words > 0 else shared  # some scripts have no spaces


def _conversation(prompt: Content, answer: Content) -> list[Message]:
    asked, answered = as_turns(prompt, "user") if prompt else [], as_turns(answer, "assistant")
    if answered[0]["role"] in ("system", "user") and (not asked or asked[-1]["role"] == "user"):
        # The side is a whole conversation, which may lack only the prompt's system message.
        system = [m for m in asked[:1] if m["role"] == "system" and answered[0]["role"] != "system"]
        return system + answered
    return answered if answered[: len(asked)] == asked else asked + answered
