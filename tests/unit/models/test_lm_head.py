import pytest
import torch

from hf_rlhf_ext.models import lm_head
from hf_rlhf_ext.models.lm_head import Head, summed_token_loss, token_logprobs


@pytest.mark.parametrize("gain, cap", [(1.0, None), (0.3, None), (2.0, 3.0)])
@pytest.mark.parametrize("bonus", [0.0, 0.3])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("trained_head", [False, True])
@pytest.mark.parametrize("chunk", [50, 350, 2**20])
def test_the_chunked_head_gives_autograds_loss_and_gradients(monkeypatch, bias, trained_head, chunk, bonus, gain, cap):
    monkeypatch.setitem(lm_head._LOGITS_IN_A_CHUNK, "cpu", chunk)
    monkeypatch.setattr(lm_head, "_CPU_BLOCK", 16)
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 50, bias=bias).requires_grad_(trained_head)
    hidden, targets, scale = (3 * torch.randn(23, 8)).requires_grad_(), torch.randint(50, (23,)), torch.randn(23)
    leaves = [hidden, *(p for p in head.parameters() if trained_head)]

    logits = cap * (gain * head(hidden) / cap).tanh() if cap else gain * head(hidden)
    head = Head(head.weight, head.bias, gain, cap)
    plain = (logits / 0.7).log_softmax(-1)[range(23), targets]
    expected = (scale * plain.sin()).sum() - bonus * torch.distributions.Categorical(
        logits=logits / 0.7
    ).entropy().sum()
    found, found_logprobs = summed_token_loss(
        hidden, head, targets, 0.7, lambda new, rows: scale[rows] * new.sin(), bonus
    )

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(found_logprobs, plain)
    torch.testing.assert_close(token_logprobs(hidden, head, targets, 0.7), plain)
    torch.testing.assert_close(torch.autograd.grad(found / 4, leaves), torch.autograd.grad(expected / 4, leaves))
