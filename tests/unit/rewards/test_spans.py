"""Spans for a line and for the ending, and a score for the whole completion beside spans."""

import ast
import random

import pytest
import torch

from hf_rlhf_ext.errors import RewardError
from hf_rlhf_ext.rewards import Dense, Router, Span, reach
from hf_rlhf_ext.rewards.alignment import decode, turns_of
from hf_rlhf_ext.rewards.protocol import Run
from hf_rlhf_ext.rl.credit import assign_credit
from hf_rlhf_ext.rl.scoring import RewardManager
from tests.support.scripted import TOKENIZER, advantages_of, scripted

REACHES = ["all", "part", "span", "total", 0.5, 0.0, 1.0]
EOS = [0]


def credit_of(reward, how, ids, *, sampled=None, weight=1.0, factor=1.0):
    """A character is a token. `factor` scales the scores, as clipping or `compute_rewards` might."""
    text = decode(TOKENIZER, ids)
    manager = RewardManager([lambda: [reward]], Run(TOKENIZER, 1.0), [weight], [how])
    turns = [turns_of(TOKENIZER, ids, text, sampled)] if sampled else ()
    rewards = manager.score({"completion_texts": [text], "completion_ids": [ids]}, len(ids), [0], turns)
    mask = torch.tensor([sampled or [True] * len(ids)])
    return assign_credit(rewards.scores * factor, rewards, mask, 1.0)[0, 0].tolist()


def encoded(text):
    return TOKENIZER(text)["input_ids"]


@pytest.mark.parametrize(
    "text, number, expected",
    [
        ("ab\ncd\nef", 1, (0, 2)),
        ("ab\ncd\nef", 3, (6, 8)),
        ("ab\r\ncd\r\n", 2, (4, 6)),
        ("ab\rcd", 2, (3, 5)),
        ("ab\r\n\r\ncd", 2, (4, 6)),  # an empty line is its line break
        ("a\fb\u2028c\nd", 2, (6, 7)),
        ("ab\n", 2, (3, 3)),
        ("ab", 2, (2, 2)),
        ("ab", 10**30, (2, 2)),
        ("", 1, (0, 0)),
    ],
)
def test_a_line_is_counted_from_1_and_one_past_the_end_is_the_ending(text, number, expected):
    assert Span.of_line(text, number, -1.0) == (*expected, -1.0)


def test_line_0_is_refused():
    with pytest.raises(ValueError, match="counted from 1"):
        Span.of_line("ab", 0, -1.0)


def test_lines_are_numbered_as_pythons_parser_numbers_them():
    rng = random.Random(0)
    for _ in range(100):
        lines = rng.choices(["x = 1", "", "\f", "# a\u2028b", "s = '\x85'"], k=5)
        lines.insert(rng.randint(0, 5), "y = = 2")
        text = rng.choice(["\n", "\r\n", "\r"]).join(lines)
        with pytest.raises(SyntaxError) as caught:
            ast.parse(text)
        start, end, _ = Span.of_line(text, caught.value.lineno, -1.0)
        assert text[start:end] == "y = = 2"


@pytest.mark.parametrize(
    "how, expected",
    [
        ("span", [1, 0, 0, -2]),
        ("part", [1, -2, -2, -2]),
        ("all", [-1, -2, -2, -2]),
        (0.5, [0.75, -0.5, -1, -2]),
        ("total", [-1, -1, -1, -1]),
    ],
)
def test_the_empty_span_at_the_end_lands_on_the_eos_or_on_a_truncated_completions_last_token(how, expected):
    assert credit_of([Span(0, 1, 1.0), Span(3, 3, -2.0)], how, encoded("abc") + EOS) == expected
    assert credit_of([Span(0, 1, 1.0), Span(4, 4, -2.0)], how, encoded("abcd")) == expected


def test_other_spans_leave_out_the_eos():
    assert credit_of([Span(0, 3, 1.0), Span(1, 1, 2.0)], "span", encoded("abc") + EOS) == [3, 1, 1, 0]


def test_the_ending_of_an_episode_is_the_models_last_token_and_not_the_environments():
    ids = encoded("a") + EOS + encoded("ok")
    assert credit_of([Span(3, 3, 1.0)], "span", ids, sampled=[True, True, False, False]) == [0, 1, 0, 0]


@pytest.mark.parametrize("how", REACHES)
def test_a_score_for_the_whole_adds_itself_to_every_tokens_credit(how):
    rng = random.Random(0)
    for _ in range(60):
        if rng.random() < 0.5:
            ids, sampled = encoded("abcdefgh") + EOS * rng.randint(0, 1), None
        else:
            ids, sampled = encoded("abc") + EOS + encoded("defgh") + EOS, [True] * 4 + [False] * 2 + [True] * 4
        places = [sorted(rng.choices(range(9), k=2)) for _ in range(rng.randint(0, 3))]
        spans = [Span(start, end, rng.choice([-1.0, 0.0, 1.0, 2.0])) for start, end in places]
        whole = rng.choice([-1.0, 0.0, 1.0, 0.3])
        settings = {"sampled": sampled, "weight": rng.choice([1.0, -0.5]), "factor": rng.choice([1.0, 0.25, 0.0])}

        added = whole * settings["weight"] * settings["factor"]
        without = credit_of(spans, how, ids, **settings)
        expected = [credit + added * is_own for credit, is_own in zip(without, sampled or [1] * len(ids), strict=True)]
        assert credit_of((spans, whole), how, ids, **settings) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("how", ["span", "part", 0.5])
def test_a_score_for_the_whole_gives_an_advantage_to_tokens_that_no_span_covers(tmp_path, how):
    def both(completion_texts):
        return [([Span(1, 2, 1.0)], float(text == "abc")) for text in completion_texts]

    groups = {"advantage_estimator": "grpo", "num_generations": 2}
    trainer = scripted(tmp_path, ["abc", "xyz"], Router({}, default=reach(how)(both)), **groups)
    better, worse = advantages_of(trainer)
    assert [a - b for a, b in zip(better, worse, strict=True)] == pytest.approx([1.0] * 4)
    assert trainer.rollout.source.rewards.totals.tolist() == [2, 1]


def test_wrappers_add_up_the_spans_and_the_whole():
    def both(completion_texts, **_):
        return [([Span(0, 1, 1.0)], 0.5)] * len(completion_texts)

    assert Router({}, default=both).scalar()(completion_texts=["a"]) == [1.5]
    assert Dense(both, by="word")(completion_texts=["a"]) == [[Span(0, 1, 1.5)]]


@pytest.mark.parametrize(
    "bad, cause",
    [
        ([Span(0, 1, 1.0), 0.5], r"return \(spans, score\)"),
        (([Span(0, 1, 1.0)], None), "None is not a number"),
        (([], float("nan")), "nan"),
        (([Span(0, 9, 1.0)], 1.0), "not inside the text"),
    ],
)
def test_a_bad_pair_is_refused_with_its_cause(bad, cause):
    with pytest.raises(RewardError, match=cause):
        credit_of(bad, "span", encoded("ab"))
