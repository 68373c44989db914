"""What `check` says of dense credit. A character is a token, and each scripted completion ends with an EOS."""

import re

import pytest

from hf_rlhf_ext.rewards import Span, reach
from hf_rlhf_ext.scripting import check_rewards
from tests.support.scripted import scripted
from tests.support.tiny_ppo import letters


def digits(completion_texts):
    """The digit 0 scores 0, and 1 scores 1."""
    return [[Span(*x.span(), float(x[0])) for x in re.finditer("[01]", text)] for text in completion_texts]


def digits_and_whole(completion_texts):
    return [(spans, 0.0) for spans in digits(completion_texts)]


@pytest.fixture
def advice(tmp_path, capsys):
    def checked(rewards, texts=("a1b0c", "a1"), **settings):
        check_rewards(
            scripted(tmp_path, list(texts), rewards, advantage_estimator="grpo", num_generations=2, **settings)
        )
        return capsys.readouterr().out.partition("Can dense credit help?")[2].partition("\n\n")[0]

    return checked


def test_it_counts_the_separate_scores_and_names_the_tokens_that_none_reaches(advice):
    out = advice(reach("span")(digits))
    assert "digits: 1.5 separate scores a completion, from 1 to 2. Dense credit may help" in out
    assert "96 of 144 tokens (67%) are outside" in out  # a, b, c and the EOS; a and the EOS; 16 times each
    assert "the spillover: at most 0.2 of" in out
    assert "'a' 32 times, 'b' 16 times, 'c' 16 times." in out and "the last token of 32 of 32 completions" in out


@pytest.mark.parametrize("how", ["all", "part"])
def test_a_reach_that_runs_backwards_leaves_out_what_follows_the_last_score(advice, how):
    assert "48 of 144 tokens" in advice(reach(how)(digits))


def test_a_discount_stops_reaching_where_under_a_hundredth_is_left(advice):
    assert "'a' 32 times, 'b' 32 times." in advice(reach(0.5)(digits), ["abcdefgh1"] * 2)  # 0.5 ** 7 < 0.01 < 0.5 ** 6


@pytest.mark.parametrize("how", ["span", "part", 0.1])
def test_a_score_for_the_whole_reaches_every_token(advice, how):
    assert "Every token is within the reach of a score." in advice(reach(how)(digits_and_whole))


def test_scores_are_counted_before_the_reach_total_adds_them_up(advice):
    out = advice([reach("total")(digits), letters])
    assert re.search("digits: 1.5 separate scores .* a shorter reach might help", out)
    assert re.search("letters: one score .* little to tell apart", out) and "Every token" in out


def test_a_single_span_with_a_short_reach_may_help(advice):
    assert re.search(
        "digits: 0.5 separate scores .* Dense credit may help", advice(reach("span")(digits), ["a1c", "de"])
    )


def test_a_function_that_never_scores_is_named_as_such(advice):
    assert "digits: no span in any completion." in advice(reach("span")(digits), ["abc", "de"])


def test_a_function_of_weight_0_gives_no_credit(advice):
    out = advice([reach("span")(digits), letters], reward_weights=[1, 0])
    assert "96 of 144 tokens" in out and "letters" not in out
