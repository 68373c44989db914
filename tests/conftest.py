import copy
import functools
import gc

import pytest
from transformers import AutoTokenizer

from benchmarks.data import DATA, MISSING_DATA

collect_ignore = ["simulated"]
"""Those tests need a process of their own, which `integration/test_simulated_device.py` starts."""


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """`Trainer` collects garbage for each run, and would walk all of the libraries' objects each time."""
    gc.collect()
    gc.freeze()


_loaded = functools.cache(AutoTokenizer.from_pretrained)


def _tokenizer(name):
    """A copy that shares the vocabulary, which is slow to copy. To change its backend, take a `copy.deepcopy`."""
    tokenizer = _loaded(name)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()  # a call leaves its own behind
    backend.no_truncation()
    before = len(tokenizer), repr(backend.post_processor)
    yield copy.deepcopy(tokenizer, {id(part): part for part in (backend, tokenizer._vocab, tokenizer._merges)})
    assert (len(tokenizer), repr(backend.post_processor)) == before


@pytest.fixture
def gpt2_tokenizer():
    """GPT-2's tokenizer as it comes: no pad token and no chat template."""
    yield from _tokenizer("distilbert/distilgpt2")


@pytest.fixture
def smol_tokenizer():
    yield from _tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def real_data():
    """Public data files, which are kept beside the checkout and not in it."""
    if not DATA.is_dir():
        pytest.skip(MISSING_DATA)
    return DATA
