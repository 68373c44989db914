"""Every format, finding a file's from its first records, and the columns that it would leave unread."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from string import ascii_uppercase

from ..records import Row
from ..terminal import get_logger
from . import instructions, preferences, steps
from .column_names import ANSWER_MARKS, IDENTIFIER_COLUMN, VERDICT_FIELDS, column_key, is_index
from .columns import ColumnMapping, Overrides
from .errors import AmbiguityError, DataError, RowError
from .examples import Example, Format
from .files import TableRow
from .instructions import has_options, passages_of, read_multiple_choice, with_options
from .messages import as_system_text
from .step_labels import StepLabelReader
from .truth import TruthFinder
from .values import as_list, is_null
from .vendors import fields_inside_messages, find_contents_column, find_tools_column

logger = get_logger(__name__)

KINDS = ("sft", "preference", "prompt", "value", "stepwise", "spans")
_TREES = ("sft", "preference", "prompt")
_PAIRS = ("sft", "preference", "prompt", "value")
_JUDGED = ("sft", "preference", "value")
_STEPS = ("stepwise", "value")
_ANSWERS = ("sft", "value")
_PROMPT = ("prompt",)
_ASKED = "prompt|question"
_ANY_PROMPT = "prompt|question|input|messages"
_SIDES = ("chosen", "rejected")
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

_EXPECTED = {
    "sft": "text; messages; prompt + completion; question + answer; instruction + output; chosen + rejected",
    "preference": "chosen + rejected, with or without prompt",
    "prompt": "prompt; question; instruction; messages; text",
    "value": "prompt + completion + label; prompt + input + value; chosen + rejected",
    "stepwise": "prompt + completions + labels; problem + steps + label",
    "spans": "prompt + completion + spans; text + spans",
}
_EXAMPLES = {
    "sft": '{"text": ...} or columns={"question": ..., "answer": ...}',
    "preference": '{"prompt": ..., "chosen": ..., "rejected": ...}',
    "prompt": '{"prompt": ...}',
    "value": '{"prompt": ..., "completion": ..., "label": ...}',
    "stepwise": '{"prompt": ..., "completions": ..., "labels": ...}',
    "spans": '{"prompt": ..., "completion": ..., "spans": ...}',
}
_ASKING = {"prompt", "question", "input", "messages"}
_NUMERIC = re.compile(r"[\d\s.,+-]*")
# With one of these, the one text column is a part of some other format, not plain text.
_STRUCTURE = {"messages", "chosen", "rejected", "completions", "instances", "ground_truth", "reward_model"}


def gathered(fields: Row) -> Iterator[Example]:
    """Stands for the reader of formats whose rows go into a `Forest`, and come out at the source's end."""
    return iter(())


def _comparison_formats() -> Iterator[Format]:
    """Two answers with a verdict, or with a score each."""
    readers: list[tuple[str, tuple[str, ...], partial]] = []
    for names in VERDICT_FIELDS:
        readers.append(("two answers and a verdict", names, partial(preferences.read_verdict, *names)))
    for first, second, _ in ANSWER_MARKS:
        answers = f"response_{first}", f"response_{second}"
        read = partial(preferences.read_two_scores, *answers)
        readers.append(("two answers and their scores", (*answers, "first_score", "second_score"), read))
    for name, needs, read in readers:
        yield Format(name, (_ANY_PROMPT, *needs), _JUDGED, read)
    for name, needs, read in readers:
        yield Format(name, needs, _JUDGED, read, partial(preferences.are_conversations, needs[0], needs[1]))


_SELF_LABELLED = [
    Format("OpenAssistant messages", ("message_id", "role", "text"), _TREES, gathered),
    Format("OpenAssistant trees", ("prompt",), _TREES, gathered, instructions.is_tree),
    Format("PRM800K", ("question", "label"), _STEPS, steps.read_prm800k, steps.is_prm800k),
    Format("PRM800K", ("question", "label"), _PROMPT, steps.read_prm800k_problem, steps.is_prm800k),
    Format("Math-Shepherd", ("input", "label"), _STEPS, steps.read_math_shepherd, steps.is_math_shepherd),
    Format("Math-Shepherd", ("input", "label"), _PROMPT, steps.read_math_shepherd_problem, steps.is_math_shepherd),
    Format("marked spans", (steps.MARKED, steps.SPANS), ("spans",), steps.read_spans, steps.has_spans),
    Format("labelled steps", (_ANY_PROMPT, "completions", "labels"), _STEPS, steps.read_labelled_steps),
    Format("ProcessBench", (_ANY_PROMPT, "completions", "label"), _STEPS, steps.read_processbench),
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


def formats_of(kind: str) -> list[Format]:
    label = ("label",) if kind == "value" else ()
    formats = [*_SELF_LABELLED, *(replace(format, needs=format.needs + label) for format in _UNLABELLED)]
    return [format for format in formats if kind in format.kinds]


def _accepts(format: Format, fields: Row) -> bool:
    try:
        return format.accepts(fields)
    except RowError:
        return False


def _check_listed_sides(sample: list[Row], naming: ColumnMapping, where: str) -> None:
    """A table's cell that spells out a list of texts may be several answers, or one answer that is a list."""
    chosen, rejected = (naming.fields.get(side, "") for side in _SIDES)
    if not (isinstance(sample[0], TableRow) and chosen and rejected) or "chosen" in naming.given:
        return
    with suppress(RowError):
        items = [item for record in sample for name in (chosen, rejected) for item in as_list(record[name], name)]
        if all(isinstance(item, str) for item in items):
            raise DataError(
                f'{where}: "{chosen}" and "{rejected}" hold lists of texts. If each item is a whole answer, pass '
                f'columns={{"chosen_answers": "{chosen}", "rejected_answers": "{rejected}"}}; if each list is one '
                f'answer, pass columns={{"chosen": "{chosen}"}}.'
            )


class Detector:
    """Reads one file's records by our names. `sample` holds its first ones; `where` names the first of those."""

    def __init__(self, sample: list[Row], kind: str, overrides: Overrides, where: str) -> None:
        self.columns = list(dict.fromkeys(name for record in sample for name in record))
        self.seen = ", ".join(repr(name) for name in self.columns[:40]) or "none"
        self._overrides = dict(overrides)
        self._naming = lru_cache(maxsize=256)(lambda columns: ColumnMapping(columns, self._overrides))
        self._fitting = lru_cache(maxsize=256)(lambda present: [f for f in self._formats if not f.missing(present)])
        keys = set(map(column_key, self.columns))
        for ours, theirs in overrides.items():
            if theirs is not None and column_key(theirs) not in keys:
                raise DataError(
                    f"{where}: columns= looks for {ours!r} in {theirs!r}, but the columns are {self.seen}. It maps "
                    'our names to the file\'s. For one source of several, write {"path": ..., "columns": ...}.'
                )
        for field, column in (("messages", find_contents_column(sample)), ("tools", find_tools_column(sample))):
            is_named = field in overrides or column in overrides.values() or column_key(column) in overrides
            if column and column_key(column) != field and not is_named:
                self._overrides[field] = column
        if kind in ("sft", "preference") and "completions" not in keys:
            self._overrides.setdefault("completions", None)  # `steps` with scores are one answer, and not several
        if kind in _PAIRS:
            _check_listed_sides(sample, ColumnMapping(self.columns, overrides), where)
        self._kind = kind
        self._truths = TruthFinder(sample, kind)
        self._step_labels = None
        if kind in _STEPS:
            try:
                self._step_labels = StepLabelReader(sample, overrides)
            except AmbiguityError as error:
                raise DataError(f"{where}: {error}.") from None
            self._overrides |= self._step_labels.overrides
        spans_column = ColumnMapping(self.columns, self._overrides).fields.get("spans")
        # A null list of faults says that there are none. Null `feedback` says that nobody looked.
        self._null_means_no_spans = kind == "spans" and column_key(spans_column or "feedback") != "feedback"
        formats = formats_of(kind)
        main = self._main(sample, formats)
        if main is None and kind in ("sft", "prompt") and (column := self._one_text_column(sample)):
            logger.warning("%s: the one column of text, %r, is read as plain text.", where, column)
            self._overrides["text"] = column
            self._naming.cache_clear()
            main = self._main(sample, formats)
        if main is None:
            raise DataError(
                f"{where}: cannot tell which columns hold {kind} data. The columns are {self.seen}; expected "
                f"{_EXPECTED[kind]}. Name them with columns={_EXAMPLES[kind]}."
            )
        self.main = main
        self._formats = [format for format in formats if format is main or not format.only_as_main]

    def fields(self, record: Row) -> tuple[Row, ColumnMapping]:
        """The record's values by our names, without the null ones (pandas writes NaN for null)."""
        naming = self._naming(tuple(record))
        values = ((ours, record[theirs]) for ours, theirs in naming.fields.items())
        fields = {ours: value for ours, value in values if not is_null(value)}
        if "system" in fields:
            fields["system"] = as_system_text(fields["system"]) if fields["system"] else ""
        if "messages" in fields:
            inside = fields_inside_messages(fields["messages"])
            fields |= {key: value for key, value in inside.items() if key != "tools" or not fields.get("tools")}
        for side in _SIDES:
            if f"{side}_answers" in fields:
                fields[side] = as_list(fields[f"{side}_answers"], f"{side}_answers")
        if self._step_labels:
            fields = self._step_labels.restate(fields)
        if self._null_means_no_spans and fields.get("spans", "") == "":
            fields["spans"] = []
        if isinstance(question := fields.get("question"), dict) and {"stem", "choices"} <= question.keys():  # AI2's
            fields |= {"question": question["stem"], "choices": question["choices"]}
        if contexts := [record[name] for name in naming.contexts if not is_null(record[name])]:
            fields["context"] = [passage for context in contexts for passage in passages_of(context)]
        if options := [record[name] for name in naming.options if not is_null(record[name]) and record[name] != ""]:
            fields["choices"] = dict(zip(ascii_uppercase, options, strict=False))
        if self._kind in ("sft", "prompt") and (truths := self._truths.candidates(record, fields, naming)):
            fields |= {"truths": truths, "column_names": naming.fields}
        return with_options(fields), naming

    def format_of(self, record: Row, fields: Row, naming: ColumnMapping) -> Format:
        """Rows of other formats may share a file, but a row with only a part of the file's main format is broken."""
        for format in self._fitting(tuple(fields)):
            if format.accepts(fields):
                if format is self.main or not self._is_broken(fields, format):
                    if naming.ambiguous:
                        naming.check_unambiguous(
                            format.fields - {"question"} if "prompt" in fields else format.fields, record
                        )
                    return format
                break
        needs = (self.main.missing(fields) or self.main.needs)[0].split("|")
        names = ColumnMapping(self.columns, self._overrides).fields
        name = next((names[field] for field in needs if field in names), needs[0])
        fault = "is missing, null or empty" if self.main.missing(fields) else f"is not in the form of {self.main.name}"
        raise RowError(f'"{name}" {fault} (the columns are {self.seen}; columns= names others)')

    def _is_broken(self, fields: Row, format: Format) -> bool:
        earlier = self._formats.index(format) < self._formats.index(self.main)
        used = format.fields | (_ASKING if format.fields & _ASKING else set())
        unused = (self.main.fields & fields.keys()) - used
        return not earlier and bool(unused and self.main.missing(fields))

    def _main(self, sample: list[Row], formats: list[Format]) -> Format | None:
        read = []
        for record in sample:
            with suppress(RowError):  # it is named when its turn comes
                read.append(self.fields(record))
        present = {field for _, naming in read for field in naming.fields}
        empty = None
        for format in formats:
            votes = [_accepts(format, fields) for fields, _ in read if not format.missing(fields)]
            if votes and 2 * sum(votes) >= len(votes):
                return format
            if not votes and not format.missing(present) and format.accepts is Format.accepts:
                empty = empty or format  # its columns are there, but null in every row so far
        return empty

    def _one_text_column(self, sample: list[Row]) -> str | None:
        if not _STRUCTURE.isdisjoint(ColumnMapping(self.columns, self._overrides).fields):
            return None
        texts = [
            name
            for name in self.columns
            if not is_index(name) and not IDENTIFIER_COLUMN.fullmatch(column_key(name))
            if any(isinstance(record.get(name), str) and not _NUMERIC.fullmatch(record[name]) for record in sample)
        ]
        nested = any(isinstance(value, list | dict) for record in sample for value in record.values())
        return texts[0] if len(texts) == 1 and not nested else None
