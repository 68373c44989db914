import pickle

import pytest
import torch

from hf_rlhf_ext.compat import pfpo
from tests.support.rows import target_runs

ROWS = [
    {"index": 7, "prompt": "Answer: ", "chosen": "Answer: yes", "reject": "Answer: no way", "weights": 0.5},
    {
        "index": 8,
        "prompt": "A longer question:",
        "chosen": "A longer question: one",
        "reject": "Other: two",
        "weights": 2,
    },
]
ROWS[1]["reject_prompt"] = "Other:"
FOLDED = [{"index": 0, "a": "Q:", "b": "Q: one", "c": "Q: one Tool:", "d": "Q: one Tool: two"}]
FOLDED.append({"index": 1, "a": "Longer: ", "b": "Longer: three"})


@pytest.fixture(params=["left", "right"])
def tokenizer(request, gpt2_tokenizer):
    gpt2_tokenizer.padding_side, gpt2_tokenizer.pad_token = request.param, gpt2_tokenizer.eos_token
    return gpt2_tokenizer


def runs(tokenizer, labels):
    return [target_runs(tokenizer, row) for row in labels.tolist()]


def test_pairs_have_the_original_keys_and_no_eos(tokenizer):
    collator = pfpo.DPOCollatorWithExtraInputs(tokenizer, 32, extra_keys=["weights"])
    batch = pickle.loads(pickle.dumps(collator))(ROWS)
    assert set(batch) == {"input_ids", "attention_mask", "labels", "meta_data", "weights"}
    assert runs(tokenizer, batch["labels"]) == [[" yes"], [" one"], [" no way"], [" two"]]
    assert batch["weights"].tolist() == [0.5, 2]
    assert batch["meta_data"] == {
        "index": [7, 8],
        "prompt": ["Answer: ", "A longer question:", "Answer: ", "Other:"],
        "chosen": [row["chosen"] for row in ROWS],
        "reject": [row["reject"] for row in ROWS],
    }


def test_the_old_mask_value_and_fixed_padding_can_be_asked_for(tokenizer):
    batch = pfpo.DPOCollator(tokenizer, 12, padding="max_length", ignore_index=tokenizer.pad_token_id)(ROWS)
    assert batch["labels"].shape == (4, 12) and (batch["labels"][0] == tokenizer.pad_token_id).sum() == 11


def test_meta_data_follows_a_dropped_pair(tokenizer):
    batch = pfpo.DPOCollator(tokenizer, 32)([ROWS[0] | {"reject": "Answer: yes"}, ROWS[1]])
    assert batch["meta_data"]["index"] == [8] and len(batch["input_ids"]) == 2


def test_a_text_without_its_prompt_is_refused(tokenizer):
    with pytest.raises(ValueError, match="index 7.*does not start with"):
        pfpo.DPODataSFTCollator(tokenizer, 32)([ROWS[0] | {"chosen": "yes"}])


def test_the_chosen_side_keeps_a_target_under_a_long_prompt(tokenizer):
    batch = pfpo.DPODataSFTCollator(tokenizer, 3)([row | {"label": 1} for row in ROWS])
    assert runs(tokenizer, batch["labels"]) == [[" yes"], [" one"]]
    assert list(batch["meta_data"]) == ["index", "prompt", "chosen", "response", "label"]
    assert batch["meta_data"]["response"] == batch["meta_data"]["chosen"]


@pytest.mark.parametrize("values, dtype", [([0, 3], torch.long), ([0.5, 2], torch.float32)])
def test_values_are_classes_or_floats(tokenizer, values, dtype):
    rows = [row | {"input": row["chosen"], "value": value} for row, value in zip(ROWS, values, strict=True)]
    batch = pfpo.Trajectory2ValueCollator(tokenizer, 32)(rows)
    assert batch["values"].dtype == dtype and batch["values"].tolist() == batch["meta_data"]["label"] == values


def test_endings_point_at_each_lines_last_token_in_the_padded_batch(tokenizer):
    responses = ["2+2=4\n\n4+1=5", "7", "1+1=2 \n3+3=6+0+0+0+0"]
    rows = [{"index": 0, "prompt": "Q\n", "chosen": "Q\n" + text, "response": text} for text in responses]
    batch = pfpo.StepEndingsCollator(tokenizer, 15)(rows)
    ends = zip(batch["input_ids"], batch["meta_data"]["ending"], strict=True)
    assert [tokenizer.decode(ids[places]) for ids, places in ends] == ["45", "7", "2"]
    assert batch["meta_data"]["type"] == [None] * 3


def test_a_response_that_holds_the_prompt_puts_no_loss_on_it(tokenizer):
    text = "Add.\nThe sum: 2+2=4\n4+1=5"
    row = {"index": 0, "prompt": "Add.\nThe sum:", "chosen": text, "response": text}
    batch = pfpo.StepEndingsCollator(tokenizer, 32)([row])
    assert runs(tokenizer, batch["labels"]) == [[" 2+2=4\n4+1=5"]]
    assert tokenizer.decode(batch["input_ids"][0, batch["meta_data"]["ending"][0]]) == "45"


def test_folded_texts_have_loss_on_what_the_masked_keys_add(tokenizer):
    batch = pfpo.SFTFoldAttnMaskCollator(tokenizer, 32, list("abcd"), [0, 1, 0, 1])(FOLDED)
    assert runs(tokenizer, batch["labels"]) == [[" one", " two"], [" three"]]
    assert batch["meta_data"]["d"] == ["Q: one Tool: two", "Longer: three"]


def test_iterative_mask_is_true_where_there_is_no_loss(tokenizer):
    segments = [[row.get(key, row["b"]) for row in FOLDED] for key in "abcd"]
    encoding, mask = pfpo.iterative_mask(segments, [0, 1, 0, 1], tokenizer, padding=True, return_tensors="pt")
    assert runs(tokenizer, encoding["input_ids"].masked_fill(mask, -100)) == [[" one", " two"], [" three"]]
    assert pfpo.iterative_mask(segments[:1], [1], tokenizer)[1] is None
    with pytest.raises(ValueError, match="first mask"):
        pfpo.iterative_mask(segments, [1, 1, 0, 1], tokenizer)


def test_prompts_have_no_labels_and_carry_extra_texts(tokenizer):
    collator = pfpo.TextPromptCollator(tokenizer, 8, extra_text_inputs={"hint": True, "tag": False}, unused=1)
    batch = collator([{"index": 3, "input": "a b", "hint": "c", "tag": "t"}])
    assert set(batch) == {"input_ids", "attention_mask", "hint", "tag", "meta_data"}
    assert batch["hint"]["input_ids"].tolist() == [tokenizer.encode("c")] and batch["tag"] == ["t"]
    assert batch["meta_data"] == {"inputs": ["a b"], "index": [3]}
