"""Dense credit against its own sum, on turning real restaurant descriptions into JSON.

Both sides get `JsonFields`, the same prompts in the same order, and differ in the reach alone. `extraction:four,span,2`
picks a case, a side and a seed, and `extraction:one,span,5e-5` gives the learning rate, which is otherwise tuned.
Each run is kept in `runs/extraction/` and is not made again, so several processes can share the work. The table and the
plot are of the runs that are there.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from hf_rlhf_ext import GRPOConfig, GRPOTrainer, SFTCollator
from hf_rlhf_ext.models.freezing import train_top_layers
from hf_rlhf_ext.rewards import JsonFields

from .curves import Curve, first_reaching, mean_with_interval, plot_curves
from .greedy import Greedy
from .harness import shared_settings
from .models import SMOLLM2, model_of, tokenizer_of
from .restaurants import restaurant_rows


@dataclass(frozen=True)
class Case:
    title: str
    per_answer: int
    seeds: int
    episodes: int
    tokens: int
    held_out_rows: int
    goal: float
    """The fraction of held-out fields that must be right."""
    tuning_episodes: int
    steps_a_rollout: int = 1
    warm_up_rows: int = 0
    """Supervised examples before any side begins. The untrained model never writes a valid list of four."""


CASES = {
    "one": Case(
        "One restaurant: 7 values",
        per_answer=1,
        seeds=5,
        episodes=256,
        tokens=96,
        held_out_rows=32,
        goal=0.5,
        tuning_episodes=256,
    ),
    "four": Case(
        "A list of four: 28 values",
        per_answer=4,
        seeds=3,
        episodes=128,
        tokens=240,
        held_out_rows=8,
        goal=0.6,
        tuning_episodes=64,
        steps_a_rollout=2,
        warm_up_rows=6,
    ),
}
SIDES = {"span": "dense credit", "total": "its sum", "sft": "SFT on the same rows"}
RATES = (5e-5, 1e-4)
TUNING_SEED = 100
GROUP = 8
PROMPTS_A_STEP = 2
BLOCKS = 12
LOOKS = 4
FOLDER = Path("runs", "extraction")


def main(laps: int, only: list[str]) -> None:
    given_rates = [float(word) for word in only if word not in CASES | SIDES and not word.isdigit()]
    for name in [word for word in only if word in CASES] or CASES:
        seeds = [int(word) for word in only if word.isdigit()] or range(CASES[name].seeds)
        for seed in seeds:
            for side in [word for word in only if word in SIDES] or SIDES:
                rate = given_rates[0] if given_rates else tuned_rate(name, side)
                run(name, side, rate, seed)
    report()


def tuned_rate(name: str, side: str) -> float:
    """The rate with the best mean held-out score over a run on a seed that is used for nothing else."""
    if side == "sft":  # it is there for scale, and is not tuned
        return RATES[-1]
    return max(RATES, key=lambda rate: _mean_score(run(name, side, rate, TUNING_SEED)))


def run(name: str, side: str, rate: float, seed: int) -> Curve:
    """The fraction of held-out fields that are right, by episodes. For SFT, a row counts as a group of episodes."""
    path = FOLDER / name / f"{side}-{rate:g}-{seed}.json"
    if not path.exists():
        case = CASES[name]
        model = _starting_model(case)
        looks = HeldOutLooks(model, case, seed, start=FOLDER / name / f"start-{seed}.json")
        episodes = case.tuning_episodes if seed == TUNING_SEED else case.episodes
        rows = restaurant_rows(episodes // GROUP, per_answer=case.per_answer, held_out=False, seed=seed)
        settings = {"learning_rate": rate, "seed": seed, "max_steps": len(rows) // PROMPTS_A_STEP}
        if side == "sft":
            trainer = _sft_trainer(model, rows, per_device_train_batch_size=PROMPTS_A_STEP, **settings)
        else:
            trainer = _grpo_trainer(model, rows, case, reward_reach=[side], **settings)
        trainer.add_callback(looks)
        trainer.train()
        path.write_text(json.dumps(looks.history, indent=1))
        print(f"  {name}, {path.stem}:", *(f"{look['fields_right']:.2f}" for look in looks.history), flush=True)
    return _read_curve(path)


class HeldOutLooks(TrainerCallback):
    """Answers prompts about restaurants that are never trained on, greedily. Each seed has other prompts."""

    def __init__(self, model: Any, case: Case, seed: int, start: Path) -> None:
        self.case = case
        self.rows = restaurant_rows(case.held_out_rows, per_answer=case.per_answer, held_out=True, seed=seed)
        self.answer = Greedy(model, tokenizer_of(SMOLLM2), case.tokens)
        self.started = time.process_time()
        if not start.exists():  # all sides start from one model
            start.parent.mkdir(parents=True, exist_ok=True)
            start.write_text(json.dumps(self.look(0)))
        self.history = [json.loads(start.read_text())]

    def on_step_end(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
        episodes = state.global_step * PROMPTS_A_STEP * GROUP
        if episodes % (self.case.episodes // LOOKS) == 0:
            self.history.append(self.look(episodes))

    def look(self, episodes: int) -> dict[str, Any]:
        texts, finished = self.answer([row["prompt"] for row in self.rows])
        found: dict[str, Any] = {"episodes": episodes, "cpu_seconds": round(time.process_time() - self.started)}
        truths = [row["ground_truth"] for row in self.rows]
        JsonFields()(completion_texts=texts, finished=finished, ground_truth=truths, log_metric=found.__setitem__)
        return found | {"samples": texts[:3]}


def _starting_model(case: Case) -> Any:
    model = model_of(SMOLLM2)
    train_top_layers(model, BLOCKS)
    if case.warm_up_rows:
        rows = restaurant_rows(case.warm_up_rows, per_answer=case.per_answer, held_out=False, seed=998)
        settings = {"learning_rate": 2e-4, "warmup_steps": 0, "max_steps": len(rows), "per_device_train_batch_size": 1}
        _sft_trainer(model, rows, **settings).train()
    return model


def _settings() -> dict[str, Any]:
    schedule = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2}
    return shared_settings() | schedule | {"log_level": "error", "output_dir": f"{FOLDER}/unfinished/{time.time_ns()}"}


def _grpo_trainer(model: Any, rows: list[dict[str, Any]], case: Case, **settings: Any) -> Trainer:
    sizes = {"num_generations": GROUP, "per_device_train_batch_size": GROUP * PROMPTS_A_STEP}
    sizes |= {"max_completion_length": case.tokens, "num_layers_unfrozen": BLOCKS}
    sizes["steps_per_generation"] = case.steps_a_rollout
    args = GRPOConfig(**_settings() | sizes | settings)
    trainer = GRPOTrainer(model, JsonFields(), args, rows, processing_class=tokenizer_of(SMOLLM2))
    trainer.remove_callback(PrinterCallback)
    return trainer


def _sft_trainer(model: Any, rows: list[dict[str, Any]], **settings: Any) -> Trainer:
    chats = []
    for row in rows:
        answer = json.dumps(row["ground_truth"], ensure_ascii=False)
        chats.append({"messages": [*row["prompt"], {"role": "assistant", "content": answer}]})
    collator = SFTCollator(tokenizer_of(SMOLLM2))
    args = TrainingArguments(**_settings() | settings)
    trainer = Trainer(model, args, train_dataset=collator.prepare(chats), data_collator=collator)
    trainer.remove_callback(PrinterCallback)
    return trainer


def report() -> None:
    panels = {}
    for name, case in CASES.items():
        print(f"\n{case.title}. Held-out fields right, with 95% intervals over seeds; episodes to {case.goal}")
        runs = {side: _finished_runs(name, side) for side in SIDES}
        for side, curves in runs.items():
            if curves:
                looks = zip(*curves.values(), strict=True)
                cells = [f"{look[0][0]}: {mean_with_interval([score for _, score in look])}" for look in looks]
                reached = [first_reaching(curve, case.goal) or "never" for curve in curves.values()]
                print(f"  {SIDES[side]:22}{'  '.join(cells)}  {reached}")
        if paired := runs["span"].keys() & runs["total"].keys():
            leads = [_mean_score(runs["span"][seed]) - _mean_score(runs["total"][seed]) for seed in paired]
            print(f"  dense credit's lead, averaged over a run: {mean_with_interval(leads)}")
            panels[case.title] = {SIDES[side]: list(curves.values()) for side, curves in runs.items() if curves}
    if panels:
        plot_curves(panels, "Held-out fields that are right", FOLDER / "extraction.svg")


def _finished_runs(name: str, side: str) -> dict[int, Curve]:
    """By seed, leaving out the runs for tuning."""
    paths = {int(path.stem.rpartition("-")[2]): path for path in sorted((FOLDER / name).glob(f"{side}-*.json"))}
    return {seed: _read_curve(path) for seed, path in paths.items() if seed != TUNING_SEED}


def _read_curve(path: Path) -> Curve:
    return [(look["episodes"], look["fields_right"]) for look in json.loads(path.read_text())]


def _mean_score(curve: Curve) -> float:
    """Over the looks after the start."""
    return fmean(score for _, score in curve[1:])
