"""A short supervised run before the main one. Its result is kept in the main run's `output_dir`."""

import copy
import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, TrainingArguments, get_linear_schedule_with_warmup, set_seed
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..collators.sft import SFTCollator
from ..data.padding import IGNORE
from ..models.adapters import merge_adapter
from ..models.loading import load_model, unsharded_loading
from ..models.policy import Policy
from ..models.saved_adapters import WARM_UP_FOLDER
from ..models.stop_tokens import add_stop_tokens
from ..records import Model, check_version
from ..rollout import Episodes
from ..runtime.checkpoints import locked, read_marker, saving_into, starting_point
from ..runtime.processes import failing_together
from ..runtime.resuming import check_unchanged
from .arguments import RecipeArguments

_RECORD_FILE = "warm_up.json"
_FORMAT = 1
_BATCH_SIZE = 8


def warm_up(
    script: RecipeArguments,
    config: TrainingArguments,
    rows: Sequence[Mapping[str, Any]],
    *,
    epochs: int = 1,
    learning_rate: float = 2e-4,
) -> RecipeArguments:
    """Fine-tune the model, and save it in `output_dir`/warm_up. A resumed run starts from the one that it saved.

    All weights but the embeddings are trained, in one process, so this is for a small model and a few minutes.

    Args:
        script: Its flags name the model.
        config: The main run's. It gives the seed, the device and `output_dir`.
        rows: Any that `SFTCollator` takes.

    Returns:
        A copy of `script` that loads the result.

    Example:
        >>> model, tokenizer = warm_up(script, config, demonstrations).load_for(config)
    """
    folder = Path(config.output_dir, WARM_UP_FOLDER).absolute()
    digest = hashlib.sha256(json.dumps(list(rows), sort_keys=True, default=str).encode()).hexdigest()[:12]
    record = {
        "seed": config.seed,
        "rows": f"{len(rows)} with hash {digest}",
        "epochs": epochs,
        "model": script.model_name_or_path,
        "learning_rate": learning_rate,
    }
    with failing_together():
        if config.should_save:
            with locked(folder.parent):
                checkpoint = starting_point(folder.parent, config.resume_from_checkpoint)
                if checkpoint is None:
                    is_done = _read_record(folder) == record
                else:
                    is_done = _take_over_from(checkpoint, folder, record)
                if not is_done:
                    model, tokenizer = _fine_tune(script, config, rows, epochs, learning_rate)
                    _save(folder, record, model, tokenizer)
    set_seed(config.seed)  # What follows is then the same, whether or not the warm-up was done before.
    warmed_up = copy.copy(script)
    warmed_up.model_name_or_path = str(folder)
    return warmed_up


def began_with_warm_up(checkpoint: Path) -> bool:
    """Whether the run that saved `checkpoint` started from a warm-up, even if that folder was not kept with it."""
    origin = read_marker(checkpoint)["origin"]
    if origin and Path(origin[0]).name == WARM_UP_FOLDER:
        return True
    return _read_record(checkpoint.parent / WARM_UP_FOLDER) is not None


def _read_record(folder: Path) -> dict[str, Any] | None:
    """The settings of the warm-up in `folder`, or None if it holds no finished one."""
    if not (folder / _RECORD_FILE).is_file():
        return None
    record = json.loads((folder / _RECORD_FILE).read_text())
    check_version(record.pop("format_version"), _FORMAT, folder)
    return record


def _take_over_from(checkpoint: Path, folder: Path, record: dict[str, Any]) -> bool:
    """Put the resumed run's warm-up in `folder`. Returns False if it has none beside it, and raises if it differs."""
    saved_folder = checkpoint.parent / WARM_UP_FOLDER
    saved = _read_record(saved_folder)
    if saved is None:
        return False
    # The rows may differ, as a recipe may have come to make others. The saved model is where that run started.
    compared = [name for name in saved if name != "rows"]
    was = {f"the warm-up's {name}": saved[name] for name in compared}
    now = {f"the warm-up's {name}": record.get(name) for name in compared}
    check_unchanged(was, now, checkpoint)
    if saved_folder.resolve() != folder.resolve():
        shutil.copytree(saved_folder, folder, dirs_exist_ok=True)
    return True


def _fine_tune(
    script: RecipeArguments,
    config: TrainingArguments,
    rows: Sequence[Mapping[str, Any]],
    epochs: int,
    learning_rate: float,
) -> tuple[Model, PreTrainedTokenizerBase]:
    """By a plain loop: a `Trainer` would use up this process's DeepSpeed or FSDP set-up, which the main run needs."""
    set_seed(config.seed)
    with unsharded_loading():
        model = load_model(script.model_name_or_path, **script._hub_settings())
    if is_peft_model(model):  # A saved adapter. A new one is left to the main run.
        model = merge_adapter(model)
    model.to(config.device)
    model.get_input_embeddings().requires_grad_(False)
    tokenizer = script.load_tokenizer()
    add_stop_tokens(model, tokenizer)

    collator = SFTCollator(tokenizer, padding_side="right")
    prepared = collator.prepare(Dataset.from_list(list(rows)))
    order = LengthGroupedSampler(_BATCH_SIZE, prepared)
    batches = DataLoader(prepared, _BATCH_SIZE, sampler=order, collate_fn=collator)
    steps = epochs * len(batches)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 16, steps)

    # The RL policy's forward pass is used for its speed-ups. The loss is each target's negative log-probability.
    policy = Policy(model, temperature=1.0, max_new_tokens=1)
    with tqdm(desc="Warm-up", total=steps, disable=config.disable_tqdm) as bar:
        for step, batch in enumerate(batch for _ in range(epochs) for batch in batches):
            episodes = _as_episodes(batch, config.device)
            if step == 0:
                policy.check(episodes)
                policy.checks.check_gradient()
            with policy.mixers.diverted():
                total_loss, _ = policy.loss(policy.forward(episodes), episodes, torch.neg, by_token=True)
                loss = total_loss / len(episodes.targets)
                loss.backward()
            if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise FloatingPointError("The warm-up diverged: a gradient is NaN or infinite.")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
            bar.update()
    return model, tokenizer


def _as_episodes(batch: Mapping[str, Tensor], device: torch.device) -> Episodes:
    """An SFT batch as episodes whose prompt is the first token, and whose loss mask marks the targets."""
    input_ids = batch["input_ids"].to(device)
    unused = torch.zeros_like(input_ids[:, 1:], dtype=torch.float32)
    return Episodes(
        input_ids=input_ids,
        attention_mask=batch["attention_mask"].to(device),
        loss_mask=(batch["labels"][:, 1:] != IGNORE).to(device),
        group=unused[:, 0],
        finished=unused[:, 0],
        logprobs=unused,
        values=unused,
        entropy=unused,
    )


def _save(folder: Path, record: dict[str, Any], model: Model, tokenizer: PreTrainedTokenizerBase) -> None:
    """The record is written last, so a save that was killed does not count."""
    shutil.rmtree(folder, ignore_errors=True)
    with saving_into(folder):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        draft = folder / f"{_RECORD_FILE}.draft"
        draft.write_text(json.dumps({"format_version": _FORMAT, **record}, indent=1))
        draft.replace(folder / _RECORD_FILE)
