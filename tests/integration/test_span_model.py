import json
import random
import re

import pytest
import torch
from transformers import AutoModelForTokenClassification

from hf_rlhf_ext import SpanCollator, cli, load_rows
from hf_rlhf_ext.rewards import SpanModel, StepModel
from hf_rlhf_ext.trainers.value import _span_figures
from tests.support.tiny import byte_tokenizer, tiny_model

ROW = {"prompt": "Say.", "completion": "It is so very wrong here", "spans": [{"start": 6, "end": 19, "label": "long"}]}


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def labelled(collator, row):
    labels, ids = (collator.prepare([row])[0][name] for name in ("labels", "input_ids"))
    return {x: collator.tokenizer.decode([i for i, own in zip(ids, labels, strict=True) if own == x]) for x in labels}


def test_the_tokens_of_a_span_get_its_kind_and_a_span_inside_another_is_kept(gpt2_tokenizer, caplog):
    row = ROW | {"spans": [{"start": 10, "end": 12, "label": "inner"}, *ROW["spans"]]}
    expected = {-100: "Say.\n\n", 0: "It is here", 1: " very", 2: " so wrong"}
    assert labelled(SpanCollator(gpt2_tokenizer), row) == expected and "1 with spans of two kinds" in caplog.text


def test_a_long_prompt_loses_its_start_and_the_labels_stay_on_their_tokens(gpt2_tokenizer):
    found = labelled(SpanCollator(gpt2_tokenizer, 16), ROW | {"prompt": "Say it." * 20})
    assert (found[0], found[1]) == ("It is here", " so very wrong")


@pytest.mark.parametrize(
    "row",
    [
        {"text": "a b c", "label": [[2, 3, "x"]]},
        {"text": "a b c", "spans": [{"start": 2, "end": 3, "label": "x", "text": "b"}]},
        {"response": "a b c", "labels": json.dumps([{"start": 2, "end": 3, "label_type": "x"}])},
        {"gold": "z", "prediction 1": "a b c", "feedback": {"errors": [{"start": 2, "end": 3, "error type": "x"}]}},
    ],
)
def test_spans_are_read_as_each_tool_saves_them(tmp_path, row):
    (found,) = load_rows(written(tmp_path / "rows.jsonl", [row]), kind="spans")
    assert found == {"prompt": "", "completion": "a b c", "spans": [{"start": 2, "end": 3, "label": "x"}]}


@pytest.mark.parametrize("span, cause", [({"end": 99}, "within 24 characters"), ({"text": "wrong"}, "quotes 'wrong'")])
def test_a_span_that_does_not_fit_its_text_is_refused_with_its_line(tmp_path, span, cause):
    rows = [ROW, ROW | {"spans": [ROW["spans"][0] | span]}]
    with pytest.raises(ValueError, match=f"rows.jsonl, line 2.*{cause}"):
        load_rows(written(tmp_path / "rows.jsonl", rows), kind="spans")


def test_a_public_file_gives_all_its_spans_behind_their_passages(real_data):
    rows = load_rows(str(real_data / "qa_feedback_spans.json"), kind="spans")
    first = json.loads((real_data / "qa_feedback_spans.json").read_text())[0]
    assert len(rows) == 500 and sum(map(len, rows["spans"])) == 1373
    assert rows[0]["completion"][0]["content"] == first["prediction 1"]
    assert re.search(f"{re.escape(first['passages'][-1][-1])}\n\nWhen does bloom", rows[0]["prompt"][0]["content"])


def test_token_f1_and_the_constant_guesses_are_counted_by_hand():
    labels, guesses = torch.tensor([[-100, 0, 0, 0, 1, 1, 2]]), torch.tensor([[1, 0, 0, 1, 1, 0, 1]])
    expected = {
        "f1": 4 / 6,
        "constant_f1": 6 / 9,
        "kind_f1": 2 / 6,
        "constant_kind_f1": 2 * 2 / (6 + 3),
        "accuracy": 4 / 6,
    }
    assert _span_figures(9.0 * torch.nn.functional.one_hot(guesses, 3), labels) == pytest.approx(expected)


@pytest.mark.parametrize("flags", ["", "--use_peft --lora_target_modules all-linear"])
def test_the_recipe_learns_marked_words_and_the_result_fines_them(tmp_path, flags):
    rng, kinds, rows = random.Random(0), {"xx": "rude", "77": "number"}, []
    for text in (" ".join(rng.choices(["ab", "cd", "ef", *kinds], k=5)) for _ in range(160)):
        rows.append(
            {"prompt": "Q", "completion": text, "spans": [[*x.span(), kinds[x[0]]] for x in re.finditer("xx|77", text)]}
        )
    tiny_model("llama", byte_tokenizer()).save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    flags += (
        f" --model_name_or_path {base} --dataset {written(tmp_path / 'rows.jsonl', rows)} --output_dir {tmp_path}/out"
    )
    cli.main(["value_model", *flags.split(), "--learning_rate", "5e-3", "--num_train_epochs", "8"])
    metrics = json.loads((tmp_path / "out/summary.json").read_text())["metrics"]
    assert metrics["eval_kind_f1"] > 0.95 and metrics["eval_constant_f1"] < 0.6

    texts = ["ab xx 77", " "]
    spans, none = SpanModel(tmp_path / "out", weights={"rude": 3})(prompts=["Q"] * 2, completions=texts)
    assert [span[:2] for span in spans] == [(0, 2), (3, 5), (6, 8)] and none == []
    assert [span.score for span in spans] == pytest.approx([0, -3, -1], abs=0.2)
    short = SpanModel(tmp_path / "out", max_length=12)
    too_long, behind_a_long_prompt = short(prompts=["Q", "Q" * 40], completions=["ab ab ab ab ab", "ab xx"])
    assert too_long is None and [span[:2] for span in behind_a_long_prompt] == [(0, 2), (3, 5)]
    with pytest.raises(ValueError, match="Use it as a SpanModel"):
        StepModel(str(tmp_path / "out"))
    if "peft" not in flags:
        labels = AutoModelForTokenClassification.from_pretrained(tmp_path / "out").config.id2label
        assert labels == {0: "no span", 1: "number", 2: "rude"}
