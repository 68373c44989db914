"""The table of the formats that the loader reads.

To add a format, write a function that takes a record's fields and yields `Example`s, and list it here. The order of the
table matters: a record is read by the first format that fits it, so a more specific format stands before a general one.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ..records import Row
from . import instructions, multiple_choice, preferences, spans, steps, trees
from .column_names import ANSWER_MARKS, VERDICT_FIELDS
from .examples import Example


@dataclass(frozen=True)
class Format:
    """One way in which a file can lay out an example.

    Attributes:
        name: What reports and errors call the format.
        needs: The fields that a record must have. `"a|b"` needs either of the two.
        kinds: The kinds of row that the format can give.
        read: Takes a record's fields, without the null ones, and yields its examples. It is None for the formats of
            conversation trees, whose records are gathered in a `Forest`.
        accepts: A further test of a record that has the needed fields.
        only_as_main: A stray record could look like this format by chance, so most of the file must have it.
    """

    name: str
    needs: tuple[str, ...]
    kinds: tuple[str, ...]
    read: Callable[[Row], Iterable[Example]] | None
    accepts: Callable[[Row], bool] | None = None
    only_as_main: bool = False

    @cached_property
    def fields(self) -> set[str]:
        """Every field that `needs` names."""
        return {field for need in self.needs for field in need.split("|")}

    def missing(self, present_fields: Iterable[str]) -> list[str]:
        """Return the items of `needs` that `present_fields` do not meet."""
        return [need for need in self.needs if set(need.split("|")).isdisjoint(present_fields)]

    def fits(self, fields: Row) -> bool:
        """Return whether a record that has the needed fields is in this format."""
        return self.accepts is None or self.accepts(fields)


PAIR_KINDS = ("sft", "preference", "prompt", "value")
STEP_KINDS = ("stepwise", "value")
_TREE_KINDS = ("sft", "preference", "prompt")
_VERDICT_KINDS = ("sft", "preference", "value")
_ANSWER_KINDS = ("sft", "value")

_QUESTION = "prompt|question"
_ANY_PROMPT = "prompt|question|input|messages"


def _comparison_formats() -> Iterator[Format]:
    """Yield the formats of two answers that have a verdict, or a score each."""
    formats = []
    for names in VERDICT_FIELDS:
        read = partial(preferences.read_verdict, names)
        formats.append(Format("two answers and a verdict", tuple(names), _VERDICT_KINDS, read))
    for first_mark, second_mark, _ in ANSWER_MARKS:
        answers = (f"response_{first_mark}", f"response_{second_mark}")
        needs = (*answers, "first_score", "second_score")
        read = partial(preferences.read_two_scores, *answers)
        formats.append(Format("two answers and their scores", needs, _VERDICT_KINDS, read))

    # The prompt has a column of its own, or else each answer is a whole chat.
    for format in formats:
        yield replace(format, needs=(_ANY_PROMPT, *format.needs))
    for format in formats:
        yield replace(format, accepts=partial(preferences.answers_are_conversations, format.needs[0], format.needs[1]))


# Formats that say for themselves how good an answer is.
_LABELLED_FORMATS = [
    Format("OpenAssistant messages", ("message_id", "role", "text"), _TREE_KINDS, read=None),
    Format("OpenAssistant trees", ("prompt",), _TREE_KINDS, read=None, accepts=trees.is_tree),
    Format("PRM800K", ("question", "label"), STEP_KINDS, steps.read_prm800k, steps.is_prm800k),
    Format("PRM800K", ("question", "label"), ("prompt",), steps.read_prm800k_problem, steps.is_prm800k),
    Format("Math-Shepherd", ("input", "label"), STEP_KINDS, steps.read_math_shepherd, steps.is_math_shepherd),
    Format("Math-Shepherd", ("input", "label"), ("prompt",), steps.read_math_shepherd_problem, steps.is_math_shepherd),
    Format(
        "marked spans",
        ("|".join(spans.TEXT_FIELDS), "|".join(spans.SPAN_FIELDS)),
        ("spans",),
        spans.read_spans,
        spans.has_spans,
    ),
    Format("labelled steps", (_ANY_PROMPT, "completions", "labels"), STEP_KINDS, steps.read_labelled_steps),
    Format("ProcessBench", (_ANY_PROMPT, "completions", "label"), STEP_KINDS, steps.read_processbench),
    Format(
        "whole-text pairs",
        ("prompt|chosen_prompt", "chosen", "rejected"),
        PAIR_KINDS,
        preferences.read_whole_texts,
        preferences.sides_start_with_prompt,
        only_as_main=True,
    ),
    Format("pairs", (f"{_ANY_PROMPT}|chosen_prompt", "chosen", "rejected"), PAIR_KINDS, preferences.read_pair),
    Format(
        "pairs of dialogues", ("chosen", "rejected"), PAIR_KINDS, preferences.read_pair, preferences.sides_are_dialogues
    ),
    Format(
        "pairs with an implicit prompt", ("chosen", "rejected"), PAIR_KINDS, preferences.read_pair, only_as_main=True
    ),
    Format(
        "conversations with a rejected answer",
        ("messages", "rejected"),
        ("preference",),
        preferences.read_rejected_answer,
        only_as_main=True,
    ),
    *_comparison_formats(),
    Format(
        "scored answers",
        (_ANY_PROMPT, "responses|completions|response"),
        ("preference",),
        preferences.read_scored_answers,
        preferences.has_scored_answers,
    ),
    Format(
        "scored answers",
        (_ANY_PROMPT, "responses|completions"),
        ("sft",),
        preferences.read_scored_answers,
        preferences.has_only_scored_answers,
        only_as_main=True,
    ),
]

# Formats that give a value row only if the record also has a `label`.
_UNLABELLED_FORMATS = [
    Format(
        "whole texts",
        ("prompt", "chosen"),
        _ANSWER_KINDS,
        preferences.read_whole_texts,
        preferences.sides_start_with_prompt,
        only_as_main=True,
    ),
    Format("prompt and chosen", (_QUESTION, "chosen"), _ANSWER_KINDS, preferences.read_pair, only_as_main=True),
    Format("segments", ("segments",), ("sft",), instructions.read_segments),
    Format("conversations", ("messages",), _ANSWER_KINDS, instructions.read_conversation),
    Format("conversations", ("messages",), ("prompt",), instructions.read_conversation_prompt),
    Format("prompt and completion", (_QUESTION, "completion"), _ANSWER_KINDS, instructions.read_completion),
    Format("self-instruct", (_QUESTION, "instances"), ("sft", "prompt"), instructions.read_instances),
    Format(
        "multiple choice",
        (_QUESTION, "choices"),
        ("prompt",),
        multiple_choice.read_multiple_choice,
        multiple_choice.has_options,
    ),
    Format(
        "multiple choice",
        (_QUESTION, "choices"),
        ("sft",),
        partial(multiple_choice.read_multiple_choice, is_chat=True),
        multiple_choice.has_options,
    ),
    Format("question and answer", (_QUESTION, "response"), _ANSWER_KINDS, instructions.read_response),
    Format("prompt and input", ("prompt", "input"), ("value",), instructions.read_whole_text),
    Format("input and output", ("input", "response"), _ANSWER_KINDS, instructions.read_response, only_as_main=True),
    Format("prompts", ("prompt",), ("prompt",), instructions.read_prompt),
    Format("questions", ("question",), ("prompt",), instructions.read_question),
    Format("inputs", ("input",), ("prompt",), instructions.read_question, only_as_main=True),
    Format("plain text", ("text",), ("sft", "prompt", "value"), instructions.read_text),
]


def list_formats(kind: str) -> list[Format]:
    """Return the formats that can give rows of `kind`, in the order in which they are tried."""
    unlabelled = _UNLABELLED_FORMATS
    if kind == "value":
        unlabelled = [replace(format, needs=(*format.needs, "label")) for format in unlabelled]
    return [format for format in _LABELLED_FORMATS + unlabelled if kind in format.kinds]
