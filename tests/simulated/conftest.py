"""These tests run on a simulated accelerator. Run them by name: `pytest tests/simulated`."""

import pytest

from tests.support import simulator

if reason := simulator.missing_from_torch():
    pytest.exit(f"Cannot run: {reason}.", returncode=5)
simulator.install()

CARDS = {"a100": simulator.A100, "t4": simulator.T4, "mac": simulator.MAC}


@pytest.fixture(params=CARDS)
def card(request):
    """Runs a test on a modern card, on a T4 and on a Mac."""
    with simulator.using(CARDS[request.param]):
        yield CARDS[request.param]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A folder with a tiny Llama, saved in bfloat16 as today's models are."""
    from tests.support.tiny import byte_tokenizer, tiny_model

    folder = tmp_path_factory.mktemp("checkpoint")
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tiny_model("llama", tokenizer, num_hidden_layers=2, initializer_range=0.1).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
