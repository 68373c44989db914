"""What a resumed run must keep as it was, and what it may change."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..models.layers import causal_lm
from ..models.load_info import load_info
from ..models.precision import HASHED_VALUES
from ..records import Rows
from .checkpoints import FORMAT, read_marker
from .processes import local_shard

_WAY_OUT = "start a new run with this checkpoint as its model"
_MOST_ROWS_HASHED = 10_000


def record_of_run(trainer: Trainer, fixed: dict[str, Any], checkpoint: Path | None) -> dict[str, Any]:
    """What this run's checkpoints say of it. Raises if it cannot go on from `checkpoint`."""
    args, model = trainer.args, trainer.model
    run = {
        "processes": args.world_size,
        "only_model": args.save_only_model,
        "began_in_format": FORMAT,
        "learning_rate": args.learning_rate,
        "fixed": fixed | {"optim": args.optim.value.removesuffix("_fused")},
        # The checkpoint replaces the trained weights, so either their name or their values will do to know them by.
        "origin": [getattr(getattr(model, "config", None), "name_or_path", ""), _hash(model, trained=True)],
    }
    if checkpoint is None:
        return run
    saved = read_marker(checkpoint)
    if saved["only_model"]:
        raise ValueError(f"Cannot resume {checkpoint}: with save_only_model it has no optimiser. You can {_WAY_OUT}.")
    was, now = ({"the number of processes": each["processes"], **each["fixed"]} for each in (saved, run))
    name = run["origin"][0]
    is_from_this_run = name and Path(name).resolve() in (checkpoint.resolve().parent, *_siblings(checkpoint))
    if saved["origin"] and set(saved["origin"]).isdisjoint(run["origin"]) and not is_from_this_run:
        was["the model"], now["the model"] = (" with hash ".join(each["origin"]) for each in (saved, run))
    check_unchanged(was, now, checkpoint)
    return run | {"began_in_format": saved["began_in_format"], "origin": saved["origin"] or run["origin"]}


def _siblings(checkpoint: Path) -> Iterable[Path]:
    return checkpoint.resolve().parent.glob("checkpoint-*")


def check_unchanged(was: Mapping[str, Any], now: Mapping[str, Any], checkpoint: Path) -> None:
    """Both hold settings by the names that a user knows them by."""
    if changed := [f"{name} was {old} and is {now.get(name)}" for name, old in was.items() if now.get(name) != old]:
        raise ValueError(f"Cannot resume {checkpoint}: {'; '.join(changed)}. Put that back, or {_WAY_OUT}.")


class NewSettings(TrainerCallback):
    """A checkpoint brings its optimiser's settings and its intervals with it. This puts the run's own `groups` back."""

    def __init__(self, trainer: Trainer, checkpoint: Path) -> None:
        self.trainer, self.checkpoint, self.groups = trainer, checkpoint, list[dict[str, Any]]()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)
        groups, scheduler = self.trainer.optimizer.param_groups, self.trainer.lr_scheduler
        for group, new in zip(groups, self.groups, strict=True):
            group.update({name: new[name] for name in ("betas", "eps", "weight_decay") if name in new})
        if isinstance(scheduler, LambdaLR):
            scheduler.base_lrs = [new["initial_lr"] for new in self.groups]
            for group, rate, schedule in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
                group.update(initial_lr=rate, lr=rate * schedule(scheduler.last_epoch))
            scheduler.get_last_lr()[:] = [group["lr"] for group in groups]
        elif (was := read_marker(self.checkpoint)["learning_rate"]) is not None:
            name = "learning_rate, which this scheduler has taken over,"
            check_unchanged({name: was}, {name: args.learning_rate}, self.checkpoint)


def fixed_on_resume(trainer: Trainer) -> dict[str, Any]:
    """For any trainer that reads `train_dataset` in the order that its seeds give."""
    args, reference = trainer.args, getattr(trainer, "ref_model", None)
    trained = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    return {
        "seed": args.seed,
        "data_seed": args.data_seed,
        "train_dataset": _description_of_rows(trainer.train_dataset),
        "what is trained": description_of_trained(trainer.model, trained),
        "the model": f"one whose frozen weights have hash {_hash(trainer.model, trained=False)}",
        "the hash of all of train_dataset": _hash_of_all(trainer.train_dataset),
        "the reference model": None if reference is None else description_of_model(reference),
    }


def description_of_trained(model: nn.Module, weights: Mapping[str, Tensor]) -> str:
    """Differs between two runs if one cannot take over the other's weights and optimiser state."""
    shapes = ";".join(f"{name}{list(getattr(weight, 'ds_shape', weight.shape))}" for name, weight in weights.items())
    text = f"{len(weights)} weights with hash {hashlib.sha256(shapes.encode()).hexdigest()[:8]}"
    if (config := getattr(model, "active_peft_config", None)) is None:
        return text
    scales = {name: getattr(config, name, None) for name in ("r", "lora_alpha", "use_rslora")}
    return f"an adapter ({', '.join(f'{name}={value}' for name, value in scales.items())}) of {text}"


def description_of_model(model: nn.Module) -> str:
    """Tells a value model or a reference from any other. Call it before training."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return f"a model with hash {_hash(model)}" + (f" ({description_of_trained(model, trained)})" if trained else "")


def _hash(model: nn.Module, trained: bool | None = None) -> str:
    """Of the start of each weight, or of those that are, or are not, `trained`. Precision makes no difference."""
    digest, has_adapter = hashlib.sha256(), model is not causal_lm(model)
    unrounded = {causal_lm(model).get_parameter(name): x for name, x in load_info(model).first_values.items()}
    for name, weight in model.named_parameters():
        # A new adapter or head is random, and a checkpoint replaces it.
        is_new = has_adapter and weight.requires_grad or ".original_module." in name
        if trained in (None, weight.requires_grad) and weight.is_floating_point() and not (is_new or weight.is_meta):
            start = unrounded.get(weight, local_shard(weight).detach().flatten()[:HASHED_VALUES])
            digest.update(start.to(torch.bfloat16).float().cpu().numpy().tobytes())
    return digest.hexdigest()[:8]


def _description_of_rows(rows: Rows) -> str | None:
    """A stream cannot be read twice, and a class of the user's may give other rows each time."""
    if not isinstance(rows, Dataset | list):
        return f"{len(rows)} rows" if isinstance(rows, Sized) else None
    indices = np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS_HASHED)).astype(int).tolist()
    stored = rows.with_format("arrow") if isinstance(rows, Dataset) else None
    chosen = (rows[index] if stored is None else stored[index].to_pylist()[0] for index in indices)
    return f"{len(rows)} rows with hash {hash_of_rows(chosen)}"


def _hash_of_all(rows: Rows) -> str | None:
    """Where there are more than `_description_of_rows` reads. That stays as it is, for the checkpoints that hold it."""
    if not isinstance(rows, Dataset | list) or len(rows) <= _MOST_ROWS_HASHED:
        return None
    batches = rows.with_format("arrow").iter(1024) if isinstance(rows, Dataset) else None
    return hash_of_rows(rows if batches is None else (row for batch in batches for row in batch.to_pylist()))


def hash_of_rows(rows: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        if isinstance(row, Mapping):  # DPO's reference log-probs round differently on each machine
            row = {name: row[name] for name in sorted(row) if row[name] is not None and not name.endswith("_logps")}
        text = json.dumps(row, skipkeys=True, default=lambda x: x.tolist() if hasattr(x, "tolist") else None)
        digest.update(text.encode())
    return digest.hexdigest()[:12]
