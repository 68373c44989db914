"""Wiring for the `sample` recipe."""

import hashlib
import json
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import Accelerator
from datasets import Dataset
from tqdm.auto import tqdm

from ..rewards.protocol import name_of
from ..rollouts.prompts import PromptEncoder
from ..runtime.checkpoints import locked
from ..runtime.resuming import description_of_model
from ..samples.drawing import Drawer
from ..samples.files import SampleFiles
from ..trainers import ppo_models, ppo_setup
from ..trainers.ppo_config import PPOConfig
from .arguments import RecipeArguments

_FIXED = (
    "seed",
    "num_generations",
    "temperature",
    "top_k",
    "top_p",
    "max_completion_length",
    "stop_strings",
    "reward_weights",
    "missing_eos_penalty",
)


def write_samples(
    script: RecipeArguments,
    config: PPOConfig,
    rows: Dataset,
    rewards: list[Any],
    *,
    pass_score: float | None = 1.0,
    step_continuations: int = 0,
    step_separator: str = "\n\n",
) -> dict[str, Any]:
    """Sample and score `num_generations` completions for each row, into `output_dir`. See docs/sampling.md.

    Returns the `metrics`, the `rows` of each file of training data, and counts of the `prompts_left_out` of them.
    """
    if config.world_size > 1:
        raise ValueError("Sampling runs in one process. For several GPUs, use --use_vllm with a server.")
    if step_continuations < 0 or step_continuations and (pass_score is None or not step_separator):
        raise ValueError("To label steps, give 1 or more step_continuations, a step_separator and a pass_score.")
    has_gold = any(truth not in (None, "") for truth in rows["ground_truth"]) if "ground_truth" in rows[0] else False
    # The majority's answer will stand in, so the rewards are checked against rows that have one.
    checked = rows if has_gold else rows.select([0]).map(lambda _: {"ground_truth": "0"})
    functions = ppo_setup.reward_functions(rewards, None, config, [checked], None, False)
    model, tokenizer = script.load_model().requires_grad_(False).eval(), script.load_tokenizer()
    encoder = PromptEncoder(tokenizer, ppo_models.prompt_limit([model], config), cast(Any, config.chat_template_kwargs))
    digest = hashlib.sha256(encoder.check(rows, "dataset").encode())
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True, default=str).encode())

    own = {"pass_score": pass_score, "step_continuations": step_continuations, "step_separator": step_separator}
    fixed = own | {name: getattr(config, name) for name in _FIXED}
    fixed |= {"the model": description_of_model(model), "the rewards": list(map(name_of, functions))}
    fixed["the dataset"] = f"{len(rows)} rows with hash {digest.hexdigest()[:12]}"
    accelerator = Accelerator(cpu=bool(config.use_cpu), mixed_precision=config.mixed_precision)
    policy = ppo_setup.policy_of(ppo_models.placed(model, config), config, with_head=False, sharded=False)
    (folder := Path(config.output_dir)).mkdir(parents=True, exist_ok=True)
    with locked(folder), torch.no_grad():
        files = SampleFiles(folder, fixed, str(config.resume_from_checkpoint).lower() == "true")
        sampler = ppo_setup.sampler_of(policy, tokenizer, accelerator, config)
        scoring = ppo_setup.rewards_of(functions, tokenizer, None, config)
        drawer = Drawer(sampler, policy, scoring, encoder, config.seed, config.num_generations, **cast(Any, own))
        sampler.sync_weights()
        size = config.num_rollouts // config.num_generations
        with tqdm(desc="Prompts", initial=files.done, total=len(rows), disable=config.disable_tqdm) as bar:
            while places := range(files.done, min(files.done + size, len(rows))):
                with accelerator.autocast():
                    files.add(*drawer.draw(rows, places))
                bar.update(len(places))
        return files.write_training_data(rows)
