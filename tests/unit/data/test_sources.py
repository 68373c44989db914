import os
import random
import socket
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import fsspec
import numpy as np
import pytest
from datasets import Dataset, DatasetDict, load_dataset

from hf_rlhf_ext import balance_difficulty, load_rows, split_rows
from tests.support.rows import write_jsonl

TEXTS = [f"row {number}" for number in range(50)]
RECORDS = [{"text": text} for text in TEXTS]


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", RECORDS)


def texts(source, **options):
    return list(load_rows(source, "sft", **options)["text"])


def test_rows_are_memory_mapped(path):
    assert os.path.exists(load_rows(path, "sft").cache_files[0]["filename"])


def test_a_ratio_keeps_the_same_share_each_time(path):
    share = texts(path + "::0.3")
    assert len(set(share)) == 15 and share != TEXTS[:15]
    assert share == texts({"path": path, "ratio": 0.3}) != texts(path + "::0.3", seed=1)


def test_a_ratio_above_one_makes_passes(path):
    rows = texts(path + "::2.5")
    assert rows[:100] == TEXTS * 2 and len(set(rows[100:])) == len(rows) - 100 == 25


@pytest.mark.parametrize("ratio", ["0", "x", "-1", "nan", "inf", ""])
def test_a_bad_ratio_is_refused(path, ratio):
    with pytest.raises(ValueError, match="ratio"):
        texts(f"{path}::{ratio}")


@pytest.mark.parametrize("split", ["train[:5%]", "train[10:20]", "train[-7:]", "train[33%:67%]"])
def test_a_slice_takes_the_rows_that_datasets_takes(path, tmp_path, split):
    expected = load_dataset("json", data_files=path, split=split, cache_dir=tmp_path / "cache")
    assert texts(path, split=split) == list(expected["text"])


def test_urls_and_chained_urls_load(path):
    with open(path, "rb") as file:
        fsspec.filesystem("memory").pipe("/bucket/data.jsonl", file.read())
    assert texts("memory://bucket/data.jsonl") == texts("memory://bucket") == texts("memory://bucket/*.jsonl") == TEXTS
    assert len(texts("simplecache::memory://bucket/data.jsonl::0.5")) == 25


def test_a_folder_gives_its_split_alone(tmp_path):
    for name in ("train-0", "train-1", "test", ".hidden/train"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}])
    assert texts(tmp_path) == ["train-0", "train-1"]
    assert texts(tmp_path, split="test") == ["test"]
    assert texts(f"{tmp_path}/t*.jsonl") == ["test", "train-0", "train-1"]


def test_datasets_load_from_memory_and_from_disk(tmp_path):
    data = Dataset.from_list(RECORDS)
    DatasetDict(train=data.select([1]), test=data.select([2])).save_to_disk(tmp_path / "saved")
    assert texts(data.shuffle(seed=0).with_format("numpy")) == list(data.shuffle(seed=0)["text"])
    assert texts(data.to_iterable_dataset()) == TEXTS
    assert texts({"path": tmp_path / "saved", "split": "test"}) == ["row 2"]


@pytest.mark.parametrize("name", ["missing.jsonl", "folder/missing.csv", "/no/such/folder", "nothing-*.jsonl"])
def test_a_missing_path_is_named(name):
    with pytest.raises(FileNotFoundError, match="no such file") as error:
        texts(name)
    assert name in str(error.value)


def test_an_unreachable_hub_is_a_connection_error_and_torch_is_not_loaded():
    code = (
        "import sys; from hf_rlhf_ext import load_rows\n"
        "try: load_rows('some/set', 'sft')\n"
        "except ConnectionError as error: print(error, 'torch' in sys.modules)"
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        output = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True).stdout
    assert "some/set" in output and "cannot be reached" in output and output.endswith("False\n")


@pytest.mark.parametrize(
    "sizes, expected",
    [
        ((1000, 200, 200), [36, 7, 7]),
        ((10, 5, 5), [10, 5, 5]),
        ((0.8, 0.1, 0.1), [40, 5, 5]),
        ((1.0, 0, 0), [50, 0, 0]),
    ],
)
def test_a_split_is_proportional_and_shares_no_row(path, sizes, expected):
    parts = split_rows(load_rows(path, "sft"), *sizes)
    assert {name: len(part) for name, part in parts.items()} == dict(
        zip(["train", "eval", "test"], expected, strict=True)
    )
    assert len({row["text"] for part in parts.values() for row in part}) == sum(expected)
    assert list(parts["train"]) == list(split_rows(load_rows(path, "sft"), *sizes)["train"])


def test_repeated_rows_do_not_leak_into_the_test_part(path):
    parts = split_rows(load_rows(path + "::3", "sft"))
    assert set(parts["train"]["text"]).isdisjoint([*parts["test"]["text"], *parts["eval"]["text"]])


def test_balancing_repeats_by_the_first_range_and_includes_one(caplog):
    rows = Dataset.from_dict({"pass_rate": [0.0, 0.2, 0.5, 1.0]})
    balanced = balance_difficulty(rows, [((0, 0.2), 3), ((0, 0.4), 2), ((0.8, 1.0), 1)])
    assert list(balanced["pass_rate"]) == [0, 0, 0, 0.2, 0.2, 1]
    assert "Dropped 1 row" in caplog.text


@pytest.mark.parametrize("columns", [{"prompt": ["a"]}, {"pass_rate": [0.5, None]}])
def test_balancing_names_the_column_that_it_lacks(columns):
    with pytest.raises(ValueError, match="pass_rate"):
        balance_difficulty(Dataset.from_dict(columns), [((0, 1), 1)])


def test_global_random_state_is_left_alone(path):
    before = random.getstate(), np.random.get_state()[1].tolist()
    split_rows(load_rows(path + "::0.5", "sft"))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_web_address_with_a_query_loads(tmp_path):
    pytest.importorskip("aiohttp", reason="fsspec[http] is not installed")
    (tmp_path / "a.csv").write_text("text\none\ntwo\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert texts(f"http://127.0.0.1:{server.server_port}/a.csv?download=true") == ["one", "two"]
        finally:
            server.shutdown()
