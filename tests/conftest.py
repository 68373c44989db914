import copy
import gc
from pathlib import Path

import pytest
from transformers import AutoTokenizer


def pytest_collection_finish():
    gc.freeze()  # `Trainer` collects garbage for each run, and would walk all of the libraries' objects each time


@pytest.fixture(scope="session")
def _tokenizers():
    return {}


def _tokenizer(cache, name):
    if name not in cache:
        cache[name] = AutoTokenizer.from_pretrained(name)
    return copy.deepcopy(cache[name])


@pytest.fixture
def gpt2_tokenizer(_tokenizers):
    """GPT-2's tokenizer as it comes: no pad token and no chat template."""
    return _tokenizer(_tokenizers, "distilbert/distilgpt2")


@pytest.fixture
def smol_tokenizer(_tokenizers):
    return _tokenizer(_tokenizers, "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def real_data():
    """Public data files, which are kept beside the checkout and not in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data files (../shared/data) are not beside this checkout")
    return folder
