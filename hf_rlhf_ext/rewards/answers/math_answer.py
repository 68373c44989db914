"""A reward for reaching the gold answer of a maths problem."""

import json
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from ...terminal import get_logger
from ..protocol import prompt_text, texts_of
from .comparison import equal, readings
from .final_answer import final_answer, marked_answer
from .math_worker import MathWorker

if TYPE_CHECKING:
    from datasets import Dataset

logger = get_logger(__name__)

_MARK = re.compile(r"\\boxed|####(?!#)|[<\[]answer[>\]]", re.IGNORECASE)
_LISTED = re.compile(r'\[(?:"(?:[^"\\\x00-\x1f]|\\["\\])*"(?:, ?(?=")|(?=\])))+\]')  # ["7"], not the interval [1, 7]


class MathAnswer:
    """1.0 where a completion's final answer equals its row's `ground_truth`, else 0.0; None for a row without one.

    Args:
        require_marked: Accept only an answer that is marked as one, as in a box or after `####`. With
            `"if_asked"`, that holds where the prompt shows a box, `####` or answer tags.
        timeout: Seconds for one symbolic comparison. An answer that takes longer is wrong, and is counted in the
            metric `math_answer/timeouts`.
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
        completions: Sequence[Any] | None = None,
        ground_truth: Sequence[Any] | None = None,
        prompts: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        finished: Sequence[Any] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        if ground_truth is None:
            raise _no_gold_column(list(columns))
        # A parsed message keeps its reasoning apart from its content; the decoded text runs the two together.
        is_parsed = completions is not None and not any(isinstance(completion, str) for completion in completions)
        texts = texts_of(completions, None if is_parsed else completion_texts)
        questions = [prompt_text(prompt) for prompt in prompts] if prompts is not None else [""] * len(texts)
        scores: list[float | None] = []
        timeouts = unanswered = 0
        for row, (text, question, truth) in enumerate(zip(texts, questions, ground_truth, strict=True)):
            golds = [reading for gold in _golds(truth, row) for reading in readings(gold, question)]
            cut_off = finished is not None and finished[row] is False
            marked = _MARK.search(question) if self.require_marked == "if_asked" else self.require_marked
            answer = final_answer(text, question, require_marked=bool(marked), cut_off=cut_off)
            verdicts = [
                equal(gold, each, question, self._worker) for gold in golds for each in readings(answer, question)
            ]
            scores.append(float(any(verdicts)) if golds else None)
            timeouts += None in verdicts
            unanswered += not answer
        if timeouts:
            logger.warning("%d of %d answers could not be checked in time, and count as wrong.", timeouts, len(texts))
        if log_metric is not None and texts:
            log_metric("math_answer/timeouts", timeouts / len(texts))
            log_metric("math_answer/unanswered", unanswered / len(texts))
        return scores

    def check_dataset(self, dataset: "Dataset") -> None:
        """Refuses rows whose gold answer cannot be checked, and counts those that have none."""
        if "ground_truth" not in dataset.column_names:
            raise _no_gold_column(dataset.column_names)
        missing = sum(not _golds(truth, row) for row, truth in enumerate(dataset["ground_truth"]))
        if missing == len(dataset):
            raise ValueError('MathAnswer has nothing to check: "ground_truth" is empty in every row.')
        if missing:
            logger.warning('%d of %d rows have no "ground_truth"; MathAnswer skips them.', missing, len(dataset))


def _golds(truth: object, row: int) -> list[str]:
    """The answers that a `ground_truth` value accepts."""
    if truth is None or truth != truth:
        return []
    if isinstance(truth, list | tuple):
        return [gold for item in truth for gold in _golds(item, row)]
    if isinstance(truth, dict):
        if "answer" in truth:
            return _golds(truth["answer"], row)
        raise ValueError(
            f'Row {row}: "ground_truth" is an object with the keys {", ".join(truth)}; MathAnswer takes text, a number '
            'or an object with an "answer". Give such rows a reward of their own (see from_verl and Router).'
        )
    text = str(truth)
    if _LISTED.fullmatch(text):
        return _golds(json.loads(text), row)
    tail = text.rpartition("####")[2].strip()
    # Where more lines follow it, "####" is a heading in a worked solution.
    gold = tail if "####" in text and "\n" not in tail else marked_answer(text) or tail
    return [gold.strip()] if gold.strip() else []


def _no_gold_column(columns: list[str]) -> ValueError:
    return ValueError(
        f'MathAnswer needs a "ground_truth" column; the rows have {", ".join(columns) or "no other columns"}. '
        'Name it with load_rows(..., columns={"ground_truth": "your column"}).'
    )
