import math

import pytest
import torch

from hf_rlhf_ext.generation.vllm import importance_weights
from tests.tiny_ppo import make_trainer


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
