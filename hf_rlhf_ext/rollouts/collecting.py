"""From prompts to scored completions, on one process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..algorithms.statistics import masked_sum
from ..models.reference import Reference
from ..rewards.placing import decode, token_ends
from ..rewards.scoring import Scorer, Scores
from .checking import check_fast_paths
from .prompts import Prompts
from .records import Completions, Episode
from .replaying import logprobs_of
from .sampler import Sampler


@dataclass
class Experience:
    completions: Completions
    kl: Tensor
    """(batch, T): each sampled token's log-prob, less the reference's."""
    scores: Scores
    arguments: dict[str, Any]
    """What the reward functions were given."""

    def figures(self) -> dict[str, list[float]]:
        """Values to average for the logs."""
        mask = self.completions.mask
        return {
            "reward": self.scores.tokens.sum((0, 2)).tolist(),
            **self.scores.logged,
            "kl": self.kl.sum(1).tolist(),
            "entropy": (masked_sum(self.completions.entropy, mask) / mask.sum(1)).tolist(),
            "completions/mean_length": mask.sum(1).tolist(),
        }

    def episodes(self, advantages: Tensor, tokenizer: Any) -> list[Episode]:
        episodes, rewards = [], self.scores.tokens.sum(0)
        columns = (self.arguments[name] for name in ("prompts", "completion_texts", "completion_ids"))
        for row, (prompt, text, ids) in enumerate(zip(*columns, strict=True)):
            ends = token_ends(tokenizer, ids, text)
            tokens = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
            extra = {name: values[row] for name, values in self.scores.extra.items() if row < len(values)}
            per_token = (tensor[row, : len(ids)].tolist() for tensor in (rewards, advantages))
            episodes.append(Episode(prompt, text, tokens, next(per_token), next(per_token), extra))
        return episodes


class Collector:
    def __init__(self, sampler: Sampler, reference: Reference, scorer: Scorer, replay_batch_size: int) -> None:
        self.sampler, self.reference, self.scorer = sampler, reference, scorer
        self.policy, self.replay_batch_size = sampler.policy, replay_batch_size
        self._checked: set[bool] = set()

    def collect(self, prompts: Prompts, rows: Sequence[int], uniforms: Tensor, trainer_state: Any) -> Experience:
        prompt_ids = [prompts.ids[row] for row in rows]
        completions = self.sampler.sample(prompt_ids, uniforms)
        has_trained = trainer_state.global_step > 0
        while has_trained not in self._checked and not check_fast_paths(self.policy, completions, just_sampled=True):
            completions = self.sampler.sample(prompt_ids, uniforms)
        self._checked.add(has_trained)
        with self.reference.active():
            kl = completions.logprobs - logprobs_of(self.policy, completions, self.replay_batch_size)

        ids = completions.ids()
        arguments = prompts.reward_arguments(rows, ids, [decode(self.scorer.tokenizer, row) for row in ids])
        arguments["trainer_state"] = trainer_state
        with torch.autocast(self.policy.device.type, enabled=False):  # a judge keeps its own precision
            scores = self.scorer.score(arguments, uniforms.shape[1], rows)
        return Experience(completions, kl, scores, arguments)

    @torch.no_grad()
    def reference_signature(self) -> list[float]:
        """The reference's log-probs for a fixed sequence, by which a resumed run knows that it is the same one."""
        ids = torch.arange(1, 18, device=self.policy.device)[None]
        zeros = torch.zeros(1, 16, device=ids.device)
        probe = Completions(ids, torch.ones_like(ids), None, zeros, zeros, zeros)
        # A run that resumes within a rollout replays the trunk before it samples, so the trunk must see a pass here.
        with self.reference.active(), self.policy.recording_trunk():
            logits = self.policy.model(**self.policy.inputs(*probe.context()), use_cache=False).logits
        return logits[0].float().log_softmax(-1).gather(1, probe.targets[:, None])[:, 0].tolist()
