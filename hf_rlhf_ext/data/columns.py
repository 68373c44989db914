"""Their column names to ours, and the numbers and lists that a table's cells hold as text."""

import ast
import json
import math
import re
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from typing import Any

from .errors import MAX_NESTING, TOO_DEEP, AmbiguityError, DataError, RowError, wrong_type

# Our name, then the other names that it goes by. Ours wins; two others at once are ambiguous.
_ALIASES = {
    "messages": ("conversations", "conversation", "message_data", "dialog", "dialogue", "chat", "context_messages"),
    "question": ("instruction", "query", "problem"),
    "response": ("output", "solution", "answer", "answers", "target"),
    "text": ("sentence", "content", "review", "review_text", "reviewtext", "review_body"),
    "system": ("system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("functions",),
    "chosen": ("chosen_response", "response_chosen", "text_chosen", "chosen_text", "preferred", "response_j"),
    "rejected": ("reject", "rejected_response", "response_rejected", "text_rejected", "rejected_text", "response_k"),
    "chosen_answers": ("chosen_responses",),
    "rejected_answers": ("rejected_responses",),
    "rejected_prompt": ("reject_prompt",),
    "sft_weight": ("weights",),
    "label": ("value", "score", "reward", "kto_tag"),
    "completions": ("steps",),
    "ground_truth": ("gold_answer", "answer"),
}
MESSAGE_COLUMNS = ("messages", *_ALIASES["messages"])
# Two answers, and the column that says which is the better.
VERDICTS = (
    ("response_0", "response_1", "better_response_id"),
    ("response_1", "response_2", "better_response_id"),
    ("response_1", "response_2", "overall_preference"),
    ("response_a", "response_b", "winner"),
    ("human_ref_a", "human_ref_b", "labels"),
    ("response_0", "response_1", "winner"),
    ("response_1", "response_2", "winner"),
)
ANSWER_MARKS = (("a", "b", "c"), ("0", "1", "2"), ("1", "2", "3"))
"""What the names of two answers' columns may end in, and what a third column would, which makes them no pair."""
_ANSWER_STEMS = ("response", "answer", "output", "completion", "conversation", "generation", "candidate", "summary")
_ANSWER_FIELDS = frozenset(field for names in VERDICTS for field in names[:2])
_SCORE_STEMS = ("score", "rating", "reward", "winner_model")
_VERDICT_COLUMNS = (
    *("winner", "verdict", "preference", "preferred", "label", "human_label", "human_preference", "choice", "chosen"),
    *("better", "judgment", "judgement", "decision"),
)
TRUTH_COLUMNS = (
    *("answer", "final_answer", "expected_answer", "gt_answer", "ground_truth_answer", "solution"),
    *("reference_answer", "correct_answer", "reference", "gold", "target", "true_answer", "right_answer"),
    *("target_answer", "golden_answer", "golden_answers", "gold_answers", "gold_label", "expected_output"),
    *("expected", "gt", "truth"),
)
"""Columns that may hold a prompt's right answer, where no column is called `ground_truth` or `gold_answer`."""
_DISPUTING_COLUMN = re.compile(
    "label|answers|(correct|true|gold|golden|right|actual|real|ideal|standard|expected|reference|target|gt|ground_truth)"
    "(_(answer|label|output|result|solution|value))?s?"
)
IDENTIFIER = re.compile(r"(.*_)?(id|idx|uid|uuid|index|url|date|timestamp)")
# Names that are ours alone.
_OWN = (
    *("prompt", "completion", "input", "context", "history", "instances", "segments", "labels", "chosen_prompt"),
    *("weight", "margin", "pass_rate", "data_source", "extra_info", "reward_model", "metadata", "split_group"),
    *("message_id", "parent_id", "role", "rank", "deleted", "chat_template_kwargs"),
    *("mistake_index", "mistake_number"),
)
# Names too common to claim: they are read only together, and only where no column asks or answers by another name.
_COUPLES = (
    {"question": "inputs", "response": "targets"},
    {"question": "user", "response": "assistant"},
    {"question": "human", "response": "assistant"},
    {"question": "context", "response": "response"},
    {"question": "input_text", "response": "output_text"},
    {"question": "text_input", "response": "output"},
)
# Fields that take the first of these columns that is there. For a reward, the column stays as it is.
SPARE = {
    "spans": ("spans", "errors", "entities", "feedback"),
    "prediction": ("prediction", "prediction_1"),
    "outcome": ("success", "is_success", "resolved", "solved", "passed", "is_correct", "correctness", "reward"),
    "sampled": ("sampled",),
    "choices": ("choices", "options"),
    "right_choice": ("answerkey", "answer_key", "answer_idx", "answer_index", "correct", "correct_option"),
    "reasoning": ("reasoning", "reasoning_content", "thinking", "complex_cot", "cot", "chain_of_thought"),
    **{name: (name,) for name in ("responses", "scores", *(name for names in VERDICTS for name in names))},
    "overall_preference": ("overall_preference", "preference_strength"),
    "first_score": (),
    "second_score": (),
}
CONTEXT = (
    *("context", "contexts", "passage", "passages", "document", "documents", "article", "paragraph", "story", "body"),
    *("post", "table", "premise", "hypothesis", "hint"),
)
"""Columns that are part of a question, in every kind of row. They stand before it, in the file's order."""
OPTION = re.compile(r"[a-j]|(?:choice|option|ending|op)_?(?:[a-j]|\d)")
"""A column with one option of a multiple-choice question."""
_SPAN, _SPAN_LABELS = ("start", "end", "label"), ("label", "error_type", "label_type", "type", "kind")
_INDEX = re.compile(r"|unnamed:_\d+|__index_level_\d+__")
Overrides = Mapping[str, str | None]
KNOWN = frozenset([*_ALIASES, *_OWN, *SPARE, *(alias for aliases in _ALIASES.values() for alias in aliases)])
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))", re.ASCII)  # not 1,000, which has two readings
_TRUTH = {"true": True, "false": False, "+": True, "-": False, "positive": True, "negative": False}
# A value as Python prints it, and the space before the next one where no comma stands between.
_PRINTED = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.]++|[]}])(\s+(?=[-\w'"[{]))?""", re.DOTALL)


@lru_cache(maxsize=4096, typed=True)
def column_key(name: object) -> str:
    """`Chosen Prompt` and ` chosen_prompt ` are one name."""
    return re.sub(r"[\s-]+", "_", str(name).strip(" \t\n\xa0\ufeff\u200b").lower())


def is_index(name: object) -> bool:
    """Whether `name` is what pandas calls a saved index."""
    return bool(_INDEX.fullmatch(column_key(name)))


def is_null(value: object) -> bool:
    """Whether `value` is null, or the NaN that pandas writes for null."""
    return value is None or (type(value) is float and value != value)


class ColumnMapping:
    """Which of `columns` holds each of our fields. `overrides` maps our names to theirs, or to None for no column."""

    def __init__(self, columns: Iterable[str], overrides: Overrides) -> None:
        columns = list(columns)
        free = {column_key(name): name for name in columns}
        given = {}
        for ours, theirs in overrides.items():
            if theirs is not None and (theirs in columns or column_key(theirs) in free):
                given[ours] = theirs if theirs in columns else free[column_key(theirs)]
        free = {key: name for key, name in free.items() if name not in given.values()}
        self.ambiguous: dict[str, list[str]] = {}
        self.fields = {key: name for key, name in free.items() if key in _OWN or key in _ALIASES}
        for ours, aliases in _ALIASES.items():
            found = [free[alias] for alias in aliases if alias in free]
            if ours == "response":
                found = [free["solution"]] if {*map(column_key, found)} == {"solution", "answer"} else found
                # Of several models' responses, the first is the answer.
                found = found or [name for key, name in free.items() if _is_model_response(key)][:1]
            if found and ours not in self.fields:
                self.fields[ours] = found[0]
                if len(found) > 1 and ours not in given and ours != "ground_truth":
                    self.ambiguous[ours] = found
        self.fields = {ours: name for ours, name in self.fields.items() if overrides.get(ours, name)} | given
        self.given = frozenset(given)
        self._settle(given, free)
        self._fill({key: name for key, name in free.items() if overrides.get(key, name)}, overrides)

    def check(self, used: Container[str], record: Mapping[str, Any]) -> None:
        """Refuses to guess between two columns for a field that is `used`, unless they hold the same value."""
        for field, names in self.ambiguous.items():
            if field in used and field in self.fields and any(record[name] != record[names[0]] for name in names):
                choices = " or ".join(f'columns={{"{field}": "{name}"}}' for name in names)
                raise AmbiguityError(f"the {field} could be in any of the columns {', '.join(names)}; pass {choices}")

    def _settle(self, given: Mapping[str, str], free: Mapping[str, str]) -> None:
        """Fields that stand in for each other: one that the caller named puts its rivals out."""
        if "instruction" in free and "output" in free and "completion" not in self.fields and "prompt" not in given:
            self.fields.pop("prompt", None)  # in Alpaca's copies it is the filled-in template, often with the answer
        rivals = {
            "text": ("messages", "prompt", "question", "input", "chosen", "segments", "parent_id", "message_id"),
            "messages": ("prompt", "question"),
            "prompt": ("messages", "question"),
            "question": ("messages", "prompt"),
            "completion": ("messages", "response", "chosen", "instances"),
            "response": ("messages", "completion", "chosen", "instances"),
        }
        for field in given:
            for rival in rivals.get(field, ()):
                if rival not in given:
                    self.fields.pop(rival, None)
        if "context" in given and "prompt" in self.fields:  # a context stands before a question, and not a raw prompt
            self.fields["question"] = self.fields.pop("prompt")

    def _fill(self, free: Mapping[str, str], overrides: Overrides) -> None:
        """Fields that no column is named for, but that the other columns point to."""

        def take(ours: str, *keys: str) -> None:
            if ours not in self.fields and ours not in overrides and (found := [k for k in keys if k in free]):
                self.fields[ours] = free[found[0]]

        for chosen, rejected in (
            ("preferred_output", "non_preferred_output"),
            ("chosen_messages", "rejected_messages"),
        ):
            if chosen in free and rejected in free:
                take("chosen", chosen)
                take("rejected", rejected)
        self._find_two_answers(free, overrides)
        if self.fields.keys().isdisjoint(("prompt", "question", "input", "messages", "text", "chosen_prompt")):
            for couple in _COUPLES:
                responses = (None, free.get("response"), free.get(couple["response"]))
                if set(couple.values()) <= free.keys() and self.fields.get("response") in responses:
                    for ours, key in couple.items():
                        take(ours, key)
            if "chosen" in self.fields or any(names[0] in free or names[0] in self.fields for names in VERDICTS):
                take("question", "context", *["history"] * ("human_ref_a" in free))
            for name in ("context", "history"):
                if self.fields.get(name) == self.fields.get("question"):
                    self.fields.pop(name, None)
        if "rejected" in self.fields:
            take("chosen", "response")
        is_answer = self.fields.get("ground_truth", "") == free.get("answer")
        if is_answer and "reward_model" in self.fields and "ground_truth" not in overrides:
            del self.fields["ground_truth"]  # verl reads its own, whatever the source set left beside it
        for ours, keys in SPARE.items():
            if {"outcome": "label"}.get(ours) not in overrides:
                take(ours, *keys)
        truth_keys = [key for key in free if key in TRUTH_COLUMNS or _DISPUTING_COLUMN.fullmatch(key)]
        self.truth_columns: dict[str, str] = {key: free[key] for key in truth_keys if "ground_truth" not in overrides}
        unclaimed = {key: name for key, name in free.items() if key == "context" or name not in self.fields.values()}
        is_open = (
            "question" in self.fields and "context" not in overrides and self.fields["question"] != free.get("context")
        )
        self.contexts: list[str] = [name for key, name in unclaimed.items() if is_open and key in CONTEXT]
        options = sorted(key for key in unclaimed if OPTION.fullmatch(key))
        is_series = len({key[:-1] for key in options}) == 1 and "".join(key[-1] for key in options)[:2] in (
            "ab",
            "01",
            "12",
        )
        is_series &= "choices" not in (*self.fields, *overrides) and "question" in self.fields
        self.options: list[str] = [unclaimed[key] for key in options if is_series]

    def _find_two_answers(self, free: Mapping[str, str], overrides: Overrides) -> None:
        """Find two columns such as `output_1` and `output_2`, and the verdict or the scores that compare them."""
        if "rejected" in self.fields:
            return

        def column(stem: str, mark: str) -> str | None:
            return free.get(f"{stem}_{mark}") or free.get(f"{stem}{mark}")

        for first, second, third in ANSWER_MARKS:
            found = {}
            for stem in _ANSWER_STEMS if self.given.isdisjoint(_ANSWER_FIELDS) else ():
                has_more = column(stem, third) or (first == "1" and column(stem, "0"))
                if column(stem, first) and column(stem, second) and not has_more:
                    found = {f"response_{first}": column(stem, first), f"response_{second}": column(stem, second)}
                    break
            if not found and not {f"response_{first}", f"response_{second}"} <= self.given:
                continue
            for stem in reversed(_SCORE_STEMS):
                if column(stem, first) and column(stem, second):
                    found |= {"first_score": column(stem, first), "second_score": column(stem, second)}
            found["winner"] = next((free[key] for key in _VERDICT_COLUMNS if key in free), None)
            self.fields |= {field: name for field, name in found.items() if name and field not in overrides}
            return


def own_names(columns: Overrides | None, kind: str) -> Overrides:
    """`columns=` with our names for its keys, which may be any of their aliases."""
    if not isinstance(columns, Mapping | None):
        raise DataError(f'columns={columns!r} is not a dict from our names to the file\'s, like {{"prompt": "query"}}.')
    names = {}
    for name, theirs in (columns or {}).items():
        key = "ground_truth" if kind == "prompt" and name == "answer" else column_key(name)
        key = {"response1": "response_1", "response2": "response_2"}.get(key, key)
        if key not in KNOWN and theirs is not None:
            raise DataError(
                f"columns= maps our names to the file's, and {name!r} is not one of ours: "
                f"{', '.join(sorted({*_ALIASES, *_OWN, *SPARE}))}."
            )
        names[next((ours for ours, aliases in _ALIASES.items() if key in aliases), key)] = theirs
    return names


def _is_model_response(key: str) -> bool:
    return key.endswith("_response") and key not in KNOWN


def as_text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(field, value, "text")
    return value


def as_number(value: object, field: str) -> bool | int | float:
    """A finite number or a truth value, of the type that it was written in."""
    if isinstance(value, str):
        word = value.strip().lower()
        if word in _TRUTH:
            return _TRUTH[word]
        if _DECIMAL_COMMA.fullmatch(word):
            word = word.replace(",", ".")
        if not _NUMBER.fullmatch(word):
            raise RowError(f"is {value[:40]!r}; expected a number such as 1 or 0.5, or true or false", field)
        value = int(word) if word.lstrip("+-").isdigit() and len(word) < 19 else float(word)
    if hasattr(value, "item"):  # NumPy and torch scalars
        value = value.item()
    if not isinstance(value, int | float):
        raise wrong_type(field, value, "a number")
    if isinstance(value, float) and not math.isfinite(value):
        raise RowError(f"is {value}; expected a finite number", field)
    return value


def unpacked(value: object, field: str) -> Any:
    """The list or object that a cell spells out, in JSON or as Python or NumPy prints it. Others pass through."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        try:
            spelled = json.loads(value)
        except ValueError:
            # NumPy prints no commas, and Python would read ['a' 'b'] as ['ab'].
            spelled = ast.literal_eval(_PRINTED.sub(lambda item: item[1] + "," * bool(item[2]), value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise RowError(f"starts like a list or an object, but is not valid JSON: {value[:40]!r}", field) from None
    if is_too_deep(spelled):
        raise RowError(TOO_DEEP)
    return spelled


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        boxes = [item for item in level if isinstance(item, dict | list)]
        if not boxes:
            return False
        level = [child for box in boxes for child in (box.values() if isinstance(box, dict) else box)]
    return True


def as_list(value: object, field: str) -> list[Any]:
    value = unpacked(value, field)
    if not isinstance(value, list | tuple) or not value:
        raise wrong_type(field, value, "a list with at least one item")
    return list(value)


def as_object(value: object, field: str) -> dict[str, Any]:
    value = unpacked(value, field)
    if not isinstance(value, dict):
        raise wrong_type(field, value, "an object")
    return value


def as_segments(value: object) -> list[tuple[str, bool]]:
    """Each text, and whether it is trained on: `mask` says so, or `label` as in Axolotl's files."""
    segments = []
    for item in as_list(value, "segments"):
        mask = next(
            (item[key] for key in ("mask", "label") if isinstance(item, dict) and item.get(key) in (0, 1)), None
        )
        if mask is None:
            raise RowError(f'holds {item!r:.40}; expected items like {{"text": "...", "mask": 0 or 1}}', "segments")
        segments.append((as_text(item.get("text"), "segments"), bool(mask)))
    return segments


def as_spans(value: object, text: str) -> list[dict[str, Any]]:
    """Each with its `start` and `end` in the characters of `text`, and its `label`."""
    items = unpacked(value, "spans")
    if isinstance(items, dict) and "errors" in items:  # FineGrainedRLHF's
        items = items["errors"] or []
    if not isinstance(items, list | tuple):
        raise wrong_type("spans", items, "a list")
    spans = []
    for item in items:
        pairs = (
            item.items() if isinstance(item, dict) else zip(_SPAN, item if isinstance(item, list) else (), strict=False)
        )
        own = {column_key(name).removesuffix("_offset"): x for name, x in pairs if x is not None}
        start, end, labels = own.get("start"), own.get("end"), (own[name] for name in _SPAN_LABELS if name in own)
        if not (type(start) is type(end) is int and 0 <= start < end <= len(text)):
            raise RowError(f"holds {item!r:.80}; expected a start and an end within {len(text)} characters", "spans")
        if own.get("text", text[start:end]).strip() != text[start:end].strip():
            raise RowError(
                f"quotes {own['text']!r:.40}, but characters {start} to {end} are {text[start:end]!r:.40}", "spans"
            )
        spans.append({"start": start, "end": end, "label": str(next(labels, "fault"))})
    return spans


def as_step_labels(value: object, steps: int, field: str = "labels") -> list[bool | int]:
    labels = [as_number(label, field) for label in as_list(value, field)]
    if len(labels) != steps:
        raise RowError(f"has {len(labels)} items for {steps} steps", field)
    for label in labels:
        if label < 0 or label != int(label):
            raise (AmbiguityError if label == -1 else RowError)(
                f"holds {label}; expected true or false, or classes from 0 up", field
            )
    return [label if isinstance(label, bool) else int(label) for label in labels]
