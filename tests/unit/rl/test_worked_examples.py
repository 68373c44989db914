"""The examples at the top of `rl/credit.py` and `rl/advantages.py` are what the code computes."""

import re

import pytest

from hf_rlhf_ext.rewards import Span, reach
from hf_rlhf_ext.rewards.alignment import FinalSpan
from hf_rlhf_ext.rl import advantages, credit
from tests.support.scripted import scripted


def numbers_in(docstring, label):
    """The numbers on the example's line that starts with `label`."""
    line = re.findall(rf"^    {re.escape(label)} +([-\d. ]+)$", docstring, re.MULTILINE)[-1]
    return [float(word) for word in line.split()]


@pytest.mark.parametrize("how", ["all", 0.5, "part", "span", "total"])
def test_the_example_of_each_reach(tmp_path, how):
    def scores(prompts):
        return [[Span(0, 2, 1.0), Span(3, 4, -2.0)]]

    trainer = scripted(tmp_path, ["abcd"], reach(how)(scores))
    found = trainer.sample([{"prompt": "a"}]).episodes[0].by_function["scores"]["credit"]
    assert found[:4] == numbers_in(credit.__doc__, f'"{how}"' if isinstance(how, str) else str(how))


def test_the_example_of_two_rewards_under_grpo(tmp_path):
    @reach("part")
    def steps(prompts):
        return [[Span(0, 2, 1.0), FinalSpan(2, 3, 3.0)], [Span(0, 1, 2.0)]]

    @reach("span")
    def style(prompts):
        return [[Span(1, 3, -1.0)], []]

    settings = {"advantage_estimator": "grpo", "num_generations": 2, "scale_rewards": "group"}
    trainer = scripted(tmp_path, ["abc", "xyz"], [steps, style], **settings)  # the fourth token is the EOS
    found = [x for episode in trainer.sample([{"prompt": "a"}]).episodes for x in episode.advantages]
    assert found == pytest.approx(numbers_in(advantages.__doc__, "divided by 0.964"), abs=0.005)
