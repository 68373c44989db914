import asyncio
import random
from os.path import commonprefix

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from hf_rlhf_ext.errors import RewardError
from hf_rlhf_ext.rewards import Span, alignment, from_trlx
from hf_rlhf_ext.rewards.alignment import decode, token_ends
from hf_rlhf_ext.rewards.protocol import Run
from hf_rlhf_ext.rl.scoring import RewardManager

EOS = 50256


def score(tokenizer, functions, ids, weights=None, **columns):
    texts = [decode(tokenizer, row) for row in ids]
    arguments = {"prompts": ["Say:"] * len(ids), "completions": texts, "completion_texts": texts, "completion_ids": ids}
    return RewardManager(functions, Run(tokenizer, 1.0), weights).score(
        arguments | columns, max(map(len, ids)), range(40, 40 + len(ids))
    )


def on_tokens(tokenizer, reward, ids):
    return score(tokenizer, [lambda **_: [reward]], [ids]).scores[0, 0].tolist()


@pytest.mark.parametrize(
    "reward, expected",
    [
        (2.0, [0, 0, 0, 2]),
        (True, [0, 0, 0, 1]),
        (np.float32(2), [0, 0, 0, 2]),
        (torch.tensor(2.0), [0, 0, 0, 2]),
        ([1, 2, 3, 4], [1, 2, 3, 4]),
        (torch.arange(4), [0, 1, 2, 3]),
        ([Span(0, 3, 1.0), Span(5, 7, 2.0), Span(0, 12, 4.0)], [1, 2, 4, 0]),
        ([], [0, 0, 0, 0]),
        (None, [0, 0, 0, 0]),
    ],
)
def test_each_kind_of_reward_lands_on_its_tokens(gpt2_tokenizer, reward, expected):
    assert on_tokens(gpt2_tokenizer, reward, [4518, 1909, 13, EOS]) == expected  # " Blue today."


def test_scores_that_land_on_one_token_add_up(gpt2_tokenizer):
    assert on_tokens(gpt2_tokenizer, [Span(0, 2, 1.0), Span(2, 5, 2.0)], [4518]) == [3]
    assert on_tokens(gpt2_tokenizer, [Span(0, 0, 1.0), Span(0, 0, 2.0)], [EOS]) == [3]


def test_spans_land_on_the_sampled_ids_not_on_a_new_encoding(gpt2_tokenizer):
    assert on_tokens(gpt2_tokenizer, [Span(0, 1, 1.0), Span(1, 2, 2.0)], [198, 198]) == [1, 2]
    assert on_tokens(gpt2_tokenizer, [Span(0, 1, 1.0), Span(1, 2, 2.0), Span(2, 3, 4.0)], [30325, 222, 13]) == [1, 2, 4]


def test_token_ends_agree_with_decoding_every_prefix(gpt2_tokenizer):
    rng = random.Random(0)
    pieces = [gpt2_tokenizer(text)["input_ids"] for text in ["😀", " 日本語", "é", " word", "\n", " ."]] + [
        [EOS],
        [222],
    ]
    for _ in range(100):
        ids = sum(rng.choices(pieces, k=8), [])[: rng.randint(1, 20)]
        text = decode(gpt2_tokenizer, ids)
        for count, end in enumerate(token_ends(gpt2_tokenizer, ids, text), 1):
            prefix = decode(gpt2_tokenizer, ids[:count])
            assert end == max(size for size in range(len(prefix) + 1) if prefix[:size] == text[:size])


def byte_fallback_tokenizer():
    vocabulary = ["▁a", "▁", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def straddling_tokenizer():
    """Token 1 ends one "é" and begins the next."""
    backend = Tokenizer(models.BPE({"Ã": 0, "©Ã": 1}, []))
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(
    "kind, start, repeated, characters",
    [
        ("gpt2", [], [222], 1),  # a stray continuation byte
        ("gpt2", [], [158], 1),  # a first byte that nothing follows
        ("gpt2", [], [171, 123, 121], 1),  # the replacement character itself
        ("gpt2", [13], [EOS], 0),
        ("gpt2", [13], [60000], 0),  # past the vocabulary
        ("straddling", [0], [1], 1),
        ("fallback", [0], [3 + 0x80], 1),
        ("fallback", [0], [3 + 0xC3, 2, 3 + 0xA9], 1),
        ("fallback", [3 + 0x80], [3 + 0xC3, 3 + 0xA9], 2),  # one stray byte spoils the whole run
    ],
)
def test_aligning_odd_tokens_takes_work_in_proportion_to_their_number(
    monkeypatch, gpt2_tokenizer, kind, start, repeated, characters
):
    tokenizer = {"gpt2": lambda: gpt2_tokenizer, "fallback": byte_fallback_tokenizer}.get(kind, straddling_tokenizer)()
    decoded = []
    monkeypatch.setattr(alignment, "decode", lambda tokenizer, ids: decoded.append(len(ids)) or decode(tokenizer, ids))
    for count in (100, 1000):
        ids = start + repeated * count
        decoded.clear()
        ends = token_ends(tokenizer, ids, decode(tokenizer, ids))
        assert sum(decoded) <= 8 * len(ids)
        steps = np.diff(ends[len(start) + len(repeated) - 1 :: len(repeated)])
        assert set(steps[:-1]) == {characters} and ends[-1] == len(decode(tokenizer, ids))


def test_token_ends_of_random_bytes_agree_with_decoding_every_prefix(gpt2_tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        ids = rng.choices([13, 222, 158, 171, 123, 121, 172, 253, 30325, 447, EOS], k=24)
        text = decode(gpt2_tokenizer, ids)
        prefixes = [commonprefix([decode(gpt2_tokenizer, ids[:count]), text]) for count in range(1, 25)]
        assert token_ends(gpt2_tokenizer, ids, text) == list(map(len, prefixes))


def test_spans_land_right_with_a_decoder_that_strips_spaces_and_falls_back_to_bytes():
    vocabulary = ["▁a", "▁b", "<0xC3>", "<0xA9>", "▁"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer, ids = PreTrainedTokenizerFast(tokenizer_object=backend), [0, 1, 4, 2, 3, 2, 3, 0]
    assert decode(tokenizer, ids) == "a b éé a"
    assert token_ends(tokenizer, ids, "a b éé a") == [1, 3, 4, 4, 5, 5, 6, 8]


def test_weights_scale_the_tokens_but_not_the_logs_and_none_is_left_out(gpt2_tokenizer):
    def length(completion_ids):
        return [len(ids) for ids in completion_ids]

    def bonus(amount, log_metric, **_):
        log_metric("seen", 1)
        return amount

    scores = score(gpt2_tokenizer, [length, bonus], [[13], [13, 13]], [0.5, 2], amount=[None, 3])
    assert scores.scores.sum(0).tolist() == [[0.5, 0], [0, 7]]
    assert scores.logged == {"rewards/length/mean": [1, 2], "rewards/bonus/mean": [3], "seen": [1, 1]}


def test_async_functions_are_awaited_together(gpt2_tokenizer):
    barrier = asyncio.Barrier(2)

    async def meet(**_):
        await asyncio.wait_for(barrier.wait(), 10)
        return [1.0]

    assert score(gpt2_tokenizer, [meet, meet], [[13]]).scores.sum() == 2


@pytest.mark.parametrize(
    "bad, cause",
    [
        (float("nan"), "nan"),
        ([1.0, float("inf")], "inf"),
        ([1.0], "1 scores for 2 tokens"),
        ([Span(0, 99, 1.0)], "not inside the text"),
        ([Span(-1, 2, 1.0)], "not inside the text"),
        ([(0, 2, 1.0)], "not a number"),
        ("1", "not a number"),
        ({"score": 1}, "not a number"),
    ],
)
def test_a_bad_reward_names_the_function_the_row_and_the_text(gpt2_tokenizer, bad, cause):
    def judge(**_):
        return [0.0, bad]

    with pytest.raises(RewardError, match=f"judge, row 41 .*' Blue today'.*{cause}"):
        score(gpt2_tokenizer, [judge], [[13], [4518, 1909]])


@pytest.mark.parametrize("result, given", [([0.0], "1 rewards"), (None, "None"), (1.0, "1.0")])
def test_too_few_rows_is_an_error(gpt2_tokenizer, result, given):
    with pytest.raises(RewardError, match=f"<lambda> returned {given} for 2 completions"):
        score(gpt2_tokenizer, [lambda **_: result], [[13], [13]])


def test_an_exception_is_traced_to_its_row(gpt2_tokenizer):
    def brittle(completion_texts, **_):
        return [1 / ("Blue" not in text) for text in completion_texts]

    with pytest.raises(RewardError, match="brittle raised ZeroDivisionError .* row 41 .*' Blue'") as caught:
        score(gpt2_tokenizer, [brittle], [[13], [4518], [13]])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    "ids, expected",
    [
        ([4518, 1909, EOS], [1, 2, 3]),
        ([4518, 1909], [1, 5]),  # the EOS text was not sampled
        ([198, 198, EOS], [0, 1, 2]),  # the function sees token 628
        ([30325, 222, 13], [0, 3, 7]),
        ([EOS], [1]),
    ],
)
def test_a_trlx_functions_scores_move_to_the_sampled_ids(gpt2_tokenizer, ids, expected):
    def counting(samples, prompts, outputs, tokenizer, **metadata):
        assert samples == [prompts[0] + outputs[0]] and outputs[0].endswith("<|endoftext|>")
        assert metadata == {"topic": ["sky"]}
        return [list(range(1, len(tokenizer(output).input_ids) + 1)) for output in outputs]

    assert score(gpt2_tokenizer, [from_trlx(counting)], [ids], topic=["sky"]).scores[0, 0].tolist() == expected


def test_a_trlx_function_may_return_floats_but_not_a_list_of_another_length(gpt2_tokenizer):
    assert score(gpt2_tokenizer, [from_trlx(lambda samples, **_: [2.0])], [[13, 13]]).scores.tolist() == [[[0, 2]]]
    with pytest.raises(RewardError, match="5 scores for an output of 2 tokens"):
        score(gpt2_tokenizer, [from_trlx(lambda samples, **_: [[0.0] * 5])], [[13]])
