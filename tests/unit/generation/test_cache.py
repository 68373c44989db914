import random

import pytest
import torch

from hf_rlhf_ext.generation.cache import append_in_place
from tests.support.tiny import ARCHITECTURES, tiny_model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_long_decoding_with_rows_that_leave_gives_the_plain_pass_its_logits(architecture):
    model, chance = tiny_model(architecture, initializer_range=0.2), random.Random(0)
    ids = torch.randint(1, 50, (5, 90), generator=torch.manual_seed(0))
    expected, cache = model(ids).logits, model(ids[:, :3], use_cache=True).get("cache")
    append_in_place(cache)
    for position in range(3, 90):
        if position in (3, 10, 11, 80):
            rows = torch.tensor(chance.sample(range(len(ids)), len(ids) - 1))
            (cache.batch_select_indices if position == 10 else cache.reorder_cache)(rows)
            ids, expected = ids[rows], expected[rows]
        found = model(ids[:, position, None], cache=cache).logits[:, 0]
        torch.testing.assert_close(found, expected[:, position], atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_keys_move_only_when_their_room_is_full():
    model, ids = tiny_model("llama"), torch.ones(2, 1, dtype=torch.long)
    cache = model(ids, use_cache=True).get("cache")
    append_in_place(cache)
    keys = [model(ids, cache=cache).get("cache").layers[0].keys for _ in range(60)]
    assert len({tensor.data_ptr() for tensor in keys}) == 2
