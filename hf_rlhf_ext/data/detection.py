"""Every format, finding a file's from its first records, and the columns that it would leave unread."""

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from string import ascii_uppercase

from ..records import Row
from ..terminal import get_logger
from . import instructions, preferences, steps
from .columns import CONTEXT, OPTION, VERDICTS, ColumnMapping, Overrides, column_key, is_index
from .errors import DataError, RowError
from .examples import Example, Format
from .instructions import has_options, passages_of, read_multiple_choice, with_options

logger = get_logger(__name__)

KINDS = ("sft", "preference", "prompt", "value", "stepwise", "spans")
_TREES = ("sft", "preference", "prompt")
_PAIRS = ("sft", "preference", "prompt", "value")
_JUDGED = ("sft", "preference", "value")
_STEPS = ("stepwise", "value")
_ANSWERS = ("sft", "value")
_PROMPT = ("prompt",)
_ASKED = "prompt|question"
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
_IDENTIFIER = re.compile(r"(.*_)?(id|idx|uid|uuid|index|url|date|timestamp)")
_NUMERIC = re.compile(r"[\d\s.,+-]*")
# With one of these, the one text column is a part of some other format, not plain text.
_STRUCTURE = {"messages", "chosen", "rejected", "completions", "instances", "ground_truth", "reward_model"}

_ASKS = re.compile(
    "|".join([*CONTEXT, OPTION.pattern, "prompt|question|instruction|query|problem|input"])
    + "|(choice|option|ending|image|audio|video)s?"
)
_ANSWERING = re.compile("response|completion|output|answer|solution")
_WORKING = re.compile("code|program|sql|rationale|explanation|reasoning|summary|translation")
_PROSE = re.compile(r"\s*(\S+\s+){8}")


def gathered(fields: Row) -> Iterator[Example]:
    """Stands for the reader of formats whose rows go into a `Forest`, and come out at the source's end."""
    return iter(())


_SELF_LABELLED = [
    Format("OpenAssistant messages", ("message_id", "role", "text"), _TREES, gathered),
    Format("OpenAssistant trees", ("prompt",), _TREES, gathered, instructions.is_tree),
    Format("PRM800K", ("question", "label"), _STEPS, steps.read_prm800k, steps.is_prm800k),
    Format("PRM800K", ("question", "label"), _PROMPT, steps.read_prm800k_problem, steps.is_prm800k),
    Format("Math-Shepherd", ("input", "label"), _STEPS, steps.read_math_shepherd, steps.is_math_shepherd),
    Format("Math-Shepherd", ("input", "label"), _PROMPT, steps.read_math_shepherd_problem, steps.is_math_shepherd),
    Format("marked spans", (steps.MARKED, steps.SPANS), ("spans",), steps.read_spans, steps.has_spans),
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


def formats_of(kind: str) -> list[Format]:
    label = ("label",) if kind == "value" else ()
    formats = [*_SELF_LABELLED, *(replace(format, needs=format.needs + label) for format in _UNLABELLED)]
    return [format for format in formats if kind in format.kinds]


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
        fields = {ours: value for ours, value in values if not _is_null(value)}
        if isinstance(request := fields.get("input"), dict) and request.get("messages"):  # OpenAI's pairs
            del fields["input"]
            fields |= {key: request[key] for key in ("messages", "tools") if request.get(key)}
        if isinstance(question := fields.get("question"), dict) and {"stem", "choices"} <= question.keys():  # AI2's
            fields |= {"question": question["stem"], "choices": question["choices"]}
        if contexts := [record[name] for name in naming.contexts if not _is_null(record[name])]:
            fields["context"] = [passage for context in contexts for passage in passages_of(context)]
        if options := [record[name] for name in naming.options if not _is_null(record[name]) and record[name] != ""]:
            fields["choices"] = dict(zip(ascii_uppercase, options, strict=False))
        return with_options(fields), naming

    def format_of(self, fields: Row, naming: ColumnMapping) -> Format:
        """Rows of other formats may share a file, but a row with only a part of the file's main format is broken."""
        for format in self._fitting(tuple(fields)):
            if format.accepts(fields):
                if format is self.main or not self._is_broken(fields, format):
                    if naming.ambiguous:
                        naming.check(format.fields - {"question"} if "prompt" in fields else format.fields)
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
            votes = [format.accepts(fields) for fields, _ in read if not format.missing(fields)]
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
            if not is_index(name) and not _IDENTIFIER.fullmatch(column_key(name))
            if any(isinstance(record.get(name), str) and not _NUMERIC.fullmatch(record[name]) for record in sample)
        ]
        nested = any(isinstance(value, list | dict) for record in sample for value in record.values())
        return texts[0] if len(texts) == 1 and not nested else None


def _is_null(value: object) -> bool:
    return value is None or (type(value) is float and value != value)


def unread_columns(record: Row, example: Example, kind: str, named: Container[str]) -> list[str]:
    """The columns of `record` whose text `example` lacks. A filled-in template of its prompt is not among them.

    `named` holds the columns that stand for a field of ours. Prompt rows keep the others for the rewards.
    """
    asked = _texts([example.prompt, example.text])
    read = "\n".join(asked + _texts([example.answer, example.rejected, example.steps, example.segments]))

    def matters(name: str, text: str) -> bool:
        key, is_spare = column_key(name), kind != "prompt" and name not in named
        if _ASKS.fullmatch(key) or (example.text is not None and kind != "prompt" and _ANSWERING.fullmatch(key)):
            return True
        return kind == "sft" and bool(_WORKING.fullmatch(key)) or is_spare and bool(_PROSE.match(text))

    return [
        name
        for name, value in record.items()
        if any(matters(name, x) and x not in read and not (asked and asked[-1] in x) for x in _texts(value))
    ]


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        return _texts([value.get(key) for key in ("content", "value", "text", "path", "reasoning_content")])
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [value.strip()] if isinstance(value, str) and value.strip() else []
