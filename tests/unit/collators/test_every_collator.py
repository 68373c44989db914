import copy
import pickle
import random

import pytest
import torch

from hf_rlhf_ext import DPOCollator, PromptCollator, SFTCollator, StepCollator, ValueCollator, load_rows
from tests.support.rows import assistant, user, write_jsonl

CASES = [
    (SFTCollator, [{"messages": [user("Q"), assistant("A<|im_end|>")]}, {"text": "word " * 99}]),
    (DPOCollator, [{"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B c")], "weight": 2}]),
    (ValueCollator, [{"prompt": "Q", "completion": " A", "label": 0.5}]),
    (StepCollator, [{"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}]),
    (PromptCollator, [{"prompt": [user("Q")]}, {"prompt": "Raw"}]),
]
each = pytest.mark.parametrize("collator, rows", CASES, ids=[collator.__name__ for collator, _ in CASES])


def listed(batch):
    return {key: value.tolist() for key, value in batch.items()}


@each
def test_prepared_rows_and_a_pickled_collator_give_the_raw_batch(smol_tokenizer, collator, rows):
    collator = collator(smol_tokenizer, 64, pad_to_multiple_of=8)
    batch, prepared = collator(rows), collator.prepare(rows)
    assert batch["input_ids"].shape[1] % 8 == 0
    assert listed(pickle.loads(pickle.dumps(collator))(list(prepared))) == listed(batch)
    assert listed(collator(list(collator.prepare(prepared).with_format("torch")))) == listed(batch)


@each
def test_rows_tokenizer_and_random_state_are_left_as_they_were(gpt2_tokenizer, collator, rows):
    def state():
        tokenizer = gpt2_tokenizer.pad_token, gpt2_tokenizer.padding_side, gpt2_tokenizer.chat_template
        backend = gpt2_tokenizer.backend_tokenizer.truncation, gpt2_tokenizer.backend_tokenizer.padding
        return copy.deepcopy(rows), tokenizer, backend, random.getstate(), torch.get_rng_state().tolist()

    before = state()
    collator = collator(gpt2_tokenizer, 64, padding_side="left")
    collator(rows), collator.prepare(rows)
    assert state() == before


@each
def test_a_stripped_row_is_answered_with_prepare_and_the_setting(gpt2_tokenizer, collator, rows):
    stripped = [{key: value for key, value in row.items() if key in ("label", "labels")} for row in rows]
    with pytest.raises(ValueError, match=r"prepare\(rows\).*remove_unused_columns=False"):
        collator(gpt2_tokenizer, 64)(stripped)


def test_a_bad_row_is_named_by_its_place_in_the_dataset(gpt2_tokenizer):
    with pytest.raises(ValueError, match='row 300: "text" is a number'):
        SFTCollator(gpt2_tokenizer, 8).prepare([{"text": "a"}] * 300 + [{"text": 5}])


def test_long_prompts_are_filtered_and_other_columns_stay_exact(gpt2_tokenizer, tmp_path):
    cases = [("a", "007"), ("long " * 9, 1), ("b c", {"target": 7}), ("d", 7)]
    rows = load_rows(write_jsonl(tmp_path / "a.jsonl", [{"prompt": p, "answer": a} for p, a in cases]), "prompt")
    collator = PromptCollator(gpt2_tokenizer, 4)
    for given in (rows.select([3, 2, 1, 0]), list(rows)[::-1]):
        kept = collator.prepare(given)
        assert list(kept["ground_truth"]) == [7, {"target": 7}, "007"]
    assert listed(collator(list(kept)))["attention_mask"] == [[0, 1], [1, 1], [0, 1]]
    assert collator.counts == {"dropped (the prompt is longer than max_length)": 2}


def test_a_long_raw_prompt_keeps_its_end(gpt2_tokenizer):
    batch = PromptCollator(gpt2_tokenizer, 3)([{"prompt": "a b c d e"}])
    assert gpt2_tokenizer.decode(batch["input_ids"][0]) == " c d e"
