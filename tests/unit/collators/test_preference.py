import pytest
import torch

from hf_rlhf_ext import DPOCollator

HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Tea?\n\nAssistant:"
PAIR = {"prompt": "Tea?", "chosen": " Yes", "rejected": " No"}


def sides(tokenizer, batch):
    """Each row as (context, scored text)."""
    rows = zip(batch["input_ids"], batch["attention_mask"].bool(), batch["completion_mask"].bool(), strict=True)
    return [
        tuple(tokenizer.decode(ids[mask]).removesuffix("<|endoftext|>") for mask in (real & ~scored, scored))
        for ids, real, scored in rows
    ]


def test_both_sides_are_scored_from_the_tokens_they_share(gpt2_tokenizer):
    batch = DPOCollator(gpt2_tokenizer, 32)([{"prompt": "Answer: ", "chosen": "yes", "rejected": "\nno"}])
    assert sides(gpt2_tokenizer, batch) == [("Answer:", " yes"), ("Answer:", " \nno")]
    assert batch.keys() == {"input_ids", "attention_mask", "completion_mask"}


def test_three_spellings_of_a_pair_give_one_batch(gpt2_tokenizer):
    answers = {"chosen": " Yes please", "rejected": " Yes, no"}
    whole = {side: HH + answer for side, answer in answers.items()}
    for row in ({"prompt": HH, **answers}, {"prompt": HH, **whole}, whole):
        assert sides(gpt2_tokenizer, DPOCollator(gpt2_tokenizer, 64)([row])) == [(HH, a) for a in answers.values()]


@pytest.mark.parametrize("side", ["left", "right"])
def test_chosen_rows_come_first_and_each_side_may_have_its_prompt(gpt2_tokenizer, side):
    collator = DPOCollator(gpt2_tokenizer, 32, padding_side=side)
    batch = collator(list(collator.prepare([PAIR, PAIR | {"rejected_prompt": "Some coffee, then?"}])))
    expected = [("Tea?", " Yes"), ("Tea?", " Yes"), ("Tea?", " No"), ("Some coffee, then?", " No")]
    assert sides(gpt2_tokenizer, batch) == expected
    assert ("position_ids" in batch) == (side == "left")


def test_a_cut_pair_keeps_one_context_and_still_differs(gpt2_tokenizer):
    row = {"prompt": "far " * 20 + "near:", "chosen": " well well yes", "rejected": " well well no" + " no" * 20}
    for max_length in range(4, 50):
        (context, chosen), (other, rejected) = sides(gpt2_tokenizer, DPOCollator(gpt2_tokenizer, max_length)([row]))
        assert context == other and context.endswith(":")
        assert chosen == " well well yes" and rejected.startswith(" well well no")


def test_pairs_that_are_or_become_the_same_are_dropped(gpt2_tokenizer):
    late = {"prompt": "Q", "chosen": " a" * 20 + " yes", "rejected": " a" * 20 + " no"}
    collator = DPOCollator(gpt2_tokenizer, 8)
    assert len(collator.prepare([PAIR | {"rejected": " Yes"}, late, PAIR])) == 1
    assert sum(collator.counts.values()) == 2


def test_numeric_keys_become_float_tensors(gpt2_tokenizer):
    collator = DPOCollator(gpt2_tokenizer, 32, extra_keys=["gap"])
    rows = [PAIR | {"weight": 2, "margin": 0.5, "gap": 1, "id": 7}, PAIR | {"gap": 3, "weight": None}]
    for batch in (collator(rows), collator(list(collator.prepare(rows)))):
        numbers = {key: value.tolist() for key, value in batch.items() if value.dtype == torch.float32}
        assert numbers == {"weight": [2, 1], "margin": [0.5, 0], "gap": [1, 3]}
    with pytest.raises(ValueError, match='row 0: "gap"'):
        collator([PAIR])
