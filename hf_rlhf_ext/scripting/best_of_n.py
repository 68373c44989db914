"""The `sample` command: several scored completions for each prompt, made into training data. See docs/sampling.md."""

import hashlib
import inspect
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from math import comb
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from accelerate import Accelerator
from datasets import Dataset
from tqdm.auto import tqdm

from ..data.encoding import SAMPLED_FORMAT
from ..data.messages import as_content, joined, turn
from ..generation.decoder import Sampler
from ..models.policy import Policy
from ..records import Row, Rows, check_version
from ..rewards.adapters import Router, VerlReward
from ..rewards.final_answer import final_answer
from ..rewards.math_answer import MathAnswer
from ..rewards.protocol import RewardFunction, decode, name_of, prompt_text, token_ends
from ..rl import setup
from ..rl.config import PPOConfig
from ..rl.prompts import PromptEncoder
from ..rl.sampling import build_sampler
from ..rl.scoring import RewardManager
from ..rollout import Episodes, Prompts
from ..runtime.checkpoints import locked
from ..runtime.devices import fit_precision
from ..runtime.resuming import check_unchanged, description_of_model
from .arguments import RecipeArguments
from .fingerprints import fingerprint

_FIXED = (
    "seed",
    "num_generations",
    "temperature",
    "top_k",
    *("top_p", "min_p", "repetition_penalty", "generation_kwargs"),
    "max_completion_length",
    "stop_strings",
    "reward_weights",
    "missing_eos_penalty",
)
_SETTINGS, _FORMAT = "sample_settings.json", 2
_FINGERPRINTS = "fingerprints"
FILES = ("pairs", "best", "prompts", "steps")


def write_samples(
    script: RecipeArguments,
    config: PPOConfig,
    rows: Dataset,
    rewards: list[Any],
    *,
    pass_score: float | None = 1.0,
    step_continuations: int = 0,
    step_separator: str = "\n\n",
    text_environment: Any = None,
) -> dict[str, Any]:
    """Sample and score `num_generations` completions for each row, into `output_dir`. See docs/sampling.md.

    Returns the `metrics`, the `rows` of each file of training data, and counts of the `prompts_left_out` of them.
    """
    if config.world_size > 1:
        raise ValueError("Sampling runs in one process. For several GPUs, use --use_vllm with a server.")
    if step_continuations < 0 or step_continuations and (pass_score is None or not step_separator):
        raise ValueError("To label steps, give 1 or more step_continuations, a step_separator and a pass_score.")
    if step_continuations and text_environment:
        raise ValueError("Steps are labelled by going on from them, which a text_environment does not allow.")
    environments = setup.build_environments(None, None, text_environment, config)
    has_gold = any(truth not in (None, "") for truth in rows["ground_truth"]) if "ground_truth" in rows[0] else False
    # The majority's answer will stand in, so the rewards are checked against rows that have one.
    checked = rows if has_gold else rows.select([0]).map(lambda _: {"ground_truth": "0"})
    functions = setup.load_reward_functions(rewards, None, config, [checked], environments, False)
    model, tokenizer = script.load_for(config)
    model.requires_grad_(False).eval()
    encoder = PromptEncoder(tokenizer, setup.prompt_limit([model], config), cast(Any, config.chat_template_kwargs))
    digest = hashlib.sha256(encoder.check(rows, "dataset").encode())
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True, default=str).encode())

    own = {"pass_score": pass_score, "step_continuations": step_continuations, "step_separator": step_separator}
    fixed = own | {name: getattr(config, name) for name in _FIXED}
    fixed |= {"the model": description_of_model(model), "the rewards": list(map(name_of, functions))}
    fixed |= {"the environment": environments.description(), "max_turns": config.max_turns} if environments else {}
    scorers = {f"reward {number}, {name_of(function)}": function for number, function in enumerate(functions, 1)}
    if text_environment:
        scorers["the environment"] = text_environment
    fixed[_FINGERPRINTS] = {name: fingerprint(scorer) for name, scorer in scorers.items()}
    fixed["the dataset"] = f"{len(rows)} rows with hash {digest.hexdigest()[:12]}"
    accelerator = Accelerator(cpu=bool(config.use_cpu), mixed_precision=config.mixed_precision)
    fit_precision(model, config)
    policy = setup.build_policy(setup.to_device(model, config), config, with_head=False, sharded=False)
    (folder := Path(config.output_dir)).mkdir(parents=True, exist_ok=True)
    with locked(folder), torch.no_grad():
        files = SampleFiles(folder, fixed, str(config.resume_from_checkpoint).lower() == "true")
        sampler = build_sampler(policy, encoder, accelerator, config, environments)
        scoring = setup.build_reward_manager(functions, tokenizer, environments, config)
        best_of_n = BestOfN(sampler, policy, scoring, encoder, config.seed, config.num_generations, **cast(Any, own))
        sampler.sync_weights()
        size = config.num_rollouts // config.num_generations
        with tqdm(desc="Prompts", initial=files.done, total=len(rows), disable=config.disable_tqdm) as bar:
            while indices := range(files.done, min(files.done + size, len(rows))):
                with accelerator.autocast():
                    files.add(*best_of_n.generate(rows, indices))
                bar.update(len(indices))
        results = files.write_training_data(rows, encoder)
    if "reward" not in results["metrics"]:
        raise ValueError(
            f"No completion was scored: the rewards returned None for all of them. They are in {folder}/samples.jsonl."
        )
    return results


@dataclass
class BestOfN:
    """A completion is right if the first reward gives it `pass_score` or more; with None, none is right or wrong."""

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
        """The lines of these prompts: `num_generations` samples for each, and a greedy one."""
        count, repeated = self.num_generations, [index for index in indices for _ in range(self.num_generations)]
        uniforms = torch.cat([self._uniforms([index], count) for index in indices])
        prompts = self.encoder.prompts(dataset, "dataset", repeated, torch.tensor(repeated), uniforms)
        prompts.seed = (self.seed,)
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
        firsts = replace(prompts.select(range(0, len(repeated), count)), greedy=True)
        return lines, self._scored(firsts, self.sampler.sample(firsts))

    def _uniforms(self, key: list[int], rows: int) -> torch.Tensor:
        """They follow from the prompt's index, so a resumed run draws what an unbroken one would."""
        generator = np.random.default_rng([self.seed, len(key), *key])
        return torch.from_numpy(generator.random((rows, self.policy.max_new_tokens), dtype=np.float32))

    def _scored(self, prompts: Prompts, episodes: Episodes) -> list[Row]:
        episodes, lines = self.policy.add_logprobs(episodes), []
        totals = self.rewards(prompts, episodes).as_rows()
        kwargs = self.rewards.reward_kwargs(prompts, episodes)
        completions = zip(kwargs["completion_texts"], kwargs["completions"], kwargs["finished"], strict=True)
        for index, prompt, (text, parsed, finished), own in zip(
            prompts.indices, kwargs["prompts"], completions, totals, strict=True
        ):
            first = next(iter(own["rewards"].values()))
            right = None if first is None or self.pass_score is None else first >= self.pass_score
            lines.append({"row": index, "prompt": prompt, "completion": text, "finished": finished})
            lines[-1] |= {**own, "right": right, "completion_ids": kwargs["completion_ids"][len(lines) - 1]}
            if "turn_rewards" in kwargs:  # the ids hold the environment's words too, which are no targets
                lines[-1] |= {"completion_ids": None, "turn_rewards": kwargs["turn_rewards"][len(lines) - 1]}
            if not isinstance(parsed, str) and parsed != [{"role": "assistant", "content": text}]:
                lines[-1]["messages"] = parsed
        return lines

    def _vote(self, row: Row, texts: list[str], finished: list[bool]) -> list[Row]:
        """Each text's final answer, how many of the texts give that answer, and what stands in for a gold one."""
        functions, question = self.rewards.functions, prompt_text(row["prompt"])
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
        for sample, (ids, line) in enumerate(zip(completions, lines, strict=True)):
            text, separator = line["completion"], self.step_separator
            parts = text.split(separator) if line["right"] is not None else []
            ends = accumulate(len(part) + len(separator) for part in parts)
            steps = [(part, end) for part, end in zip(parts, ends, strict=True) if part.strip()]
            counts = np.searchsorted(token_ends(self.encoder.tokenizer, ids, text), [end for _, end in steps[:-1]]) + 1
            keys.append([(line["row"], tuple(ids[: min(count, len(ids) - 1)])) for count in counts])
            starts |= dict.fromkeys(keys[-1], sample)  # samples that begin alike share their continuations
            line["steps"] = [part for part, _ in steps]
        shares = dict(zip(starts, self._shares(prompts, starts), strict=True)) if starts else {}
        for line, own in zip(lines, keys, strict=True):
            line["step_values"] = [*map(shares.get, own), float(line["right"])] if line["steps"] else []
            if None in line["step_values"]:  # no continuation of some step was scored, so that step has no label
                line["steps"], line["step_values"] = [], []

    def _shares(self, prompts: Prompts, starts: dict[tuple[int, tuple[int, ...]], int]) -> list[float | None]:
        count, limit = self.step_continuations, self.policy.max_new_tokens
        asked = prompts.select([sample for sample in starts.values() for _ in range(count)])
        begun = [list(ids) for _, ids in starts for _ in range(count)]
        uniforms = torch.cat([self._uniforms([index, *ids], count) for index, ids in starts])
        contexts = [prompt + ids for prompt, ids in zip(asked.ids, begun, strict=True)]
        room = [limit - len(ids) for ids in begun]
        rests = self.sampler.sample(
            replace(asked, ids=contexts, uniforms=uniforms[:, -max(room) :], max_new_tokens=room)
        )
        whole = [ids + rest for ids, rest in zip(begun, rests.ids(), strict=True)]
        lines = self._scored(asked, Episodes.from_ids(asked, whole, rests.finished.tolist(), self.policy.device))
        verdicts = (
            [x["right"] for x in lines[i : i + count] if x["right"] is not None] for i in range(0, len(lines), count)
        )
        return [fmean(known) if known else None for known in verdicts]


def _takes_gold(function: RewardFunction) -> bool:
    if isinstance(function, Router):
        return any(map(_takes_gold, function._all()))
    return isinstance(function, VerlReward) or "ground_truth" in inspect.signature(function).parameters


class SampleFiles:
    """`settings` must be the same in a run that resumes this one. `done` counts the prompts that are whole."""

    def __init__(self, folder: Path, settings: dict[str, Any], resume: bool) -> None:
        self.folder, self.lines_a_prompt = folder, {"samples": settings["num_generations"], "greedy": 1}
        if (folder / _SETTINGS).exists() and resume:
            saved = json.loads((folder / _SETTINGS).read_text())
            check_version(saved.pop("format_version"), _FORMAT, folder / _SETTINGS)
            saved_fingerprints = saved.pop(_FINGERPRINTS, {})
            check_unchanged(saved, settings, folder)
            _check_same_scorers(saved_fingerprints, settings[_FINGERPRINTS], folder)
        elif taken := [path for path in map(self._path, [*self.lines_a_prompt, *FILES]) if _has_bytes(path)]:
            raise FileExistsError(
                f"{taken[0]} is already there. Go on with --resume_from_checkpoint true, or choose another output_dir."
            )
        else:
            (folder / _SETTINGS).write_text(json.dumps({"format_version": _FORMAT, **settings}, indent=1))
        self.done = min(sum(1 for _ in self._lines(name)) // each for name, each in self.lines_a_prompt.items())
        for name, each in self.lines_a_prompt.items():  # a run that was killed may have left part of a prompt
            os.truncate(self._path(name), sum(map(len, islice(self._lines(name), self.done * each))))

    def add(self, samples: Sequence[Row], greedy: Sequence[Row]) -> None:
        for name, lines in (("samples", samples), ("greedy", greedy)):
            with self._path(name).open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.writelines(map(_as_line, lines))
        self.done += len(greedy)

    def write_training_data(self, dataset: Rows, encoder: PromptEncoder) -> dict[str, Any]:
        """Returns the figures, the rows of each file, and counts of the prompts that gave none."""
        figures, written, left_out = Metrics(), Counter[str](), Counter[str]()
        samples = map(json.loads, self._lines("samples"))
        with ExitStack() as stack:
            files: dict[str, Any] = {}
            for row, greedy in zip(dataset, map(json.loads, self._lines("greedy")), strict=True):
                figures.add(own := list(islice(samples, self.lines_a_prompt["samples"])), greedy)
                for name, made in rows_of(row, own, left_out, encoder):
                    if name not in files:
                        opened = self._path(name).open("w", encoding="utf-8", errors="backslashreplace")
                        files[name] = stack.enter_context(opened)
                    files[name].write(_as_line(made))
                    written[f"{name}.jsonl"] += 1
        return {"metrics": figures.means(), "rows": dict(written), "prompts_left_out": dict(left_out)}

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"

    def _lines(self, name: str) -> Iterator[bytes]:
        self._path(name).touch()
        with self._path(name).open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def _check_same_scorers(saved: dict[str, str], current: dict[str, str], folder: Path) -> None:
    if changed := [name for name, digest in saved.items() if current.get(name) != digest]:
        raise ValueError(
            f"Cannot resume {folder}: the code, settings or weights of {' and of '.join(changed)}, have changed, so "
            "the files would mix two kinds of score. Put that back, or choose another output_dir. If the scores are "
            f'the same as before, delete "{_FINGERPRINTS}" from {folder / _SETTINGS}.'
        )


def _has_bytes(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _as_line(row: Row) -> str:
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


def rows_of(
    row: Row, samples: Sequence[Row], counts: Counter[str], encoder: PromptEncoder
) -> Iterator[tuple[str, Row]]:
    """Each with the name of its file. A completion that was cut off is never one to imitate."""
    prompt = samples[0]["prompt"] if "turn_rewards" in samples[0] else row["prompt"]  # with the environment's task
    scored = [sample for sample in samples if sample["reward"] is not None]
    # A total counts a function's None as 0, so only the samples with the fewest of those can be compared.
    missing = [list(sample.get("rewards", {}).values()).count(None) for sample in scored]
    scored = [sample for sample, count in zip(scored, missing, strict=True) if count == min(missing)]
    if not scored:
        counts["with no score, or no majority to stand in for a gold answer"] += 1
        return
    options = {"tools": row.get("tools"), "chat_template_kwargs": encoder.options_of(row)}
    shared = {name: value for name, value in options.items() if value} | {"prompt": prompt}
    good = [sample for sample in scored if sample["finished"] and sample["right"] is not False]
    best, worst = max(good, key=_reward, default=None), min(scored, key=_reward)
    if best is None:
        counts["with no right and finished sample, so in neither best nor pairs"] += 1
    else:
        yield "best", _with_answers(shared, {"completion": best}, encoder)
        if _reward(best) > _reward(worst):
            yield "pairs", _with_answers(shared, {"chosen": best, "rejected": worst}, encoder)
        else:
            counts["with no sample worse than the best, so not in pairs"] += 1
    if verdicts := [sample["right"] for sample in samples if sample["right"] is not None]:
        voted = samples[0]["stand_in"] | {"by_majority": True} if "stand_in" in samples[0] else {}
        yield "prompts", row | voted | {"pass_rate": fmean(verdicts)}
    for sample in {sample["completion"]: sample for sample in samples if sample.get("steps")}.values():
        labels = [value > 0 for value in sample["step_values"]]
        own = {"completions": sample["steps"], "labels": labels, "split_group": str(sample["row"])}
        yield "steps", shared | own


def _reward(sample: Row) -> float:
    return sample["reward"]


def _with_answers(row: Row, samples: dict[str, Row], encoder: PromptEncoder) -> Row:
    """`row` with each sample as text, and in `sampled` as the ids that were sampled."""
    prompt, (prompt_ids,) = row["prompt"], encoder.fitted({0: row})
    answers: dict[str, Any] = {name: sample["completion"] for name, sample in samples.items()}
    if not isinstance(prompt, str):
        # The turn may have been begun: by the prompt's last message, or by a template that opens the reasoning.
        is_begun = prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")
        opened = re.search(r"<think>\s*\Z", encoder.tokenizer.decode(prompt_ids[-16:]))
        start, prompt = (prompt[-1]["content"], prompt[:-1]) if is_begun else (opened[0] if opened else "", prompt)
        answers = {name: samples[name].get("messages") or [turn("assistant", start + x)] for name, x in answers.items()}
    whole = {name: joined(prompt, as_content(answer, name)) for name, answer in answers.items()}
    if isinstance(prompt, str) and len(samples) == 2:  # whole texts stay raw, where flat pairs would become a chat
        answers = whole
    ids = [sample.get("completion_ids") for sample in samples.values()]  # an earlier release wrote none
    sampled = {"format_version": SAMPLED_FORMAT, "seal": encoder.encoder.seal(list(whole.values()), row)}
    sampled |= {"prompt_ids": prompt_ids, "completion_ids": ids}
    return row | {"prompt": prompt} | answers | ({"sampled": sampled} if all(ids) else {})


class Metrics:
    """Means over prompts. One that was judged by its own majority enters no accuracy."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)

    def add(self, samples: Sequence[Row], greedy: Row) -> None:
        self.values["finished"] += [sample["finished"] for sample in samples]
        self.values["reward"] += [sample["reward"] for sample in samples if sample["reward"] is not None]
        if "stand_in" in samples[0] or all(sample["right"] is None for sample in samples):
            return
        sizes = sorted({len(samples), *(2**power for power in range(len(samples).bit_length()))})
        samples = [sample for sample in samples if sample["right"] is not None]  # an unscored sample is not a wrong one
        count, right = len(samples), sum(sample["right"] for sample in samples)
        if greedy["right"] is not None:
            self.values["greedy_accuracy"].append(greedy["right"])
        for k in (size for size in sizes if size <= count):
            self.values[f"pass@{k}"].append(1 - comb(count - right, k) / comb(count, k))  # Chen et al. 2021
        most = max(sample["votes"] for sample in samples)  # a tie is drawn by lot
        self.values["majority_accuracy"].append(fmean(bool(x["right"]) for x in samples if x["votes"] == most))

    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.values.items() if values}
