import json
import random

import pytest
from datasets import Dataset
from if_verifiable import IFEvalSample, evaluate_output_for_sample

from hf_rlhf_ext import load_rows
from hf_rlhf_ext.rewards import InstructionRules
from recipes.instructions import PARTS, own_row

ANSWER = "One two three four five six seven eight."


def columns(rows, texts):
    return {key: [row[key] for row in rows] for key in ("instruction_id_list", "kwargs")} | {"completion_texts": texts}


def row_of(name, **arguments):
    return {"prompt": "Q", "instruction_id_list": [name], "kwargs": [arguments]}


@pytest.mark.parametrize(
    "name, arguments, text, expected",
    [
        ("punctuation:no_comma", {}, "a, b, c", [(",", -1), (",", -1)]),
        ("change_case:english_lowercase", {}, '"Hi you. so I go', [('"Hi', -1), ("I", -1), ("so", 1)]),
        ("change_case:english_capital", {}, "HI, you ALL", [(", you", -1), ("HI", 1)]),
        ("keywords:forbidden_words", {"forbidden_words": ["sea"]}, "Sea, seal", [("Sea", -1)]),
        ("keywords:existence", {"keywords": ["sea", "sky"]}, "sea sea", [("sea", 1)]),
        (
            "keywords:frequency",
            {"keyword": "a", "frequency": 2, "relation": "at least"},
            "A a a",
            [("A", 0.5), ("a", 0.5)],
        ),
        ("keywords:frequency", {"keyword": "a", "frequency": 2, "relation": "less than"}, "A a", [("a", -1)]),
        ("detectable_content:number_placeholders", {"num_placeholders": 2}, "[a] b", [("[a]", 0.5)]),
        ("detectable_content:postscript", {"postscript_marker": "P.S."}, f"{ANSWER}\nP.S. a", [("\nP.S.", 1)]),
        ("detectable_content:postscript", {"postscript_marker": "P.S."}, "P.S. a", []),
        ("detectable_format:title", {}, "<<A>> <<B>>", [("<<A>>", 1)]),
        ("detectable_format:title", {}, "<< >>", []),
        ("detectable_format:number_highlighted_sections", {"num_highlights": 2}, "* * **a**", [("**a**", 0.5)]),
        ("detectable_format:number_bullet_lists", {"num_bullets": 1}, "* a\n- b", [("*", 1), ("\n-", -1)]),
        ("detectable_format:number_bullet_lists", {"num_bullets": 1}, "* a", [("*", 1), ("", 1)]),
        ("length_constraints:number_paragraphs", {"num_paragraphs": 2}, f"{ANSWER} *** b", [(" ***", 1), ("", 1)]),
        ("combination:repeat_prompt", {"prompt_to_repeat": "Say hi."}, "say hi. Hi", [("say hi.", 1)]),
        ("combination:repeat_prompt", {"prompt_to_repeat": "Say hi."}, "So", []),
        ("startend:quotation", {}, '"a"', [('"', 1), ('"', 1), ("", 1)]),
        ("startend:quotation", {}, 'a"', []),
        ("startend:end_checker", {"end_phrase": "Bye?"}, f"{ANSWER} Bye? No", [("Bye?", 1)]),
    ],
)
def test_a_score_lies_where_its_rule_is_broken_or_met(name, arguments, text, expected):
    rules, given = InstructionRules(), columns([row_of(name, **arguments)], [text])
    assert [(text[span.start : span.end], span.score) for span in rules(**given)[0]] == expected
    assert rules.the_rest(**given) == [None]


def test_a_rule_with_no_place_is_scored_whole_and_a_cut_off_text_is_not_paid_for_ending():
    rules, given = InstructionRules(), columns([row_of("detectable_format:json_format")] * 3, ["{}", "{", " "])
    assert rules(**given) == [None] * 3 and rules.the_rest(**given) == rules.share_kept(**given) == [1, 0, 0]
    assert len(rules(**columns([row_of("startend:quotation")], ['"a"']), finished=[False])[0]) == 2


def test_on_real_answers_the_verdicts_are_the_librarys_and_the_places_agree_with_them(real_data):
    answers = {row["prompt"]: row["response"] for row in map(json.loads, (real_data / "ifeval_responses.jsonl").open())}
    rules, count = InstructionRules(), 0
    for row in load_rows(real_data / "ifeval_prompts.jsonl", kind="prompt", as_chat=True):
        text = answers.get(row["prompt"][0]["content"])
        for name, arguments in zip(row["instruction_id_list"], row["kwargs"], strict=True):
            if not text or name not in PARTS["rules"]:
                continue
            given, count = columns([{"instruction_id_list": [name], "kwargs": [arguments]}], [text]), count + 1
            kept = evaluate_output_for_sample("ifeval", IFEvalSample(0, "", [name], [arguments]), text)[0][
                0
            ].strict_pass
            assert rules.share_kept(**given) == [kept]
            assert not (kept and any(span.score < 0 for span in rules(**given)[0] or ())), (name, text)
    assert count > 600


@pytest.mark.parametrize(
    "row, message",
    [
        (row_of("count:words"), "row 1 of the dataset: there is no rule 'count:words'"),
        (row_of("keywords:existence"), "keywords:existence has keywords=None, which its checker would replace"),
        (row_of("keywords:letter_frequency", letter="#", let_frequency=2, let_relation="at least"), "letter='#'"),
        (row_of("keywords:existence", keywords=["c++("]), "row 1 of the dataset"),
        (row_of("punctuation:no_comma", count=2), "unexpected keyword argument 'count'"),
        (row_of("punctuation:no_comma") | {"kwargs": []}, "1 rules and 0 kwargs"),
    ],
)
def test_a_row_that_cannot_be_checked_is_refused_before_training(row, message):
    with pytest.raises(ValueError, match=message):
        InstructionRules().check_dataset([row_of("punctuation:no_comma"), row])


def test_rows_from_arrow_or_a_table_are_scored_as_plain_ones_and_no_text_breaks_a_span():
    rows, rng, rules = [own_row(seed) for seed in range(200)], random.Random(0), InstructionRules()
    parts = [*'"*[]<>,.\n\n  -', "P.S.", "***", "<<a>>", "Word", "word ", "İ", "Section 1", "Write a", ANSWER]
    texts = ["".join(rng.choices(parts, k=rng.randrange(30))) for _ in rows]
    expected = rules(**columns(rows, texts))
    for stored in (Dataset.from_list(rows), [{key: json.dumps(x) for key, x in row.items()} for row in rows]):
        rules.check_dataset(stored)
        assert rules(**columns(stored, texts)) == expected
    assert all(
        0 <= x.start <= x.end <= len(text) for text, spans in zip(texts, expected, strict=True) for x in spans or ()
    )


def test_held_out_prompts_have_topics_and_wordings_of_their_own():
    trained, held_out = (
        " ".join(own_row(seed, is_held_out)["prompt"][0]["content"] for seed in range(2000))
        for is_held_out in (False, True)
    )
    assert "Leave out every comma." in held_out and "Leave out every comma." not in trained
    assert all(topic in held_out and topic not in trained for topic in list(PARTS["topics"])[7::8])


def test_a_completion_that_a_checker_cannot_read_is_none():
    rules, metrics = InstructionRules(), {}
    columns = {"instruction_id_list": [["detectable_format:json_format", "punctuation:no_comma"]] * 2}
    columns |= {"kwargs": [[{}, {}]] * 2, "completions": ["[" * 100_000, "[1]"]}
    assert rules(log_metric=metrics.__setitem__, **columns) == [None, []] and metrics["rules_kept"] == 1
    assert rules.the_rest(**columns) == rules.share_kept(**columns) == [None, 1.0]
