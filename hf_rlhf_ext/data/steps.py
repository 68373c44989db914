"""Solutions with a label for each step (TRL's, ProcessBench, PRM800K, Math-Shepherd), and texts with marked spans."""

import re
from collections.abc import Iterator
from typing import Any

from ..records import Row
from .errors import AmbiguityError, Dropped, RowError
from .examples import Example
from .instructions import question_of
from .values import as_list, as_number, as_object, as_spans, as_step_labels, as_text, is_null

_STEP_MARK = re.compile(r"(?<!\w)ки(?=[ \t]*(?:\n|$))")
_FIRST_STEP = re.compile(r"Step 1\b")
MARKED, SPANS = "prediction|completion|response|text", "spans|labels|label"


def has_spans(fields: Row) -> bool:
    value = next(fields[name] for name in SPANS.split("|") if name in fields)
    return bool(re.match(r"\s*(\[\s*[]\[{(]|\{.*errors)", str(value), re.DOTALL))


def read_spans(fields: Row) -> Iterator[Example]:
    field, own = (next(name for name in names.split("|") if name in fields) for names in (MARKED, SPANS))
    text, is_asked = as_text(fields[field], field), any(fields.get(name) for name in ("prompt", "question", "input"))
    prompt, is_question = question_of(fields) if is_asked else "", is_asked and "prompt" not in fields
    yield Example(prompt, text, chat=is_question, spans=as_spans(fields[own], text))


def read_labelled_steps(fields: Row) -> Iterator[Example]:
    yield _judged_steps(fields, "labels")


def _judged_steps(fields: Row, field: str) -> Example:
    """The steps that have a label. Many files stop judging a solution at its first wrong step."""
    steps, labels = _steps(fields), as_list(fields[field], field)
    has_label_for_each = len(labels) == len(steps)
    while len(labels) > 1 and is_null(labels[-1]):
        labels.pop()
    if has_label_for_each or not as_number(labels[-1], field):
        steps = steps[: len(labels)]
    return Example(question_of(fields), steps=steps, step_labels=as_step_labels(labels, len(steps), field))


def read_processbench(fields: Row) -> Iterator[Example]:
    steps = _steps(fields)
    if str(fields["label"]).lstrip().startswith("["):
        yield _judged_steps(fields, "label")
        return
    wrong = as_number(fields["label"], "label")
    if isinstance(wrong, bool) or wrong not in range(-1, len(steps)):
        cause = f"is {wrong}; expected -1 or the index of the first wrong step of {len(steps)}"
        if wrong == len(steps) and not isinstance(wrong, bool):
            raise AmbiguityError(f'{cause}. If the file counts from 1, pass columns={{"mistake_number": ...}}', "label")
        raise RowError(cause, "label")
    steps = steps if wrong == -1 else steps[: int(wrong) + 1]  # nobody judged the steps after it
    yield Example(question_of(fields), steps=steps, step_labels=[index != wrong for index in range(len(steps))])


def is_prm800k(fields: Row) -> bool:
    return isinstance(fields["question"], dict) and "problem" in fields["question"]


def read_prm800k_problem(fields: Row) -> Iterator[Example]:
    question = fields["question"]
    yield Example(as_text(question["problem"], "question"), chat=True, ground_truth=question.get("ground_truth_answer"))


def read_prm800k(fields: Row) -> Iterator[Example]:
    """The path that the labeller followed. A neutral rating counts as right."""
    steps, labels = [], []
    for step in as_object(fields["label"], "label").get("steps") or []:
        taken, goes_on = _step_taken(as_object(step, "label"))
        if taken:
            steps.append(as_text(taken.get("text"), "label"))
            labels.append(as_number(taken.get("rating") or 0, "label") >= 0)
        if not goes_on:
            break
    if not steps:
        raise Dropped("no step is rated")
    yield Example(as_text(fields["question"]["problem"], "question"), steps=steps, step_labels=list(labels))


def is_math_shepherd(fields: Row) -> bool:
    return isinstance(fields["input"], str) and bool(_STEP_MARK.search(fields["input"]))


def read_math_shepherd_problem(fields: Row) -> Iterator[Example]:
    yield Example(_marked_steps(fields["input"])[0], chat=True)


def read_math_shepherd(fields: Row) -> Iterator[Example]:
    """`label` is `input` with + or - in place of each mark, or a list of those signs."""
    problem, steps = _marked_steps(fields["input"])
    signs = fields["label"]
    if isinstance(signs, str) and not signs.startswith(('["+', '["-', "['+", "['-")):
        text, signs, position = signs, [], 0
        for part in _STEP_MARK.split(fields["input"])[:-1]:
            position += len(part) + 1
            if not text.startswith((part + "+", part + "-"), position - len(part) - 1):
                raise RowError("is not the input with + or - in place of each step mark", "label")
            signs.append(text[position - 1])
    yield Example(problem, steps=steps, step_labels=as_step_labels(signs, len(steps), "label"))


def _steps(fields: Row) -> list[str]:
    return [as_text(step, "completions") for step in as_list(fields["completions"], "completions")]


def _step_taken(step: dict[str, Any]) -> tuple[dict[str, Any] | None, bool]:
    """The step's rated text, and whether the solution goes on from it."""
    options = [as_object(option, "label") for option in step.get("completions") or []]
    chosen, written = step.get("chosen_completion"), step.get("human_completion")
    if chosen is not None:
        if chosen not in range(len(options)):
            raise RowError(f"chooses completion {chosen!r} of {len(options)}", "label")
        option = options[int(chosen)]
        return (option, True) if option.get("rating") is not None else (None, False)
    if written:
        return written if isinstance(written, dict) else {"text": written}, True
    return next((option for option in options if option.get("rating") == -1), None), False


def _marked_steps(text: str) -> tuple[str, list[str]]:
    first, *rest = _STEP_MARK.split(text)[:-1]
    start = _FIRST_STEP.search(first)
    if not start:
        raise RowError('has no "Step 1", so the problem cannot be told from its solution', "input")
    return first[: start.start()].strip(), [step.strip() for step in (first[start.start() :], *rest)]
