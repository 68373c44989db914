"""`Example`, which every format is read into, and the splitting of a preference pair into its two sides."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..records import Content, Message, Row
from .errors import RowError
from .messages import as_content, as_role, as_turns, split_last_answer, turn
from .values import LabelledSpan

PAIR_NUMBERS = {"weight": 1.0, "margin": 0.0, "sft_weight": 1.0}
"""The columns that hold a number for each pair, with the value that leaves the loss as it is."""

ASSISTANT_CUE = "\n\nAssistant:"
"""What stands before each answer in a transcript of Anthropic's HH data."""

_TRANSCRIPT_START = re.compile(r"\s*Human:")
_TRANSCRIPT_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
# How the common chat templates end a prompt.
_GENERATION_PROMPT = re.compile(
    r"(<\|im_start\|>assistant|<\|assistant\|>|assistant<\|end_header_id\|>|<start_of_turn>model|\[/INST\])\s*$"
)


class Side(NamedTuple):
    """One side of a preference pair."""

    prompt: Content
    answer: Content


@dataclass(slots=True)
class Example:
    """What a record says, before it is written as a row of one kind. Each format fills in the parts that it has.

    Attributes:
        prompt: The prompt, as text or messages.
        answer: The answer, which in a pair is the chosen one.
        is_chat: Whether a text prompt and answer are a question and its reply. They then become messages, since
            joining them as they are would glue the answer to the question.
        rejected: The rejected side of a pair.
        text: A plain text, which has no prompt.
        segments: The pieces of a text, each with a `mask`.
        steps: The steps of a solution.
        step_labels: A label for each step.
        spans: The faults that are marked in the answer.
        ground_truth: The right answer, where the format itself gives one.
        split_group: An id that examples share if they must stay in one split.
    """

    prompt: Content = ""
    answer: Content | None = None
    is_chat: bool = False
    rejected: Side | None = None
    text: str | None = None
    segments: list[Row] | None = None
    steps: list[str] | None = None
    step_labels: list[bool | int] | None = None
    spans: list[LabelledSpan] | None = None
    ground_truth: object = None
    split_group: str | None = None


def is_transcript(prompt: Content) -> bool:
    """Return whether `prompt` is a dialogue in the style of Anthropic's HH data that ends on the assistant's cue."""
    return isinstance(prompt, str) and bool(_TRANSCRIPT_START.match(prompt)) and prompt.rstrip().endswith(ASSISTANT_CUE)


def is_rendered(prompt: Content) -> bool:
    """Return whether `prompt` has been through a chat template already, and so must not go through a second one."""
    return isinstance(prompt, str) and bool(_GENERATION_PROMPT.search(prompt[-60:]))


def transcript_turns(prompt: str) -> list[Message]:
    """Return the messages of an HH transcript, without the assistant's cue at its end."""
    # The split gives an empty text, then each speaker with their text. The last speaker is the cue.
    parts = _TRANSCRIPT_SPEAKER.split(prompt)[1:-2]
    speakers_and_texts = zip(parts[::2], parts[1::2], strict=True)
    return [turn(as_role(speaker, "prompt"), text.strip()) for speaker, text in speakers_and_texts]


def split_pair(row: Mapping[str, object], *, may_repeat_prompt: bool = True) -> tuple[Side, Side]:
    """Separate the prompt from the answer on each side of a preference pair.

    Args:
        row: Has `chosen` and `rejected`, and may have `prompt`, `chosen_prompt` and `rejected_prompt`. With no prompt,
            the prompt is what the two sides start with.
        may_repeat_prompt: Take two texts that both start with their prompt to include that prompt.

    Returns:
        The chosen side and the rejected side, both as text or both as messages.
    """
    chosen = as_content(row.get("chosen"), "chosen")
    rejected = as_content(row.get("rejected"), "rejected")
    chosen_prompt = _parse_prompt(row, "chosen_prompt")
    rejected_prompt = _parse_prompt(row, "rejected_prompt")

    if isinstance(chosen, str) and isinstance(rejected, str):
        if not chosen_prompt and not rejected_prompt:
            chosen_prompt = rejected_prompt = _implicit_prompt(chosen, rejected)
            may_repeat_prompt = True
        if isinstance(chosen_prompt, str) and isinstance(rejected_prompt, str):
            if may_repeat_prompt and chosen.startswith(chosen_prompt) and rejected.startswith(rejected_prompt):
                chosen = chosen.removeprefix(chosen_prompt)
                rejected = rejected.removeprefix(rejected_prompt)
            return Side(chosen_prompt, chosen), Side(rejected_prompt, rejected)
    return _split_chats(Side(chosen_prompt, chosen), Side(rejected_prompt, rejected))


def _parse_prompt(row: Mapping[str, object], side_key: str) -> Content:
    """Return one side's own prompt if the row has it, and otherwise the shared prompt."""
    key = side_key if row.get(side_key) is not None else "prompt"
    if row.get(key) in (None, []):
        return ""
    return as_content(row[key], key)


def _implicit_prompt(chosen: str, rejected: str) -> str:
    """Return the prompt of two whole texts: up to the last assistant's cue that they share, or the last whole word."""
    shared = chosen[: shared_length(chosen, rejected)]
    if ASSISTANT_CUE in shared:
        return shared[: shared.rindex(ASSISTANT_CUE) + len(ASSISTANT_CUE)]
    next_characters = [text[len(shared) : len(shared) + 1] for text in (chosen, rejected)]
    if not any(character.strip() for character in next_characters):  # the shared text ends where a word ends
        return shared.rstrip(" ")
    # A space goes with the word after it, as in most tokenizers, while a line break stays with the prompt.
    last_word_start = max(shared.rfind(" "), shared.rfind("\n") + 1)
    return shared[:last_word_start] if last_word_start > 0 else shared  # some scripts have no spaces


def _split_chats(chosen: Side, rejected: Side) -> tuple[Side, Side]:
    chosen_chat = _whole_chat(chosen)
    rejected_chat = _whole_chat(rejected)

    # The answers start where the chats part, and each answer has at least one message.
    start = min(shared_length(chosen_chat, rejected_chat), len(chosen_chat) - 1, len(rejected_chat) - 1)
    prompt = chosen.prompt
    has_explicit_prompt = isinstance(prompt, list) and prompt == rejected.prompt
    if has_explicit_prompt and chosen_chat[: len(prompt)] == rejected_chat[: len(prompt)] == prompt:
        start = min(start, len(prompt))  # messages that both answers begin with are still answer
    if chosen_chat[start]["role"] == rejected_chat[start]["role"] == "assistant":
        return Side(chosen_chat[:start], chosen_chat[start:]), Side(rejected_chat[:start], rejected_chat[start:])

    # The chats part at another speaker's turn, so each side has a prompt of its own.
    sides = Side(*split_last_answer(chosen_chat)), Side(*split_last_answer(rejected_chat))
    for field, side in zip(("chosen", "rejected"), sides, strict=True):
        if not side.answer:
            raise RowError("has no assistant turn", field)
    return sides


def _whole_chat(side: Side) -> list[Message]:
    """Return a side's prompt and answer as one chat. The answer may include the prompt already."""
    prompt = as_turns(side.prompt, "user") if side.prompt else []
    answer = as_turns(side.answer, "assistant")
    first_role = answer[0]["role"]
    if first_role in ("system", "user") and (not prompt or prompt[-1]["role"] == "user"):
        # The answer is a whole conversation, which may lack only the prompt's system message.
        if prompt and prompt[0]["role"] == "system" and first_role != "system":
            return [prompt[0], *answer]
        return answer
    return answer if answer[: len(prompt)] == prompt else prompt + answer


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest prefix that two sequences share."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
