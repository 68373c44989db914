"""Sampling from the policy in this process, and recording on the way all that an update needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..episodes import Episodes, Prompts
from ..models.decoding import Decoder
from ..models.swapping import swapped_attributes
from .stopping import Stopping

_STEPS_BETWEEN_LOOKS = 16
"""On an accelerator, looking for finished rows means waiting for it."""


@dataclass
class LocalSampler:
    """Follows its own settings alone, whatever the model's generation config says."""

    decoder: Decoder
    stopping: Stopping
    batch_size: int = 64

    def sync_weights(self) -> None:
        """It has no weights but the policy's own."""

    @torch.no_grad()
    def sample(self, prompts: Prompts) -> Episodes:
        episodes = self._sample(prompts)
        while not self.decoder.stands_by(episodes):
            episodes = self._sample(prompts)
        return episodes

    def _sample(self, prompts: Prompts) -> Episodes:
        policy, count = self.decoder.policy, len(prompts.ids)
        episodes = Episodes.from_ids(prompts, [[]] * count, [False] * count, policy.device)
        lengths = torch.tensor([len(ids) for ids in prompts.ids])

        # Prompts of like length go together, so that little of each batch is padding.
        with (
            self.decoder.sampling(),
            swapped_attributes(self.decoder, top_k=1 if prompts.greedy else self.decoder.top_k),
        ):
            for rows in (-lengths).argsort(stable=True).tensor_split(-(-count // self.batch_size)):
                uniforms = prompts.uniforms[rows].to(policy.device)
                self._complete(episodes, rows.to(policy.device), int(lengths[rows].max()), uniforms, prompts.limits())

        episodes.loss_mask, episodes.recorded = episodes.completion_mask, True
        for tensor in (episodes.logprobs, episodes.values, episodes.entropy):
            tensor.masked_fill_(~episodes.loss_mask, 0)
        if not episodes.logprobs.isfinite().all():
            raise FloatingPointError("The model gives NaN or infinite logits. If it has trained, lower learning_rate.")
        return episodes

    def _complete(
        self, episodes: Episodes, rows: Tensor, longest_prompt: int, uniforms: Tensor, limits: list[int]
    ) -> None:
        length, decoder = uniforms.shape[1], self.decoder
        width = episodes.input_ids.shape[1] - length
        prompt = slice(width - longest_prompt, width)
        decoder.start(episodes.input_ids[rows, prompt], episodes.attention_mask[rows, prompt], episodes.group[rows])
        interval = 1 if rows.is_cpu else _STEPS_BETWEEN_LOOKS
        all_rows, ends, seen = rows, dict.fromkeys(rows.tolist()), 0

        for written in range(1, length + 1):
            decoder.record(decoder.step(uniforms[:, written - 1]), episodes, rows, written - 1)
            if written % interval and written < length:
                continue
            so_far = episodes.input_ids[rows, width : width + written].tolist()
            going = []
            for place, (row, ids) in enumerate(zip(rows.tolist(), so_far, strict=True)):
                if ends[row] is None and seen < limits[row]:
                    ends[row] = self.stopping.length(ids[: limits[row]], min(written, limits[row]) - seen)
                    going += [place] if ends[row] is None and written < limits[row] else []
            seen = written
            if not going:
                break
            if len(going) < len(rows):
                staying = decoder.keep(rows.new_tensor(going))
                rows, uniforms = rows[staying], uniforms[staying]
        decoder.finish()

        lengths = rows.new_tensor([end or limits[row] for row, end in ends.items()])
        episodes.attention_mask[all_rows, width:] = (torch.arange(length, device=rows.device) < lengths[:, None]).long()
        episodes.finished[all_rows] = episodes.finished.new_tensor([end is not None for end in ends.values()])
