import numpy as np
import pytest
import torch
from datasets import Dataset

from hf_rlhf_ext.rewards import MathAnswer, Router, Span, from_verl


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "acc": np.bool_(extra_info["index"]), "pred": data_source}


def test_a_verl_function_gets_each_rows_values_and_its_other_keys_are_logged():
    metrics, table = {}, {}
    scores = from_verl(compute_score)(
        prompts=["?", "?"],
        completions=[[{"role": "assistant", "content": "7"}], [{"role": "assistant", "content": "7"}]],
        data_source=["a", None],
        ground_truth=["007", "7"],
        extra_info=[{"index": 0}, {"index": 1}],
        log_metric=metrics.__setitem__,
        log_extra=table.__setitem__,
    )
    assert scores == [0.0, 1.0]
    assert metrics == {"compute_score/acc": 0.5}
    assert table == {"compute_score/acc": [False, True], "compute_score/pred": ["a", ""]}


@pytest.mark.parametrize(
    "function",
    [
        lambda data_source, solution_str, ground_truth: len(solution_str) + ground_truth["n"],
        lambda solution_str, ground_truth, method="strict", score=0: len(solution_str) + ground_truth["n"] + score,
        lambda source, text, gold, info: np.float32(len(text) + gold["n"]),
        lambda solution_str, ground_truth, **_: torch.tensor(len(solution_str) + ground_truth["n"]),
        lambda model_output, ground_truth, timeout_score=0: len(model_output) + ground_truth["n"] + timeout_score,
        lambda completion, test_cases, continuous=False: len(completion) + test_cases["n"] + continuous,
        lambda text, ground_truth, limit=0, extra_info="absent": len(text) + ground_truth["n"] + bool(extra_info),
        lambda source, text, gold=None: len(text) + gold["n"],
        lambda data_sources, solution_strs, ground_truths, extra_infos: [len(solution_strs[0]) + ground_truths[0]["n"]],
    ],
)
def test_each_of_verls_signatures_is_called_rightly(function):
    assert from_verl(function)(completions=["abc"], ground_truth=[{"n": 2}]) == [5.0]


@pytest.mark.parametrize("result", [{"reward": 1.0}, float("nan"), "1.0", [1.0]])
def test_a_result_that_is_no_score_is_an_error_with_the_text(result):
    with pytest.raises(ValueError, match="failed on the completion 'abc'"):
        from_verl(lambda data_source, solution_str, ground_truth: result)(completions=["abc"])


def test_a_function_of_another_shape_is_refused_at_once():
    with pytest.raises(ValueError, match=r"takes \(text\)"):
        from_verl(lambda text: 1.0)


def test_a_batch_with_too_few_scores_is_an_error():
    with pytest.raises(ValueError, match="gave 1 scores for 2 solutions"):
        from_verl(lambda solution_strs, **_: [1.0])(completions=["a", "b"])


def lengths(completion_texts):
    return [[Span(0, 1, 1.0), Span(1, len(text), len(text))] for text in completion_texts]


def test_each_row_gets_the_reward_of_its_source_and_an_empty_source_the_default():
    router = Router({"words": lengths}, default=MathAnswer())
    columns = {
        "completions": ["#### 1", "abc", "#### 2", "ab", "#### 4"],
        "data_source": ["", "words", None, "words", "other"],
        "ground_truth": ["1", None, "3", None, "4"],
    }
    assert router(**columns) == [1.0, *lengths(["abc"]), 0.0, *lengths(["ab"]), 1.0]
    assert router.scalar()(**columns) == [1.0, 4.0, 0.0, 3.0, 1.0]


def test_a_lone_span_adds_up_to_its_score():
    assert Router({}, default=lambda **_: [Span(1, 3, 0.5)]).scalar()(completions=["abc"]) == [0.5]


@pytest.mark.parametrize("source", ["", "code"])
def test_a_source_with_no_reward_is_found_in_the_dataset(source):
    rows = Dataset.from_dict({"data_source": ["words", source]})
    with pytest.raises(ValueError, match=f"Row 1: no reward for the data_source '{source}'.*'words'.*default="):
        Router({"words": lengths}).check_dataset(rows)


def test_each_reward_checks_its_own_rows_only():
    rows = Dataset.from_dict({"data_source": ["words", "sums"], "ground_truth": [None, "2"]})
    Router({"words": lengths, "sums": MathAnswer()}).check_dataset(rows)
    with pytest.raises(ValueError, match="MathAnswer.*empty in every row"):
        Router({"sums": lengths, "words": MathAnswer()}).check_dataset(rows)


def test_logged_columns_stay_beside_their_rows():
    table = {}
    Router({"a": from_verl(compute_score), "b": from_verl(compute_score)}, default=lengths)(
        completions=["x"] * 4,
        data_source=["b", "", "a", "b"],
        extra_info=[{"index": 0}] * 4,
        log_extra=table.__setitem__,
    )
    assert table["compute_score/pred"] == ["b", None, "a", "b"]


def test_a_reward_that_returns_too_few_scores_is_named():
    with pytest.raises(ValueError, match="<lambda> returned 1 rewards for 2"):
        Router({}, default=lambda **_: [1.0])(completions=["a", "b"])


def test_an_async_reward_is_refused():
    async def remote(**_):
        return []

    with pytest.raises(ValueError, match="async remote"):
        Router({"a": remote})
