import math

import pytest
import torch

from hf_rlhf_ext import GRPOConfig, PPOConfig
from hf_rlhf_ext.generation.stopping import Stopping
from hf_rlhf_ext.generation.vllm import episodes_of
from hf_rlhf_ext.rl.importance import importance_correction, importance_weights
from tests.support.tiny import byte_tokenizer
from tests.support.tiny_ppo import make_trainer, prompts_of


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
@pytest.mark.parametrize("low, high", [(None, 3.0), (0.5, None), (0.8, 1.2)])
def test_the_weights_equal_a_plain_loops(mode, low, high):
    torch.manual_seed(0)
    log_ratio, mask = torch.randn(20, 5), torch.rand(20, 5) < 0.7
    found = importance_weights(log_ratio, mask, mode, low, high)
    for row, token in mask.nonzero().tolist():
        ratio = math.exp(log_ratio[row, token] if "token" in mode else sum(log_ratio[row][mask[row]]))
        cut = min(max(ratio, low or 0), high or math.inf)
        assert found[row, token] == pytest.approx(cut if "truncate" in mode or cut == ratio else 0, rel=1e-5)


@pytest.mark.parametrize("top_k, top_p", [(50, 1.0), (0, 0.95)])
def test_a_cut_distribution_is_refused_where_it_would_shrink_whole_completions_away(tmp_path, top_k, top_p):
    with pytest.raises(ValueError, match="token_truncate"):
        make_trainer(tmp_path, use_vllm=True, top_k=top_k, top_p=top_p, vllm_importance_sampling_mode="sequence_mask")


def sampled(logprobs):
    """One completion, to whose tokens the policy gives -1."""
    prompts, completion = prompts_of([[1]], torch.zeros(1, len(logprobs))), ([5] * len(logprobs), logprobs, "length")
    episodes = episodes_of(prompts, [completion], Stopping(byte_tokenizer(), []), torch.device("cpu"))
    episodes.logprobs -= 1
    return episodes


@pytest.mark.parametrize("kind", [PPOConfig, GRPOConfig])
def test_a_small_gap_on_each_of_many_tokens_leaves_their_weights_near_one_by_default(kind):
    assert importance_correction(episodes := sampled([-0.99] * 2000), kind()).min() > 0.98
    assert not any(episodes.metrics["sampling/weightless_ratio"])
    with pytest.raises(ValueError, match="100% of the tokens have a weight below"):
        importance_correction(episodes, kind(vllm_importance_sampling_mode="sequence_mask"))


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_mask"])
def test_a_token_with_no_log_prob_has_the_ratio_one_and_is_counted(mode):
    episodes = sampled([-1.0, math.nan, None, -1.0])
    assert importance_correction(episodes, PPOConfig(vllm_importance_sampling_mode=mode)).eq(1).all()
    assert episodes.metrics["sampling/missing_logp_ratio"] == [False, True, True, False]
