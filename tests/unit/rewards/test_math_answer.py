import json
import os
import pickle
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from datasets import Dataset

from hf_rlhf_ext.rewards import MathAnswer, math_worker
from hf_rlhf_ext.scripting import load_rewards


@pytest.fixture(scope="module")
def reward():
    return MathAnswer()


def score(reward, text, gold, **columns):
    return reward(completions=[text], ground_truth=[gold], **columns)[0]


@pytest.mark.parametrize("form", ["{}", "#### {}", "So $\\boxed{{{}}}$.", "The answer is {}.", "3 + 4 = 7\nA: {}"])
@pytest.mark.parametrize(("gold", "answer"), [("1,000", "1000"), (r"\frac{1}{2}", "0.5"), ("18", "18.00")])
def test_other_spellings_of_the_gold_answer_are_equal(reward, form, gold, answer):
    assert score(reward, form.format(answer), gold) == 1.0
    assert score(reward, form.format(gold), answer) == 1.0
    assert score(reward, form.format("19"), gold) == 0.0


@pytest.mark.parametrize(
    "text",
    [
        "16, 17, 18, 19. The answer is 20.",
        "It could be 17, 18, 19 or 21.",
        "17 18 19",
        "#### 17, 18",
        "The answer is 18 or 19.",
        "The answer is 17 or 18.",
        "The answer is not 18.",
        r"\boxed{17} or \boxed{18}",
        r"$\boxed{18}$, $\boxed{17}$",
        r"\boxed{17, 18}",
        "#### 18\n#### 19",
        r"First \boxed{18}. No, that is wrong. The final answer is 19.",
        r"<think>\boxed{18}</think>I do not know.",
        "9 * 2 = 18\n18 + 1 = 19",
        "#### 180",
        "#### -18",
        "#### 18.5",
        "#### 1.8",
        "#### 18/5",
        r"\boxed{18\pi}",
        r"\boxed{18x}",
        r"\boxed{x > 18}",
        "The answer is less than 18.",
        "The answer is 18 to 20.",
        "The answer is 18 and a half.",
        "The answer is negative 18.",
        r"\boxed{18 \text{ and a half}}",
        r"\boxed{18 \text{ hours } 30 \text{ minutes}}",
        r"\boxed{18 \approx 19}",
        "The answer is 20.\n\nQ: What is 9 + 9?\nA: The answer is 18.",
        r"\boxed{}",
        "",
    ],
)
def test_only_the_final_answer_counts(reward, text):
    assert score(reward, text, "18") == 0.0


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("#### $1,250.", "1250"),
        ("####18 eggs", 18),
        ("####\n18", 18.0),
        ("#### Step 1: add 3 and 4\n3 + 4 = 7\n#### 2. Double it\nSo she has 14 eggs.", "14"),
        ("#### Final Answer\n\n**18**", "18"),
        ("**Final Answer:** \\(18\\) dollars, for 2 days", "18"),
        ("Final Answer: The final answer is $18$. I hope it is correct.", "18"),
        ("The answer is: 18 ки", "18"),
        ("The answer is 18 (9 + 9).", "18"),
        ("The answer is 9 x 2 = 18.", "18"),
        ("The answer is 18, since 20 - 2 = 18.", "18"),
        ("The answer is 18 because 18 + 2 = 20.", "18"),
        ("The answer to the question is 18, not 19.", "18"),
        ("Answer: 3 bags of 6 eggs are left.\nSo 18 eggs are left.", "18"),
        ("Answer: 18\nCheck: 18 + 2 = 20", "18"),
        ("She has 18 eggs. This answer is correct.", "18"),
        (r"\boxed{18}. This answer is the same as in step 2.", "18"),
        (r"I guessed \boxed{17}, but it is really \boxed{18}", "18"),
        (r"\boxed{18}, and then it is cut off: \boxed{1", "18"),
        (r"\boxed{\$1{,}250}", "1250"),
        (r"\boxed{1\,250 \text{ square metres}}", "1250"),
        (r"\boxed{\textbf{18}}", "18"),
        (r"\[ \text{Eggs left} = 9 \times 2 = 18 \text{ eggs} \]", "18"),
        ("<answer> 18 </answer>", "18"),
        ("[answer]-7[/answer]", {"answer": -7, "A_val": 3}),
        ("答案是18。", "18"),
        ("So she makes **$18** in 2 days.", "18"),
        ("She is an 18-year-old.\n\nI hope that helps!", "18"),
        ("The answer is five.", "5"),
        ("The answer is −3.", "-3"),
        ("The answer is 25%.", "25"),
        ("The answer is 1 1/2 cups.", "1.5"),
        ("The answer is 3/4.", "0.75"),
        ("It costs $1.5 million in all.", "1500000"),
        ("She bakes 3 dozen cookies.", "36"),
        (r"\boxed{5 km/h}", "5"),
        (r"\boxed{5m}", "5"),
        (r"\boxed{5th}", "5"),
        (r"\boxed{1{,}500 \text{ million}}", "1500000000"),
        ("The answer is 2hr.", "2"),
        (r"\boxed{7 pm}", "7"),
        ("He can skip 4 classes because 10 - 4 = 6.", "4"),
        ("The answer is 2√3.", r"\sqrt{12}"),
        ("The answer is 2*sqrt(3).", r"\sqrt{12}"),
        ("The answer is x^2 + 2x + 1.", "(x+1)^2"),
        (r"The answer is $(0,9) \cup (9,36)$.", r"(9,36) \cup (0,9)"),
        ("The answer is (3, -1).", r"\left( 3, -1 \right)"),
        (r"The roots are $\boxed{-2}$ and $\boxed{1}$.", "1,-2"),
        (r"\boxed{x = 5}", "5"),
        (r"\boxed{5}", "x=5"),
        (r"\boxed{90}", r"90^\circ"),
        (r"\boxed{\dfrac{\sqrt3}{3}}", r"\frac{1}{\sqrt{3}}"),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}"),
        ("The answer is Evelyn.", r"\text{Evelyn}"),
        (r"\boxed{C}", r"\text{(C)}"),
        (r"\boxed{\textbf{(C)}\ 12}", "C"),
        (r"\boxed{52_{8}}", "52_8"),
        ("#### 18\n\nQuestion: What is 3 + 4?\nAnswer: 3 + 4 = 7\n#### 7", "18"),
        ("Question: How many are left?\nAnswer: 9\nQuestion: And in all?\nAnswer: 18", "18"),
        ("#### 18<|im_end|>", "18"),
        ("She has 18.</s>", "18"),
        ("#### 18 ####", "18"),
        ("The answer is: 18 -", "18"),
        ("3 + 4 is odd, and we double it.\n\n# Answer\n\neven", r"\text{even}"),
        ('{"answer": "18", "steps": 3}', "18"),
        ("<answer>\nShe sells 9 eggs at $2.\nSo she makes $18.\n</answer>", "18"),
        ("The answer is 18.\n\nNote: if she ate 4, the answer would be 16.", "18"),
        ("\\boxed{18}\nThis answer is 100% correct.", "18"),
        ("Each right answer is 6 points.\nShe gets 18 points.", "18"),
        ("Let us count.\nA: 3 pears\nB: 15 pears\nThere are 18 in all.", "18"),
        ("He needs 18 rolls (12 blue and 6 white).", "18"),
        ("That leaves 16 - 7 = 9 eggs, so she makes $18.", "18"),
        ("The answer is twenty-five.", "25"),
        ("So there are fifteen apples.", "15"),
        ("The answer is 33.33%.", "33.33"),
        ("The answer is 90°F.", "90"),
        ("The answer is 18 m^2.", "18"),
        ("It costs 50¢.", "50"),
        (r"\boxed{12^{\text{th}}}", "12"),
        (r"\boxed{\textbf{(B) } 18}", "18"),
        (r"\boxed{0.1\overline{6}}", r"\frac16"),
        (r"\boxed{\frac{\sqrt{2}}{2} \approx 0.707}", r"\frac{1}{\sqrt2}"),
        (r"\boxed{\frac{53}{3} \approx 18}", "18"),
        (r"\boxed{t \cdot 3}", "3t"),
        ("#### 0.3", 0.1 + 0.2),
        ("#### 7", "007"),
        ("#### 18", "9 * 2 = 18 and 18 + 0 = 18\n#### 18"),
        ("#### 18", r"Adding 9 and 9 gives $\boxed{18}$."),
        ("#### 18", ["17", "18"]),
        ("#### 0.5", json.dumps(["17", r"\frac{1}{2}"])),
        ("#### 18", "#### Adding up\n9 and 9 give $\\boxed{18}$."),
        ("Put the result in \\boxed{}.\nProblem: 9 + 9\nIt is \\boxed{18}.", "18"),
        ("If she sells 9 eggs, the answer is 18.\nCheck: 18 + 2 = 20", "18"),
    ],
)
def test_right_answers_are_found_as_models_write_them(reward, text, gold):
    assert score(reward, text, gold) == 1.0


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("0.0000671", ".0000672"),
        ("10000000000000001", "10000000000000000"),
        ("52_9", "52_8"),
        ("seat", r"\text{east}"),
        ("(B)", r"\text{(C)}"),
        ("(3,4)", "(3,4]"),
        ("(1,-2)", "(-2,1)"),
        ("1", "1,-2"),
        ("3.14", r"\pi"),
        ("x = 3, y = 5", "5"),
        ("2", "2k"),
        ("3", "3t"),
        ("7", "[1, 7]"),
        ("x + 5", "x + 5m"),
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
        ("17 18 19", "54"),
        (r"2 \text{ million}", "2"),
        (r"3 \text{ dozen}", "3"),
        ("1/2 million", "2000000"),
        ("3, 4 million", "4000000"),
        ("3 thousandths", "3000"),
        ("2ab", "2"),
        ("2 ab", "2"),
        ("3t", "3"),
        ("5c^2", "5"),
    ],
)
def test_near_misses_are_wrong(reward, answer, gold):
    assert score(reward, f"\\boxed{{{answer}}}", gold) == 0.0


def boxed_score(reward, answer, gold, **columns):
    return score(reward, f"\\boxed{{{answer}}}", gold, **columns)


# Each row is a gold answer, answers that equal it, and answers that do not.
UNITS = [
    (r"3+4\mathrm{i}", ["3+4i", r"4\text{i} + 3"], ["7", "3", "3+4"]),
    (r"2\mathrm{e}", ["2e"], ["2", r"2\mathrm{i}"]),
    (r"5\mathbf{j}", ["5j"], ["5", r"5\mathbf{k}"]),
    ("7", ["7 in", "7 apples", "7 (apples)", r"7\,\mathrm{m/s}", r"7 \text{ kJ}"], [r"3+4\mathrm{i}", r"7\mathrm{e}"]),
    (
        "7",
        [r"7 \text{ square feet}"],
        ["7 hundred", "7 tenths", "7 squared", "7 or more", "7 is wrong", "7 xyz", "7 pi"],
    ),
    ("9 (apples)", ["9", "9 apples", "9.0"], ["8", "90", "9 pears", "apples"]),
    ("3/4 (cup)", ["0.75", r"\frac34 \text{ cups}"], ["3", "4"]),
    ("12 (square feet)", ["12", "12 ft^2", "12 sq ft"], ["144"]),
    ("24 (cm2)", ["24", r"24\text{ cm}^2"], ["242", "24 km"]),
    ("60 (km/h)", ["60", "60 km/h"], ["6"]),
    ("5 (quarters)", ["5", "5 quarters"], ["1.25"]),
    ("2 (dozen)", ["2"], ["3"]),
    ("30 (%)", ["30", r"30\%"], ["3"]),
    ("5 (cats); 3 (dogs)", ["5, 3", "5 cats and 3 dogs"], ["5", "5, 4", "3 cats, 5 dogs"]),
    ("40.5m²", ["40.5", "40.5 m^2", r"40.5 \text{ square metres}"], ["40", "40.5 cm²"]),
    (r"5 \mathrm{~m}", ["5", "5m", "5 metres"], ["5 km"]),
    (r"2\sqrt{3} \text{ cm}", [r"\sqrt{12}", r"2\sqrt3 cm"], ["2"]),
    (r"12\pi", [r"12\pi \text{ cm}^{2}"], [r"12 \text{ cm}"]),
    ("5 hours", ["5", "5 h", "5 hrs"], ["5 minutes"]),
    ("5 m^{2}", ["5m^2", r"m^2 \cdot 5"], ["5", "5m"]),
    (r"\frac{1}{2}mg", [r"\frac{mg}{2}"], ["0.5"]),
    (r"\pi r^2", [r"r^2\pi"], [r"\pi r^2 h"]),
]
TIMES = [
    ("4:30", ["4:30", r"4:30 \text{ p.m.}", "4 : 30"], ["2:15", "8:60", r"\frac{2}{15}", "4", "30", "4.30"]),
    ("4:30 (p.m.)", ["4:30", "4:30 PM"], ["4:30 am", "2:15 pm"]),
    ("1:05:00", ["1:05:00"], ["2:10:00"]),
    ("2", ["2"], ["4:2"]),
]
RELATIONS = [
    ("x^2+4x+20=0", ["x^2+4x=-20", "0=20+4x+x^2", "2x^2+8x+40=0"], ["x^2+4x+21=0", "x^2+1=0", "0=0", "0", "0=1"]),
    ("x^2-2x+1=0", ["(x-1)^2=0"], ["x-1=0", "x=1"]),
    ("x^2+y^2=-1", ["y^2+x^2+1=0"], ["x^2+y^2=-2"]),
    ("x+y=5", ["y=5-x"], ["5", "x-y=5"]),
    ("x=2", ["2", "x = 2.0", "2 = x"], ["y=2", "2x=4", "x=1+1", "x=2, x=3"]),
    ("x>2", ["2<x", r"(2,\infty)"], [r"x\geq 2", "x<2", "2x>4", "x>3"]),
    ("x^2+1>0", ["0<1+x^2"], ["x^2+2>0", "x^2+1<0"]),
    (r"1<x\leq 2", [r"2\geq x>1", "(1,2]"], ["1<x<2", r"0<x\leq 2", "1<x"]),
    (r"\log_{2}(16)=4", [r"\log_2 16 = 4", r"4=\log_2(16)"], [r"\log_{2}(16)=5", r"\log_3(81)=4", "2^4=16", "4=4"]),
    ("y'=2x", ["2x", r"y' = x \cdot 2"], ["y=2x", "y''=2x"]),
    ("y=2x+2=2(x+1)", ["y=2+2x=2(x+1)", "2(x+1)"], ["y=3x+2=2(x+1)"]),
    (r"\sqrt{2} \approx 1.41", ["1.41", r"\sqrt2 ≈ 1.41"], [r"\sqrt{3} \approx 1.41", r"\sqrt{2} \approx 1.42"]),
]
LISTS = [
    (r"20 \mathrm{km}, 30 \mathrm{km}", ["20, 30", "20 km and 30 km"], [r"20 \mathrm{km}, 35 \mathrm{km}", "20"]),
    (r"2 \text{ or } 3", ["3, 2"], ["2", r"2 \text{ or } 4", "6"]),
    ("x=1, y=2", ["y=2, x=1", "(1, 2)", "1, 2"], ["x=2, y=1", "(2, 1)", "2, 1", "2", "x=3, y=2"]),
    ("$x=0$ or $x=2$", ["0, 2", "x=2, x=0", "x = 0, 2"], ["2", "x=1, x=2"]),
    (r"\max 2 \text{ at } x=3", [r"\max 2 \text{ at } x = 3"], [r"\max 4 \text{ at } x=3", "3"]),
    (r"1, 2, \ldots, 9", [r"1, 2, \ldots , 9"], ["1, 2, 9"]),
]
SMALL_NUMBERS = [
    ("2^{-2010}", [r"\frac{1}{2^{2010}}"], ["2^{-2011}", "0", "0.0"]),
    ("1+2^{-2010}", ["2^{-2010}+1"], ["1+2^{-2011}", "1", "1.0"]),
    (r"1.6 \times 10^{-19}", ["1.6e-19", r"16\cdot10^{-20} \text{ C}"], [r"1.7 \times 10^{-19}", "0"]),
    ("(0.0000001, 5, 2)", [r"(\frac{1}{10000000}, 5, 2)"], ["(0.0000002, 5, 2)", "(0, 5, 2)"]),
    ("10^{-30} x", [r"\frac{x}{10^{30}}"], ["10^{-31} x"]),
    (r"\frac13", ["1/3", "0.3333333333333333"], ["0.3333334", "0.33"]),
    (r"e^{-100}", [r"\exp(-100)"], ["e^{-101}", "0"]),
]
DECIMAL_COMMAS = [
    ("0,125", ["0.125", r"\frac18", "0,125"], ["125", "0"]),
    ("2,74", ["2.74", "2,74", "2{,}74"], ["274", "74", "2", "2,75"]),
    ("-3,1416 m", ["-3.1416"], ["-31416"]),
    ("125", ["125"], ["0,125"]),
    ("1,250", ["1250"], ["1.25"]),
    ("-2,1", ["1, -2"], ["-2.1"]),
    ("2{,}5", ["2.5"], ["25"]),
]
COLUMN = r"\left[\begin{array}{r} %s \\ %s \end{array}\right]"
FORMULAS = [
    (
        r"$y=e^{-2 t}\left(3 \cos 4 t-\frac{1}{2} \sin 4 t\right)+\frac{t e^{t}}{5}$",
        [r"y(t) = \frac{te^t}{5} + 3e^{-2t}\cos(4t) - \frac{e^{-2t}\sin(4t)}{2}"],
        [
            r"y=e^{-2 t}(3 \cos 4 t+\frac{1}{2} \sin 4 t)+\frac{t e^{t}}{5}",
            r"y=e^{-2 t}(3 \cos 4 t-\frac{1}{2} \sin 4 t)",
        ],
    ),
    (r"2 \sin 3 t", [r"2\sin(3t)"], [r"2 \sin 3", r"2 \sin 3 s"]),
    (
        r"\mathrm{e}^{2x} \cos x + \mathrm{e}^{x}",
        [r"e^x + \cos(x)e^{2x}"],
        [r"\mathrm{e}^{2x} \cos x + \mathrm{e}^{3x}"],
    ),
    (r"-\frac{\cos x}{\sin ^{2} x}", [r"-\csc x \cot x"], [r"\csc x \cot x", r"-\frac{\cos x}{\sin ^{3} x}"]),
    (r"e^{x} \sin y+x^{2}=c", [r"x^2 + e^x\sin(y) = c"], [r"e^{x} \sin y+x^{3}=c", "c"]),
    (
        rf"\mathbf{{y}}=c_{{1}}{COLUMN % (1, -2)} e^{{3 t}}+c_{{2}}{COLUMN % (4, 1)} e^{{-t}}",
        [rf"c_2 e^{{-t}}{COLUMN % (4, 1)} + c_1 e^{{3t}}{COLUMN % (1, -2)}"],
        [rf"\mathbf{{y}}=c_{{1}}{COLUMN % (1, 2)} e^{{3 t}}+c_{{2}}{COLUMN % (4, 1)} e^{{-t}}"],
    ),
    (COLUMN % ("1 / 2", 3), [r"\begin{pmatrix}0.5\\3\end{pmatrix}"], [COLUMN % (3, "1/2"), COLUMN % ("0.5000001", 3)]),
    ("3R^2", ["R^2 * 3"], ["3r^2"]),
    (r"\sqrt{5}", [r"\sqrt 5"], [r"\sqrt{2(3)}", r"\sqrt5 \) 4"]),
]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"), UNITS + TIMES + RELATIONS + LISTS + SMALL_NUMBERS + DECIMAL_COMMAS + FORMULAS
)
def test_only_answers_with_the_gold_answers_value_are_paid(reward, gold, right, wrong):
    assert [answer for answer in right + wrong if boxed_score(reward, answer, gold)] == right


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("#### 9", "9 (apples)", 1.0),
        ("So she has 9 apples.", "9 (apples)", 1.0),
        ("#### 125", "0,125", 0.0),
        ("#### 2.74", "2,74", 1.0),
        ("The answer is 2,74.", "2.74", 1.0),
        ("The answer is 4:30 p.m.", "4:30 pm", 1.0),
        ("The answer is 4:30 a.m.", "4:30 pm", 0.0),
    ],
)
def test_units_commas_and_times_are_read_outside_a_box_too(reward, text, gold, expected):
    assert score(reward, text, gold) == expected


def test_one_digit_after_a_comma_is_a_decimal_where_the_question_writes_them_so(reward):
    assert boxed_score(reward, "2.5", "2,5", prompts=["A rope of 7,5 m is cut in three. How long is a piece?"]) == 1.0
    assert boxed_score(reward, "2.5", "2,5", prompts=["Which primes divide 10?"]) == 0.0


@pytest.mark.parametrize("text", ["No one knows the rest.", "He can buy one of the bags."])
def test_the_pronoun_one_is_not_a_number(reward, text):
    assert score(reward, text, "1") == 0.0


@pytest.mark.parametrize(("text", "gold"), [("She bakes 3 dozen.", "3"), ("#### 3 dozens", "3"), ("#### 3", "3 dozen")])
def test_three_dozen_is_three_only_where_the_question_counts_in_dozens(reward, text, gold):
    assert score(reward, text, gold, prompts=["How many dozens does she bake?"]) == 1.0
    assert score(reward, text, gold, prompts=["How many cookies does she bake?"]) == 0.0


def test_numbers_repeated_from_the_question_are_not_the_result(reward):
    prompts = [[{"role": "user", "content": "How much does he earn in 2 weeks?"}]]
    completion = [{"role": "assistant", "content": "Over the 2 weeks he earns $990, paid after 2 weeks."}]
    assert score(reward, completion, "990", prompts=prompts) == 1.0
    assert score(reward, completion, "2", prompts=prompts) == 0.0


SUM = "What is 63 + 52?"


@pytest.mark.parametrize("prompt", [None, str, lambda text: [{"role": "user", "content": text}]])
@pytest.mark.parametrize(
    ("question", "text", "gold"),
    [
        (SUM, "I do not know what 63 + 52 is.", "115"),
        (SUM, "63 + 52", "115"),
        (SUM, "63 + 52 =", "115"),
        (SUM, SUM, "115"),
        (SUM, "The answer is 52 + 63.", "115"),
        (SUM, r"\boxed{63 + 52}", "115"),
        (SUM, "115 = 63 + 52", "115"),
        (SUM, "#### (60 + 50) + 5", "115"),
        ("What is 84 divided by 4?", "#### 84/4", "21"),
        ("What is 84 divided by 4?", r"\boxed{\frac{84}{4}}", "21"),
        ("What is 12 times 3?", "#### 12 x 3", "36"),
        ("What is 2 to the power of 5?", r"\boxed{2^5}", "32"),
        ("What is the root of 16?", r"\boxed{\sqrt{16}}", "4"),
        ("Add a half and a third.", r"\boxed{\frac12 + \frac13}", r"\frac{5}{6}"),
        ("Simplify: $3(x+2)-x$", "Simplify: $3(x+2)-x$", "2x+6"),
        ("Simplify: $3(x+2)-x$", r"\boxed{3(x+2)-x}", "2x+6"),
        ("Factor $x^2+2x+1$.", "Factor $x^2+2x+1$.", "(x+1)^2"),
        ("Ann has 10 pens and loses 5. How many are left?", "Ann has 10 pens and loses 5. How many are left?", "5"),
    ],
)
def test_restating_the_task_is_no_answer(reward, prompt, question, text, gold):
    assert score(reward, text, gold, prompts=prompt and [prompt(question)]) == 0.0


@pytest.mark.parametrize(
    ("question", "text", "gold"),
    [
        ("Factor $x^2+2x+1$.", r"\boxed{x^2 + 2x + 1}", "(x+1)^2"),
        ("Multiply out $(3x-2)(5x+1)$.", r"\boxed{(1+5x)(3x-2)}", "15x^2-7x-2"),
        ("Solve $3x = 0$.", r"\boxed{3x = 0}", "0"),
        (r"Write out $3 \times 10^2$.", r"\boxed{3 \times 10^2}", "300"),
        (r"Simplify $\sqrt{12}$.", r"\boxed{\sqrt{12}}", r"2\sqrt3"),
        (r"Reduce $\dfrac{6}{8}$.", r"\boxed{\frac{6}{8}}", r"\frac34"),
        ("Ann has 10 pens and loses 5. How many are left?", "Ann has 10 pens and loses 5.", "10"),
        ("Ann has 10 pens and loses 5. How many are left?", "She loses 5 of them.", "5"),
    ],
)
def test_a_part_of_the_question_is_no_answer(reward, question, text, gold):
    assert score(reward, text, gold, prompts=[question]) == 0.0


@pytest.mark.parametrize("prompts", [None, [SUM]])
@pytest.mark.parametrize("text", ["115", "63 + 52 = 115", "The sum of 63 and 52 is 115.", f"{SUM} It is 115."])
def test_the_task_may_be_repeated_on_the_way_to_its_result(reward, text, prompts):
    assert score(reward, text, "115", prompts=prompts) == 1.0


@pytest.mark.parametrize("text", ["5", "5 + 0 = 5", "The sum of 5 and 0 is 5.", r"\boxed{5}"])
def test_a_result_may_equal_a_number_in_the_question(reward, text):
    assert score(reward, text, "5", prompts=["What is 5 + 0?"]) == 1.0


@pytest.mark.parametrize("gold", ["114", "115"])
@pytest.mark.parametrize(
    "text",
    [
        "114, 115",
        "114 115",
        "114\n115",
        "It is 114, or maybe 115.",
        "Maybe 114. Maybe 115.",
        r"\boxed{114} \boxed{115}",
    ],
)
def test_none_of_several_guesses_is_paid(reward, text, gold):
    assert score(reward, text, gold, prompts=[SUM]) == 0.0


@pytest.mark.parametrize(
    "text",
    [
        "<think>Maybe the answer is 12. But wait",
        r"<think>It is \boxed{12}.",
        r"So \boxed{12",
        r"The answer is $\boxed{12",
        r"6 + 6 = 12, so \boxed{",
        "<answer>12",
    ],
)
def test_an_answer_that_is_cut_off_is_no_answer(reward, text):
    assert score(reward, text, "12") == 0.0


def test_reasoning_that_the_prompt_opened_must_be_closed(reward):
    prompts = ["What is 6 + 6?\n<think>\n"]
    assert score(reward, "The answer is 12.", "12", prompts=prompts) == 0.0
    assert score(reward, "Easy.</think>The answer is 12.", "12", prompts=prompts) == 1.0


def test_a_completion_that_hit_the_token_limit_needs_a_mark(reward):
    assert score(reward, "6 + 6 = 12", "12", finished=[False]) == 0.0
    assert score(reward, r"\boxed{12}. To check, we", "12", finished=[False]) == 1.0


@pytest.mark.parametrize("text", ["#### 12", "The answer is 12", "The answer is 12.", "So \\boxed 12", "#### 12 or"])
def test_a_mark_that_the_token_limit_cut_short_is_no_answer(reward, text):
    assert score(reward, text, "12", finished=[False]) == 0.0


@pytest.mark.parametrize("text", ["#### 12\nTo", "The answer is 12. To", r"So \boxed{12}", "<answer>12</answer>"])
def test_a_mark_that_ended_before_the_token_limit_counts(reward, text):
    assert score(reward, text, "12", finished=[False]) == 1.0


@pytest.mark.parametrize("finished", [True, None, 0, "", "no", [False]])
def test_other_values_in_a_column_named_finished_change_nothing(reward, finished):
    assert score(reward, "6 + 6 = 12", "12", finished=[finished]) == 1.0


def test_require_marked_accepts_only_a_marked_answer():
    texts = [r"\boxed{12}", "#### 12", "<answer>12</answer>", "The answer is 12.", "12", "6 + 6 = 12", "So **12**."]
    assert MathAnswer(require_marked=True)(completions=texts, ground_truth=["12"] * 7) == [1, 1, 1, 1, 0, 0, 0]


def test_on_the_command_line_a_mark_is_required_where_the_prompt_asks_for_one():
    prompts = [f"How many? {more}" for more in ("", r"Put it in \boxed{}.", 'Give it after "####".', "Use <answer>.")]
    (reward,) = load_rewards(["MathAnswer"])
    assert reward(prompts=prompts, completions=["So 12."] * 4, ground_truth=["12"] * 4) == [1, 0, 0, 0]
    assert reward(prompts=prompts, completions=["#### 12"] * 4, ground_truth=["12"] * 4) == [1, 1, 1, 1]


@pytest.mark.parametrize(("content", "expected"), [("It is 13.", 0.0), ("", 0.0), (None, 0.0), ("It is 12.", 1.0)])
def test_a_parsed_message_is_judged_without_its_reasoning(reward, content, expected):
    message = {"role": "assistant", "reasoning_content": r"Is it \boxed{12}?", "content": content}
    assert score(reward, [message], "12", completion_texts=[rf"analysisIs it \boxed{{12}}?final{content}"]) == expected


def test_an_endless_comparison_is_stopped_counted_and_recovered_from_in_a_thread():
    metrics = {}
    with ThreadPoolExecutor(1) as pool:
        scores = pool.submit(
            MathAnswer(timeout=1.0),
            completions=[r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\frac{2}{4}}"],
            ground_truth=[r"\sqrt{3}", "0.5"],
            log_metric=metrics.__setitem__,
        ).result()
    assert scores == [None, 1.0]
    assert metrics == {"math_answer/timeouts": 0.5, "math_answer/unanswered": 0.0}


@pytest.mark.parametrize("truth, expected", [("x + 1", None), (["x + 1", "1 + x"], 1.0), ("7", 0.0)])
def test_a_timeout_is_none_only_where_it_leaves_the_answer_open(monkeypatch, reward, truth, expected):
    monkeypatch.setattr(reward._worker, "equal", lambda gold, answer: None)
    assert score(reward, r"\boxed{1 + x}", truth) == expected


def test_a_signal_to_stop_training_does_not_change_a_score(reward):
    assert score(reward, "#### 2/4", "0.5") == 1.0
    process = reward._worker._process
    os.kill(process.pid, signal.SIGTERM)
    os.kill(process.pid, signal.SIGINT)
    assert score(reward, "#### 3/6", "0.5") == 1.0
    assert reward._worker._process is process


def test_a_pickled_copy_scores_alike(reward):
    assert score(pickle.loads(pickle.dumps(reward)), "#### 2/4", "0.5") == 1.0


def test_code_in_an_answer_is_not_run(tmp_path):
    """No answer is known to reach `sympify` as text, so this worker is made to hand it one."""
    script = """if True:
        import sympy, math_worker
        math_worker._equal = lambda gold, answer: gold == "1" and sympy.sympify(answer)
        math_worker._serve(20)"""
    pairs = [["1", "12"], ["1", f"open({str(tmp_path / 'ran')!r}, 'w')"]]
    options = {"cwd": Path(math_worker.__file__).parent, "text": True, "capture_output": True}
    served = subprocess.run([sys.executable, "-c", script], input="\n".join(map(json.dumps, pairs)), **options)
    assert served.stdout.split() == ["ready", "true", "false"] and not (tmp_path / "ran").exists()


def test_any_text_gets_a_score(reward, monkeypatch):
    asked, equal = [], reward._worker.equal
    monkeypatch.setattr(reward._worker, "equal", lambda *pair: asked.append(pair) or equal(*pair))
    pieces = [*"$*{}()=,.\n\\\0 7x", "\\boxed", "\\boxed{", "####", "answer is", "<answer>", "\\[", "\\]", " or ", "**"]
    generator = random.Random(0)
    texts = ["".join(generator.choices(pieces, k=generator.randrange(30))) for _ in range(500)]
    texts += [piece * 50_000 for piece in pieces]
    assert reward(completions=texts, ground_truth=["y^2 + 1"] * len(texts)) == [0.0] * len(texts)
    assert len(asked) > 100


def test_a_row_without_a_gold_answer_is_skipped_and_counted(reward, caplog):
    assert reward(completions=["#### 0"] * 3, ground_truth=[None, "", 0]) == [None, None, 1.0]
    reward.check_dataset(Dataset.from_dict({"ground_truth": ["1", None]}))
    assert "1 of 2 rows" in caplog.text


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"result": ["1"]}, 'needs a "ground_truth" column; the rows have result'),
        ({"ground_truth": [None]}, "empty in every row"),
        ({"ground_truth": [{"puzzle": "1 2", "target": 3}]}, "Row 0.*puzzle, target"),
    ],
)
def test_rows_that_cannot_be_checked_are_refused(reward, columns, message):
    with pytest.raises(ValueError, match=message):
        reward.check_dataset(Dataset.from_dict(columns))


@pytest.fixture(scope="module")
def gsm8k_gold(real_data):
    rows = map(json.loads, (real_data / "gsm8k_test.jsonl").read_text().splitlines())
    return {row["question"]: row["answer"] for row in rows}


def agreement(reward, gold, graded):
    questions, texts, grades = zip(*graded, strict=True)
    scores = reward(prompts=questions, completions=texts, ground_truth=[gold[question] for question in questions])
    return sum(score == grade for score, grade in zip(scores, grades, strict=True)) / len(grades)


def test_agrees_with_the_grades_of_gsm8k_model_solutions(reward, real_data, gsm8k_gold):
    graded = [
        (row["question"], solution["solution"], solution["is_correct"])
        for row in map(json.loads, (real_data / "gsm8k_solutions.jsonl").read_text().splitlines())
        for solution in row.values()
        if isinstance(solution, dict)
    ]
    assert len(graded) == 5276
    assert agreement(reward, gsm8k_gold, graded) >= 0.995


def test_agrees_with_the_grades_of_processbench_solutions(reward, real_data, gsm8k_gold):
    rows = json.loads((real_data / "processbench_gsm8k.json").read_text())
    graded = [(row["problem"], "\n\n".join(row["steps"]), row["final_answer_correct"]) for row in rows]
    assert agreement(reward, gsm8k_gold, graded) >= 0.98


@pytest.mark.parametrize("form", ["So it is $\\boxed{%s}$.", "The answer is $%s$.", "#### %s"])
def test_accepts_every_gold_answer_of_math_500(reward, real_data, form):
    import pyarrow.parquet

    rows = pyarrow.parquet.read_table(real_data / "verl_math.parquet")["reward_model"].to_pylist()
    golds = [row["ground_truth"] for row in rows]
    assert reward(completions=[form % gold for gold in golds], ground_truth=golds) == [1.0] * 500
