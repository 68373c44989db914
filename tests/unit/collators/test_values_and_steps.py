import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from hf_rlhf_ext import StepCollator, ValueCollator
from tests.support.rows import user
from tests.support.tiny import tiny_model

STEPS = [
    {"prompt": "Add.", "completions": ["2+2=4", "4+1=5"], "labels": [True, False]},
    {"prompt": "Now a longer problem to solve.", "completions": ["One. \n", "", "Two 😀"], "labels": [1, 1, 0]},
]


def valued(*labels):
    return [{"prompt": "Q:", "completion": " word" * (i + 1), "label": label} for i, label in enumerate(labels)]


def labelled_tokens(tokenizer, batch, index=0):
    pairs = zip(batch["input_ids"][index].tolist(), batch["labels"][index].tolist(), strict=True)
    return [(tokenizer.decode([token]), label) for token, label in pairs if label != -100]


@pytest.mark.parametrize(
    "labels, dtype",
    [((2, 0.7), torch.float32), ((0, 1, 2), torch.long), ((True, False), torch.long), ((1, -1), torch.float32)],
)
def test_floats_or_classes_are_decided_once_for_the_dataset(gpt2_tokenizer, labels, dtype):
    rows = ValueCollator(gpt2_tokenizer, 32).prepare(valued(*labels))
    for row, label in zip(rows, labels, strict=True):
        batch = ValueCollator(gpt2_tokenizer, 32)([row])
        assert batch["labels"].dtype == dtype and batch["labels"].tolist() == pytest.approx([float(label)])


def test_raw_batches_never_change_their_label_type_in_silence(gpt2_tokenizer):
    floats, classes = ValueCollator(gpt2_tokenizer, 32), ValueCollator(gpt2_tokenizer, 32)
    floats(valued(0.7)), classes(valued(2))
    assert floats(valued(2))["labels"].dtype == torch.float32
    with pytest.raises(ValueError, match="prepare"):
        classes(valued(0.7))


def test_a_long_value_row_keeps_its_completion(gpt2_tokenizer):
    batch = ValueCollator(gpt2_tokenizer, 6)([{"prompt": "far " * 9 + "Q:", "completion": " the end", "label": 1}])
    assert gpt2_tokenizer.decode(batch["input_ids"][0]) == " far far Q: the end"


@pytest.mark.parametrize(
    "collator, auto, rows",
    [
        (ValueCollator, AutoModelForSequenceClassification, valued(0, 1, 1)),
        (StepCollator, AutoModelForTokenClassification, STEPS),
    ],
)
def test_left_and_right_padding_give_the_stock_models_the_same_loss(gpt2_tokenizer, collator, auto, rows):
    model = tiny_model("gpt2", gpt2_tokenizer, auto=auto, pad_token_id=50256, initializer_range=0.2)
    left, right = (model(**collator(gpt2_tokenizer, 32, padding_side=side)(rows)).loss for side in ("left", "right"))
    assert left.item() == pytest.approx(right.item(), abs=1e-5)


def test_a_label_lies_on_its_steps_last_token(gpt2_tokenizer):
    batch = StepCollator(gpt2_tokenizer, 64, padding_side="left")(STEPS)
    assert labelled_tokens(gpt2_tokenizer, batch) == [("4", 1), ("5", 0)]
    assert batch["labels"][:, -1].tolist() == [0, 0] and labelled_tokens(gpt2_tokenizer, batch, 1)[0] == (".", 1)
    assert gpt2_tokenizer.decode(batch["input_ids"][0], skip_special_tokens=True) == "Add.\n\n2+2=4\n\n4+1=5"


def test_a_cut_step_loses_its_label(gpt2_tokenizer):
    batch = StepCollator(gpt2_tokenizer, 13)([STEPS[0] | {"labels": [True] * len(STEPS[0]["labels"])}])
    assert gpt2_tokenizer.decode(batch["input_ids"][0]).endswith("\n\n4+")
    assert labelled_tokens(gpt2_tokenizer, batch) == [("4", 1)]


def test_a_thousand_steps_each_get_their_label(gpt2_tokenizer):  # benchmarks/loading.py times it
    row = {"prompt": "Q", "completions": [f"x={i % 10}" for i in range(1000)], "labels": [i % 2 for i in range(1000)]}
    batch = StepCollator(gpt2_tokenizer, step_separator="\n")([row])
    assert labelled_tokens(gpt2_tokenizer, batch) == [(str(i % 10), i % 2) for i in range(1000)]


def test_scoring_finds_the_places_that_training_labels(smol_tokenizer):
    rows = [*STEPS, STEPS[0] | {"prompt": [user("Add.")]}]
    collator = StepCollator(smol_tokenizer, 64, padding_side="left")
    inputs, ends = collator.locate([{key: row[key] for key in ("prompt", "completions")} for row in rows])
    batch = collator(rows)
    assert torch.equal(inputs["input_ids"], batch["input_ids"]) and ends[1][1] is None
    for places, labels in zip(ends, batch["labels"], strict=True):
        assert [place for place in places if place is not None] == (labels != -100).nonzero().flatten().tolist()


def test_a_solution_that_is_cut_before_its_first_wrong_step_is_left_out(gpt2_tokenizer, caplog):
    steps = ["one", "two", "and then " * 20]
    labels = [[True, True, False], [True, False, False], [True, True, True]]
    rows = [{"prompt": "Q", "completions": steps, "labels": each} for each in labels]
    kept = StepCollator(gpt2_tokenizer, 16).prepare(rows)
    assert [[label for label in row if label != -100] for row in kept["labels"]] == [[1, 0], [1, 1]]
    assert "first wrong step" in caplog.text
