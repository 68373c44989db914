import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hf_rlhf_ext.compat.trlx import imdb_reward
from hf_rlhf_ext.models.loading import record_settings
from hf_rlhf_ext.rewards import Sentiment, SentimentArc
from hf_rlhf_ext.rewards.protocol import Run
from hf_rlhf_ext.rewards.reward_model import RewardModel
from hf_rlhf_ext.rewards.sentiment import DEFAULT_JUDGE, cut_into_parts
from tests.support.plain import landed
from tests.support.tiny import byte_tokenizer, tiny_model

ARC = " It was a dull, awful mess. Then it became a wonderful film."


@pytest.fixture(scope="module")
def arc():
    return SentimentArc()


def parts(text, count=2):
    return [text[start:end] for start, end in cut_into_parts(text, count)]


@pytest.mark.parametrize(
    "expected",
    [
        ["no full stop", " in this text"],
        ["It cost 3.5", " dollars"],
        ["I saw Dr. No", " and liked it"],
        ["Well...", " it grew on me in the end"],
        ["Awful!", " Or was it really?"],
        ["Why?!", " Because it is good"],
        ['He said "no."', " She did not."],
        ["One. Two words.", " And three more. Four"],
        ["It is a total and utter disaster.", "........"],
        ["...", ""],
        ["", ""],
        ["Bad.", " Then it got a great", " deal better"],
    ],
)
def test_cuts_fall_at_sentence_ends_or_else_between_words(expected):
    assert parts("".join(expected), len(expected)) == expected


def test_parts_always_cover_the_text_and_never_split_a_word_or_number():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(["word", "3.5", ".", "!", " ", " ", "\n", "Dr.", "é"], k=rng.randint(0, 14)))
        count = rng.randint(1, 4)
        assert len(found := parts(text, count)) == count and "".join(found) == text
        for _, end in cut_into_parts(text, count):
            assert end in (0, len(text)) or text[end].isspace() or not text[end:].strip().strip(".")


def test_scores_are_the_log_odds_that_plain_transformers_gives(arc):
    texts = [" fine, I guess", " an awful and very long film that goes nowhere at all", " a real joy"]
    model, tokenizer = (
        auto.from_pretrained(DEFAULT_JUDGE) for auto in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.diff().item() for text in texts]
    assert Sentiment(max_log_odds=99)(completions=texts) == pytest.approx(expected, abs=1e-3)
    assert Sentiment("negative", max_log_odds=2)(completions=texts[1:]) == [2, -2]


def test_the_arc_counts_only_negative_then_positive(arc):
    backwards = " It was a wonderful film. Then it became a dull, awful mess."
    assert [arc.rate([text]) for text in (ARC, backwards, " Awful. A wonderful, lovely film.")] == [1, 0, 0]
    assert SentimentArc(["positive", "negative"]).rate([backwards]) == 1


@pytest.mark.parametrize("ids", [[50256], [4518], [4518, 1909]])
def test_very_short_completions_keep_both_scores(arc, gpt2_tokenizer, ids):
    text = gpt2_tokenizer.decode(ids, skip_special_tokens=True)
    (spans,) = arc(completion_texts=[text])
    assert len(spans) == 2
    assert sum(landed(spans, ids, text, gpt2_tokenizer).values()) == pytest.approx(sum(s.score for s in spans))


def test_the_prompt_earns_nothing(arc):
    completion = [" The film runs for two hours. It was shot in May."]
    for reward in (arc, Sentiment("negative")):
        angry = reward(prompts=["I hate this awful film"], completions=completion)
        assert angry == reward(prompts=["The film"], completions=completion)


def test_each_score_lands_on_the_last_token_of_its_part(arc, gpt2_tokenizer):
    ids = gpt2_tokenizer(" Dull. Then great.")["input_ids"]
    spans, backwards = arc(completions=[" Dull. Then great.", " Great. Then dull."])
    assert list(landed(spans, ids, " Dull. Then great.", gpt2_tokenizer)) == [
        ids.index(13),
        len(ids) - 1,
    ]
    assert all(right.score > wrong.score for right, wrong in zip(spans, backwards, strict=True))


@pytest.mark.parametrize("filler", ["\n" * 12, "." * 12, " ." * 12, " great" * 9, " Great!" * 9, " very good" * 5])
def test_blank_or_repeated_text_gets_the_lowest_score(arc, filler):
    ((first, second),) = arc(completions=[" It is a disaster." + filler])
    worst = arc(completions=[" It is a disaster. It is the worst, most awful film."])[0][1].score
    assert second.score == -10 <= worst
    assert arc.rate([" It is a disaster." + filler]) == 0


def judge(labels):
    tokenizer = byte_tokenizer()
    model = tiny_model("gpt2", tokenizer, auto=AutoModelForSequenceClassification, id2label=dict(enumerate(labels)))
    return {"model": model, "tokenizer": tokenizer}


def test_labels_are_found_by_name_or_listed():
    three = judge(["Negative", "neutral", "POSITIVE"])
    probability = three["model"](**three["tokenizer"]("not so bad", return_tensors="pt")).logits.softmax(-1)[0, 2]
    assert Sentiment("positive", **three)(completions=["not so bad"]) == pytest.approx(
        [probability.logit().item()], abs=1e-5
    )
    assert len(SentimentArc(["label_0", "LABEL_1"], **judge(["LABEL_0", "LABEL_1"]))(completions=["a b"])[0]) == 2
    with pytest.raises(ValueError, match="no label 'negative'.*LABEL_0, LABEL_1"):
        SentimentArc(**judge(["LABEL_0", "LABEL_1"]))


def test_text_past_the_judges_length_is_read_in_windows_and_counted(arc, caplog):
    good, bad = "a truly wonderful film " * 120, "a truly dreadful film " * 120
    first, second, both = Sentiment()(completions=[good, bad, good + bad])
    assert first > 5 > -5 > second and both == pytest.approx((first + second) / 2, abs=1e-3)
    assert "1 row read in windows of 512 tokens" in caplog.text


def test_the_scalar_form_takes_trls_arguments_and_adds_up_the_parts(arc):
    chat = [[{"role": "assistant", "content": ARC}]]
    expected = sum(span.score for span in arc(completion_texts=[ARC])[0])
    assert arc.scalar()(prompts=["x"], completions=chat, completion_ids=[[1]], trainer_state=None) == [expected]


def test_a_reward_model_scores_prompt_and_completion_together():
    given = judge(["score"])
    given["model"].config.pad_token_id = 0
    found = RewardModel(**given)(prompts=["a ", "longer "], completions=["b", "one here"])
    with torch.no_grad():
        plain = [given["model"](**given["tokenizer"](text, return_tensors="pt")) for text in ("a b", "longer one here")]
    assert found == pytest.approx([output.logits.item() for output in plain], abs=1e-5)
    with pytest.raises(ValueError, match="Sentiment"):
        RewardModel(**judge(["bad", "good"]))


@pytest.mark.parametrize("ours, end", [(False, "<eos>"), (True, "")])
def test_a_reward_model_with_a_pad_token_of_its_own_is_read_where_it_was_trained(ours, end):
    given = judge(["score"])
    given["model"].config.pad_token_id = 200
    if ours:
        record_settings(given["model"], "\n")
    expected = given["model"](**given["tokenizer"](f"a b{end}", return_tensors="pt")).logits.item()
    assert RewardModel(**given)(prompts=["a "], completions=["b"]) == pytest.approx([expected], abs=1e-5)


def test_trlxs_reward_puts_probabilities_on_the_middle_and_last_tokens(arc, gpt2_tokenizer):
    reward, ids = imdb_reward(DEFAULT_JUDGE), [*gpt2_tokenizer(ARC)["input_ids"], 50256]
    reward.bind(Run(gpt2_tokenizer, 1.0))
    (scores,) = reward(prompts=["Well,"], completions=[ARC], completion_ids=[ids])
    assert [i for i, score in enumerate(scores) if score] == [len(ids) // 2, len(ids) - 1]
    assert sum(scores) == pytest.approx(2, abs=0.02)
