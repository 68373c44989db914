"""Turn a record into its fields: its values under our names, in the shapes that the formats' readers expect."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from string import ascii_uppercase
from typing import NamedTuple

from ..records import Row
from .column_names import column_key
from .columns import ColumnMapping, Overrides, list_columns
from .errors import AmbiguityError, RowError
from .files import TableRow
from .formats import PAIR_KINDS, STEP_KINDS
from .instructions import list_passages
from .messages import as_system_text
from .multiple_choice import with_options
from .preferences import SIDES
from .step_labels import StepLabelReader
from .truth import TruthFinder
from .values import as_list, is_null
from .vendors import fields_inside_messages, find_contents_column, find_tools_column


class MappedRecord(NamedTuple):
    """A record of a file, with its fields.

    Attributes:
        columns: The record as the file has it.
        fields: Its values under our names, without the null ones. Where a column could be the right answer, there are
            two more: `truths`, a list of `Candidate`s, and `column_names`, which is `mapping.fields`.
        mapping: The column that each field came from.
    """

    columns: Row
    fields: Row
    mapping: ColumnMapping


class FieldReader:
    """Reads the fields of one file's records. The file's first records show what its columns hold.

    Args:
        sample: The file's first records.
        kind: The kind of rows that is being loaded.
        overrides: The user's `columns=`.

    Attributes:
        file_mapping: The mapping for all the columns of the sample. One record may have fewer.

    Raises:
        AmbiguityError: If the sample shows that the file has two readings.
    """

    def __init__(self, sample: Sequence[Row], kind: str, overrides: Overrides) -> None:
        columns = list_columns(sample)
        self._kind = kind
        if kind in PAIR_KINDS:
            _check_listed_sides(sample, ColumnMapping(columns, overrides))
        self._truths = TruthFinder(sample, kind)
        self._step_labels = StepLabelReader(sample, overrides) if kind in STEP_KINDS else None

        # Columns that are recognised by their values are treated as if the user had named them.
        all_overrides = dict(overrides) | _infer_overrides(sample, kind, overrides)
        if self._step_labels:
            all_overrides |= self._step_labels.overrides
        self.file_mapping = ColumnMapping(columns, all_overrides)
        self._map_columns = lru_cache(maxsize=256)(lambda columns: ColumnMapping(columns, all_overrides))

        # A null list of faults says that there are none, while null `feedback` says that nobody looked.
        spans_column = self.file_mapping.fields.get("spans")
        self._null_means_no_spans = kind == "spans" and bool(spans_column) and column_key(spans_column) != "feedback"

    def read(self, record: Row) -> MappedRecord:
        mapping = self._map_columns(tuple(record))
        fields = {field: record[column] for field, column in mapping.fields.items() if not is_null(record[column])}
        _unpack_nested_fields(fields)

        if self._step_labels:
            fields = self._step_labels.restate(fields)
        if self._null_means_no_spans and fields.get("spans", "") == "":
            fields["spans"] = []

        contexts = [record[column] for column in mapping.contexts if not is_null(record[column])]
        if contexts:
            fields["context"] = [passage for context in contexts for passage in list_passages(context)]
        options = [record[column] for column in mapping.options if not is_null(record[column]) and record[column] != ""]
        if options:
            fields["choices"] = dict(zip(ascii_uppercase, options, strict=False))

        if self._kind in ("sft", "prompt") and (truths := self._truths.candidates(record, fields, mapping)):
            fields |= {"truths": truths, "column_names": mapping.fields}
        return MappedRecord(record, with_options(fields), mapping)


def _unpack_nested_fields(fields: Row) -> None:
    """Bring out the fields that some formats keep inside other fields. `fields` is changed in place."""
    if "system" in fields:
        fields["system"] = as_system_text(fields["system"]) if fields["system"] else ""
    if "messages" in fields:
        inside = fields_inside_messages(fields["messages"])
        if fields.get("tools"):  # a column of tools wins over tools inside a message
            inside.pop("tools", None)
        fields |= inside
    for side in SIDES:
        if f"{side}_answers" in fields:
            fields[side] = as_list(fields[f"{side}_answers"], f"{side}_answers")
    question = fields.get("question")
    if isinstance(question, dict) and {"stem", "choices"} <= question.keys():  # AI2's datasets, such as ARC
        fields |= {"question": question["stem"], "choices": question["choices"]}


def _infer_overrides(sample: Sequence[Row], kind: str, overrides: Overrides) -> dict[str, str | None]:
    """Return the overrides for columns whose name alone does not say what they hold."""
    inferred: dict[str, str | None] = {}
    for field, column in (("messages", find_contents_column(sample)), ("tools", find_tools_column(sample))):
        user_has_ruled = field in overrides or column in overrides.values() or column_key(column) in overrides
        if column and column_key(column) != field and not user_has_ruled:
            inferred[field] = column

    # `steps` is an alias of `completions`. But steps with scores are the parts of one answer, and not rival answers.
    has_completions = "completions" in overrides or "completions" in map(column_key, list_columns(sample))
    if kind in ("sft", "preference") and not has_completions:
        inferred["completions"] = None
    return inferred


def _check_listed_sides(sample: Sequence[Row], mapping: ColumnMapping) -> None:
    """Ask whether a table's cell that spells out a list of texts is several answers, or one answer that is a list."""
    chosen = mapping.fields.get("chosen")
    rejected = mapping.fields.get("rejected")
    if not (isinstance(sample[0], TableRow) and chosen and rejected) or "chosen" in mapping.given:
        return
    are_lists_of_texts = False
    with suppress(RowError):
        lists = [as_list(record[column], column) for record in sample for column in (chosen, rejected)]
        are_lists_of_texts = all(isinstance(item, str) for items in lists for item in items)
    if are_lists_of_texts:
        raise AmbiguityError(
            f'"{chosen}" and "{rejected}" hold lists of texts. If each item is a whole answer, pass '
            f'columns={{"chosen_answers": "{chosen}", "rejected_answers": "{rejected}"}}; if each list is one '
            f'answer, pass columns={{"chosen": "{chosen}"}}'
        )
