"""On-policy distillation as a reward."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from ..data.errors import count_and_warn
from ..models.layers import causal_lm
from ..models.loading import check_vocabulary
from ..models.policy import Policy
from ..records import Model, Row
from ..rollout import Episodes, Prompts
from .frozen import load_frozen, move_to_accelerator
from .protocol import LogExtra, Run
from .teacher_server import Reading, TeacherServer

_ONLY_AT_1 = "A vLLM server scores given tokens only at the temperature 1"


class Teacher:
    """Rewards each sampled token by how much likelier a teacher model finds it than the policy does.

        reward[t] = log teacher(token t | tokens before t) - log policy(token t | tokens before t)

    The tokens were sampled from the policy, so a completion's total estimates -KL(policy || teacher), the reverse KL
    of on-policy distillation (Agarwal et al., 2024, "On-Policy Distillation of Language Models").

    Args:
        model: A causal language model with the policy's vocabulary, or its Hub id or folder. A model that is given by
            name is loaded in the run's precision. With `base_url`, the name under which the server serves it.
        temperature: Divides the teacher's logits. By default the run's, so that a copy of the teacher earns 0. A server
            scores only at 1.
        batch_size: Completions in one forward pass, or requests that a server gets at a time.
        base_url: The address of a vLLM server that holds the teacher. Nothing is then loaded here.
        timeout: Seconds to wait for each of the server's answers.

    Example:
        PPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", Teacher("HuggingFaceTB/SmolLM2-360M-Instruct"), args, rows)
    """

    reach = "span"

    def __init__(
        self,
        model: str | Path | Model,
        *,
        temperature: float | None = None,
        batch_size: int = 8,
        base_url: str | None = None,
        timeout: float = 120.0,
    ) -> None:
        if batch_size < 1 or not timeout > 0 or not (temperature is None or temperature > 0):
            raise ValueError("temperature and timeout must be above 0, and batch_size 1 or more.")
        self._temperature = temperature
        self._run_temperature: float | None = None
        self._counts: Counter[str] = Counter()
        self._server: TeacherServer | None = None
        if base_url is None:
            self._load(model, batch_size)
            return
        if not isinstance(model, str | Path):
            raise ValueError("With base_url, give Teacher the name under which the server serves the model.")
        if temperature not in (None, 1):
            raise ValueError(f"{_ONLY_AT_1}, so Teacher cannot have both base_url and temperature={temperature:g}.")
        self._server = TeacherServer(str(model), base_url, requests_at_once=batch_size, timeout=timeout)

    def _load(self, model: str | Path | Model, batch_size: int) -> None:
        self._awaits_dtype = isinstance(model, str | Path)
        if isinstance(model, str | Path):
            model = load_frozen(model, "causal_lm")
        self._model = model.eval()
        if causal_lm(model).get_output_embeddings() is None:
            raise ValueError(f"A Teacher must be a causal language model, and {type(model).__name__} is not.")
        self.policy = Policy(model, 1.0, 1, batch_size=batch_size)

    def __call__(
        self,
        *,
        prompt_ids: list[list[int]],
        completion_ids: list[list[int]],
        logprobs: list[list[float]],
        log_extra: LogExtra | None = None,
        **_columns: object,
    ) -> list[list[float] | None]:
        """For each completion, a reward for each token; or None if the teacher cannot read the completion."""
        temperature = self._temperature or self._run_temperature
        if temperature is None:
            raise ValueError("This Teacher is not one of a run's own rewards, so give it the run's temperature=.")
        if self._server is None:
            readings = self._read_here(prompt_ids, completion_ids, temperature)
        else:
            readings = self._server.read(prompt_ids, completion_ids)

        unread = Counter(f"scored None, {reading.cause}" for reading in readings if reading.logprobs is None)
        count_and_warn("Teacher", self._counts, unread)
        if log_extra is not None and self._server is not None:
            log_extra("teacher/fault", [reading.detail or reading.cause for reading in readings])
        rewards: list[list[float] | None] = []
        for reading, by_policy in zip(readings, logprobs, strict=True):
            if reading.logprobs is None:
                rewards.append(None)
            else:
                rewards.append([teacher - policy for teacher, policy in zip(reading.logprobs, by_policy, strict=True)])
        return rewards

    def _read_here(
        self, prompt_ids: list[list[int]], completion_ids: list[list[int]], temperature: float
    ) -> list[Reading]:
        """Run the loaded model on the completions that fit its context and its vocabulary."""
        self._cast_once(torch.float32)
        move_to_accelerator(self._model)
        self.policy.temperature = temperature
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        # Models of one family pad their embeddings to different sizes, and a policy can sample a padding id.
        vocabulary = len(self._model.get_input_embeddings().weight)

        readings = {}
        rows = []
        for row, (prompt, completion) in enumerate(zip(prompt_ids, completion_ids, strict=True)):
            ids = [*prompt, *completion]
            if context and len(ids) - 1 > context:  # the last token is only predicted
                readings[row] = Reading(None, f"as longer than the teacher's {context} tokens")
            elif max(ids) >= vocabulary:
                readings[row] = Reading(None, "for a token id that the teacher lacks")
            else:
                rows.append(row)
        if rows:
            logprobs = self._logprobs([prompt_ids[row] for row in rows], [completion_ids[row] for row in rows])
            readings.update(zip(rows, map(Reading, logprobs), strict=True))
        return [readings[row] for row in range(len(prompt_ids))]

    def _logprobs(self, prompt_ids: list[list[int]], completion_ids: list[list[int]]) -> list[list[float]]:
        """The teacher's log-prob of each completion token."""
        count = len(prompt_ids)
        # Nothing is sampled, so only the shape of `uniforms` matters.
        uniforms = torch.zeros(count, max(map(len, completion_ids)))
        prompts = Prompts(list(range(count)), [{}] * count, prompt_ids, torch.arange(count), uniforms)
        episodes = Episodes.from_ids(prompts, completion_ids, [True] * count, self.policy.device)
        return episodes.lists(self.policy.frozen_logprobs(episodes))

    def check_dataset(self, dataset: Sequence[Row]) -> None:
        """Refuse a dataset whose columns would replace the arguments that the teacher needs."""
        if taken := {"prompt_ids", "logprobs"} & dataset[0].keys():
            raise ValueError(f"Teacher needs the run's own {min(taken)}. Rename the dataset's column of that name.")

    def bind(self, run: Run) -> None:
        """Take the run's temperature and precision, and refuse a policy with another vocabulary."""
        if self._server is None:
            check_vocabulary(self._model, "Teacher", run.tokenizer)
            self._cast_once(run.dtype or torch.float32)
        elif self._temperature is None and run.temperature != 1:
            raise ValueError(
                f"{_ONLY_AT_1}, and the run samples at {run.temperature:g}, so even a copy of the policy would not "
                "earn 0. Set the run's temperature to 1. Or give Teacher temperature=1, to train the policy at its "
                "temperature towards the teacher at 1."
            )
        else:
            self._server.check_vocabulary(run.tokenizer)
        self._run_temperature = run.temperature

    def _cast_once(self, dtype: torch.dtype) -> None:
        """Cast a model that was given by name. Buffers stay: rotary frequencies in 16 bits would shift positions."""
        if not self._awaits_dtype:
            return
        self._awaits_dtype = False
        for weight in self._model.parameters():
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype)
