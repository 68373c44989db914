"""Finding the format of a file from its first records, and of each record within it."""

import re
from functools import lru_cache

from ...records import Row
from ...terminal import get_logger
from ..columns import Naming, Overrides, column_key, is_index
from ..errors import DataError, RowError
from .catalogue import formats_of
from .example import Format

logger = get_logger(__name__)

_EXPECTED = {
    "sft": "text; messages; prompt + completion; question + answer; instruction + output; chosen + rejected",
    "preference": "chosen + rejected, with or without prompt",
    "prompt": "prompt; question; instruction; messages; text",
    "value": "prompt + completion + label; prompt + input + value; chosen + rejected",
    "stepwise": "prompt + completions + labels; problem + steps + label",
}
_EXAMPLES = {
    "sft": '{"text": ...} or columns={"question": ..., "answer": ...}',
    "preference": '{"prompt": ..., "chosen": ..., "rejected": ...}',
    "prompt": '{"prompt": ...}',
    "value": '{"prompt": ..., "completion": ..., "label": ...}',
    "stepwise": '{"prompt": ..., "completions": ..., "labels": ...}',
}
_ASKING = {"prompt", "question", "input", "messages"}
_IDENTIFIER = re.compile(r"(.*_)?(id|idx|uid|uuid|index|url|date|timestamp)")
_NUMERIC = re.compile(r"[\d\s.,+-]*")
# With one of these, the one text column is a part of some other format, not plain text.
_STRUCTURE = {"messages", "chosen", "rejected", "completions", "instances", "ground_truth", "reward_model"}


class Detector:
    """Reads one file's records by our names. `sample` holds its first ones; `where` names the first of those."""

    def __init__(self, sample: list[Row], kind: str, overrides: Overrides, where: str) -> None:
        self.columns = list(dict.fromkeys(name for record in sample for name in record))
        self.seen = ", ".join(repr(name) for name in self.columns[:40]) or "none"
        self._overrides = dict(overrides)
        self._naming = lru_cache(maxsize=256)(lambda columns: Naming(columns, self._overrides))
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

    def fields(self, record: Row) -> tuple[Row, Naming]:
        """The record's values by our names, without the null ones (pandas writes NaN for null)."""
        naming = self._naming(tuple(record))
        values = ((ours, record[theirs]) for ours, theirs in naming.fields.items())
        fields = {ours: value for ours, value in values if not _is_null(value)}
        if isinstance(request := fields.get("input"), dict) and request.get("messages"):  # OpenAI's pairs
            del fields["input"]
            fields |= {key: request[key] for key in ("messages", "tools") if request.get(key)}
        if isinstance(question := fields.get("question"), dict) and {"stem", "choices"} <= question.keys():  # AI2's
            fields |= {"question": question["stem"], "choices": question["choices"]}
        return fields, naming

    def format_of(self, fields: Row, naming: Naming) -> Format:
        """Rows of other formats may share a file, but a row with only a part of the file's main format is broken."""
        for format in self._fitting(tuple(fields)):
            if format.accepts(fields):
                if format is self.main or not self._is_broken(fields, format):
                    if naming.ambiguous:
                        naming.check(format.fields - {"question"} if "prompt" in fields else format.fields)
                    return format
                break
        needs = (self.main.missing(fields) or self.main.needs)[0].split("|")
        names = Naming(self.columns, self._overrides).fields
        name = next((names[field] for field in needs if field in names), needs[0])
        fault = "is missing, null or empty" if self.main.missing(fields) else f"is not in the form of {self.main.name}"
        raise RowError(f'"{name}" {fault} (the columns are {self.seen}; columns= names others)')

    def _is_broken(self, fields: Row, format: Format) -> bool:
        earlier = self._formats.index(format) < self._formats.index(self.main)
        used = format.fields | (_ASKING if format.fields & _ASKING else set())
        unused = (self.main.fields & fields.keys()) - used
        return not earlier and bool(unused and self.main.missing(fields))

    def _main(self, sample: list[Row], formats: list[Format]) -> Format | None:
        read = [self.fields(record) for record in sample]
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
        if not _STRUCTURE.isdisjoint(Naming(self.columns, self._overrides).fields):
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
