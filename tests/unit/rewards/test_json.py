"""`JsonFields` and `JsonSchema`, and the reader that they share."""

import copy
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jsonschema
import numpy as np
import pytest
from datasets import Dataset

from hf_rlhf_ext.rewards import JsonFields, JsonSchema, reach
from hf_rlhf_ext.rewards.json_answer import read_json
from hf_rlhf_ext.rewards.protocol import reach_of
from tests.support.scripted import advantages_of, scripted

TRUTH = {"name": "Ann", "age": 31}
RIGHT = json.dumps(TRUTH)
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
SCALARS = [0, 1, -7, 2.5, 10**30, True, False, None, "", "1", 'a "b" \\', "é😀\n", "```", "</think>", "{[,:"]
ENDING = "<ending>"


def spans_of(reward, text, truth=TRUTH, **arguments):
    return reward(completion_texts=[text], ground_truth=[truth], **arguments)[0]


def total(reward, text, truth=TRUTH, **arguments):
    return sum(span.score for span in spans_of(reward, text, truth, **arguments))


def penalties(reward, text, truth=TRUTH, **arguments):
    """The text of each penalty but the whole answer's, with its cost."""
    *spans, _whole = spans_of(reward, text, truth, **arguments)
    return [(text[start:end] if start < len(text) else ENDING, -score) for start, end, score in spans if score < 0]


def metrics(reward, text, truth=TRUTH):
    logged = {}
    spans_of(reward, text, truth, log_metric=logged.__setitem__)
    return logged


def random_value(rng, depth=0):
    kind = rng.choice(["object", "list"] + ["scalar"] * 2 * depth)
    if kind == "scalar" or depth == 3:
        return rng.choice(SCALARS)
    values = [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    return values if kind == "list" else dict(zip(rng.sample(["a", "b", "é", 'q"', ""], 3), values, strict=False))


def written(rng, value):
    """In a random layout, with the keys in a random order."""

    def shuffled(item):
        if isinstance(item, dict):
            return {key: shuffled(item[key]) for key in rng.sample(list(item), len(item))}
        return list(map(shuffled, item)) if isinstance(item, list) else item

    text = json.dumps(shuffled(value), indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
    return rng.choice(["{}", " {}\n", "```json\n{}\n```", "```\r\n{}\r\n```\n", "```JSON{}```"]).format(text)


def mutated(rng, text):
    """With a few characters cut out, put in or repeated, or with its end cut off."""
    start = rng.randint(0, len(text))
    end = min(start + rng.choice([0, 1, 1, 2, 8]), len(text))
    new = rng.choice(["", "", text[start:end] * 2, *'{}[]",:\\1.e- x\n', "NaN", "true", '"a": 1,', ', "z": null'])
    return text[:start] + new + text[end:] if rng.random() < 0.85 else text[:start]


class NotJson(Exception):
    pass


def strictly_loaded(text):
    """`json.loads`, but for NaN and overflow. An object is a sorted tuple of pairs, which keeps a repeated key."""

    def number(digits):
        if not abs(float(digits)) < float("inf"):
            raise NotJson
        return "number", json.loads(digits)

    def pairs(members):
        return "object", sorted(members, key=lambda member: member[0])

    try:
        return json.loads(text, parse_int=number, parse_float=number, parse_constant=number, object_pairs_hook=pairs)
    except ValueError:
        raise NotJson from None


def test_each_nodes_place_holds_its_value():
    def check(node, text):
        assert json.dumps(json.loads(text[node.start : node.end])) == json.dumps(node.value)
        for key, child in node.children.items():
            assert isinstance(key, int) or json.loads(text[slice(*child.key_place)]) == key
            check(child, text)

    rng = random.Random(0)
    for _ in range(300):
        value = random_value(rng)
        text = written(rng, value)
        answer = read_json(text)
        assert answer.parses and answer.root.value == value
        check(answer.root, text)


def test_each_value_is_scored_on_its_own_characters():
    truth = {"who": {"name": "Ann", "tags": ["a", "b"]}, "age": 31}
    text = '{"age": 13, "who": {"tags": ["a", "c"], "name": "Ann"}}'
    found = [(text[start:end], score) for start, end, score in spans_of(JsonFields(), text, truth)]
    assert found == [("13", -1), ('"a"', 1), ('"c"', -1), ('"Ann"', 1), (text, 1)]
    assert metrics(JsonFields(), text, truth) == {"fields_right": 0.5, "json_parsed": 1}


@pytest.mark.parametrize(
    "text, expected, whole",
    [
        ('{"name": "Ann"}', [('{"name": "Ann"}', 1)], -1),
        ("```\n{}\n```", [("{}", 2)], -1),
        ('{"name": "Ann", "x": [1], "age": 31}', [('"x": [1]', 1)], -1),
        ('{"name": "Ann", "age": 31, "n\\u0061me": "Ann"}', [('"n\\u0061me": "Ann"', 1)], -1),
        ("[1]", [("[1]", 2)], -1),
        ('{"name": "Ann"; "age": 31}', [('{"name": "Ann";', 1), (";", 1)], -5),
        ('{"name": "Ann", "age": NaN}', [('{"name": "Ann", "age": N', 1), ("N", 1)], -5),
        ('{"name": "A\\qn"}', [('{"name": "A\\', 2), ("\\", 1)], -5),
        ('{"name": "Ann", "age": 31', [(ENDING, 1)], -5),
        ('{"age": 31, "name": "An', [('{"age": 31, "name": "An', 1), (ENDING, 1)], -5),
        (f"```json\n{RIGHT}\n", [(ENDING, 1)], -5),
        (f"Sure:\n```json\n{RIGHT}\n```\nDone. ", [("Sure:", 1), ("Done.", 1)], -5),
        (f"{RIGHT}\n{RIGHT}", [(RIGHT, 1)], -5),
        (f"{RIGHT}```", [("```", 1)], -5),
        ("", [(ENDING, 2), (ENDING, 1)], -5),
        ("I can't.", [("I", 2), ("I", 1)], -5),
    ],
)
def test_a_fault_costs_where_it_happened(text, expected, whole):
    assert penalties(JsonFields(), text) == expected
    assert spans_of(JsonFields(), text)[-1] == (0, len(text), whole)
    if whole == -5:
        assert metrics(JsonFields(), text) == {"fields_right": 0, "json_parsed": 0}


def test_an_eos_that_comes_too_soon_shares_the_penalty_for_the_missing_fields(tmp_path):
    rows = [{"prompt": "a", "ground_truth": {"a": 1, "b": 2, "c": 3}}]
    (episode,) = scripted(tmp_path, ['{"a": 1,'], JsonFields(), prompts=rows).sample(rows).episodes
    *_, comma, eos = episode.by_function["JsonFields"]["credit"]
    assert (comma, eos) == (-7 - 2, -7 - 2 - 1)  # the whole answer's score, two fields, and the syntax error


def test_a_missing_item_costs_on_its_own_list_and_an_extra_one_on_itself():
    truth = {"rows": [{"a": 1, "b": 2}, {"a": 3, "b": 4}]}
    assert penalties(JsonFields(), '{"rows": [{"a": 1, "b": 2}]}', truth) == [('[{"a": 1, "b": 2}]', 2)]
    assert penalties(JsonFields(), "[1, 2, 33]", [1, 2]) == [("33", 1)]


@pytest.mark.parametrize(
    "value, truth, is_right",
    [
        ("1.0", 1, True),
        ("1", 1.0, True),
        ("1e2", 100, True),
        ("true", 1, False),
        ("0", False, False),
        ('"1"', 1, False),
        ("null", 0, False),
        ("9007199254740993", 9007199254740992, False),
        ('"\\u00e9\\/\\ud83d\\ude00"', "é/😀", True),
        ('"\\ud800"', "a", False),
        ('"ann"', "Ann", False),
        ("[]", [], True),
        ("{}", [], False),
        ("[]", {}, False),
        ("[0]", [], False),
        ('{"a": null}', {}, False),
    ],
)
def test_values_are_compared_as_json_values(value, truth, is_right):
    assert total(JsonFields(), f"[{value}]", [truth]) == (2 if is_right else 0)
    assert metrics(JsonFields(), f"[{value}]", [truth])["fields_right"] == is_right


def test_the_metric_reads_the_last_of_a_repeated_key_as_a_program_does():
    assert metrics(JsonFields(), '{"name": "Ann", "age": 31, "age": 2}')["fields_right"] == 0.5


def test_only_an_answer_that_equals_the_truth_gets_the_top_score():
    rng = random.Random(0)
    reward = JsonFields()
    outcomes = set()
    for _ in range(300):
        value = random_value(rng)
        truth = json.dumps(value)
        best = total(reward, truth, truth)
        assert total(reward, written(rng, value), truth) == best > 0
        emptied = total(reward, "{}" if isinstance(value, dict) else "[]", truth)
        for _ in range(12):
            text = mutated(rng, truth)
            spans = spans_of(reward, text, truth)
            score = sum(span.score for span in spans)
            assert all(0 <= start <= end <= len(text) for start, end, _ in spans)
            try:
                outcome = strictly_loaded(text) == strictly_loaded(truth)
                assert read_json(text).parses and (score == best if outcome else score < best), text
            except NotJson:
                outcome = None
                assert score < emptied and metrics(reward, text, truth)["fields_right"] == 0, text
            outcomes.add(outcome)
    assert outcomes == {True, False, None}


@pytest.mark.parametrize("reward", [JsonFields(), JsonSchema(PERSON)], ids=["fields", "schema"])
class TestBothRewards:
    def test_every_truncation_scores_below_the_whole_answer(self, reward):
        text = f"```json\n{RIGHT}\n```"
        assert max(total(reward, text[:end]) for end in range(len(text))) < total(reward, "{}") < total(reward, text)

    def test_a_completion_that_never_ends_after_its_json_pays_on_its_last_token(self, reward):
        assert penalties(reward, RIGHT + "\n\n", finished=[False]) == [(ENDING, 1)]

    @pytest.mark.parametrize(
        "value",
        ["[" * 100_000, "[" * 70 + "]" * 70, '{"a":' * 5000, "9" * 400, "9" * 5000, "1e999", "-Infinity"],
        ids=lambda value: f"{value[:5]}-{len(value)}",
    )
    def test_what_is_too_deep_or_too_large_is_a_syntax_error(self, reward, value):
        assert total(reward, f'{{"name": "Ann", "age": {value}}}') < total(reward, "{}")

    def test_reasoning_and_earlier_turns_are_not_part_of_the_answer(self, reward):
        best = total(reward, RIGHT)
        assert total(reward, f"<think>Is it {{1}}?</think>\n{RIGHT}") == best
        chat = [{"role": "assistant", "reasoning_content": "So [1].", "content": RIGHT}]
        assert total(reward, f"So [1].{RIGHT}", completions=[chat]) == best
        assert total(reward, f"{{}}</think>{RIGHT}") < best

    def test_the_default_reach_is_span_and_trl_gets_the_sum(self, reward):
        assert reach_of(reward) == "span"
        chats = [[{"role": "assistant", "content": text}] for text in (RIGHT, "{}")]
        found = reward.scalar()(prompts=["", ""], completions=chats, ground_truth=[TRUTH] * 2, trainer_state=None)
        assert found == [total(reward, RIGHT), total(reward, "{}")]

    @pytest.mark.parametrize("how", ["span", "part", 0.5, "total"])
    def test_keys_punctuation_and_the_eos_of_a_malformed_answer_fall_behind_a_right_answers(
        self, reward, tmp_path, how
    ):
        texts = [RIGHT, RIGHT.replace("age", "agx"), RIGHT.replace("}", "]")]
        rows = [{"prompt": "a", "ground_truth": TRUTH}]
        groups = {"advantage_estimator": "grpo", "num_generations": 3}
        right, *malformed = advantages_of(scripted(tmp_path, texts, reach(how)(reward), prompts=rows, **groups))
        for advantages in malformed:
            assert all(worse < better for worse, better in zip(advantages, right, strict=True))


def test_a_none_that_arrow_filled_in_may_be_left_out_or_null():
    rows = Dataset.from_list([{"gold": {"a": 1, "in": {"x": 1}}}, {"gold": {"b": 2, "in": {"y": 1}}}])
    truth = rows[0]["gold"]
    assert truth == {"a": 1, "in": {"x": 1, "y": None}, "b": None}
    JsonFields("gold").check_dataset(rows)
    for text in ('{"a": 1, "in": {"x": 1}}', json.dumps(truth)):
        assert JsonFields("gold").scalar()(completions=[text], gold=[truth]) == [3]
    assert penalties(JsonFields(), '{"a": 1, "b": 2, "in": {"x": 1}}', truth) == [('"b": 2', 1)]
    assert total(JsonFields(), "{}", {"a": None}) == total(JsonFields(), "{}", {}) == 2


def test_a_null_in_json_text_must_be_written():
    assert penalties(JsonFields(), '{"a": 1}', '{"a": 1, "b": null}') == [('{"a": 1}', 1)]


def test_a_truth_may_hold_numpys_values():
    assert total(JsonFields(), '{"a": [1, 2]}', {"a": np.array([1, 2])}) == 3


@pytest.mark.parametrize(
    "truth, cause",
    [
        (None, "is missing"),
        ("", "not valid JSON at character 0, where it ends"),
        ("{'a': 1}", "not valid JSON at character 1"),
        ('{"a": 1, "a": 2}', "repeats a key"),
        ({"a": float("nan")}, "numbers must be finite"),
        ({"a": b"x"}, "holds a bytes"),
        ("42", "expected an object or a list"),
        ("[" * 65 + "]" * 65, "depth at most 64"),
    ],
)
def test_a_bad_truth_is_refused_with_its_row_and_in_a_stream_is_scored_none(truth, cause):
    with pytest.raises(ValueError, match=f'row 1 of the dataset: "ground_truth" .*{cause}'):
        JsonFields().check_dataset([{"ground_truth": TRUTH}, {"ground_truth": truth}])
    assert spans_of(JsonFields(), RIGHT, truth) is None


def test_a_missing_column_is_refused():
    with pytest.raises(ValueError, match='column "gold"'):
        JsonFields("gold").check_dataset([{"ground_truth": TRUTH}])


@pytest.mark.parametrize(
    "schema, text, expected",
    [
        (PERSON, f"```json\n{RIGHT}\n```", []),
        (PERSON, '{"name": 5, "age": -1}', [("5", 1), ("-1", 1)]),
        (PERSON, '{"name": "Ann", "age": true}', [("true", 1)]),
        (PERSON, '{"name": "Ann", "age": 1.0}', []),
        (PERSON, "{}", [("{}", 1), ("{}", 1)]),
        (PERSON, "[]", [("[]", 3)]),
        (PERSON, '{"x": 1, "name": "Ann", "age": 1, "y": 2}', [('"x": 1', 1), ('"y": 2', 1)]),
        (PERSON, '{"name": "Ann", "age": 1, "age": 2}', [('"age": 2', 1)]),
        (PERSON, '{"name": "Ann"; "age": 1}', [(";", 10), (";", 1)]),
        (PERSON, 'Here: {"name": 5, "age": 1}', [("Here:", 1), ("5", 1)]),
        ({"items": PERSON, "minItems": 2}, '[{"name": "Ann"}]', [('[{"name": "Ann"}]', 1), ('{"name": "Ann"}', 1)]),
        ({"maxItems": 1}, "[1, 2, 3]", [("2", 1), ("3", 1)]),
        ({"prefixItems": [{}], "items": False}, "[1, 2]", [("2", 1)]),
        ({"propertyNames": {"maxLength": 1}}, '{"a": 1, "bc": 2}', [('"bc"', 1)]),
        ({"patternProperties": {"^x": {}}, "additionalProperties": False}, '{"x1": 1, "y": 2}', [('"y": 2', 1)]),
        ({"anyOf": [PERSON, {"type": "null"}]}, '{"name": 5, "age": 1}', [("5", 1)]),
        ({"$defs": {"n": {"type": "null"}}, "items": {"$ref": "#/$defs/n"}}, "[null, 1]", [("1", 1)]),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"const": 1}]}, "[2, 3]", [("2", 1)]),
        ({"type": "string"}, '"a [b] {c}"', []),
        ({"items": {"type": "null"}}, json.dumps([1] * 20), [("1", 0.5)] * 20),
    ],
)
def test_a_schemas_error_costs_where_it_happened(schema, text, expected):
    assert penalties(JsonSchema(schema), text) == expected
    assert metrics(JsonSchema(json.dumps(schema)), text) == {"schema_valid": not expected}


def test_valid_answers_rank_above_invalid_ones_and_those_above_any_that_does_not_parse():
    schema = {"type": "array", "items": {"anyOf": [PERSON, {"multipleOf": 0.5, "type": "number"}]}, "minItems": 2}
    reward = JsonSchema(schema)
    rng = random.Random(0)
    scores = {"valid": set(), "invalid": set(), "broken": set()}
    for _ in range(1000):
        text = mutated(
            rng, json.dumps([TRUTH, 1.5, TRUTH, *(random_value(rng) for _ in range(rng.choice([0, 0, 12])))])
        )
        try:
            has_repeats = strictly_loaded(text) != strictly_loaded(json.dumps(json.loads(text)))
            is_valid = not has_repeats and jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
            kind = "valid" if is_valid else "invalid"
        except NotJson:
            kind = "broken"
        scores[kind].add(total(reward, text))
    assert scores["valid"] == {1} and max(scores["invalid"]) < 1 and min(scores["invalid"]) > max(scores["broken"])


def test_a_recursive_schema_reads_the_deepest_answer_and_one_that_never_ends_gives_none():
    assert total(JsonSchema({"anyOf": [{"type": "array", "items": {"$ref": "#"}}]}), "[" * 64 + "]" * 64) == 1
    assert spans_of(JsonSchema({"$ref": "#"}), "[]") is None


def test_a_reference_to_another_document_is_refused_and_never_fetched():
    requests = []

    class Schemas(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

    with HTTPServer(("127.0.0.1", 0), Schemas) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/person.json"
        for schema in (
            {"properties": {"a": {"$ref": url}}},
            {"$id": url, "items": {"$ref": "other.json"}},
            {"$ref": "#/components/a", "components": {"a": {"$ref": url}}},
            {"items": {"$dynamicRef": url}},
            {"$ref": "#/$defs/absent"},
        ):
            with pytest.raises(ValueError, match="leads to no part of it"):
                JsonSchema(schema)
        assert total(JsonSchema({"$schema": url, "$id": url, "items": {"$ref": url}}), "[[]]") == 1
        server.shutdown()
    assert not requests


@pytest.mark.parametrize(
    "schema, cause",
    [({"type": "text"}, r"at \$.type"), ({"pattern": "("}, "regex"), ("schema.json", "JSON text"), ([], "a dict")],
)
def test_a_bad_schema_is_refused_at_once(schema, cause):
    with pytest.raises(ValueError, match=cause):
        JsonSchema(schema)


def test_a_later_change_to_the_callers_schema_has_no_effect():
    schema = copy.deepcopy(PERSON)
    reward = JsonSchema(schema)
    schema["required"].append("city")
    assert total(reward, RIGHT) == 1
