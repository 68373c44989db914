import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.harness import ROOT, installed_apart
from benchmarks.ppo import PEER
from hf_rlhf_ext.models.critic import value_loss
from hf_rlhf_ext.rl.advantages import generalized_advantages
from hf_rlhf_ext.rl.losses import clipped_loss
from hf_rlhf_ext.statistics import whiten


@pytest.mark.slow
def test_advantages_returns_and_losses_equal_those_inside_trl_1_12s_own_loop(tmp_path):
    path = os.pathsep.join([str(installed_apart(PEER)), str(ROOT)])
    worker = [sys.executable, Path(__file__).with_name("trl_ppo_worker.py"), tmp_path / "updates.pt"]
    subprocess.run(worker, env=os.environ | {"PYTHONPATH": path}, check=True)
    updates = torch.load(tmp_path / "updates.pt")
    assert len(updates) == 4 and (updates[-1]["pg_losses2"] > updates[-1]["pg_losses"]).any()

    for trl in updates:
        mask, order = ~trl["padding_mask"], trl["order"]
        rewards = -0.3 * (trl["logprobs"] - trl["ref_logprobs"])
        rewards[:, -1] += trl["scores"]
        advantages, returns = generalized_advantages(rewards, trl["values"], mask, gamma=0.9, lam=0.8)
        advantages = whiten(advantages, mask)
        ratio = (trl["new_logprobs"] - trl["logprobs"][order]).exp()
        ours = {
            "advantages": advantages,
            "returns": returns,
            "pg_loss": clipped_loss(ratio, advantages[order], 0.1, 0.1).mean(),
            "vf_loss": value_loss(trl["vpred"], trl["values"][order], returns[order], 0.05).mean(),
        }
        assert mask.all()
        torch.testing.assert_close(ours, {name: trl[name] for name in ours}, atol=1e-5, rtol=0)
