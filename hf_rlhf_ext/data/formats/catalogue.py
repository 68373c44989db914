"""Every format, in the order in which they are tried."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...records import Row
from ..columns import VERDICTS
from . import instructions, preferences, steps, trees
from .choices import has_options, read_multiple_choice
from .example import Example, Format

KINDS = ("sft", "preference", "prompt", "value", "stepwise")

_TREES = ("sft", "preference", "prompt")
_PAIRS = ("sft", "preference", "prompt", "value")
_JUDGED = ("sft", "preference", "value")
_STEPS = ("stepwise", "value")
_ANSWERS = ("sft", "value")
_PROMPT = ("prompt",)
_ASKED = "prompt|question"
_SIDES = ("chosen", "rejected")


def gathered(fields: Row) -> Iterator[Example]:
    """Stands for the reader of formats whose rows go into a `trees.Forest`, and come out at the source's end."""
    return iter(())


_SELF_LABELLED = [
    Format("OpenAssistant messages", ("message_id", "role", "text"), _TREES, gathered),
    Format("OpenAssistant trees", ("prompt",), _TREES, gathered, trees.is_tree),
    Format("PRM800K", ("question", "label"), _STEPS, steps.read_prm800k, steps.is_prm800k),
    Format("PRM800K", ("question", "label"), _PROMPT, steps.read_prm800k_problem, steps.is_prm800k),
    Format("Math-Shepherd", ("input", "label"), _STEPS, steps.read_math_shepherd, steps.is_math_shepherd),
    Format("Math-Shepherd", ("input", "label"), _PROMPT, steps.read_math_shepherd_problem, steps.is_math_shepherd),
    Format("labelled steps", (_ASKED, "completions", "labels"), _STEPS, steps.read_labelled_steps),
    Format("ProcessBench", (_ASKED, "completions", "label"), _STEPS, steps.read_processbench),
    Format(
        "whole-text pairs",
        ("prompt|chosen_prompt", *_SIDES),
        _PAIRS,
        preferences.read_whole_texts,
        preferences.holds_its_prompt,
        only_as_main=True,
    ),
    Format("pairs", (f"{_ASKED}|input|messages|chosen_prompt", *_SIDES), _PAIRS, preferences.read_pair),
    Format("pairs of dialogues", _SIDES, _PAIRS, preferences.read_pair, preferences.are_dialogues),
    Format("pairs with an implicit prompt", _SIDES, _PAIRS, preferences.read_pair, only_as_main=True),
    Format(
        "conversations with a rejected answer",
        ("messages", "rejected"),
        ("preference",),
        preferences.read_rejected_answer,
        only_as_main=True,
    ),
    *(
        Format("two answers and a verdict", (_ASKED, *names), _JUDGED, partial(preferences.read_verdict, *names))
        for names in VERDICTS
    ),
    Format(
        "scored answers",
        (_ASKED, "responses|completions|response"),
        ("preference",),
        preferences.read_scored_answers,
        preferences.has_scored_answers,
    ),
]
_UNLABELLED = [
    Format(
        "whole texts",
        ("prompt", "chosen"),
        _ANSWERS,
        preferences.read_whole_texts,
        preferences.holds_its_prompt,
        only_as_main=True,
    ),
    Format("prompt and chosen", (_ASKED, "chosen"), _ANSWERS, preferences.read_pair, only_as_main=True),
    Format("segments", ("segments",), ("sft",), instructions.read_segments),
    Format("conversations", ("messages",), _ANSWERS, instructions.read_conversation),
    Format("conversations", ("messages",), _PROMPT, instructions.read_conversation_prompt),
    Format("prompt and completion", (_ASKED, "completion"), _ANSWERS, instructions.read_completion),
    Format("self-instruct", (_ASKED, "instances"), ("sft", "prompt"), instructions.read_instances),
    Format("multiple choice", (_ASKED, "choices"), _PROMPT, read_multiple_choice, has_options),
    Format("multiple choice", (_ASKED, "choices"), ("sft",), partial(read_multiple_choice, chat=True), has_options),
    Format("question and answer", (_ASKED, "response"), _ANSWERS, instructions.read_response),
    Format("prompt and input", ("prompt", "input"), ("value",), instructions.read_whole_text),
    Format("input and output", ("input", "response"), _ANSWERS, instructions.read_response, only_as_main=True),
    Format("prompts", ("prompt",), _PROMPT, instructions.read_prompt),
    Format("questions", ("question",), _PROMPT, instructions.read_question),
    Format("inputs", ("input",), _PROMPT, instructions.read_question, only_as_main=True),
    Format("plain text", ("text",), ("sft", "prompt", "value"), instructions.read_text),
]


def formats_of(kind: str) -> list[Format]:
    label = ("label",) if kind == "value" else ()
    formats = [*_SELF_LABELLED, *(replace(format, needs=format.needs + label) for format in _UNLABELLED)]
    return [format for format in formats if kind in format.kinds]
