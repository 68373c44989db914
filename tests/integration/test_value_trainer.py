import json
import logging
import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    TrainingArguments,
)

from hf_rlhf_ext import StepCollator, ValueCollator, ValueTrainer, load_model
from hf_rlhf_ext.rewards import StepModel
from tests.support.tiny import byte_tokenizer, tiny_model


def step_rows(count, seed=0):
    """A step is wrong if it ends in an x."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        steps = ["a" * generator.randint(0, 3) + generator.choice("oox") for _ in range(generator.randint(1, 4))]
        rows.append({"prompt": "Go:", "completions": steps, "labels": [step[-1] == "o" for step in steps]})
    return Dataset.from_list(rows)


def value_rows(count, labels, seed=0):
    """The last letter tells the label."""
    generator = random.Random(seed)
    picks = [(generator.randrange(len(labels)), generator.randint(0, 5)) for _ in range(count)]
    return Dataset.from_list(
        [{"prompt": "Go:", "completion": "-" * n + "abcd"[i], "label": labels[i]} for i, n in picks]
    )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_model("llama", byte_tokenizer(), token_classification_bias=True, classifier_dropout=0.0).save_pretrained(
        folder
    )
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def arguments(folder, **settings):
    defaults = {"max_steps": 60, "learning_rate": 1e-2, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    return TrainingArguments(str(folder), **defaults | settings)


@pytest.mark.parametrize(("labels", "outputs"), [([False, True], 2), ([0, 1, 2, 3], 4), ([0.1, 0.9, 1.0], 1)])
def test_trajectory_values_are_learned_and_plain_transformers_gives_the_same(tmp_path, base, labels, outputs):
    held_out = value_rows(20, labels, seed=1)
    trainer = ValueTrainer(base, arguments(tmp_path), train_dataset=value_rows(200, labels), eval_dataset=held_out)
    trainer.train()
    trainer.save_model()
    metrics = trainer.evaluate()
    assert metrics["eval_accuracy"] == 1.0 and metrics.get("eval_mae", 0) < 0.1

    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(tmp_path),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    alone = [model(**tokenizer(row["prompt"] + row["completion"], return_tensors="pt")).logits for row in held_out]
    assert model.config.num_labels == outputs
    torch.testing.assert_close(torch.tensor(trainer.predict(held_out).predictions), torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("how", ["whole", "lora", "8-bit"])
def test_a_step_model_is_learned_saved_and_scores_as_it_did(tmp_path, base, how):
    def load(**head):
        return load_model(base, use_peft=True, load_in_8bit=True, **head)

    trainer = ValueTrainer(
        load if how == "8-bit" else base,
        arguments(tmp_path),
        train_dataset=step_rows(200),
        processing_class=byte_tokenizer(),
        step_separator="; ",
        peft_config=LoraConfig() if how == "lora" else None,
    )
    trainer.train()
    trainer.save_model()
    assert trainer.evaluate(step_rows(30, seed=1))["eval_f1"] == 1.0

    reward = StepModel(tmp_path)
    assert reward.step_separator == "; "
    found = [step.score for step in reward.step_values(["Go:"], ["ao; aax; o"])[0]]
    result = trainer.predict([{"prompt": "Go:", "completions": ["ao", "aax", "o"], "labels": [1, 0, 1]}])
    expected = torch.tensor(result.predictions[result.label_ids != -100]).softmax(-1)[:, 1].tolist()
    assert found == pytest.approx(expected, abs=0.02 if how == "8-bit" else 1e-5)
    assert [round(value) for value in found] == [1, 0, 1]


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_step_metrics_equal_a_plain_loop(tmp_path, padding_side):
    tokenizer, rows = byte_tokenizer(), step_rows(61)
    model = tiny_model("gpt2", tokenizer, auto=AutoModelForTokenClassification, seed=3)
    with torch.no_grad():  # So that it calls most steps right, and some wrong.
        logits = model(**tokenizer("Go:\n\nao\n\nx\n\naaax\n\no\n\naao", return_tensors="pt")).logits[0]
        model.classifier.bias[1] -= (logits[:, 1] - logits[:, 0]).quantile(0.3)
    collator = StepCollator(tokenizer, padding_side=padding_side)
    trainer = ValueTrainer(model, arguments(tmp_path), collator, eval_dataset={"held": rows})

    steps, flawed, sound = [], [], []
    for row in rows:
        texts = ["\n\n".join(["Go:", *row["completions"][: index + 1]]) for index in range(len(row["labels"]))]
        said = [bool(model(**tokenizer(text, return_tensors="pt")).logits[0, -1].argmax()) for text in texts]
        steps += [a == b for a, b in zip(said, row["labels"], strict=True)]
        if all(row["labels"]):
            sound.append(all(said))
        else:
            flawed.append(not all(said) and said.index(False) == row["labels"].index(False))
    a, b = sum(flawed) / len(flawed), sum(sound) / len(sound)
    assert 0 < a < 1 and 0 < b < 1

    metrics = trainer.evaluate()
    found = [metrics[f"eval_held_{name}"] for name in ("accuracy", "error_accuracy", "correct_accuracy", "f1")]
    assert found == pytest.approx([sum(steps) / len(steps), a, b, 2 * a * b / (a + b)])


@pytest.mark.parametrize("rows", [step_rows(8), value_rows(8, [-100.0, 0.5])])
def test_the_update_is_the_same_however_the_batch_is_split(tmp_path, base, rows):
    weights = []
    for size in (8, 2):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size, "optim": "sgd"}
        trainer = ValueTrainer(base, arguments(tmp_path, max_steps=2, **settings), train_dataset=rows)
        weights.append((trainer.train().training_loss, trainer.model.state_dict()))
    torch.testing.assert_close(*weights, atol=1e-6, rtol=1e-5)


def test_the_step_loss_is_that_of_transformers(tmp_path, base):
    trainer = ValueTrainer(base, arguments(tmp_path), train_dataset=step_rows(8))
    batch = next(iter(trainer.get_train_dataloader()))
    torch.testing.assert_close(trainer.compute_loss(trainer.model, batch), trainer.model(**batch).loss)


def test_a_resumed_run_ends_on_the_same_weights(tmp_path, base):
    def trained(name, resume=None):
        args = arguments(tmp_path / name, max_steps=4, save_strategy="steps", save_steps=2)
        trainer = ValueTrainer(base, args, train_dataset=step_rows(20), peft_config=LoraConfig(lora_dropout=0.1))
        trainer.train(resume)
        return trainer.model.state_dict()

    whole = trained("whole")
    torch.testing.assert_close(trained("resumed", str(tmp_path / "whole" / "checkpoint-2")), whole, atol=0, rtol=0)


def test_whole_numbers_in_an_evaluation_do_not_turn_floats_into_classes(tmp_path, base):
    trainer = ValueTrainer(base, arguments(tmp_path, max_steps=1), train_dataset=value_rows(8, [0.7, 2.0]))
    assert "eval_mse" in trainer.evaluate(value_rows(8, [0, 1]))
    trainer.train()


def test_prepared_rows_give_the_same_batches(tmp_path, base):
    collator, rows = ValueCollator(byte_tokenizer()), value_rows(8, [0, 2])
    trainers = [ValueTrainer(base, arguments(tmp_path), train_dataset=each) for each in (rows, collator.prepare(rows))]
    assert trainers[0].train_dataset.to_list() == trainers[1].train_dataset.to_list()
    assert trainers[1].model.config.num_labels == 3


@pytest.mark.parametrize(
    ("auto", "rows", "message"),
    [
        (AutoModelForSequenceClassification, step_rows(4), "label for each step, which GPT2ForSequence"),
        (AutoModelForTokenClassification, value_rows(4, [0, 1]), "label for each trajectory"),
        (AutoModelForSequenceClassification, value_rows(9, [0.2, 1.0]), "floats, but the model has num_labels=2"),
        (AutoModelForSequenceClassification, value_rows(9, [0, 3]), "4 classes, but the model has num_labels=2"),
        (AutoModelForSequenceClassification, None, "needs rows"),
    ],
)
def test_a_model_that_does_not_fit_the_rows_is_refused(tmp_path, auto, rows, message):
    model = tiny_model("gpt2", byte_tokenizer(), auto=auto)
    with pytest.raises(ValueError, match=message):
        ValueTrainer(model, arguments(tmp_path), train_dataset=rows, processing_class=byte_tokenizer())


def test_a_later_format_is_refused(tmp_path, base):
    ValueTrainer(base, arguments(tmp_path), train_dataset=step_rows(4)).save_model()
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["value_model"] == {"format_version": 1, "step_separator": "\n\n"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"value_model": {"format_version": 3}}))
    with pytest.raises(ValueError, match="format 3; upgrade"):
        StepModel(tmp_path)


def test_a_new_head_loads_in_silence_and_any_other_missing_weight_is_refused(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model = tiny_model("gpt2", byte_tokenizer(), id2label={0: "only"})
    model.save_pretrained(tmp_path / "whole")
    assert load_model(tmp_path / "whole", task="token_classification", num_labels=3).config.num_labels == 3
    assert caplog.text == ""
    model.save_pretrained(
        tmp_path / "part", state_dict={k: x for k, x in model.state_dict().items() if "ln_f" not in k}
    )
    with pytest.raises(ValueError, match="needs: transformer.ln_f.bias, transformer.ln_f.weight. They would be random"):
        load_model(tmp_path / "part", task="token_classification")
