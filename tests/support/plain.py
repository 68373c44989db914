"""What plain `transformers` gives for one row at a time: no padding, cache, packing or hook."""

from collections import defaultdict

import torch

from hf_rlhf_ext.rewards.alignment import to_token_rewards


def plain_logprobs(model, episodes, temperature=1.0):
    """Of all rows' completions, one after another."""
    rows = []
    for ids, real, own in zip(
        episodes.input_ids, episodes.attention_mask.bool(), episodes.completion_mask, strict=True
    ):
        ids = ids[real]
        logprobs = (model(ids[None], use_cache=False).logits[0, :-1] / temperature).log_softmax(-1)
        rows.append(logprobs.gather(1, ids[1:, None])[-int(own.sum()) :, 0])
    return torch.cat(rows)


@torch.no_grad()
def plain_completion(model, prompt, uniforms, eos_ids=(), temperature=1.0):
    """Each token is the first whose cumulative probability passes its random number."""
    ids = []
    for uniform in uniforms:
        probs = (model(torch.tensor([[*prompt, *ids]]), use_cache=False).logits[0, -1] / temperature).softmax(-1)
        ids.append(int((probs.cumsum(0) <= uniform).sum()))
        if ids[-1] in eos_ids:
            break
    return ids


def landed(reward, *arguments):
    """What lands on each token, from `to_token_rewards`."""
    sums = defaultdict(float)
    for each in to_token_rewards(reward, *arguments)[0]:
        sums[each.last] += each.score
    return dict(sums)
