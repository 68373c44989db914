"""The `sample` command: several scored completions for each prompt, made into training data. See docs/sampling.md."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import Accelerator
from datasets import Dataset
from tqdm.auto import tqdm

from ..rewards.protocol import RewardFunction, name_of
from ..rl import setup
from ..rl.config import PPOConfig
from ..rl.prompts import PromptEncoder
from ..rl.sampling import build_sampler
from ..runtime.checkpoints import locked
from ..runtime.devices import fit_precision
from ..runtime.resuming import description_of_model
from .arguments import RecipeArguments
from .fingerprints import fingerprint
from .sample_files import SampleFiles
from .sample_scoring import ScoredSampler

_FIXED_ON_RESUME = (
    *("seed", "num_generations", "max_completion_length", "stop_strings"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "generation_kwargs"),
    *("reward_weights", "missing_eos_penalty"),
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
    text_environment: Callable[[], Any] | None = None,
) -> dict[str, Any]:
    """Sample and score `num_generations` completions for each row, and write them and training data into `output_dir`.

    Args:
        script: Its flags name the model.
        config: Its sampling settings apply. `num_rollouts` completions are sampled and written at a time.
        rows: Prompts.
        rewards: Reward functions, or reward models or their names.
        pass_score: A completion is right if the first reward gives it this or more. With None, none is right or wrong.
        step_continuations: Label each step of a completion by this many continuations from that step.
        step_separator: The text between two steps.
        text_environment: Makes an environment that answers and scores each turn.

    Returns:
        The `metrics`, the number of `rows` in each file of training data, and counts of the `prompts_left_out` of them.
    """
    if config.world_size > 1:
        raise ValueError("Sampling runs in one process. For several GPUs, use --use_vllm with a server.")
    if step_continuations < 0 or (step_continuations and (pass_score is None or not step_separator)):
        raise ValueError("To label steps, give 1 or more step_continuations, a step_separator and a pass_score.")
    if step_continuations and text_environment:
        raise ValueError("Steps are labelled by going on from them, which a text_environment does not allow.")
    environments = setup.build_environments(None, None, text_environment, config)
    functions = setup.load_reward_functions(
        rewards, None, config, [_with_ground_truth(rows)], environments, sampler_adds_columns=False
    )
    model, tokenizer = script.load_for(config)
    model.requires_grad_(False).eval()
    encoder = PromptEncoder(tokenizer, setup.prompt_limit([model], config), cast(Any, config.chat_template_kwargs))

    fixed = {
        "pass_score": pass_score,
        "step_continuations": step_continuations,
        "step_separator": step_separator,
        **{name: getattr(config, name) for name in _FIXED_ON_RESUME},
        "the model": description_of_model(model),
        "the rewards": [name_of(function) for function in functions],
        "the dataset": _describe_rows(rows, encoder),
        "the number of rows": len(rows),
    }
    if environments:
        fixed |= {"the environment": environments.description(), "max_turns": config.max_turns}
    fingerprints = _fingerprints(functions, text_environment)

    accelerator = Accelerator(cpu=bool(config.use_cpu), mixed_precision=config.mixed_precision)
    fit_precision(model, config)
    policy = setup.build_policy(setup.to_device(model, config), config, with_head=False, sharded=False)
    folder = Path(config.output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder), torch.no_grad():
        files = SampleFiles(folder, fixed, fingerprints, resume=str(config.resume_from_checkpoint).lower() == "true")
        sampler = build_sampler(policy, encoder, accelerator, config, environments)
        scored_sampler = ScoredSampler(
            sampler=sampler,
            policy=policy,
            rewards=setup.build_reward_manager(functions, tokenizer, environments, config),
            encoder=encoder,
            seed=config.seed,
            num_generations=config.num_generations,
            pass_score=pass_score,
            step_continuations=step_continuations,
            step_separator=step_separator,
        )
        sampler.sync_weights()
        prompts_at_a_time = config.num_rollouts // config.num_generations
        with tqdm(desc="Prompts", initial=files.prompts_done, total=len(rows), disable=config.disable_tqdm) as bar:
            for start in range(files.prompts_done, len(rows), prompts_at_a_time):
                indices = range(start, min(start + prompts_at_a_time, len(rows)))
                with accelerator.autocast():
                    files.add(*scored_sampler.generate(rows, indices))
                bar.update(len(indices))
        results = files.write_training_data(rows, encoder)
    if "reward" not in results["metrics"]:
        raise ValueError(
            f"No completion was scored: the rewards returned None for all of them. They are in {folder}/samples.jsonl."
        )
    return results


def _with_ground_truth(rows: Dataset) -> Dataset:
    """Rows to check the rewards against. Where none has a `ground_truth`, the majority's answer will stand in."""
    if "ground_truth" in rows[0] and any(truth not in (None, "") for truth in rows["ground_truth"]):
        return rows
    return rows.select([0]).map(lambda _: {"ground_truth": "0"})


def _describe_rows(rows: Dataset, encoder: PromptEncoder) -> str:
    """Their number, and a hash of their prompts' tokens and of all their columns."""
    digest = hashlib.sha256(encoder.check(rows, "dataset").encode())
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True, default=str).encode())
    return f"{len(rows)} rows with hash {digest.hexdigest()[:12]}"


def _fingerprints(functions: list[RewardFunction], text_environment: Callable[[], Any] | None) -> dict[str, str]:
    """A hash of each thing that gives scores, under the name by which an error calls it."""
    scorers = {f"reward {number}, {name_of(function)}": function for number, function in enumerate(functions, 1)}
    if text_environment:
        scorers["the environment"] = text_environment
    return {name: fingerprint(scorer) for name, scorer in scorers.items()}
