import copy

import pytest
import torch
from datasets import Dataset
from tokenizers import processors
from transformers import Trainer, TrainingArguments
from trl import pack_dataset

from hf_rlhf_ext import SFTCollator
from tests.support.rows import target_runs, targets
from tests.support.tiny import ARCHITECTURES, tiny_model

EOS = 50256
ROWS = [
    {"prompt": "Sky colour?", "completion": " Blue today."},
    {
        "prompt": "Tell me a much longer story about the sea:",
        "completion": " It was wide, and grey, and it never slept.",
    },
    {"text": "Short one."},
]


@pytest.mark.parametrize("pad_token", [None, "<|endoftext|>", "!"])
def test_only_the_completion_and_its_eos_are_targets(gpt2_tokenizer, pad_token):
    gpt2_tokenizer.pad_token = pad_token
    batch = SFTCollator(gpt2_tokenizer, 64)(ROWS)
    assert batch["labels"][0].tolist() == [-100] * 3 + [4518, 1909, 13, EOS] + [-100] * (batch["labels"].shape[1] - 7)
    assert batch["attention_mask"][0].sum() == 7


@pytest.mark.parametrize("trim_offsets", [False, True])
@pytest.mark.parametrize(
    "prompt, completion, expected",
    [
        ("Answer: ", "yes", [3763, EOS]),
        ("It was un", "believable", [24479, EOS]),
        ("Q\n", "\nA", [198, 32, EOS]),
        ("Q", "  A ", [220, 317, 220, EOS]),
        ("Q:", " A<|endoftext|>", [317, EOS]),
    ],
)
def test_a_token_with_any_completion_character_is_a_target(gpt2_tokenizer, prompt, completion, expected, trim_offsets):
    gpt2_tokenizer = copy.deepcopy(gpt2_tokenizer)
    gpt2_tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=trim_offsets)
    batch = SFTCollator(gpt2_tokenizer, 64)([{"prompt": prompt, "completion": completion}])
    assert targets(batch) == expected
    assert batch["input_ids"][0].tolist() == gpt2_tokenizer.encode(prompt + completion.split("<|")[0]) + [EOS]


def test_a_prompt_that_fills_the_row_loses_its_start(gpt2_tokenizer, caplog):
    collator = SFTCollator(gpt2_tokenizer, 8)
    (row,) = collator.prepare([{"prompt": "far " * 30 + "near:", "completion": " yes"}])
    assert gpt2_tokenizer.decode(row["input_ids"]) == " far far far far near: yes<|endoftext|>"
    assert row["labels"] == [-100] * 6 + [3763, EOS]
    assert collator.counts == {"cut at the start of the prompt": 1} and "1 cut at the start" in caplog.text


def test_a_cut_completion_gets_no_eos(gpt2_tokenizer, caplog):
    assert targets(SFTCollator(gpt2_tokenizer, 5)(ROWS[:1])) == [4518, 1909]
    assert "1 row cut at the end" in caplog.text


def test_every_length_leaves_a_target_that_is_part_of_the_answer(gpt2_tokenizer):
    for max_length in range(2, 26):
        batch = SFTCollator(gpt2_tokenizer, max_length)(ROWS[1:2])
        text = gpt2_tokenizer.decode(targets(batch))
        assert text and (ROWS[1]["completion"] + "<|endoftext|>").startswith(text)
        assert batch["labels"].shape[1] <= max_length and batch["labels"][0, 0] == -100


def test_a_row_with_no_target_is_dropped_and_counted(gpt2_tokenizer):
    collator = SFTCollator(gpt2_tokenizer, 16)
    assert len(collator.prepare([{"text": ""}, ROWS[0]])) == 1
    assert collator.counts == {"dropped (no token to train on)": 1}
    with pytest.raises(ValueError, match="no row of this batch is left"):
        collator([{"text": ""}])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_every_layout_gives_the_loss_of_the_rows_one_by_one(gpt2_tokenizer, architecture):
    model = tiny_model(architecture, gpt2_tokenizer, initializer_range=0.2)
    alone = [SFTCollator(gpt2_tokenizer, 64)([row]) for row in ROWS]
    sums = [model(batch["input_ids"], labels=batch["labels"]).loss * len(targets(batch)) for batch in alone]
    expected = sum(sums) / sum(len(targets(batch)) for batch in alone)
    for layout in ({"padding_side": "left"}, {"padding_side": "right"}, {"padding_free": True}):
        for multiple, skip in [(None, False), (16, False), (16, True)]:
            options = {"pad_to_multiple_of": multiple, "skip_unused_logits": skip, "model": model}
            batch = SFTCollator(gpt2_tokenizer, 64, **layout, **options)(ROWS)
            assert (model(**batch).logits.shape[1] < batch["input_ids"].shape[1]) == skip
            assert batch["input_ids"].shape[1] % (multiple or 1) == 0
            assert model(**batch).loss.item() == pytest.approx(expected.item(), abs=1e-5)


@torch.no_grad()
def test_changing_one_padding_free_row_moves_no_logit_of_another(gpt2_tokenizer):
    model = tiny_model("gpt2", gpt2_tokenizer).train()
    collator = SFTCollator(gpt2_tokenizer, 64, padding_free=True, model=model)
    assert model.training
    first, second = (collator([{"text": text}, ROWS[0]]) for text in ("a b c", "x y z"))
    assert first.keys() == {"input_ids", "labels", "position_ids", "use_cache"} and first["use_cache"] is False
    assert torch.equal(model.eval()(**first).logits[0, 4:], model(**second).logits[0, 4:])


def test_a_model_that_cannot_keep_rows_apart_is_refused(gpt2_tokenizer):
    with pytest.raises(ValueError, match="BloomForCausalLM does not keep the rows"):
        SFTCollator(gpt2_tokenizer, 64, padding_free=True, model=tiny_model("bloom"))
    with pytest.raises(ValueError, match="model="):
        SFTCollator(gpt2_tokenizer, 64, padding_free=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_segments_are_masked_in_every_row(gpt2_tokenizer, side):
    texts = [("Ask:", " one", " Tool:", " two"), ("A longer ask:", " three four", " Tool said this:", " five")]
    rows = [{"segments": [{"text": text, "mask": i % 2} for i, text in enumerate(row)]} for row in texts]
    batch = SFTCollator(gpt2_tokenizer, 64, padding_side=side)(rows)
    runs = [target_runs(gpt2_tokenizer, labels) for labels in batch["labels"].tolist()]
    assert runs == [[" one", " two<|endoftext|>"], [" three four", " five<|endoftext|>"]]


def test_the_prompt_can_be_trained_on_too(gpt2_tokenizer):
    batch = SFTCollator(gpt2_tokenizer, 64, completion_only_loss=False)(ROWS[:1])
    assert targets(batch) == batch["input_ids"][0, 1:].tolist()


def test_rows_tokenised_elsewhere_keep_their_masks(gpt2_tokenizer):
    row = {"input_ids": [5, 6, 7, EOS, EOS], "completion_mask": [0, 0, 1, 1, 1], "attention_mask": [1, 1, 1, 1, 0]}
    assert SFTCollator(gpt2_tokenizer, 64)([row])["labels"].tolist() == [[-100, -100, 7, EOS]]


@pytest.mark.parametrize("padding_free", [False, True])
@pytest.mark.parametrize("prepared", [False, True])
def test_rows_that_trl_packed_are_kept_apart(gpt2_tokenizer, tmp_path, padding_free, prepared):
    model, rows = (
        tiny_model("llama", gpt2_tokenizer),
        Dataset.from_dict({"input_ids": [[1, 2, 3, 4], [5, 6, 7], [8, 9]]}),
    )
    expected = model(**SFTCollator(gpt2_tokenizer)(list(rows))).loss
    collator, packed = SFTCollator(gpt2_tokenizer, padding_free=padding_free, model=model), pack_dataset(rows, 16)
    assert len(packed) == 1
    args = TrainingArguments(tmp_path, remove_unused_columns=prepared, use_cpu=True, dataloader_pin_memory=False)
    trainer = Trainer(model, args, collator, collator.prepare(packed) if prepared else packed)
    torch.testing.assert_close(model(**next(iter(trainer.get_train_dataloader()))).loss, expected)
