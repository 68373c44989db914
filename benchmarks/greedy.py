"""Greedy answers to chat prompts, by our decoder."""

from typing import Any

import torch

from hf_rlhf_ext.generation.decoder import Decoder
from hf_rlhf_ext.generation.stopping import Stopping
from hf_rlhf_ext.models.policy import Policy
from hf_rlhf_ext.models.stop_tokens import eos_ids_of
from hf_rlhf_ext.rollout import Prompts

_ROWS_AT_A_TIME = 96


class Greedy:
    """Answers with the model's weights as they are at each call."""

    def __init__(self, model: Any, tokenizer: Any, tokens: int) -> None:
        self.tokenizer = tokenizer
        self.tokens = tokens
        stopping = Stopping(tokenizer, eos_ids_of(model, tokenizer))
        self.decoder = Decoder(Policy(model, 1.0, tokens, batch_size=2), stopping, batch_size=_ROWS_AT_A_TIME)

    def __call__(self, chats: list[list[dict[str, str]]]) -> tuple[list[str], list[bool]]:
        """Each answer's text, and whether it ended within the limit."""
        ids = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        numbers = list(range(len(chats)))
        rows = [{"prompt": chat} for chat in chats]
        prompts = Prompts(numbers, rows, ids, torch.tensor(numbers), torch.zeros(len(chats), self.tokens), greedy=True)
        episodes = self.decoder.sample(prompts)
        return self.tokenizer.batch_decode(episodes.ids(), skip_special_tokens=True), episodes.finished.tolist()
