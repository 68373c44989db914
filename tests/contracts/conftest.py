import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each `Trainer.train` collects garbage, and going through all that the libraries import takes longer than it."""
    gc.freeze()
    yield
    gc.unfreeze()
