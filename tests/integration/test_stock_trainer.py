import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, Trainer, TrainingArguments

from hf_rlhf_ext import DPOCollator, SFTCollator, StepCollator, ValueCollator
from tests.support.tiny import tiny_model

TEXTS = [{"prompt": f"Count {n}:", "completion": " one" * n, "label": n / 2} for n in range(1, 5)]
STEPS = [{"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}] * 4


def trainer(model, collator, rows, tmp_path, **options):
    args = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_strategy="no", report_to=[], **options)
    return Trainer(model, args, train_dataset=rows, eval_dataset=rows, data_collator=collator)


def test_raw_rows_are_refused_with_the_way_out_and_both_ways_work(gpt2_tokenizer, tmp_path):
    collator = SFTCollator(gpt2_tokenizer, 32)

    def loss(rows, **options):
        return trainer(tiny_model("gpt2", gpt2_tokenizer), collator, rows, tmp_path, **options).train().training_loss

    with pytest.raises(ValueError, match=r"prepare\(rows\).*remove_unused_columns=False"):
        loss(TEXTS)
    assert loss(collator.prepare(TEXTS), dataloader_num_workers=1) == loss(TEXTS, remove_unused_columns=False)


def test_padding_free_training_has_the_padded_loss(gpt2_tokenizer, tmp_path):
    losses = []
    for padding_free in (False, True):
        model = tiny_model("llama", gpt2_tokenizer)
        collator = SFTCollator(gpt2_tokenizer, 32, padding_free=padding_free, model=model)
        run = trainer(model, collator, collator.prepare(TEXTS), tmp_path)
        losses.append([run.train().training_loss, run.evaluate()["eval_loss"]])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize(
    "collator, auto, labels, rows",
    [
        (ValueCollator, AutoModelForSequenceClassification, 1, TEXTS),
        (StepCollator, AutoModelForTokenClassification, 2, STEPS),
    ],
)
def test_prepared_values_and_steps_train_the_stock_models(gpt2_tokenizer, tmp_path, collator, auto, labels, rows):
    model = tiny_model("gpt2", gpt2_tokenizer, auto=auto, num_labels=labels, pad_token_id=50256)
    collator = collator(gpt2_tokenizer, 32)
    run = trainer(model, collator, collator.prepare(rows), tmp_path, learning_rate=1e-3)
    before = run.evaluate()["eval_loss"]
    assert math.isfinite(run.train().training_loss) and run.evaluate()["eval_loss"] < before


@pytest.mark.parametrize("prepared", [False, True])
def test_a_stock_trainer_never_learns_from_a_preference_batch(gpt2_tokenizer, tmp_path, prepared):
    model, collator = tiny_model("gpt2", gpt2_tokenizer), DPOCollator(gpt2_tokenizer, 32)
    rows = [{"prompt": "Q", "chosen": " a", "rejected": " b"}]
    before = model.lm_head.weight.clone()
    with pytest.raises(ValueError, match="No columns in the dataset match" if prepared else "did not return a loss"):
        trainer(
            model, collator, collator.prepare(rows) if prepared else rows, tmp_path, remove_unused_columns=prepared
        ).train()
    assert torch.equal(model.lm_head.weight, before)
