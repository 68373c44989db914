"""On-policy distillation as a reward."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from ..models.layers import causal_lm
from ..models.loading import check_vocabulary, load_model, unsharded_loading
from ..models.policy import Policy
from ..rollout import Episodes, Prompts
from .classifier import move_to_accelerator
from .protocol import Run


class Teacher:
    """Pays each sampled token the teacher's log-prob less the policy's. The sum estimates minus the reverse KL.

    Args:
        model: A causal language model with the policy's vocabulary, or its Hub id or folder. That is loaded in
            the run's precision.
        temperature: Divides the teacher's logits. By default the run's, so that a copy of the teacher earns 0.
        batch_size: Completions in one forward pass.
    """

    reach = "span"

    def __init__(
        self, model: str | Path | PreTrainedModel, *, temperature: float | None = None, batch_size: int = 8
    ) -> None:
        if batch_size < 1 or not (temperature is None or temperature > 0):
            raise ValueError("temperature must be above 0, and batch_size 1 or more.")
        self._is_ours = isinstance(model, str | Path)
        with unsharded_loading():
            self._model: Any = load_model(str(model), dtype="auto").requires_grad_(False) if self._is_ours else model
        if causal_lm(cast(Any, self._model).eval()).get_output_embeddings() is None:
            raise ValueError(f"A Teacher must be a causal language model, and {type(self._model).__name__} is not.")
        self._temperature = temperature
        self._run_temperature: float | None = None
        self.policy = Policy(self._model, 1.0, 1, batch_size=batch_size)

    def __call__(
        self, *, prompt_ids: list[list[int]], completion_ids: list[list[int]], logprobs: list[list[float]], **_: Any
    ) -> list[list[float]]:
        if (temperature := self._temperature or self._run_temperature) is None:
            raise ValueError("This Teacher is not one of a run's own rewards, so give it the run's temperature=.")
        self._take_dtype(None)
        move_to_accelerator(self._model)
        count, policy = len(prompt_ids), self.policy
        policy.temperature = temperature
        shape = torch.zeros(count, max(map(len, completion_ids)))
        prompts = Prompts(list(range(count)), [{}] * count, prompt_ids, torch.arange(count), shape)
        episodes = Episodes.from_ids(prompts, completion_ids, [True] * count, policy.device)
        rows = zip(episodes.lists(policy.frozen_logprobs(episodes)), logprobs, strict=True)
        return [[theirs - ours for theirs, ours in zip(*row, strict=True)] for row in rows]

    def check_dataset(self, dataset: Sequence[dict[str, Any]]) -> None:
        if taken := {"prompt_ids", "logprobs"} & dataset[0].keys():
            raise ValueError(f"Teacher needs the run's own {min(taken)}. Rename the dataset's column of that name.")

    def bind(self, run: Run) -> None:
        check_vocabulary(self._model, "Teacher", run.tokenizer)
        self._run_temperature = run.temperature
        self._take_dtype(run.dtype)

    def _take_dtype(self, dtype: torch.dtype | None) -> None:
        """Once, for a model given by name. Its buffers stay: in 16 bits, rotary frequencies would shift positions."""
        for weight in self._model.parameters() if self._is_ours else ():
            weight.data = weight.data.to(dtype or torch.float32) if weight.is_floating_point() else weight.data
        self._is_ours = False
