"""Reward functions written for trlx."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from .placing import token_ends, token_holding
from .protocol import DenseReward, Reward, RewardFunction, call_by_keyword, name_of, prompt_text, texts_of

_NOT_METADATA = ("trainer_state", "log_metric", "log_extra")


def from_trlx(fn: RewardFunction, *, tokenizer: PreTrainedTokenizerBase | None = None) -> DenseReward:
    """Run `fn(samples=, prompts=, outputs=, tokenizer=, **metadata)` unchanged.

    `outputs` end in the EOS text. Where `fn` returns a score for each token of its own encoding of an output, each
    moves to the sampled token that holds the same last character. `PPOTrainer` supplies its `tokenizer`.
    """
    return _TrlxReward(fn, tokenizer)


class _TrlxReward(DenseReward):
    def __init__(self, fn: RewardFunction, tokenizer: PreTrainedTokenizerBase) -> None:
        self._fn, self._tokenizer, self.__name__ = fn, tokenizer, name_of(fn)

    def _use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def __call__(
        self,
        *,
        prompts: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        completions: Sequence[Any] | None = None,
        completion_texts: Sequence[str] | None = None,
        **columns: Any,
    ) -> list[Reward]:
        if self._tokenizer is None:
            raise ValueError("Outside PPOTrainer, pass the policy's tokenizer: from_trlx(fn, tokenizer=tokenizer).")
        texts = texts_of(completions, completion_texts)
        prompts = [prompt_text(prompt) for prompt in prompts]
        outputs = [text + (self._tokenizer.eos_token or "") for text in texts]
        samples = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
        metadata = {name: values for name, values in columns.items() if name not in _NOT_METADATA}
        given = {"samples": samples, "prompts": prompts, "outputs": list(outputs), "tokenizer": self._tokenizer}
        rewards = call_by_keyword(self._fn, metadata | given)
        if len(rewards) != len(texts):
            raise ValueError(f"it returned {len(rewards)} rewards for {len(texts)} samples")
        return [self._on_sampled_ids(*row) for row in zip(rewards, outputs, texts, completion_ids, strict=True)]

    def _on_sampled_ids(self, reward: Any, output: str, text: str, ids: Sequence[int]) -> Reward:
        scores = reward.tolist() if hasattr(reward, "tolist") else reward
        if not isinstance(scores, Sequence):
            return scores
        for add_special_tokens in (True, False):
            encoding = self._tokenizer(output, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
            if len(scores) == len(encoding["input_ids"]):
                break
        else:
            if len(scores) == 1:  # trlx puts a lone score on the last token
                return scores[0]
            raise ValueError(f"it returned {len(scores)} scores for an output of {len(encoding['input_ids'])} tokens")
        if not ids:
            return sum(scores)

        ends, placed, reached = token_ends(self._tokenizer, ids, text), [0.0] * len(ids), 0
        for (_, end), score in zip(encoding["offset_mapping"], scores, strict=True):
            reached = max(reached, end)  # a token that the tokenizer adds has no offsets
            placed[token_holding(ends, reached)] += float(score)
        return placed
