import asyncio
import random

import pytest
from transformers import AutoModelForSequenceClassification

from hf_rlhf_ext.rewards import Dense, Span, sentences
from hf_rlhf_ext.rewards.dense import PARTS
from hf_rlhf_ext.rewards.reward_model import RewardModel
from hf_rlhf_ext.scripting import RewardArguments
from tests.support.scripted import scripted
from tests.support.tiny import byte_tokenizer, tiny_model

TEXT = "Dr. No is 3.5 m. Fine!\nYes\n\nEnd. "


def length(completion_texts):
    return [float(len(text)) for text in completion_texts]


@pytest.mark.parametrize(
    "by, parts",
    [
        ("word", ["Dr.", " No", " is", " 3.5", " m.", " Fine!", "\nYes", "\n\nEnd. "]),
        ("sentence", ["Dr. No is 3.5 m.", " Fine!", "\nYes", "\n\nEnd. "]),
        ("line", ["Dr. No is 3.5 m. Fine!", "\nYes", "\n\nEnd. "]),
        ("paragraph", ["Dr. No is 3.5 m. Fine!\nYes", "\n\nEnd. "]),
        ("turn", [TEXT]),
    ],
)
def test_each_part_is_paid_the_difference_that_it_made(by, parts):
    (spans,) = Dense(length, by)(completions=[TEXT])
    assert [(TEXT[span.start : span.end], span.score) for span in spans] == [(part, len(part)) for part in parts]


@pytest.mark.parametrize("by", PARTS)
def test_the_parts_cover_any_text_and_add_up_to_the_score_of_the_whole(by):
    def odd(completions):
        return [None if len(text) % 5 == 3 else random.Random(text).random() for text in completions]

    rng = random.Random(0)
    texts = ["".join(rng.choices(["a", "Bc", " ", ". ", "\n", "日", "。"], k=rng.randint(0, 14))) for _ in range(300)]
    for text, whole, spans in zip(texts, odd(texts), Dense(odd, by, batch_size=7)(completions=texts), strict=True):
        if whole is None:
            assert spans is None
        else:
            assert "".join(text[start:end] for start, end, _ in spans) == text
            assert sum(span.score for span in spans) == pytest.approx(whole)


def test_each_different_prefix_is_scored_once_in_batches_with_its_rows_columns_and_the_cost_is_said(caplog):
    calls, logged = [], []

    def function(prompts, completions, answer, finished, log_metric):
        calls.append(
            [(gold, chat[0]["content"], ended) for gold, chat, ended in zip(answer, completions, finished, strict=True)]
        )
        log_metric("own", len(prompts))
        return answer

    chats = [[{"role": "assistant", "content": text}] for text in ("a b c", "a b d", "a b")]
    columns = {"prompts": [[{"role": "user", "content": "Q"}]] * 3, "answer": [1, 1, 2], "finished": [True] * 3}
    found = Dense(function, "word", batch_size=2)(completions=chats, log_metric=lambda *x: logged.append(x), **columns)
    assert calls[0] == [(1, "a b c", True), (1, "a b d", True), (2, "a b", True)]
    assert calls[1:] == [[(1, "a", False), (1, "a b", False)], [(2, "a", False)]]
    assert found[2] == [Span(0, 1, 2), Span(1, 3, 0)] and logged == [("rewards/function/prefixes", 1), ("own", 3)]
    assert "scores 3 prefixes beside 3 completions: 1.4 times their text" in caplog.text


@pytest.mark.parametrize("by, part", [("word", " ab"), ("sentence", " Ab."), ("line", "\nab"), ("paragraph", "\n\nab")])
@pytest.mark.parametrize("count, most", [(257, 256), (1000, 256), (12, 4), (5, 1)])
def test_too_many_parts_are_joined_evenly_until_they_fit(caplog, by, part, count, most):
    (spans,) = Dense(length, by, max_parts=most)(completions=[part * count])
    sizes = [(span.end - span.start) / len(part) for span in spans]
    assert len(spans) == most and sum(sizes) == count and max(sizes) - min(sizes) <= 1
    assert [span.score for span in spans] == [span.end - span.start for span in spans]
    assert f"1 row with parts joined, to fit max_parts={most}" in caplog.text


@pytest.mark.parametrize("most, expected", [(3, [6, 2, 1]), (2, [6, 3])])
def test_joined_parts_keep_to_their_turns_unless_there_are_too_many_turns(tmp_path, most, expected):
    trainer = scripted(tmp_path, ["a b c(x)d(y)e"], Dense(length, "word", max_parts=most))
    rewards = trainer.sample([{"prompt": "a"}]).episodes[0].rewards
    assert [score for score in rewards if score] == expected


@pytest.mark.parametrize("by", PARTS)
@pytest.mark.parametrize("text", [".", "!.", "a. ", "\n", "a"])
def test_the_text_that_is_scored_grows_in_proportion_to_a_long_completion(by, text):
    def characters_scored(count):
        sizes = []
        Dense(lambda completion_texts: sizes.extend(length(completion_texts)) or length(completion_texts), by)(
            completions=[text * count]
        )
        return sum(sizes)

    assert characters_scored(10_000) <= 10.5 * characters_scored(1000)


def test_a_run_of_dots_is_searched_once_and_ends_one_sentence():
    stops = list(sentences._STOPS.finditer("So" + "." * 10_000 + "x"))
    assert [stop.span() for stop in stops] == [(2, 10_002)]  # the search goes on from the run's end
    assert sentences.sentence_ends("So" + "." * 10_000) == [3]


def test_in_a_run_an_async_function_gets_each_prefixs_ids_and_the_last_part_takes_in_the_eos(tmp_path):
    async def tokens(completion_ids, logprobs, finished):
        await asyncio.sleep(0)
        assert list(map(len, completion_ids)) == list(map(len, logprobs))
        return [len(ids) + 10 * ended for ids, ended in zip(completion_ids, finished, strict=True)]

    (episode,) = scripted(tmp_path, ["ab cde"], Dense(tokens, "word")).sample([{"prompt": "a"}]).episodes
    assert episode.rewards == [0, 2, 0, 0, 0, 0, 15]


def test_a_turn_is_paid_for_the_reply_that_it_drew_and_no_part_lies_in_a_reply(tmp_path):
    for by, expected in (("turn", [0, 0, 0, 7, 0, 0, 0, 0, 0, 1]), ("word", [1, 0, 6, 0, 0, 0, 0, 0, 0, 1])):
        trainer = scripted(tmp_path, ["a b(x y )c"], Dense(length, by))
        assert trainer.sample([{"prompt": "a"}]).episodes[0].rewards == expected


def test_a_reward_model_is_made_dense_from_the_command_line(tmp_path):
    model = tiny_model("gpt2", byte_tokenizer(), auto=AutoModelForSequenceClassification, num_labels=1, pad_token_id=0)
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    names = {"reward_funcs": [f"{__file__}:length"], "reward_model_name_or_path": [str(tmp_path)]}
    plain, dense = RewardArguments(**names, dense_by=["none", "word"]).load_rewards()
    first, whole = RewardModel(tmp_path)(["Q"] * 2, ["a", "a b"])
    (spans,) = dense(prompts=["Q"], completions=["a b"])
    assert plain.__name__ == "length" and [span.score for span in spans] == pytest.approx(
        [first, whole - first], abs=1e-6
    )
    with pytest.raises(ValueError, match="--dense_by has 1 entries for 2 rewards"):
        RewardArguments(**names, dense_by=["word"]).load_rewards()
