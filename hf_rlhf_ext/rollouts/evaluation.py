"""Completions for each evaluation prompt, shared out over the processes and gathered again for a person to read."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from accelerate.utils import gather_object
from transformers import PreTrainedTokenizerBase

from ..algorithms.statistics import no_reduce
from ..records import Rows
from ..rewards.placing import token_ends
from ..rewards.protocol import call_by_keyword
from ..runtime.processes import all_reduce_sum
from .collecting import Collector, Experience
from .metrics import rollout_metrics
from .prompts import PromptEncoder
from .schedule import Schedule


class Episode(NamedTuple):
    """One completion, for a person to read. `tokens`, `rewards` and `advantages` are equally long."""

    prompt: Any
    completion: str
    tokens: list[str]
    rewards: list[float]
    """Weighted and added up over the reward functions, before the KL penalty and any shaping."""
    advantages: list[float]
    extra: dict[str, Any]
    """What reward functions passed to `log_extra`; and `env_mask`, where an environment wrote some of the tokens."""


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    episodes: list[Episode]

    def summary(self, samples: int = 32) -> dict[str, Any]:
        """The metrics, and the first few episodes as text."""
        shown = [{"prompt": episode.prompt, "completion": episode.completion} for episode in self.episodes[:samples]]
        return {**self.metrics, "samples": shown}


def evaluate(
    collector: Collector,
    encoder: PromptEncoder,
    schedule: Schedule,
    dataset: Rows,
    generations: int,
    compute_metrics: Callable[..., dict[str, float]] | None,
) -> Evaluation:
    """The same on every process, in the dataset's order."""
    count = len(dataset) * generations
    own = schedule.evaluation_rows(count)
    shared, group = len(own) < count, own // generations
    uniforms = schedule.evaluation_uniforms(count, collector.policy.horizon)[own]
    prompts = encoder.prompts(dataset, "eval_dataset", group.tolist(), group, uniforms)
    experience = collector.collect(prompts, all_reduce_sum if shared else no_reduce, training=False)
    metrics = rollout_metrics(experience, grouped=generations > 1, shared=shared)

    about = collector.rewards.about(prompts, experience.episodes)
    about.pop("environments", None)  # they may not travel between processes
    shown = readable(experience, about, encoder.tokenizer)
    entries = list(zip(own.tolist(), shown, zip(*about.values(), strict=True), strict=True))
    _, episodes, values = zip(*sorted(gather_object(entries) if shared else entries), strict=True)
    if compute_metrics is not None:
        rows = [row for row in dataset for _ in range(generations)]
        about = dict(zip(about, map(list, zip(*values, strict=True)), strict=True))
        found = call_by_keyword(compute_metrics, collector.rewards.arguments(rows, about))
        metrics |= {name: float(value) for name, value in found.items()}
    return Evaluation(metrics, list(episodes))


def readable(experience: Experience, about: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> Iterator[Episode]:
    rollout, episodes, scores, _ = experience
    rewards, advantages = episodes.lists(scores.tokens.sum(0)), episodes.lists(rollout.advantages)
    sampled = episodes.lists(episodes.loss_mask)
    for row, (text, ids) in enumerate(zip(about["completion_texts"], about["completion_ids"], strict=True)):
        ends = token_ends(tokenizer, ids, text)
        tokens = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        extra = {name: values[row] for name, values in scores.extra.items() if row < len(values)}
        extra |= {} if all(sampled[row]) else {"env_mask": sampled[row]}
        yield Episode(about["prompts"][row], text, tokens, rewards[row], advantages[row], extra)
