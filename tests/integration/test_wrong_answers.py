"""Public gold answers, spoiled at random, earn no reward."""

import json
import random
import re

import pyarrow.parquet
import pytest

from hf_rlhf_ext.rewards import MathAnswer

MARKS = ["So it is $\\boxed{%s}$.", "The answer is $%s$.", "#### %s", "<answer>%s</answer>"]


def read_problems(folder):
    """Each file's questions and gold answers."""
    problems = {}
    for name in ("verl_gsm8k.parquet", "verl_math.parquet"):
        rows = pyarrow.parquet.read_table(folder / name).to_pylist()
        problems[name] = [(row["prompt"][-1]["content"], row["reward_model"]["ground_truth"]) for row in rows]
    rows = map(json.loads, (folder / "bootcamp_arithmetic.jsonl").read_text().splitlines())
    problems["bootcamp_arithmetic.jsonl"] = [(row["prompt"], str(row["ground_truth"]["answer"])) for row in rows]
    return problems


# Each way to spoil an answer yields completions, with whether they ended before the token limit.
def change_a_digit(question, gold, generator):
    if places := [digit.start() for digit in re.finditer(r"\d", gold)]:
        place = generator.choice(places)
        digit = generator.choice("0123456789".replace(gold[place], ""))
        yield generator.choice(MARKS) % (gold[:place] + digit + gold[place + 1 :]), True


def change_a_sign(question, gold, generator):
    if places := [sign.start() for sign in re.finditer(r"[-+]", gold)]:
        place = generator.choice(places)
        yield generator.choice(MARKS) % (gold[:place] + "+-"[gold[place] == "+"] + gold[place + 1 :]), True
    elif re.search(r"[1-9]", gold):
        yield generator.choice(MARKS) % f"-{gold}", True


def cut_off(question, gold, generator):
    yield generator.choice(["So \\boxed{%s", "<answer>%s", "<think>The answer is $%s$. But wait"]) % gold, True
    # The token limit fell here, so more digits might have followed.
    yield generator.choice(["#### %s", "The answer is %s", "That makes %s"]) % gold, False
    # Cut before a digit that counts: without a unit or a closing bracket, the answer would still be right.
    if places := [digit.start() for digit in re.finditer(r"(?<=.)[1-9]", gold)]:
        yield generator.choice(MARKS) % gold[: generator.choice(places)], True


def copy_the_question(question, gold, generator):
    sentences = re.split(r"(?<=[.?])\s+", question)
    yield question, True
    yield " ".join(sentences[: generator.randint(1, len(sentences))]), True
    yield generator.choice(sentences), True
    # A lone number from the question is a guess, which may be right.
    formulas = [formula for formula in re.findall(r"\$([^$]+)\$", question) if re.search(r"\w.*[-+^=\\]", formula)]
    if formulas := [formula for formula in formulas if formula.replace(" ", "") != gold.replace(" ", "")]:
        yield generator.choice(MARKS) % generator.choice(formulas), True


def paid_among_spoiled(reward, problems, spoil, seed=0):
    """The spoiled completions that are paid, each with its gold answer, and how many were tried."""
    generator = random.Random(seed)
    rows = [(question, gold, *each) for question, gold in problems for each in spoil(question, gold, generator)]
    questions, golds, texts, finished = zip(*rows, strict=True)
    prompts = [[{"role": "user", "content": question}] for question in questions]
    scores = reward(prompts=prompts, completions=texts, ground_truth=golds, finished=finished)
    return [(text, gold) for text, gold, score in zip(texts, golds, scores, strict=True) if score], len(rows)


@pytest.fixture(scope="module")
def reward():
    return MathAnswer()


@pytest.mark.parametrize("spoil", [change_a_digit, change_a_sign, cut_off, copy_the_question])
def test_under_three_in_a_thousand_spoiled_answers_are_paid(reward, real_data, spoil):
    for name, problems in read_problems(real_data).items():
        paid, tried = paid_among_spoiled(reward, problems, spoil)
        assert len(paid) < 0.003 * tried, (name, paid)


def test_the_same_answers_are_paid_when_whole(reward, real_data):
    def leave_whole(question, gold, generator):
        yield generator.choice(MARKS) % gold, True

    for problems in read_problems(real_data).values():
        paid, _ = paid_among_spoiled(reward, problems, leave_whole)
        assert len(paid) == len(problems)
