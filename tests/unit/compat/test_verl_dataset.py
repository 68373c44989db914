import fsspec
import pytest
from datasets import Dataset

from hf_rlhf_ext.compat.verl import RLHFDataset, collate_fn
from tests.support.rows import user

ROWS = [
    {"prompt": [user(text)], "data_source": "math", "extra_info": {"index": index}, "tags": [1, 2]}
    for text, index in [("a b", 40), ("a b c d e f g", 41), ("c", None)]
]


def first_turn(messages):
    return messages[0]["content"]


@pytest.fixture
def path(tmp_path):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    return str(tmp_path / "a.parquet")


def test_an_item_is_its_row_with_the_templated_prompt_padded_on_the_left(path, smol_tokenizer):
    item = RLHFDataset(path, smol_tokenizer, max_prompt_length=48, return_raw_chat=True)[0]
    ids = smol_tokenizer.apply_chat_template(ROWS[0]["prompt"], add_generation_prompt=True)["input_ids"]
    gap = 48 - len(ids)
    assert item.pop("input_ids").tolist() == [smol_tokenizer.pad_token_id] * gap + ids
    assert item.pop("attention_mask").tolist() == [0] * gap + [1] * len(ids)
    assert item.pop("position_ids").tolist() == [0] * gap + list(range(len(ids)))
    assert item.pop("index") == 40 and item.pop("raw_prompt") == ROWS[0]["prompt"]
    assert item == {key: value for key, value in ROWS[0].items() if key != "prompt"}


def test_long_prompts_are_filtered_and_a_missing_index_is_the_row_number(path, gpt2_tokenizer, caplog):
    rows = RLHFDataset([path, path], gpt2_tokenizer, max_prompt_length=4, chat_template_func=first_turn)
    batch = collate_fn(list(rows))
    assert batch["index"].tolist() == [40, 2, 40, 5] and "2 prompts of 6" in caplog.text
    assert batch["input_ids"].shape == (4, 4) and batch["tags"].shape == (4,) and batch["tags"].dtype == object


@pytest.mark.parametrize("truncation, text", [("left", " c d e f g"), ("right", "a b c d e"), ("middle", "a b e f g")])
def test_a_long_prompt_is_cut_where_asked(path, gpt2_tokenizer, truncation, text):
    rows = RLHFDataset(path, gpt2_tokenizer, max_prompt_length=5, filter_prompts=False, truncation=truncation)
    assert gpt2_tokenizer.decode(rows[1]["input_ids"]) == text


def test_a_long_prompt_is_an_error_by_default(path, gpt2_tokenizer):
    with pytest.raises(ValueError, match="index 41 has 7 tokens"):
        RLHFDataset(path, gpt2_tokenizer, max_prompt_length=5, filter_prompts=False)[1]


def test_a_remote_file_is_kept_in_the_cache(path, tmp_path, gpt2_tokenizer):
    remote = fsspec.filesystem("memory")
    remote.put_file(path, "/verl/a.parquet")
    assert len(RLHFDataset("memory://verl/a.parquet", gpt2_tokenizer, cache_dir=tmp_path / "cache")) == 3
    remote.rm("/verl/a.parquet")
    assert len(RLHFDataset("memory://verl/a.parquet", gpt2_tokenizer, cache_dir=tmp_path / "cache")) == 3
