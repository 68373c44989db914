"""Sampling completions for the `sample` command, and scoring them, voting on their answers and labelling their steps.

Each completion becomes a line: a dict that is written to `samples.jsonl`. docs/sampling.md lists its keys.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..generation.sampler import Sampler
from ..models.policy import Policy
from ..records import Row, Rows
from ..rewards.adapters import Router, VerlReward
from ..rewards.alignment import decode, token_ends
from ..rewards.final_answer import final_answer
from ..rewards.math_answer import MathAnswer
from ..rewards.protocol import RewardFunction, prompt_text
from ..rl.prompts import PromptEncoder
from ..rl.scoring import RewardManager
from ..rollout import Episodes, Prompts


class Prefix(NamedTuple):
    """A completion up to the end of one of its steps."""

    row: int
    """The index of its prompt in the dataset."""
    ids: tuple[int, ...]


@dataclass
class ScoredSampler:
    """Turns prompts into lines. `write_samples` explains the settings."""

    sampler: Sampler
    policy: Policy
    rewards: RewardManager
    encoder: PromptEncoder
    seed: int
    num_generations: int
    pass_score: float | None
    step_continuations: int
    step_separator: str

    def generate(self, dataset: Rows, indices: Sequence[int]) -> tuple[list[Row], list[Row]]:
        """The lines of the prompts at `indices`: `num_generations` samples for each, and one greedy completion."""
        group_size = self.num_generations
        repeated = [index for index in indices for _ in range(group_size)]
        uniforms = torch.cat([self._uniforms([index], group_size) for index in indices])
        prompts = self.encoder.prompts(dataset, "dataset", repeated, torch.tensor(repeated), uniforms)
        prompts.seed = (self.seed,)
        episodes = self.sampler.sample(prompts)

        # The vote comes before the scores, as its winner may stand in for a missing `ground_truth`.
        texts = [decode(self.encoder.tokenizer, ids) for ids in episodes.ids()]
        finished = episodes.finished.tolist()
        group_starts = range(0, len(repeated), group_size)
        votes: list[Row] = []
        for start in group_starts:
            group = slice(start, start + group_size)
            votes += self._vote(prompts.rows[start], texts[group], finished[group])
        prompts.rows = [row | vote.get("stand_in", {}) for row, vote in zip(prompts.rows, votes, strict=True)]
        lines = [line | vote for line, vote in zip(self._score(prompts, episodes), votes, strict=True)]
        if self.step_continuations:
            self._label_steps(prompts, episodes.ids(), lines)

        greedy_prompts = replace(prompts.select(group_starts), greedy=True)
        return lines, self._score(greedy_prompts, self.sampler.sample(greedy_prompts))

    def _uniforms(self, key: list[int], rows: int) -> Tensor:
        """The random numbers that choose tokens. They follow from `key`, so a resumed run draws the same ones."""
        generator = np.random.default_rng([self.seed, len(key), *key])
        return torch.from_numpy(generator.random((rows, self.policy.max_new_tokens), dtype=np.float32))

    def _score(self, prompts: Prompts, episodes: Episodes) -> list[Row]:
        episodes = self.policy.add_logprobs(episodes)
        all_scores = self.rewards(prompts, episodes).as_rows()
        columns = self.rewards.reward_kwargs(prompts, episodes)
        lines = []
        for position, scores in enumerate(all_scores):
            text = columns["completion_texts"][position]
            first_score = next(iter(scores["rewards"].values()))
            line = {
                "row": prompts.indices[position],
                "prompt": columns["prompts"][position],
                "completion": text,
                "finished": columns["finished"][position],
                **scores,
                "right": None if first_score is None or self.pass_score is None else first_score >= self.pass_score,
                "completion_ids": columns["completion_ids"][position],
            }
            if "turn_rewards" in columns:
                line["completion_ids"] = None  # They hold the environment's words too, which are no targets.
                line["turn_rewards"] = columns["turn_rewards"][position]
            messages = columns["completions"][position]
            if not isinstance(messages, str) and messages != [{"role": "assistant", "content": text}]:
                line["messages"] = messages
            lines.append(line)
        return lines

    def _vote(self, row: Row, texts: list[str], finished: list[bool]) -> list[Row]:
        """For each of one prompt's `texts`: its final `answer`, and how many of the texts give that answer.

        If a reward needs a `ground_truth` and the row has none, each also gets the majority's answer as `stand_in`.
        """
        question = prompt_text(row["prompt"])
        answers = [
            final_answer(text, question, cut_off=not has_ended) for text, has_ended in zip(texts, finished, strict=True)
        ]
        # Answers that are equal, such as 0.5 and 1/2, vote for the first of them.
        candidate_for: dict[str, str] = {}
        for answer in filter(None, dict.fromkeys(answers)):
            candidates = dict.fromkeys(candidate_for.values())
            candidate_for[answer] = next((other for other in candidates if self._are_equal(answer, other)), answer)
        ballots = [candidate_for.get(answer or "") for answer in answers]
        counts = [ballots.count(ballot) if ballot else 0 for ballot in ballots]
        votes: list[Row] = [{"answer": answer, "votes": count} for answer, count in zip(answers, counts, strict=True)]

        if row.get("ground_truth") in (None, "") and any(map(_takes_ground_truth, self.rewards.functions)):
            # A winner with n votes has n ballots. If more ballots have n votes, there is a tie.
            most = max(counts)
            has_winner = most > 1 and counts.count(most) == most
            for vote in votes:
                vote["stand_in"] = {"ground_truth": ballots[counts.index(most)] if has_winner else None}
        return votes

    def _are_equal(self, answer: str, other: str) -> bool:
        """By their values if `MathAnswer` is among the rewards, and otherwise as text."""
        if answer == other:
            return True
        checker = next((function for function in self.rewards.functions if isinstance(function, MathAnswer)), None)
        return bool(checker and checker(completion_texts=[f"\\boxed{{{answer}}}"], ground_truth=[other])[0])

    def _label_steps(self, prompts: Prompts, completions: list[list[int]], lines: list[Row]) -> None:
        """Add `steps` and `step_values` to each line, as in Math-Shepherd.

        A step's value is the fraction of the continuations from it that end right. The last step's value is the
        completion's own outcome.
        """
        prefixes_of_line = []
        sample_with: dict[Prefix, int] = {}  # Samples that begin alike share their continuations.
        for sample, (ids, line) in enumerate(zip(completions, lines, strict=True)):
            line["steps"], prefixes = self._split_steps(line, ids)
            prefixes_of_line.append(prefixes)
            sample_with |= dict.fromkeys(prefixes, sample)

        values = self._continuation_accuracies(prompts, sample_with) if sample_with else {}
        for line, prefixes in zip(lines, prefixes_of_line, strict=True):
            earlier_values = [values[prefix] for prefix in prefixes]
            if None in earlier_values:  # No continuation of some step was scored, so that step has no label.
                line["steps"] = []
            line["step_values"] = [*earlier_values, float(line["right"])] if line["steps"] else []

    def _split_steps(self, line: Row, ids: list[int]) -> tuple[list[str], list[Prefix]]:
        """A completion's steps that are not blank, and a prefix for each step but the last. None if it has no score."""
        text = line["completion"]
        parts = [] if line["right"] is None else text.split(self.step_separator)
        part_ends = accumulate(len(part) + len(self.step_separator) for part in parts)
        steps = [(part, end) for part, end in zip(parts, part_ends, strict=True) if part.strip()]
        # A prefix runs through the token that holds the end of the step's separator, and leaves out the last token.
        character_ends = [end for _, end in steps[:-1]]
        lengths = np.searchsorted(token_ends(self.encoder.tokenizer, ids, text), character_ends) + 1
        prefixes = [Prefix(line["row"], tuple(ids[: min(length, len(ids) - 1)])) for length in lengths]
        return [part for part, _ in steps], prefixes

    def _continuation_accuracies(self, prompts: Prompts, sample_with: dict[Prefix, int]) -> dict[Prefix, float | None]:
        """For each prefix, the fraction of its scored continuations that end right, or None if none was scored.

        Args:
            sample_with: For each prefix, the position in `prompts` of a sample that begins with it.
        """
        count = self.step_continuations
        repeated = prompts.select([sample for sample in sample_with.values() for _ in range(count)])
        beginnings = [list(prefix.ids) for prefix in sample_with for _ in range(count)]
        uniforms = torch.cat([self._uniforms([prefix.row, *prefix.ids], count) for prefix in sample_with])
        contexts = [prompt + ids for prompt, ids in zip(repeated.ids, beginnings, strict=True)]
        room = [self.policy.max_new_tokens - len(ids) for ids in beginnings]
        endings = self.sampler.sample(
            replace(repeated, ids=contexts, uniforms=uniforms[:, -max(room) :], max_new_tokens=room)
        )

        whole = [beginning + ending for beginning, ending in zip(beginnings, endings.ids(), strict=True)]
        lines = self._score(repeated, Episodes.from_ids(repeated, whole, endings.finished.tolist(), self.policy.device))
        accuracies: dict[Prefix, float | None] = {}
        for number, prefix in enumerate(sample_with):
            continuations = lines[number * count : (number + 1) * count]
            verdicts = [line["right"] for line in continuations if line["right"] is not None]
            accuracies[prefix] = fmean(verdicts) if verdicts else None
        return accuracies


def _takes_ground_truth(function: RewardFunction) -> bool:
    if isinstance(function, Router):
        return any(map(_takes_ground_truth, function._all()))
    return isinstance(function, VerlReward) or "ground_truth" in inspect.signature(function).parameters
