"""Read solutions that have a label for each step: TRL's stepwise format, ProcessBench, PRM800K and Math-Shepherd.

Each `read_...` function is the reader of a format in `formats.py`. It takes a record's fields and yields examples.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..records import Row
from .errors import AmbiguityError, Dropped, RowError
from .examples import Example
from .instructions import build_question
from .step_labels import NO_MISTAKE
from .values import as_list, as_number, as_object, as_step_labels, as_text, is_null

_SHEPHERD_STEP_MARK = re.compile(r"(?<!\w)ки(?=[ \t]*(?:\n|$))")  # Math-Shepherd ends each step with these letters
_SHEPHERD_FIRST_STEP = re.compile(r"Step 1\b")


def read_labelled_steps(fields: Row) -> Iterator[Example]:
    yield _read_list_of_labels(fields, "labels")


def _read_list_of_labels(fields: Row, field: str) -> Example:
    """Read the steps that have a label. Many files stop judging a solution at its first wrong step."""
    steps = _parse_steps(fields)
    labels = as_list(fields[field], field)
    has_label_for_each = len(labels) == len(steps)
    while len(labels) > 1 and is_null(labels[-1]):
        labels.pop()
    # Too few labels are a fault, unless the last of them marks a wrong step.
    if has_label_for_each or not as_number(labels[-1], field):
        steps = steps[: len(labels)]
    return Example(build_question(fields), steps=steps, step_labels=as_step_labels(labels, len(steps), field))


def read_processbench(fields: Row) -> Iterator[Example]:
    """Read a solution whose `label` is the index of its first wrong step, or else a list of labels."""
    if str(fields["label"]).lstrip().startswith("["):
        yield _read_list_of_labels(fields, "label")
        return

    steps = _parse_steps(fields)
    mistake = as_number(fields["label"], "label")
    if isinstance(mistake, bool) or mistake not in range(NO_MISTAKE, len(steps)):
        cause = f"is {mistake}; expected -1 or the index of the first wrong step of {len(steps)}"
        if mistake == len(steps) and not isinstance(mistake, bool):
            raise AmbiguityError(f'{cause}. If the file counts from 1, pass columns={{"mistake_number": ...}}', "label")
        raise RowError(cause, "label")
    if mistake != NO_MISTAKE:
        steps = steps[: int(mistake) + 1]  # nobody judged the later steps
    yield Example(build_question(fields), steps=steps, step_labels=[index != mistake for index in range(len(steps))])


def _parse_steps(fields: Row) -> list[str]:
    return [as_text(step, "completions") for step in as_list(fields["completions"], "completions")]


def is_prm800k(fields: Row) -> bool:
    return isinstance(fields["question"], dict) and "problem" in fields["question"]


def read_prm800k_problem(fields: Row) -> Iterator[Example]:
    question = fields["question"]
    problem = as_text(question["problem"], "question")
    yield Example(problem, is_chat=True, ground_truth=question.get("ground_truth_answer"))


def read_prm800k(fields: Row) -> Iterator[Example]:
    """Read the path that the labeller followed, without the alternatives. A neutral rating counts as correct."""
    steps = []
    labels: list[bool | int] = []
    for step in as_object(fields["label"], "label").get("steps") or []:
        taken = _find_taken_step(as_object(step, "label"))
        if taken.completion:
            steps.append(as_text(taken.completion.get("text"), "label"))
            labels.append(as_number(taken.completion.get("rating") or 0, "label") >= 0)
        if taken.is_last:
            break
    if not steps:
        raise Dropped("no step is rated")
    yield Example(as_text(fields["question"]["problem"], "question"), steps=steps, step_labels=labels)


class _TakenStep(NamedTuple):
    completion: Row | None  # with its `text` and `rating`; None if nothing was rated
    is_last: bool


def _find_taken_step(step: Row) -> _TakenStep:
    """Return the completion that the labeller chose or wrote at one step of PRM800K."""
    completions = [as_object(completion, "label") for completion in step.get("completions") or []]
    chosen_index = step.get("chosen_completion")
    if chosen_index is not None:
        if chosen_index not in range(len(completions)):
            raise RowError(f"chooses completion {chosen_index!r} of {len(completions)}", "label")
        chosen = completions[int(chosen_index)]
        if chosen.get("rating") is None:
            return _TakenStep(None, is_last=True)
        return _TakenStep(chosen, is_last=False)
    if written := step.get("human_completion"):
        return _TakenStep(written if isinstance(written, dict) else {"text": written}, is_last=False)
    # The labeller chose nothing, because the solution went wrong here.
    wrong = next((completion for completion in completions if completion.get("rating") == -1), None)
    return _TakenStep(wrong, is_last=True)


def is_math_shepherd(fields: Row) -> bool:
    return isinstance(fields["input"], str) and bool(_SHEPHERD_STEP_MARK.search(fields["input"]))


def read_math_shepherd_problem(fields: Row) -> Iterator[Example]:
    problem, _ = _split_math_shepherd(fields["input"])
    yield Example(problem, is_chat=True)


def read_math_shepherd(fields: Row) -> Iterator[Example]:
    """Read a record whose `label` is its `input` with + or - in place of each step mark, or a list of those signs."""
    problem, steps = _split_math_shepherd(fields["input"])
    signs = fields["label"]
    if isinstance(signs, str) and not signs.startswith(('["+', '["-', "['+", "['-")):
        signs = _extract_signs(signs, fields["input"])
    yield Example(problem, steps=steps, step_labels=as_step_labels(signs, len(steps), "label"))


def _extract_signs(labelled_text: str, marked_text: str) -> list[str]:
    signs = []
    position = 0
    for text in _SHEPHERD_STEP_MARK.split(marked_text)[:-1]:
        if not labelled_text.startswith((text + "+", text + "-"), position):
            raise RowError("is not the input with + or - in place of each step mark", "label")
        signs.append(labelled_text[position + len(text)])
        position += len(text) + 1
    return signs


def _split_math_shepherd(text: str) -> tuple[str, list[str]]:
    """Return the problem and the steps. No mark ends the problem, so it is split off at "Step 1"."""
    first, *later_steps = _SHEPHERD_STEP_MARK.split(text)[:-1]
    step_one = _SHEPHERD_FIRST_STEP.search(first)
    if not step_one:
        raise RowError('has no "Step 1", so the problem cannot be told from its solution', "input")
    problem = first[: step_one.start()]
    steps = [first[step_one.start() :], *later_steps]
    return problem.strip(), [step.strip() for step in steps]
