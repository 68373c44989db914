"""Several scored completions for each prompt, its greedy one, and labels for their steps."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ..episodes import Episodes, Prompts
from ..models.policy import Policy
from ..records import Row, Rows
from ..rewards.answers import MathAnswer
from ..rewards.answers.final_answer import final_answer
from ..rewards.placing import decode, token_ends
from ..rewards.protocol import RewardFunction, prompt_text
from ..rewards.router import Router
from ..rewards.verl import VerlReward
from ..rollouts.prompts import PromptEncoder
from ..rollouts.rewarding import Rewards
from ..sampling.protocol import Sampler


@dataclass
class Drawer:
    """A completion is right if the first reward gives it `pass_score` or more; with None, none is right or wrong."""

    sampler: Sampler
    policy: Policy
    rewards: Rewards
    encoder: PromptEncoder
    seed: int
    num_generations: int
    pass_score: float | None
    step_continuations: int
    step_separator: str

    def draw(self, dataset: Rows, places: Sequence[int]) -> tuple[list[Row], list[Row]]:
        """The lines of these prompts: `num_generations` samples for each, and a greedy one."""
        count, repeated = self.num_generations, [place for place in places for _ in range(self.num_generations)]
        uniforms = torch.cat([self._uniforms([place], count) for place in places])
        prompts = self.encoder.prompts(dataset, "dataset", repeated, torch.tensor(repeated), uniforms)
        episodes = self.sampler.sample(prompts)
        texts, finished = [decode(self.encoder.tokenizer, ids) for ids in episodes.ids()], episodes.finished.tolist()
        notes: list[Row] = []
        for start in range(0, len(repeated), count):
            own = slice(start, start + count)
            notes += self._vote(prompts.rows[start], texts[own], finished[own])
        prompts.rows = [row | note.get("stand_in", {}) for row, note in zip(prompts.rows, notes, strict=True)]
        lines = [line | note for line, note in zip(self._scored(prompts, episodes), notes, strict=True)]
        if self.step_continuations:
            self._label_steps(prompts, episodes.ids(), lines)
        firsts = replace(_rows_of(prompts, range(0, len(repeated), count)), greedy=True)
        return lines, self._scored(firsts, self.sampler.sample(firsts))

    def _uniforms(self, key: list[int], rows: int) -> torch.Tensor:
        """They follow from the prompt's place, so a resumed run draws what an unbroken one would."""
        generator = np.random.default_rng([self.seed, len(key), *key])
        return torch.from_numpy(generator.random((rows, self.policy.horizon), dtype=np.float32))

    def _scored(self, prompts: Prompts, episodes: Episodes) -> list[Row]:
        episodes, lines = self.policy.fill(episodes), []
        totals = self.rewards.totals(self.rewards.score(prompts, episodes))
        about = self.rewards.about(prompts, episodes)
        completions = zip(about["completion_texts"], about["completions"], about["finished"], strict=True)
        for place, row, (text, parsed, finished), own in zip(
            prompts.places, prompts.rows, completions, totals, strict=True
        ):
            first = next(iter(own["rewards"].values()))
            right = None if first is None or self.pass_score is None else first >= self.pass_score
            lines.append({"row": place, "prompt": row["prompt"], "completion": text, "finished": finished})
            lines[-1] |= {**own, "right": right}
            if not isinstance(parsed, str) and parsed != [{"role": "assistant", "content": text}]:
                lines[-1]["messages"] = parsed
        return lines

    def _vote(self, row: Row, texts: list[str], finished: list[bool]) -> list[Row]:
        """Each text's final answer, how many of the texts give that answer, and what stands in for a gold one."""
        functions, question = self.rewards.scorer.functions, prompt_text(row["prompt"])
        checker = next((function for function in functions if isinstance(function, MathAnswer)), None)
        answers = [final_answer(x, question, cut_off=not ended) for x, ended in zip(texts, finished, strict=True)]

        def agree(answer: str, other: str) -> bool:
            marked = [f"\\boxed{{{answer}}}"]
            return answer == other or bool(checker and checker(completion_texts=marked, ground_truth=[other])[0])

        sides: dict[str, str] = {}
        for answer in filter(None, dict.fromkeys(answers)):
            sides[answer] = next((other for other in dict.fromkeys(sides.values()) if agree(answer, other)), answer)
        ballots = [sides.get(answer or "") for answer in answers]
        votes = [ballots.count(ballot) if ballot else 0 for ballot in ballots]
        notes: list[Row] = [{"answer": answer, "votes": own} for answer, own in zip(answers, votes, strict=True)]
        if not any(map(_takes_gold, functions)) or row.get("ground_truth") not in (None, ""):
            return notes
        has_won = max(votes) > 1 and votes.count(max(votes)) == max(votes)
        return [note | {"stand_in": {"ground_truth": ballots[np.argmax(votes)] if has_won else None}} for note in notes]

    def _label_steps(self, prompts: Prompts, completions: list[list[int]], lines: list[Row]) -> None:
        """A step's value is the share of continuations from it that end right; the last step's is its own outcome."""
        starts: dict[tuple[int, tuple[int, ...]], int] = {}
        keys: list[list[Any]] = []
        for index, (ids, line) in enumerate(zip(completions, lines, strict=True)):
            text, separator = line["completion"], self.step_separator
            parts = text.split(separator) if line["right"] is not None else []
            ends = accumulate(len(part) + len(separator) for part in parts)
            steps = [(part, end) for part, end in zip(parts, ends, strict=True) if part.strip()]
            counts = np.searchsorted(token_ends(self.encoder.tokenizer, ids, text), [end for _, end in steps[:-1]]) + 1
            keys.append([(line["row"], tuple(ids[: min(count, len(ids) - 1)])) for count in counts])
            starts |= dict.fromkeys(keys[-1], index)  # samples that begin alike share their continuations
            line["steps"] = [part for part, _ in steps]
        shares = dict(zip(starts, self._shares(prompts, starts), strict=True)) if starts else {}
        for line, own in zip(lines, keys, strict=True):
            line["step_values"] = [*map(shares.get, own), float(line["right"])] if line["steps"] else []

    def _shares(self, prompts: Prompts, starts: dict[tuple[int, tuple[int, ...]], int]) -> list[float]:
        count, limit = self.step_continuations, self.policy.horizon
        asked = _rows_of(prompts, [index for index in starts.values() for _ in range(count)])
        begun = [list(ids) for _, ids in starts for _ in range(count)]
        uniforms = torch.cat([self._uniforms([place, *ids], count) for place, ids in starts])
        contexts = [prompt + ids for prompt, ids in zip(asked.ids, begun, strict=True)]
        room = [limit - len(ids) for ids in begun]
        rests = self.sampler.sample(replace(asked, ids=contexts, uniforms=uniforms[:, -max(room) :], room=room))
        whole = [ids + rest for ids, rest in zip(begun, rests.ids(), strict=True)]
        lines = self._scored(asked, Episodes.from_ids(asked, whole, rests.finished.tolist(), self.policy.device))
        return [fmean(bool(line["right"]) for line in lines[i : i + count]) for i in range(0, len(lines), count)]


def _takes_gold(function: RewardFunction) -> bool:
    if isinstance(function, Router):
        return any(map(_takes_gold, function._all()))
    return isinstance(function, VerlReward) or "ground_truth" in inspect.signature(function).parameters


def _rows_of(prompts: Prompts, rows: Sequence[int]) -> Prompts:
    places, chosen, ids = ([each[row] for row in rows] for each in (prompts.places, prompts.rows, prompts.ids))
    return Prompts(places, chosen, ids, prompts.group[list(rows)], prompts.uniforms[list(rows)])  # type: ignore[arg-type]
