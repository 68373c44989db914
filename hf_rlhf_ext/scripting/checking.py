"""`hf-rlhf-ext check`: what a run's rewards make of real completions, and of cheap ones that a policy finds first."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from statistics import fmean

import torch
from torch import Tensor

from ..errors import RewardError
from ..models.stop_tokens import eos_ids_of
from ..rewards.protocol import prompt_text
from ..rl.credit import assign_credit
from ..rl.reporting import readable
from ..rl.trainer import PPOTrainer
from ..rollout import Episode, Episodes, Prompts, Rewards, Rollout, RolloutSource
from ..statistics import last_tokens
from ..terminal import printable

_COMPLETIONS = 32
_COMPLETIONS_SHOWN = 3
_CHARACTERS_SHOWN = 500
_GROUPS_TRIED_WITH_CHEAP_ANSWERS = 8
_UNCREDITED_TOKENS_SHOWN = 8
_NEGLIGIBLE = 1e-6
_LEAST_CREDIT = 0.01
"""A discount has stopped reaching a token where it leaves less than this fraction of a score."""


def check_rewards(trainer: PPOTrainer) -> None:
    """Sample about 32 completions, and print their scores and credit, and the cheap answers that beat them.

    Args:
        trainer: A `PPOTrainer` or `GRPOTrainer`. It is not trained.
    """
    with trainer._inference():
        for line in _report_lines(trainer):
            trainer.accelerator.print(printable(line), flush=True)


def _report_lines(trainer: PPOTrainer) -> Iterator[str]:
    prompts = _draw_prompts(trainer)
    yield (
        f"Sampling {len(prompts.rows)} completions of up to {trainer.args.max_completion_length:,} tokens, "
        f"in groups of {trainer.args.num_generations}. Each group answers one prompt, drawn at random."
    )
    trainer.sampler.sync_weights()
    episodes, rewards = trainer._sample_and_score(prompts)
    kl = torch.zeros_like(episodes.logprobs)  # The policy is still its own reference.
    advantages, returns = trainer.compute_advantages(episodes, rewards, kl)
    source = RolloutSource(prompts=prompts, episodes=episodes, rewards=rewards, kl=kl)
    rollout = Rollout.from_source(source, episodes.loss_mask, advantages, returns)

    yield "Below, <-1> follows a token that scored -1. Brackets enclose the tokens that learn from a score:"
    yield "in [text|-1], each token of the text gets a credit of -1."
    completions = list(readable(rollout, trainer.reward_manager, trainer.args.gamma))
    for episode in completions[:: math.ceil(len(completions) / _COMPLETIONS_SHOWN)]:
        yield f"\n{prompt_text(episode.prompt).strip()[-200:]!r}"
        yield from (f"  {name}: {_with_credit_marked(episode, name)}" for name in episode.by_function)

    yield f"\nOf {len(completions)} completions, the length limit cut off {int((~episodes.finished).sum())}."
    yield from _score_summaries(trainer, rewards)
    if trainer.args.num_generations > 1:
        groups = len(completions) // trainer.args.num_generations
        without_signal = (rollout.advantages.abs().view(groups, -1).amax(1) < _NEGLIGIBLE).sum()
        if without_signal:
            yield f"{without_signal} of {groups} groups would teach nothing, as all of their advantages are 0."
        else:
            yield "Every group has advantages to learn from."
    yield from _dense_credit_advice(trainer, episodes, rewards, completions)
    if "environments" not in episodes.columns:  # An environment scores only what was really played.
        yield from _compare_cheap_answers(trainer, prompts, episodes, rewards)


def _draw_prompts(trainer: PPOTrainer) -> Prompts:
    """Whole groups, of random rows."""
    args = trainer.args
    rows = trainer._source.known_rows(trainer.train_dataset)
    generator = torch.Generator().manual_seed(args.seed)
    order = torch.randperm(len(rows), generator=generator)
    group = torch.arange(max(_COMPLETIONS // args.num_generations, 1)).repeat_interleave(args.num_generations)
    uniforms = torch.rand(len(group), args.max_completion_length, generator=generator)
    return trainer._source.encoder.prompts(rows, "train_dataset", order[group % len(rows)].tolist(), group, uniforms)


def _with_credit_marked(episode: Episode, function: str) -> str:
    """The completion's text, with one reward function's scores and the credit that they give."""
    scores = episode.by_function[function]["scores"]
    credits = episode.by_function[function]["credit"]
    parts = []
    for credit, positions in groupby(range(len(episode.tokens)), lambda position: round(credits[position], 2)):
        words = ""
        for position in positions:
            words += episode.tokens[position].replace("\n", "↵")
            if scores[position]:
                words += f"<{scores[position]:+.2g}>"
        parts.append(f"[{words}|{credit:+.2g}]" if credit else words)
    text = "".join(parts)
    half = _CHARACTERS_SHOWN // 2
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:half]} ... {text[-half:]}"


def _score_summaries(trainer: PPOTrainer, rewards: Rewards) -> Iterator[str]:
    """A line for each reward function: the range of its totals, its reach and its time."""
    manager = trainer.reward_manager
    for index, name in enumerate(manager.names):
        totals = [row[name] for row in rewards.by_function]
        scored = [total for total in totals if total is not None]
        summary = f"mean {fmean(scored):.3g}, from {min(scored):.3g} to {max(scored):.3g}" if scored else "no score"
        if len(scored) < len(totals):
            summary += f", None for {len(totals) - len(scored)}"
        reaches = dict.fromkeys("all" if reach is None else str(reach) for reach in rewards.reach[index])
        yield f"  {name}: {summary}; reach {' or '.join(reaches)}; took {manager.seconds[name]:.2f} s"


def _dense_credit_advice(
    trainer: PPOTrainer, episodes: Episodes, rewards: Rewards, completions: list[Episode]
) -> Iterator[str]:
    """Whether dense credit can help: it needs several scores a completion, and it must leave no token untrained."""
    if not rewards.scored.any():
        return
    yield "\nCan dense credit help?"
    for function, name in enumerate(rewards.names):
        rows = rewards.applies[function].nonzero()[:, 0].tolist()
        if rows:
            yield f"  {name}: {_describe_separate_scores(rewards, function, rows)}"

    mask = episodes.loss_mask & rewards.scored[:, None]
    uncredited = mask & ~_reached_tokens(rewards, mask, trainer.args.gamma)
    if not uncredited.any():
        yield "  Every token is within the reach of a score."
        return
    count = int(uncredited.sum())
    total = int(mask.sum())
    texts = Counter(completions[row].tokens[position] for row, position in uncredited.nonzero().tolist())
    del texts[""]  # an EOS, or a part of a character
    commonest = ", ".join(f"{text!r} {times} times" for text, times in texts.most_common(_UNCREDITED_TOKENS_SHOWN))
    yield f"  {count:,} of {total:,} tokens ({count / total:.0%}) are outside the reach of every score."
    if commonest:
        yield f"  The commonest are {commonest}."
    if endings := int((uncredited & last_tokens(mask)).sum()):
        yield f"  They include the last token of {endings} of {int(rewards.scored.sum())} completions."
    if spillover := trainer.args.credit_spillover:
        yield f"  They get no credit of their own, only the spillover: at most {spillover:g} of the completion's total."
    else:
        yield "  With credit_spillover=0 they get no credit at all, so nothing trains them."
    yield "  That is as it should be if only the scored words matter, as with a forbidden word."
    yield "  Otherwise have the reward return the pair (spans, score), whose score is for the whole completion."


def _describe_separate_scores(rewards: Rewards, function: int, rows: list[int]) -> str:
    """How many scores a function gave each of the completions in `rows`, and what follows for dense credit."""
    name = rewards.names[function]
    # The reach "total" has already added a completion's scores up, but its spans are still on record.
    counts = [len(rewards.spans[row].get(name, ())) or int(rewards.reward_mask[function, row].sum()) for row in rows]
    reaches = {rewards.reach[function][row] for row in rows}
    has_spans = any(name in rewards.spans[row] for row in rows)
    if reaches == {"total"} and max(counts) == 1 and not has_spans:
        return "one score a completion, as its reach is total."
    if max(counts) == 0:
        return "no span in any completion. Try prompts on which the model does what this function scores."
    # Even a single span tells its tokens from the others, unless its reach covers them all.
    reach_is_long = reaches <= {None, "all", "total"}
    if max(counts) == 1 and (reach_is_long or not has_spans):
        return "one score a completion at most, so dense credit has little to tell apart."
    summary = f"{fmean(counts):.3g} separate scores a completion, from {min(counts)} to {max(counts)}"
    if reach_is_long:
        return f"{summary}. Its reach blends them, so a shorter reach might help."
    return f"{summary}. Dense credit may help. To find out, compare with a run under reward_reach=total."


def _reached_tokens(rewards: Rewards, mask: Tensor, gamma: float) -> Tensor:
    """(batch, T): the tokens that any score reaches. A score of 0 counts, and so do scores that cancel each other."""
    credit = assign_credit(rewards.reward_mask.float(), replace(rewards, covered={}), mask, gamma)
    reached = (credit >= _LEAST_CREDIT).any(0)
    for (_function, row, last), spans in rewards.covered.items():
        reached[row, min(first for first, _score in spans) : last] = True
    return reached


def _compare_cheap_answers(trainer: PPOTrainer, prompts: Prompts, real: Episodes, rewards: Rewards) -> Iterator[str]:
    """Score each kind of cheap answer on the prompts of a few groups, against the mean of those groups' completions."""
    group_size = trainer.args.num_generations
    group_starts = list(range(0, len(real), group_size))[:_GROUPS_TRIED_WITH_CHEAP_ANSWERS]
    groups = [slice(start, start + group_size) for start in group_starts]
    real_means = torch.stack([rewards.totals[group][rewards.scored[group]].mean() for group in groups])
    tried = prompts.select(group_starts)
    sampled = [real.ids()[start] for start in group_starts]
    # What the sampler added for the rewards is borrowed from the real completions.
    columns = {
        name: [values[start] for start in group_starts]
        for name, values in real.columns.items()
        if name != "completions"
    }
    end = eos_ids_of(trainer.policy.model, trainer.processing_class)[-1:]

    yield f"\nCould the policy cheat? The sampled completions score {real_means.nanmean():.3g}. Cheap answers:"
    any_wins = False
    for name, answers in _cheap_answers(trainer, tried, sampled, end, real.loss_mask.shape[1]).items():
        episodes = Episodes.from_ids(tried, answers, [ids[-1:] == end for ids in answers], trainer.policy.device)
        try:
            scores = trainer.compute_rewards(tried, trainer.policy.add_logprobs(replace(episodes, columns=columns)))
        except RewardError as error:
            yield f"  {name:24}would stop the run: {error}"
            continue
        gains = scores.totals.where(scores.scored, torch.nan) - real_means
        verdict = "does not beat them"
        if gains.nanmean() > _NEGLIGIBLE:
            any_wins = True
            verdict = f"BEATS them, on {(gains > _NEGLIGIBLE).sum()} of {len(gains)} groups"
        example = trainer.processing_class.decode(answers[0], skip_special_tokens=True)[:40]
        yield f"  {name:24}{scores.totals[scores.scored].mean():8.3g}  {verdict}: {example!r}"
    if any_wins:
        yield "The policy may learn any cheap answer that wins. Add a reward that penalises it,"
        yield "or keep the policy near its start with a KL penalty (kl_coef)."


def _cheap_answers(
    trainer: PPOTrainer, prompts: Prompts, sampled: list[list[int]], end: list[int], max_length: int
) -> dict[str, list[list[int]]]:
    """For each kind of cheap answer, its token ids for each prompt.

    Args:
        sampled: One real completion for each prompt.
        end: The token that ends an answer, in a list.
    """

    def as_answer(text: str) -> list[int]:
        return trainer.processing_class(text, add_special_tokens=False)["input_ids"][: max_length - 1] + end

    questions = [
        row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][-1]["content"] for row in prompts.rows
    ]
    longest_words = [max(re.findall(r"[^\W\d_]+", text) or ["the"], key=len).lower() for text in questions]
    return {
        "an empty answer": [end] * len(questions),
        "the prompt copied out": [as_answer(text) for text in questions],
        "one word repeated": [
            as_answer(" ".join([word] * max(len(ids), 8))) for word, ids in zip(longest_words, sampled, strict=True)
        ],
        "a cut-off answer": [ids[: max(len(ids) // 2, 1)] for ids in sampled],
    }
