"""A short supervised run before the main one, kept in its `output_dir`."""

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
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, TrainingArguments, get_linear_schedule_with_warmup, set_seed
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..collators.sft import SFTCollator
from ..data.encoding import IGNORE
from ..models.adapters import merge_adapter
from ..models.loading import load_model, unsharded_loading
from ..models.policy import Policy
from ..models.stop_tokens import add_stop_tokens
from ..records import Model, Rows, check_version
from ..rollout import Episodes
from ..runtime.checkpoints import locked, saving_into, starting_point
from ..runtime.processes import failing_together
from ..runtime.resuming import check_unchanged
from .arguments import RecipeArguments

_FOLDER, _RECORD, _FORMAT, _BATCH_SIZE = "warm_up", "warm_up.json", 1, 8


def warm_up(
    script: RecipeArguments,
    config: TrainingArguments,
    rows: Sequence[Mapping[str, Any]],
    *,
    epochs: int = 1,
    learning_rate: float = 2e-4,
) -> RecipeArguments:
    """Fine-tune the model on `rows` of `SFTCollator`'s, and give a `script` that loads the result.

    All weights but the embeddings are trained, in one process, so this is for a small model and a few minutes. The
    result is saved in `output_dir`/warm_up, where a resumed run finds it.
    """
    folder = Path(config.output_dir, _FOLDER).absolute()
    digest = hashlib.sha256(json.dumps(list(rows), sort_keys=True, default=str).encode()).hexdigest()[:12]
    record = {"seed": config.seed, "rows": f"{len(rows)} with hash {digest}", "epochs": epochs}
    record |= {"model": script.model_name_or_path, "learning_rate": learning_rate}
    with failing_together():
        if config.should_save:
            with locked(folder.parent):
                if not _is_done(folder, record, starting_point(folder.parent, config.resume_from_checkpoint)):
                    _save(folder, record, *_trained(script, config, rows, epochs, learning_rate))
    set_seed(config.seed)  # so that what follows is the same whether or not this was done before
    warmed_up = copy.copy(script)
    warmed_up.model_name_or_path = str(folder)
    return warmed_up


def _is_done(folder: Path, record: dict[str, Any], checkpoint: Path | None) -> bool:
    """Raises if `checkpoint` comes from another warm-up."""
    earlier = folder if checkpoint is None else checkpoint.parent / _FOLDER
    if not (earlier / _RECORD).is_file():
        return False
    saved = json.loads((earlier / _RECORD).read_text())
    check_version(saved.pop("format_version"), _FORMAT, earlier)
    if checkpoint is not None:
        was, now = ({f"the warm-up's {name}": x for name, x in each.items()} for each in (saved, record))
        check_unchanged(was, now, checkpoint)
    if earlier.resolve() != folder.resolve():
        shutil.copytree(earlier, folder, dirs_exist_ok=True)
    return bool(saved == record)


def _trained(
    script: RecipeArguments, config: TrainingArguments, rows: Rows, epochs: int, learning_rate: float
) -> tuple[Any, Any]:
    """Not by a `Trainer`: it would use up this process's DeepSpeed or FSDP set-up, which the main run needs."""
    set_seed(config.seed)
    with unsharded_loading():
        model = _load_whole(script).to(config.device)
    tokenizer = script.load_tokenizer()
    add_stop_tokens(model, tokenizer)
    model.get_input_embeddings().requires_grad_(False)
    collator = SFTCollator(tokenizer, padding_side="right")
    prepared = collator.prepare(Dataset.from_list(list(rows)))
    order = LengthGroupedSampler(_BATCH_SIZE, prepared)
    batches = DataLoader(prepared, _BATCH_SIZE, sampler=order, collate_fn=collator)
    steps, optimizer = epochs * len(batches), torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 16, steps)
    policy = Policy(model, temperature=1.0, max_new_tokens=1)
    with tqdm(desc="Warm-up", total=steps, disable=config.disable_tqdm) as bar:
        for step, batch in enumerate(batch for _ in range(epochs) for batch in batches):
            episodes = _as_episodes(batch, config.device)
            if step == 0:
                policy.check(episodes)
            loss = policy.loss(policy.forward(episodes), episodes, torch.neg, by_token=True)[0] / len(episodes.targets)
            loss.backward()
            if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise FloatingPointError("The warm-up diverged: a gradient is NaN or infinite.")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
            bar.update()
    return model, tokenizer


def _load_whole(script: RecipeArguments) -> Model:
    """The script's model in float32, with no adapter: a saved one is merged, and a new one is left to the main run."""
    model = load_model(script.model_name_or_path, **script._hub_settings())
    return merge_adapter(model) if is_peft_model(model) else model


def _as_episodes(batch: Mapping[str, torch.Tensor], device: torch.device) -> Episodes:
    """So that the policy's speed-ups serve here too. All but the first column counts as completion."""
    ids, mask, trained = (
        x.to(device) for x in (batch["input_ids"], batch["attention_mask"], batch["labels"] != IGNORE)
    )
    unused = torch.zeros_like(ids[:, 1:], dtype=torch.float32)
    return Episodes(ids, mask, unused[:, 0], unused[:, 0], trained[:, 1:], unused, unused, unused)


def _save(folder: Path, record: dict[str, Any], model: Model, tokenizer: PreTrainedTokenizerBase) -> None:
    """The record comes last, so a save that was killed does not count."""
    shutil.rmtree(folder, ignore_errors=True)
    with saving_into(folder):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (draft := folder / f"{_RECORD}.draft").write_text(json.dumps({"format_version": _FORMAT, **record}, indent=1))
        draft.replace(folder / _RECORD)
