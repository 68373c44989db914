"""The simulated device refuses what a real one refuses, so the other tests here can fail."""

from dataclasses import replace

import pytest
import torch

from hf_rlhf_ext.models import lm_head
from hf_rlhf_ext.rl.advantages import AdvantageEstimator
from tests.support.simulator import A100, MAC, T4, meter, using
from tests.support.tiny_ppo import make_trainer


def test_it_counts_kernels_waits_and_bytes():
    before = meter.in_use()
    meter.reset()
    values = torch.ones(1000).to("sim")
    total = (values * 2).view(10, 100).sum().item()
    assert total == 2000 and meter.kernels["mul"] == meter.kernels["sum"] == 1
    assert dict(meter.waits) == {"upload": 1, "_local_scalar_dense": 1}
    assert meter.allocated - before == 4000 and 8000 <= meter.peak - before < 8100


def test_each_card_lacks_what_the_real_one_lacks():
    halves = torch.ones(2, 2, dtype=torch.bfloat16, device="sim")
    whole = torch.ones(2, dtype=torch.long, device="sim")
    assert torch.mm(halves, halves, out_dtype=torch.float32).tolist() == [[2, 2], [2, 2]]
    with using(T4), pytest.raises(RuntimeError, match="compute capability"):
        torch.mm(halves, halves, out_dtype=torch.float32)
    with using(MAC), pytest.raises(RuntimeError, match="amin"):
        whole.scatter_reduce(0, whole, whole, "amin")
    with using(MAC), pytest.raises(TypeError, match="float64"):
        halves.double()
    with using(replace(A100, memory=meter.in_use() + 100)), pytest.raises(torch.OutOfMemoryError):
        torch.ones(100, device="sim")


def test_a_planted_tensor_on_the_cpu_fails_a_run(tmp_path, monkeypatch):
    estimate = AdvantageEstimator.__call__

    def with_a_cpu_tensor(self, episodes, rewards, kl):
        return estimate(self, episodes, rewards, kl + torch.zeros(kl.shape))

    monkeypatch.setattr(AdvantageEstimator, "__call__", with_a_cpu_tensor)
    make_trainer(tmp_path, use_cpu=True, max_steps=1).train()
    with pytest.raises(RuntimeError, match="same device"):
        make_trainer(tmp_path, use_cpu=False, max_steps=1).train()


def test_a_planted_bfloat16_product_fails_a_run_on_a_t4(tmp_path, monkeypatch):
    monkeypatch.setattr(lm_head, "has_native_bfloat16", lambda _device: True)
    with using(T4), pytest.raises(RuntimeError, match="compute capability"):
        make_trainer(tmp_path, use_cpu=False, bf16=True, max_steps=1).train()
