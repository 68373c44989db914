"""Episodes as the arguments of reward functions, and the scores that come back."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import add_response_schema, parse_response

from ..episodes import Episodes, Prompts
from ..records import Content, Row
from ..rewards.placing import Turn, decode, turns_of
from ..rewards.scoring import Scorer, Scores
from ..runtime.signals import interruptible
from ..terminal import get_logger
from .prompts import columns_of

logger = get_logger(__name__)

_COLUMN_WINS = ("prompt_ids", "logprobs", "finished", "turns", "environments", "turn_rewards")


class Rewards:
    def __init__(self, scorer: Scorer, missing_eos_penalty: float | None) -> None:
        self.scorer, self.missing_eos_penalty = scorer, missing_eos_penalty
        self.trainer_state: Any = None
        self._parser = _response_parser(scorer.tokenizer)
        self._told_of_none = False

    def score(self, prompts: Prompts, episodes: Episodes) -> Scores:
        """On the episodes' device. The penalty for not finishing counts as one more function."""
        turns, device = self._turns(episodes), episodes.input_ids.device
        arguments = self.arguments(prompts.rows, self.about(prompts, episodes, turns))
        with interruptible(), torch.autocast(device.type, enabled=False):  # a judge keeps its own precision
            scores = self.scorer.score(arguments, episodes.loss_mask.shape[1], prompts.places, turns)
        if not scores.scored.all() and not self._told_of_none:
            self._told_of_none = True
            logger.warning(
                f"No reward function scored {int((~scores.scored).sum())} of {len(episodes)} completions: each gave "
                "None. Such completions teach nothing and enter no mean; completions/unscored_ratio is their share."
            )
        moved: dict[str, Any] = {name: x.to(device) for name, x in vars(scores).items() if torch.is_tensor(x)}
        scores = replace(scores, **moved)
        return self._with_penalty(scores, episodes) if self.missing_eos_penalty else scores

    def totals(self, scores: Scores) -> list[Row]:
        """For each completion its `reward`, as it is logged, and each function's own in `rewards`."""
        rows = zip(scores.tokens.sum((0, 2)).tolist(), scores.scored.tolist(), scores.totals, strict=True)
        return [{"reward": total if is_scored else None, "rewards": own} for total, is_scored, own in rows]

    def about(
        self, prompts: Prompts, episodes: Episodes, turns: list[list[Turn]] | None = None
    ) -> dict[str, list[Any]]:
        """The arguments that are not the dataset's other columns."""
        spans = [[turn.characters for turn in row] for row in turns or self._turns(episodes)]
        prompt_ids = episodes.columns.get("prompt_ids", prompts.ids)
        given, ids = [copy.deepcopy(row["prompt"]) for row in prompts.rows], episodes.ids()
        texts = [decode(self.scorer.tokenizer, row) for row in ids]
        return {
            "prompts": given,
            "completions": episodes.columns.get("completions")
            or list(map(self._completion, given, prompt_ids, ids, texts)),
            "completion_ids": ids,
            "completion_texts": texts,
            "prompt_ids": [list(row) for row in prompt_ids],
            "logprobs": episodes.lists(episodes.logprobs),
            "finished": episodes.finished.tolist(),
            "turns": spans or [[(0, len(text))] for text in texts],
        } | episodes.columns

    def _turns(self, episodes: Episodes) -> list[list[Turn]]:
        """Empty for a sampler whose episodes are always one turn."""
        tokenizer = self.scorer.tokenizer
        rows = zip(episodes.ids(), episodes.lists(episodes.loss_mask), strict=True) if episodes.columns else ()
        return [turns_of(tokenizer, ids, decode(tokenizer, ids), sampled) for ids, sampled in rows]

    def arguments(self, rows: Sequence[Row], about: dict[str, list[Any]]) -> dict[str, Any]:
        columns = columns_of(rows)
        ours = {name: values for name, values in about.items() if not (name in _COLUMN_WINS and name in columns)}
        return columns | ours | {"trainer_state": self.trainer_state}

    def _completion(self, prompt: Content, prompt_ids: list[int], ids: list[int], text: str) -> Content:
        if isinstance(prompt, str):
            return text
        if self._parser is None:
            return [{"role": "assistant", "content": text}]
        return [parse_response(self._parser, ids, prefix=prompt_ids)]

    def _with_penalty(self, scores: Scores, episodes: Episodes) -> Scores:
        last = (episodes.loss_mask.cumsum(1) == episodes.loss_mask.sum(1, keepdim=True)) & episodes.loss_mask
        placed = last & scores.scored[:, None]
        penalty = -(self.missing_eos_penalty or 0.0) * (placed & ~episodes.finished[:, None])
        added = {"tokens": penalty, "placed": placed, "span_ends": torch.zeros_like(placed)}
        joined: dict[str, Any] = {name: torch.cat([getattr(scores, name), x[None]]) for name, x in added.items()}
        return replace(scores, **joined)


def _response_parser(tokenizer: PreTrainedTokenizerBase) -> Any:
    """A tokenizer that parses a reply into a message, or None where the reply's text is the message's content.

    As under TRL, that is one with a `response_template`. It gets TRL's where special tokens mark its reasoning: the
    text has none of those, so reasoning and answer would run together.
    """
    if getattr(tokenizer, "response_template", None) is not None:
        return tokenizer
    try:
        parser = add_response_schema(copy.copy(tokenizer))
    except ValueError:  # a template that TRL does not know
        return None
    fields = parser.response_template["fields"]
    opening = "".join(fields.get(name, {}).get("open", "") for name in ("thinking", "reasoning_content"))
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return parser if any(token in opening for token in special) else None
