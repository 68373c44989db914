"""A reward for reaching the gold answer of a maths problem. See docs/checked-answers.md.

`final_answer.py` finds a completion's answer, and `answer_comparison.py` compares it with the gold answer.
"""

import json
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Literal

from ..records import Content, Rows
from ..terminal import get_logger
from .answer_comparison import is_correct, readings
from .final_answer import final_answer, marked_answer
from .math_worker import MathWorker
from .protocol import LogMetric, model_texts, prompt_text, read_column

logger = get_logger(__name__)

_ASKS_FOR_A_MARK = re.compile(r"\\boxed|####(?!#)|[<\[]answer[>\]]", re.IGNORECASE)
# A JSON list of strings, such as ["7"]. The interval [1, 7] is none.
_JSON_STRINGS = re.compile(r'\[(?:"(?:[^"\\\x00-\x1f]|\\["\\])*"(?:, ?(?=")|(?=\])))+\]')


class MathAnswer:
    """Gives 1.0 if a completion's final answer equals its row's `ground_truth`, and otherwise 0.0.

    A row with no `ground_truth` gets None. The metrics `math_answer/timeouts` and `math_answer/unanswered` are the
    fractions of completions whose comparison timed out, and that have no answer.

    Args:
        require_marked: Accept only an answer that is marked as one, as in a box or after `####`. With "if_asked", that
            holds only where the prompt shows a box, `####` or answer tags.
        timeout: Seconds for one symbolic comparison. A completion whose answer takes longer gets None.

    Example:
        MathAnswer()(completions=["#### 1000", "It is 17."], ground_truth=["1,000", "18"]) == [1.0, 0.0]
    """

    def __init__(self, *, require_marked: bool | Literal["if_asked"] = False, timeout: float = 5.0) -> None:
        if find_spec("math_verify") is None:
            raise ImportError('MathAnswer needs the extra "math": pip install "math-verify>=0.9,<1".')
        if not timeout > 0:
            raise ValueError(f"timeout is {timeout}; expected a positive number of seconds.")
        if require_marked not in (True, False, "if_asked"):
            raise ValueError(f'require_marked is {require_marked!r}; expected True, False or "if_asked".')
        self.require_marked = require_marked
        self._worker = MathWorker(timeout)

    def __call__(
        self,
        *,
        completions: Sequence[Content] | None = None,
        ground_truth: Sequence[object] | None = None,
        prompts: Sequence[Content] | None = None,
        completion_texts: Sequence[str] | None = None,
        finished: Sequence[object] | None = None,
        log_metric: LogMetric | None = None,
        **columns: object,
    ) -> list[float | None]:
        """For each completion 1.0, 0.0 or None."""
        if ground_truth is None:
            raise _missing_column_error(list(columns))
        # A parsed message keeps its reasoning apart from its content, while the decoded text runs the two together.
        is_parsed = completions is not None and not any(isinstance(completion, str) for completion in completions)
        texts = model_texts(completions, None if is_parsed else completion_texts)
        questions = [""] * len(texts) if prompts is None else [prompt_text(prompt) for prompt in prompts]

        scores: list[float | None] = []
        timeouts = 0
        unanswered = 0
        for row, (text, question, truth) in enumerate(zip(texts, questions, ground_truth, strict=True)):
            golds = [reading for gold in _gold_answers(truth, row) for reading in readings(gold, question)]
            # `is False`, because a dataset's own column called `finished` may hold anything.
            cut_off = finished is not None and finished[row] is False
            answer = final_answer(text, question, require_marked=self._needs_mark(question), cut_off=cut_off)
            if not answer:
                unanswered += 1

            answers = readings(answer, question)
            verdicts = [is_correct(gold, reading, question, self._worker) for gold in golds for reading in answers]
            if any(verdicts):
                scores.append(1.0)
            elif None in verdicts:
                timeouts += 1
                scores.append(None)
            else:
                scores.append(0.0 if golds else None)

        if timeouts:
            logger.warning("%d of %d answers could not be checked in time, and get None.", timeouts, len(texts))
        if log_metric is not None and texts:
            log_metric("math_answer/timeouts", timeouts / len(texts))
            log_metric("math_answer/unanswered", unanswered / len(texts))
        return scores

    def _needs_mark(self, question: str) -> bool:
        if self.require_marked == "if_asked":
            return bool(_ASKS_FOR_A_MARK.search(question))
        return bool(self.require_marked)

    def check_dataset(self, dataset: Rows) -> None:
        """Refuse a dataset with a gold answer that cannot be checked, and count the rows that have none."""
        truths = read_column(dataset, "ground_truth")
        if truths is None:
            raise _missing_column_error(list(dataset[0]))
        missing = sum(not _gold_answers(truth, row) for row, truth in enumerate(truths))
        if missing == len(dataset):
            raise ValueError('MathAnswer has nothing to check: "ground_truth" is empty in every row.')
        if missing:
            logger.warning('%d of %d rows have no "ground_truth"; MathAnswer skips them.', missing, len(dataset))


def _gold_answers(truth: object, row: int) -> list[str]:
    """The answers that one `ground_truth` value accepts. `row` is for the error."""
    if truth is None or truth != truth:  # only NaN, a table's empty cell, differs from itself
        return []
    if isinstance(truth, list | tuple):
        return [gold for item in truth for gold in _gold_answers(item, row)]
    if isinstance(truth, dict):
        if "answer" in truth:
            return _gold_answers(truth["answer"], row)
        raise ValueError(
            f'Row {row}: "ground_truth" is an object with the keys {", ".join(truth)}; MathAnswer takes text, a number '
            'or an object with an "answer". Give such rows a reward of their own (see from_verl and Router).'
        )
    text = str(truth)
    if _JSON_STRINGS.fullmatch(text):
        return _gold_answers(json.loads(text), row)

    # The value may be a worked solution. GSM8K's end in "#### 18", but with more lines after it, "####" is a heading.
    after_hashes = text.rpartition("####")[2].strip()
    ends_in_hashes = "####" in text and "\n" not in after_hashes
    gold = after_hashes if ends_in_hashes else marked_answer(text) or after_hashes
    return [gold.strip()] if gold.strip() else []


def _missing_column_error(columns: list[str]) -> ValueError:
    return ValueError(
        f'MathAnswer needs a "ground_truth" column; the rows have {", ".join(columns) or "no other columns"}. '
        'Name it with load_rows(..., columns={"ground_truth": "your column"}).'
    )
