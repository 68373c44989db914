"""Which tokens get credit for a score, against plain Python."""

import functools
import itertools
import math
import random
import re
from statistics import fmean, stdev

import pytest
import torch

from hf_rlhf_ext import PPOConfig
from hf_rlhf_ext.rewards import MathAnswer, Router, Span, Teacher, from_trlx, from_verl, reach
from hf_rlhf_ext.rewards.alignment import decode, to_token_rewards
from hf_rlhf_ext.rewards.protocol import reach_of
from tests.support.scripted import advantages_of, scripted
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, letters, logged, make_trainer, weights

ESTIMATORS, REACHES = ["gae", "grpo", "rloo"], ["all", "part", "span", 0.5, "total"]


def fines(completion_texts):
    return [[Span(*found.span(), -1.0) for found in re.finditer("sorry", text)] for text in completion_texts]


def trained_tokens(text):
    """For each token: its character's offset, None for an EOS, or False for an environment's."""
    tokens, offset = [], 0
    for index, part in enumerate(re.split("[()]", text)):
        tokens += [False] * len(part) if index % 2 else [*range(offset, offset + len(part)), None]
        offset += len(part)
    return tokens


def plain_credit(scores, count, how, gamma):
    """`scores` are (first token, last token, score), of `count` trained tokens."""
    if how == "total":
        return [sum(score for *_, score in scores)] * count, [count - 1]
    lasts, credit = sorted({last for _, last, _ in scores}), []
    for token in range(count):
        later = [(last, score) for _, last, score in scores if last >= token]
        if how == "span":
            credit.append(sum(score for first, last, score in scores if first <= token <= last))
        elif how == "part":
            credit.append(sum(score for last, score in later if last == min(later)[0]))
        else:
            credit.append(sum(score * (gamma if how == "all" else how) ** (last - token) for last, score in later))
    return credit, lasts


def plain_places(text):
    """For each trained token: the three tokens before it, and how often those have come before a trained token."""
    tokens = text.replace("(", "$").replace(")", "") + "$"  # an EOS ends each turn
    trained = [index for index, token in enumerate(trained_tokens(text)) if token is not False]
    contexts = [tokens[max(index - 3, 0) : index] for index in trained]
    return [(context, contexts[:index].count(context)) for index, context in enumerate(contexts)]


def plain_advantages(rows, texts, how, leave_one_out):
    """`rows` are one group's results of `plain_credit`."""
    places = list(map(plain_places, texts))

    def earned(credit, lasts, scores_before):
        if how == "span":
            return fmean(credit)
        start = 0 if not scores_before else lasts[scores_before - 1] + 1 if scores_before <= len(lasts) else len(credit)
        return credit[start] if start < len(credit) else 0

    def baseline(row, token):
        compared = [other for other in range(len(rows)) if other != row or not leave_one_out]
        there = [other for other in compared if places[row][token] in places[other]]
        if how == "span" and set(there) - {row}:
            return fmean(rows[other][0][places[other].index(places[row][token])] for other in there)
        return fmean(earned(*rows[other], sum(last < token for last in rows[row][1])) for other in compared)

    return [[own - baseline(row, token) for token, own in enumerate(credit)] for row, (credit, _) in enumerate(rows)]


def with_spillover(advantages, scores, how, leave_one_out):
    """Mix a fifth of the total's advantage into one group's `advantages`, unless every token has a score."""
    has_gaps = any(len({last for _, last, _ in row}) < len(own) for row, own in zip(scores, advantages, strict=True))
    if how in ("all", "total") or not has_gaps:
        return advantages
    totals = [sum(score for *_, score in row) for row in scores]
    assert all(len(row) <= 10 for row in scores)
    means = [fmean(totals[:row] + totals[row + leave_one_out :]) for row in range(len(totals))]
    return [
        [0.8 * x + 0.2 * (total - mean) for x in own]
        for own, total, mean in zip(advantages, totals, means, strict=True)
    ]


@pytest.mark.parametrize("tools", [False, True])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_reach_equals_a_plain_loop_and_none_changes_anothers_credit(tmp_path, estimator, tools):
    rng, gamma = random.Random(0), 0.9

    def word():
        return "".join(rng.choices("abc", k=rng.randint(3, 7)))

    texts = [word() + "".join(f"({word()}){word()}" for _ in range(rng.randint(0, 2) * tools)) for _ in range(8)]
    tokens = [[token for token in trained_tokens(text) if token is not False] for text in texts]
    functions, scores = [], []
    for how, kind in itertools.product(REACHES, ["spans", "tokens", "number"]):
        given, own = [], []
        for text, offsets in zip(texts, tokens, strict=True):
            if kind == "spans":  # they nest, overlap and cross tool results. None holds a whole turn at its end
                inside = [i for i, x in enumerate(offsets) if x is not None and i and offsets[i - 1] is not None]
                own.append([(*sorted(rng.choices(inside, k=2)), rng.uniform(-1, 1)) for _ in range(rng.randint(0, 4))])
                own[-1] = [x for x in own[-1] if offsets[x[1] + 1] is not None or None not in offsets[x[0] : x[1]]]
                given.append([Span(offsets[first], offsets[last] + 1, score) for first, last, score in own[-1]])
            elif kind == "tokens":
                given.append([rng.uniform(-1, 1) for _ in trained_tokens(text)])
                kept = [x for x, token in zip(given[-1], trained_tokens(text), strict=True) if token is not False]
                own.append([(token, token, score) for token, score in enumerate(kept)])
            else:
                given.append(rng.uniform(-1, 1))
                own.append([(0, len(offsets) - 1, given[-1])])
        functions.append(reach(how)(lambda given=given: given))
        scores.append((how, own))

    settings = {"advantage_estimator": estimator, "num_generations": 4, "gamma": gamma}
    trainer = scripted(tmp_path, texts, functions, **settings | ({"lam": 1.0} if estimator == "gae" else {}))
    trainer.train()
    expected, targets = [torch.zeros(len(row)) for row in tokens], [torch.zeros(len(row)) for row in tokens]
    for how, own in scores:
        rows = [plain_credit(row, len(offsets), how, gamma) for row, offsets in zip(own, tokens, strict=True)]
        if estimator == "gae" and how == "all":  # a new critic's values are 0
            found = [credit for credit, _ in rows]
            targets = [total + torch.tensor(credit) for total, credit in zip(targets, found, strict=True)]
        else:
            found = []
            for group in (slice(0, 4), slice(4, 8)):
                advantages = plain_advantages(rows[group], texts[group], how, estimator != "grpo")
                found += with_spillover(advantages, own[group], how, estimator != "grpo")
        expected = [total + torch.tensor(credit) for total, credit in zip(expected, found, strict=True)]
    rollout = trainer.rollout
    torch.testing.assert_close(rollout.advantages[rollout.loss_mask], torch.cat(expected), atol=1e-4, rtol=0)
    assert not rollout.advantages[~rollout.loss_mask].any()
    if estimator == "gae":
        torch.testing.assert_close(rollout.returns[rollout.loss_mask], torch.cat(targets), atol=1e-4, rtol=0)


def test_all_under_rloo_gives_the_gradient_of_the_expected_total(tmp_path):
    """Every pair of the completions of three letters, where "a" has the probability 0.3 in each position."""
    texts = ["".join(each) for each in itertools.product("ab", repeat=3)]
    pairs = [text for pair in itertools.product(texts, repeat=2) for text in pair]

    def spans(text):
        return [Span(i, i + 1, 1.0 + i) for i in range(3) if text[i] == "a"] + [Span(0, 3, -4.0)] * (text[:2] == "ab")

    reward = reach("all")(lambda completion_texts: list(map(spans, completion_texts)))
    found = advantages_of(scripted(tmp_path, pairs, reward, advantage_estimator="rloo", num_generations=2))
    logits = torch.full((3,), 0.3).logit().requires_grad_()

    def logprobs(text):
        return torch.nn.functional.logsigmoid(logits * torch.tensor([1 if x == "a" else -1 for x in text]))

    total = sum(logprobs(text).sum().exp() * sum(span.score for span in spans(text)) for text in texts)
    chances = [(logprobs(text).sum() + logprobs(pairs[row ^ 1]).sum()).exp().item() for row, text in enumerate(pairs)]
    rows = zip(pairs, chances, found, strict=True)
    surrogate = sum(chance * logprobs(text) @ torch.tensor(own[:3]) for text, chance, own in rows) / 2
    torch.testing.assert_close(*(torch.autograd.grad(x, logits)[0] for x in (surrogate, total)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_with_the_reach_span_the_fined_word_takes_most_of_the_blame_and_every_token_some(tmp_path, estimator):
    settings = {"advantage_estimator": estimator, "num_generations": 2, "reward_reach": ["span"]}
    found, _ = advantages_of(scripted(tmp_path, ["so so so sorry", "so so so good"], fines, **settings))
    assert max(found[9:14]) < 4 * min(found[:9]) and max(found[:9]) < 0

    found, _ = advantages_of(
        scripted(tmp_path, ["so so so sorry", "so so so good"], fines, credit_spillover=0, **settings)
    )
    assert "".join(x for x, own in zip("so so so sorry.", found, strict=True) if own < 0) == "sorry"


@pytest.mark.parametrize("count, spillover", [(5, 0.2), (10, 0.2), (20, 0.1)])
def test_past_ten_scores_a_completion_the_spillover_shrinks_in_proportion(tmp_path, count, spillover):
    def letters_scored(completion_texts):
        return [[Span(i, i + 1, float(text[0] == "a")) for i in range(1, count + 1)] for text in completion_texts]

    texts = ["a" * 24, "b" * 24]
    found, _ = advantages_of(
        scripted(tmp_path, texts, reach("span")(letters_scored), advantage_estimator="rloo", num_generations=2)
    )
    assert found[0] == pytest.approx(spillover * count)  # no span covers the first token, in either completion


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_answers_that_are_all_right_but_differ_in_a_space_get_small_advantages(tmp_path, aggregation):
    def right_values(completion_texts):
        return [[Span(*x.span(), 1.0) for x in re.finditer("[A-Z]+", text)] for text in completion_texts]

    texts = ["name:ANN,city:OSLO,pet:CAT"] * 7 + ["name:ANN, city:OSLO,pet:CAT"]
    settings = {"advantage_estimator": "grpo", "num_generations": 8, "scale_rewards": "group"}
    settings["multi_objective_aggregation"] = aggregation
    found = advantages_of(scripted(tmp_path, texts, reach("span")(right_values), **settings))
    assert max(abs(advantage) for row in found for advantage in row) < 1.5


def test_a_value_is_compared_with_the_same_field_whatever_the_order_of_the_keys(tmp_path):
    def right_digits(completion_texts):
        """The field "one" is always right, and the field "two" only in the first answer."""
        return [[Span(*x.span(), float(x[0])) for x in re.finditer("[01]", text)] for text in completion_texts]

    settings = {"advantage_estimator": "rloo", "num_generations": 2, "credit_spillover": 0}
    first, second = advantages_of(scripted(tmp_path, ["one1two1", "two0one1"], reach("span")(right_digits), **settings))
    assert (first[3], second[7]) == (0, 0) and (first[7], second[3]) == (1, -1)


def test_completions_of_different_prompts_are_not_compared_by_place(tmp_path):
    def digits(completion_texts):
        return [[Span(3, 4, float(text[3]))] for text in completion_texts]

    settings = {"advantage_estimator": "gae", "num_generations": 1, "credit_spillover": 0}
    first, second = advantages_of(scripted(tmp_path, ["one1", "one3"], reach("span")(digits), **settings))
    # Each baseline is the other completion's mean credit over its five tokens, and not the credit of its digit.
    assert (first[3], second[3]) == pytest.approx((1 - 3 / 5, 3 - 1 / 5))


def test_the_baseline_of_the_reach_span_leaves_the_gradient_unbiased(tmp_path):
    """Every pair of the completions of five letters, of which two are drawn: "a" with the probability 0.3, or "b"."""
    texts = [f"{first}xyz{second}" for first, second in itertools.product("ab", repeat=2)]
    pairs = [text for pair in itertools.product(texts, repeat=2) for text in pair]

    def spans(completion_texts):
        return [[Span(i, i + 1, 1.0 + i) for i in (0, 4) if text[i] == "a"] for text in completion_texts]

    found = advantages_of(
        scripted(tmp_path, pairs, reach("span")(spans), advantage_estimator="rloo", num_generations=2)
    )
    chance = {"a": 0.3, "b": 0.7}
    for position in (0, 4):
        gradient = 0
        for row, text in enumerate(pairs):
            weight = math.prod(chance[letter] for letter in text + pairs[row ^ 1] if letter in chance) / 2
            gradient += weight * found[row][position] * ((text[position] == "a") - 0.3)
        assert gradient == pytest.approx(0.3 * 0.7 * (1 + position), abs=1e-5)  # d (p × score) / d logit


def test_under_gae_a_score_at_the_end_passes_another_functions_spans(tmp_path):
    def halves(prompts):
        return [[Span(0, 2, 2.0), Span(2, 4, 4.0)], [Span(0, 2, 0.0), Span(2, 4, 0.0)]]

    trainer = scripted(
        tmp_path,
        ["abcd"] * 2,
        [halves, lambda prompts: [1.0, 0.0]],
        reward_reach=["part", None],
        lam=1.0,
        credit_spillover=0,
    )
    assert advantages_of(trainer) == [[3, 3, 5, 5, 1], [-2, -2, -4, -4, 0]]


def test_with_tools_only_a_span_that_is_a_whole_turn_takes_in_the_turns_end(tmp_path):
    spans = [Span(2, 3, -1.0), Span(5, 7, 2.0), Span(1, 2, 4.0), Span(3, 4, 8.0)]
    trainer = scripted(tmp_path, ["abc(xx)de"], lambda prompts: [spans])
    assert trainer.sample([{"prompt": "a"}]).episodes[0].rewards == [0, 4, -1, 8, 0, 0, 0, 0, 2]


def test_a_span_covers_every_token_that_holds_a_part_of_its_characters(gpt2_tokenizer):
    ids = gpt2_tokenizer("so 😀 日本 sorry")["input_ids"]
    text = decode(gpt2_tokenizer, ids)
    for start, end, covered in [(3, 4, " 😀"), (5, 7, " 日本"), (6, 7, "本"), (9, 11, " sorry"), (0, 4, "so 😀")]:
        ((first, last, _),), _ = to_token_rewards([Span(start, end, 1)], ids, text, gpt2_tokenizer)
        assert gpt2_tokenizer.decode(ids[first : last + 1]) == covered


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_function_that_gives_none_gives_no_advantage_and_leaves_that_row_out_of_its_baseline(tmp_path, estimator):
    rewards = [lambda prompts: [0.9, 0.8, 0.7, None], lambda prompts: [0.5] * 4]
    settings = {"advantage_estimator": estimator, "num_generations": 4, "whiten_advantages": estimator == "gae"}
    scale = {"gae": stdev([0.1, 0.1, 0, 0, -0.1, -0.1, 0, 0]), "grpo": stdev([0.1, 0, -0.1, 0]) + 1e-4, "rloo": 2 / 3}
    settings |= {"lam": 1.0} if estimator == "gae" else {"scale_rewards": "group"} if estimator == "grpo" else {}
    found = [row[0] for row in advantages_of(scripted(tmp_path, ["a"] * 4, rewards, **settings))]
    assert found == pytest.approx([x / scale[estimator] for x in (0.1, 0, -0.1, 0)], abs=1e-3)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_total_makes_the_updates_of_a_function_that_adds_its_scores_up(tmp_path, estimator):
    def per_letter(completion_texts):
        return [[Span(*found.span(), 1.0) for found in re.finditer("[A-Za-z]", text)] for text in completion_texts]

    settings = {"advantage_estimator": estimator, "num_generations": 4, "cliprange_reward": 2.0}
    dense = make_trainer(tmp_path, reward=reach("span")(per_letter), reward_reach=["total"], **settings)
    summed = make_trainer(tmp_path, reward=letters, **settings)
    dense.train()
    summed.train()
    assert_same_weights(weights(dense), weights(summed))


def test_clipping_and_scaling_change_the_credit_of_all_of_a_spans_tokens(tmp_path):
    spans = [[Span(1, 3, 9.0)], []]
    settings = {"cliprange_reward": 2.0, "scale_rewards": "first", "reward_reach": ["span"], "credit_spillover": 0}
    trainer = scripted(tmp_path, ["abcd"] * 2, lambda prompts: spans, **settings)
    assert advantages_of(trainer)[0] == pytest.approx([0, 2**0.5, 2**0.5, 0, 0])


def test_wrappers_pass_a_reach_on_and_declaring_one_leaves_the_function_as_it_was():
    class Checker:
        @reach("part")
        def __call__(self, solution_str=None, **_): ...

    declared = reach("span")(lambda solution_str, ground_truth: 0)
    for wrap in (functools.partial, from_trlx, from_verl, lambda x: Router({}, default=x), lambda x: x):
        assert [reach_of(wrap(x)) for x in (declared, Checker(), reach(0.5)(Checker()))] == ["span", "part", 0.5]
    assert reach_of(reach("total")(declared)) == "total" and reach_of(declared) == "span" and reach_of(fines) is None


def test_each_source_of_a_router_keeps_its_own_reach(tmp_path):
    router = Router({"near": reach("span")(fines), "far": fines})
    rows = [{"prompt": "a", "data_source": source} for source in ("near", "far")]
    near, far = scripted(tmp_path, ["so sorry"], router, prompts=rows).sample(rows).episodes
    assert near.by_function["Router"]["credit"] == [0] * 3 + [-1] * 5 + [0]
    assert far.by_function["Router"]["credit"] == [-1] * 8 + [0]


@pytest.mark.parametrize("value", ["word", 1.5, -1, True, float("nan")])
def test_a_reach_that_does_not_exist_is_refused(value):
    for declare in (reach, lambda value: PPOConfig(reward_reach=[value])):
        with pytest.raises(ValueError, match="one of all, part, span, total, or a discount"):
            declare(value)


def test_a_teacher_and_a_checked_answer_train_inside_a_router_on_a_list_of_rows(tmp_path):
    rows = [{"prompt": "a", "data_source": "m"}, {"prompt": "b", "data_source": "sum", "ground_truth": "2"}]
    router = Router({"m": Teacher(tiny_model("llama", byte_tokenizer(), seed=1)), "sum": MathAnswer()})
    trainer = make_trainer(tmp_path, reward=[router, MathAnswer()], prompts=rows, max_steps=2)
    trainer.train()
    assert logged(trainer, "rewards/Router/mean")[0] != 0 and logged(trainer, "rewards/MathAnswer/mean")[0] == 0


@pytest.mark.parametrize("prompt", ["Q", [{"role": "user", "content": "Q"}]])
def test_built_in_checkers_read_only_what_the_model_wrote(tmp_path, prompt):
    def compute_score(solution_str, ground_truth):
        return float(f"#### {ground_truth}" in solution_str)

    checkers = [from_verl(compute_score), MathAnswer(), Router({}, default=from_verl(compute_score))]
    rows = [{"prompt": prompt, "ground_truth": "42"}] * 2
    trainer = scripted(tmp_path, ["call(#### 42)", "call(no)\n#### 42"], checkers, prompts=rows)
    assert [sum(episode.rewards) for episode in trainer.sample(rows).episodes] == [0, 3]


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("beside", [None, 0.0])
def test_the_kl_penalty_reaches_back_only_where_a_score_does(tmp_path, estimator, beside):
    rewards = [reach("span")(lambda prompts: [[]] * 2), lambda prompts: [beside] * 2]
    settings = {"advantage_estimator": estimator, "num_generations": 2, "kl_coef": 0.5}
    trainer = scripted(tmp_path, ["abc", "def"], rewards, **settings)
    source = trainer._next_rollout().source
    episodes, scores, kl = source.episodes, source.rewards, source.kl
    kl = torch.zeros_like(kl)  # without the rounding between two passes of one model
    kl[0, 2] = 8.0
    advantages = trainer.compute_advantages(episodes, scores, kl)[0][:, :4].tolist()
    if beside is None:  # a token of the first row pays 1 on average, and one of the second nothing
        first, second = (0.5, 0.5) if estimator == "grpo" else (0, 1)
        assert advantages == [[first, first, first - 4, first], [second] * 4]
    else:
        assert advantages[0][0] < -1
