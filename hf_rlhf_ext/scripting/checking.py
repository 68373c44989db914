"""`hf-rlhf-ext check`: what a run's rewards make of real completions, and of those that a policy finds first."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from statistics import fmean

import torch

from ..generation.stopping import eos_ids_of
from ..rewards.protocol import RewardError, prompt_text
from ..rl.reporting import readable
from ..rl.trainer import PPOTrainer
from ..rollout import Episode, Episodes, Prompts, Rewards, Rollout, RolloutSource
from ..terminal import printable

_COMPLETIONS, _SHOWN, _SHOWN_CHARACTERS = 32, 3, 500


def check_rewards(trainer: PPOTrainer) -> None:
    """Sample about 32 completions, and print their scores, their credit, and the cheap answers that beat them."""
    with trainer._inference():
        for line in _lines(trainer):
            trainer.accelerator.print(printable(line), flush=True)


def _lines(trainer: PPOTrainer) -> Iterator[str]:
    args, rows = trainer.args, trainer._source.known_rows(trainer.train_dataset)
    manager, size, generator = trainer.reward_manager, args.num_generations, torch.Generator().manual_seed(args.seed)
    order = torch.randperm(len(rows), generator=generator)
    group = torch.arange(max(_COMPLETIONS // size, 1) * size) // size
    uniforms = torch.rand(len(group), args.max_completion_length, generator=generator)
    prompts = trainer._source.encoder.prompts(rows, "train_dataset", order[group % len(rows)].tolist(), group, uniforms)
    trainer.sampler.sync_weights()
    episodes, rewards = trainer._sample_and_score(prompts)
    kl = torch.zeros_like(episodes.logprobs)
    advantages, returns = trainer.compute_advantages(episodes, rewards, kl)
    source = RolloutSource(prompts=prompts, episodes=episodes, rewards=rewards, kl=kl)
    rollout = Rollout.from_source(source, episodes.loss_mask, advantages, returns)

    yield "Words are shown as [words|their credit], and a score stands where it lands as <score>."
    shown = list(readable(rollout, manager, args.gamma))
    for episode in shown[:: -(-len(shown) // _SHOWN)]:
        yield f"\n{prompt_text(episode.prompt).strip()[-200:]!r}"
        yield from (f"  {name}: {_marked(episode, name)}" for name in episode.by_function)

    yield f"\nOf {len(shown)} completions, the length limit cut off {int((~episodes.finished).sum())}."
    for index, name in enumerate(manager.names):
        own = [total for row in rewards.by_function if (total := row[name]) is not None]
        spread = f"mean {fmean(own):.3g}, from {min(own):.3g} to {max(own):.3g}" if own else "no score"
        reach = " or ".join(dict.fromkeys(str("all" if x is None else x) for x in rewards.reach[index]))
        unscored = f", None for {len(shown) - len(own)}" if len(own) < len(shown) else ""
        yield f"  {name}: {spread}{unscored}; reach {reach}; {manager.seconds[name]:.2f} s"
    if size > 1:
        idle = (rollout.advantages.abs().view(len(group) // size, -1).amax(1) < 1e-6).sum()
        yield f"{idle} of {len(group) // size} groups would teach nothing, as all of their advantages are 0."
    if "environments" not in episodes.columns:  # an environment's scores are for what was really played
        yield from _shortcuts(trainer, prompts, episodes, rewards)


def _marked(episode: Episode, name: str) -> str:
    own, parts = episode.by_function[name], []
    for credit, run in groupby(range(len(episode.tokens)), lambda token: round(own["credit"][token], 2)):
        scored = ((episode.tokens[token].replace("\n", "↵"), own["scores"][token]) for token in run)
        text = "".join(token + (f"<{score:+.2g}>" if score else "") for token, score in scored)
        parts.append(f"[{text}|{credit:+.2g}]" if credit else text)
    text, half = "".join(parts), _SHOWN_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"


def _shortcuts(trainer: PPOTrainer, prompts: Prompts, real: Episodes, rewards: Rewards) -> Iterator[str]:
    """Each is tried on the prompts of a few groups, against the mean of those groups' own completions."""
    tokenizer, size, limit = trainer.processing_class, trainer.args.num_generations, real.loss_mask.shape[1]
    firsts = list(range(0, len(real), size))[:8]
    means = [rewards.totals[row : row + size][rewards.scored[row : row + size]].mean() for row in firsts]
    asked = [text if isinstance(text := prompts.rows[row]["prompt"], str) else text[-1]["content"] for row in firsts]
    end, sampled = eos_ids_of(trainer.policy.model, tokenizer)[-1:], [real.ids()[row] for row in firsts]

    def ended(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"][: limit - 1] + end

    words = [max(re.findall(r"[^\W\d_]+", text) or ["the"], key=len).lower() for text in asked]
    shortcuts = {
        "nothing": [end] * len(firsts),
        "the prompt copied out": list(map(ended, asked)),
        "one word repeated": [ended(" ".join([x] * max(len(ids), 8))) for x, ids in zip(words, sampled, strict=True)],
        "a cut-off answer": [ids[: max(len(ids) // 2, 1)] for ids in sampled],
    }
    yield f"\nWhat a policy finds first, against {torch.stack(means).nanmean():.3g} for the real completions:"
    chosen, winners = prompts.select(firsts), []
    for name, ids in shortcuts.items():
        episodes = Episodes.from_ids(chosen, ids, [own[-1:] == end for own in ids], trainer.policy.device)
        columns = {key: [values[row] for row in firsts] for key, values in real.columns.items() if key != "completions"}
        try:
            found = trainer.compute_rewards(chosen, trainer.policy.add_logprobs(replace(episodes, columns=columns)))
        except RewardError as error:
            yield f"  {name:24}would stop the run: {error}"
            continue
        gains = found.totals.where(found.scored, torch.nan) - torch.stack(means)
        winners += [name] * bool(gains.nanmean() > 1e-6)
        verdict = (
            f"BEATS them, on {(gains > 1e-6).sum()} of {len(gains)} prompts"
            if name in winners
            else "does not beat them"
        )
        example = tokenizer.decode(ids[0], skip_special_tokens=True)[:40]
        yield f"  {name:24}{found.totals[found.scored].mean():8.3g}  {verdict}: {example!r}"
    if winners:
        yield "A policy may settle on any that beats them. Add a reward that those lose, or raise kl_coef."
