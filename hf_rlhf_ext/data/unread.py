"""Find the columns that look like a part of the task, but whose text does not reach the model."""

import re
from collections.abc import Iterator
from contextlib import suppress

from ..records import Row
from .column_names import CONTEXT_COLUMNS, IDENTIFIER_COLUMN, MESSAGE_COLUMNS, OPTION_COLUMN, column_key, is_index
from .columns import ColumnMapping, Overrides
from .errors import RowError
from .examples import Example
from .fields import MappedRecord
from .formats import Format
from .messages import GAP
from .multiple_choice import has_options
from .values import parse_cell
from .vendors import TOOL_COLUMNS

# The names under which files keep a filled-in prompt template beside the parts that fill it.
_TEMPLATE_NAMES = "prompt|question|instruction|query|problem|input|text"
_TASK_NAMES = (
    *CONTEXT_COLUMNS,
    *MESSAGE_COLUMNS,
    *TOOL_COLUMNS,
    OPTION_COLUMN.pattern,
    _TEMPLATE_NAMES,
    "system(_?(prompt|message|instruction))?|history|content|review",
    "(choice|option|ending|image|audio|video|instruction|input|fact|rule|constraint|number|num)s?",
    r"(sentence|text|question|input|context|passage)_?[\dab]?",
    "((starter|source|buggy|original|input)_)?code(_snippet)?|program|snippet|(function_)?signature",
    "((db|sql|table|database)_)?schema|sql_context|create_table|evidence|background|scenario|situation",
    "claim|statement|abstract|transcript|caption|puzzle|grid|board|equation|expression",
)
_TASK_COLUMN = re.compile("|".join(_TASK_NAMES))
_TEMPLATE_COLUMN = re.compile(_TEMPLATE_NAMES)
_ANSWER_COLUMN = re.compile("response|completion|output|answer|solution")
_WORKING_COLUMN = re.compile("sql|rationale|explanation|reasoning|summary|translation")
# Prompt rows keep these for the reward functions, and the model is not meant to see them.
_REWARD_COLUMN = re.compile(
    "answer|solution|response|completion|output|target|truth|gold|reference|expected|label|predict|generat|chosen|"
    "rejected|reason|rationale|explanation|think|feedback|critique|rubric|criteri|test|check|verif|summary|"
    "translation|sql|meta|info|kwargs"
)

# Eight words, or two lines, or a dozen characters of a script that has no spaces.
_PROSE = re.compile(r"(\S+\s+){8}|[^\n]*\n|[^\u3040-\u9fff]*+([\u3040-\u9fff][^\u3040-\u9fff]*+){12}")
_SHORTEST_DISTINCTIVE_PROMPT = 20  # characters; a shorter prompt may occur in another column by chance
_MESSAGE_TEXT_KEYS = ("content", "value", "text", "parts", "path", "reasoning_content")


class UnreadColumnFinder:
    """Looks through the records of one file for columns that the examples leave out.

    Args:
        kind: The kind of rows that is being loaded.
        overrides: The user's `columns=`. A column that it maps to None is left out on purpose.
        thorough_records: How many of the first records are looked at. Of the later ones, only a record that fills
            another set of columns is.
    """

    def __init__(self, kind: str, overrides: Overrides, thorough_records: int) -> None:
        self._kind = kind
        self._overrides = overrides
        self._thorough_records = thorough_records
        self._seen_column_sets: set[tuple[str, ...]] = set()
        self._prompts: set[str] = set()
        self._unmapped_values: dict[str, set[str]] = {}

    def in_record(self, index: int, record: MappedRecord, format: Format, examples: list[Example]) -> list[str]:
        """Return the unread columns of the file's record at `index`, which was read as `examples`."""
        filled = tuple(name for name, value in record.columns.items() if isinstance(value, str | list | dict) and value)
        if not examples or (index >= self._thorough_records and filled in self._seen_column_sets):
            return []
        self._seen_column_sets.add(filled)

        prompt_texts = list(_texts([examples[0].prompt, examples[0].text]))
        parts = [[each.prompt, each.text, each.answer, each.rejected, each.steps, each.segments] for each in examples]
        read_text = "\n".join(_texts(parts))
        self._prompts.add("\n".join(prompt_texts))
        last_prompt = prompt_texts[-1] if prompt_texts else ""

        rewritten = _rewritten_columns(record.fields, record.mapping, format)
        unread = []
        for column in filled:
            key = column_key(column)
            if column in rewritten or self._overrides.get(key, column) is None:
                continue
            is_unmapped = column not in record.mapping.fields.values()
            texts = _missing_texts(record.columns[column], read_text, every_key=is_unmapped)
            texts = [text for text in texts if not _is_filled_template(key, text, last_prompt)]
            is_identifier = is_index(column) or IDENTIFIER_COLUMN.fullmatch(key)
            if any(self._matters(key, text, examples[0], is_unmapped=is_unmapped) for text in texts):
                unread.append(column)
            elif texts and is_unmapped and not is_identifier and not self._is_for_rewards(key):
                self._unmapped_values.setdefault(column, set()).add("\n".join(texts))
        return unread

    def in_file(self) -> list[str]:
        """Return the columns that tell the rows apart, if all rows have one prompt: the task must be in them."""
        if len(self._prompts) != 1 or self._prompts == {""}:
            return []
        return [column for column, values in self._unmapped_values.items() if len(values) > 1]

    def _matters(self, key: str, text: str, example: Example, *, is_unmapped: bool) -> bool:
        """Return whether an unread `text`, from the column `key`, may be a part of the example."""
        if _TASK_COLUMN.fullmatch(key):
            return True
        if self._kind != "prompt" and example.text is not None and _ANSWER_COLUMN.fullmatch(key):
            return True
        if self._kind == "sft" and _WORKING_COLUMN.fullmatch(key):
            return True
        return is_unmapped and not self._is_for_rewards(key) and bool(_PROSE.match(text))

    def _is_for_rewards(self, key: str) -> bool:
        return self._kind == "prompt" and bool(_REWARD_COLUMN.search(key))


def _rewritten_columns(fields: Row, mapping: ColumnMapping, format: Format) -> list[str | None]:
    """Return the columns that are read, but in a form that a search for their text would miss."""
    columns = [mapping.fields.get("tools")]
    if "messages" in format.fields:
        columns.append(mapping.fields.get("messages"))
    if has_options(fields):
        columns.append(mapping.fields.get("choices"))
    return columns


def _is_filled_template(key: str, text: str, prompt: str) -> bool:
    """Return whether `text` is the prompt again, inside a template."""
    if not prompt:
        return False
    if _TEMPLATE_COLUMN.fullmatch(key):
        return all(paragraph in text for paragraph in prompt.split(GAP))
    return not _TASK_COLUMN.fullmatch(key) and len(prompt) >= _SHORTEST_DISTINCTIVE_PROMPT and prompt in text


def _missing_texts(value: object, read_text: str, *, every_key: bool) -> list[str]:
    if isinstance(value, str) and value.strip() not in read_text:
        with suppress(RowError):  # a table's cell may spell out a list
            value = parse_cell(value, "")
    return [text for text in _texts(value, every_key=every_key) if text not in read_text]


def _texts(value: object, *, every_key: bool = False) -> Iterator[str]:
    """Yield the texts inside `value`: those of messages or, with `every_key`, all texts and numbers."""
    if isinstance(value, dict):
        value = list(value.values()) if every_key else [value.get(key) for key in _MESSAGE_TEXT_KEYS]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, every_key=every_key)
    elif isinstance(value, str) and value.strip():
        yield value.strip()
    elif every_key and type(value) in (int, float):
        yield str(value)
