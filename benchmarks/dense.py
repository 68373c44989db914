"""What dense rewards are worth: episodes to an arc rate of 0.6, against the same scores summed on the last token."""

import tempfile
from statistics import fmean
from typing import Any

from transformers import PrinterCallback, TrainerCallback

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.rewards import SentimentArc
from recipes import ppo_imdb

_TARGET, _WINDOW = 0.6, 256


class _UntilTheTarget(TrainerCallback):
    """Judges by the last `_WINDOW` training episodes."""

    rate = 0.0

    def on_log(self, args: Any, state: Any, control: Any, **_kwargs: Any) -> None:
        recent = [
            entry for entry in state.log_history if entry["episodes"] > state.log_history[-1]["episodes"] - _WINDOW
        ]
        self.rate = fmean(entry["arc_rate"] for entry in recent if "arc_rate" in entry)
        control.should_training_stop |= self.rate >= _TARGET


def main(laps: int, only: list[str]) -> None:
    """`laps` is the number of seeds."""
    print(f"\nEpisodes to an arc rate of {_TARGET}, with the recipe's defaults and built-in prompts")
    script, arc = ppo_imdb.Arguments(dataset=[str(ppo_imdb.BUILT_IN_OPENINGS)]), SentimentArc()
    rewards = {"dense": arc, "summed": arc.scalar()}
    for seed in range(laps):
        for name in only or rewards:
            with tempfile.TemporaryDirectory() as folder:
                own = {"seed": seed, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 2}
                config, stop = PPOConfig(folder, **ppo_imdb.DEFAULTS | own), _UntilTheTarget()
                prompts = ppo_imdb.load_prompts(script, seed)[0]
                trainer = PPOTrainer(script.model_name_or_path, rewards[name], config, prompts, callbacks=[stop])
                trainer.remove_callback(PrinterCallback)
                trainer.train()
            episodes = trainer.state.log_history[-1]["episodes"]
            print(f"  seed {seed}, {name:7} arc rate {stop.rate:.2f} after {episodes:,} episodes", flush=True)
