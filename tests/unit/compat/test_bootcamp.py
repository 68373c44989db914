from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from hf_rlhf_ext.compat import bootcamp
from tests.support.rows import user, write_jsonl

RECORDS = [
    {"question": "1+6?", "gold_answer": "007", "pass_rate": 0.1},
    {"message_data": [user("A longer one")], "metadata": {"data_source": "game", "target": 24}, "pass_rate": 1.0},
]


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", RECORDS)


def test_both_row_shapes_load_from_one_file(path):
    made = {"message_data": [user("1+6?")], "metadata": {"data_source": "math", "gold_answer": "007"}, "pass_rate": 0.1}
    assert bootcamp.load_jsonl_datasets(path) == bootcamp.load_hf_datasets(path) == [made, RECORDS[1]]
    assert len(bootcamp.load_jsonl_datasets(path + "::0.5")) == 1


def test_items_are_balanced_and_templated(path, smol_tokenizer):
    rows = bootcamp.bootcampPromptDataset([path], smol_tokenizer, [((0, 0.2), 2), ((0.8, 1.0), 1)])
    ids = smol_tokenizer.apply_chat_template([user("1+6?")], add_generation_prompt=True)["input_ids"]
    assert [item["pass_rate"] for item in rows] == [0.1, 0.1, 1.0]
    assert rows[0]["input_ids"] == rows[0]["labels"] == ids and rows[0]["num_tokens"] == len(ids)


def test_batches_are_padded_on_the_right_or_packed():
    short, long = ({"input_ids": ids, "labels": ids, "metadata": {}, "message_data": []} for ids in ([5], [6, 0, 8]))
    items = [[short | {"num_tokens": 1}], long | {"num_tokens": [2, 1]}]
    padded, packed = bootcamp.PromptCollator()(items), bootcamp.PromptCollator(pack_batch=True)(items)
    assert padded["labels"].tolist() == [[5, -100, -100], [6, 0, 8]] and padded["num_tokens"].tolist() == [1, 2, 1]
    assert padded["attention_mask"].dtype == torch.bool and padded["attention_mask"].sum(-1).tolist() == [1, 3]
    assert packed["input_ids"].tolist() == [[5, 6, 0, 8]] and packed["position_ids"].tolist() == [[0, 0, 1, 0]]


def test_the_endless_iterator_reshuffles_each_epoch():
    sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
    endless = bootcamp.InfiniteDataLoaderIter(DataLoader(range(8), batch_size=8, sampler=sampler))
    assert len({tuple(batch.tolist()) for batch in islice(endless, 3)}) == 3 and sampler.epoch == 2
    with pytest.raises(ValueError, match="no batch"):
        next(bootcamp.InfiniteDataLoaderIter(DataLoader([])))
