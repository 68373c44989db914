import pytest
import torch

from hf_rlhf_ext.models.rounding import round_stochastically

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def rounded(weight, dtype):
    return round_stochastically(weight, dtype, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("start", [0.0, 1.0, 1.5])
@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.9])
def test_a_value_becomes_its_further_neighbour_as_often_as_it_is_near_to_it(dtype, sign, start, fraction):
    limits = torch.finfo(dtype)
    gap = limits.eps * (1 if start else limits.smallest_normal)
    result = sign * rounded(torch.full((100_000,), sign * (start + fraction * gap)), dtype).double()
    assert set(result.tolist()) == {start, start + gap}
    assert float((result > start).double().mean()) == pytest.approx(fraction, abs=0.005)


def test_every_value_that_the_dtype_holds_stays_as_it_is(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    torch.testing.assert_close(rounded(values.float(), dtype), values, rtol=0, atol=0, equal_nan=True)
