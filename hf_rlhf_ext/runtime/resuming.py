"""What a resumed run must keep as it was, and what it may change.

A checkpoint's marker holds the settings that are fixed, under the names by which a user knows them. Models and datasets
are described there by short hashes. These texts are compared with saved ones, so their wording must not change.
"""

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
_MOST_ROWS_SAMPLED = 10_000


def describe_run(trainer: Trainer, fixed: dict[str, Any]) -> dict[str, Any]:
    """What the markers of a new run's checkpoints say of it. `fixed` is what a run that resumes it may not change."""
    args = trainer.args
    model_name = getattr(getattr(trainer.model, "config", None), "name_or_path", "")
    return {
        "processes": args.world_size,
        "only_model": args.save_only_model,
        "began_in_format": FORMAT,
        "learning_rate": args.learning_rate,
        "fixed": fixed | {"optim": args.optim.value.removesuffix("_fused")},
        # The checkpoint replaces the trained weights, so either their name or their values will do to know them by.
        "origin": [model_name, _hash_weights(trainer.model, trained=True)],
    }


def check_can_resume(run: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Raise unless `run`, from `describe_run`, can go on from `checkpoint`. Returns it with the saved run's origin."""
    saved = read_marker(checkpoint)
    if saved["only_model"]:
        raise ValueError(f"Cannot resume {checkpoint}: with save_only_model it has no optimiser. You can {_WAY_OUT}.")
    was = {"the number of processes": saved["processes"], **saved["fixed"]}
    now = {"the number of processes": run["processes"], **run["fixed"]}
    has_other_origin = saved["origin"] and set(saved["origin"]).isdisjoint(run["origin"])
    if has_other_origin and not _is_folder_of_run(run["origin"][0], checkpoint):
        was["the model"] = " with hash ".join(saved["origin"])
        now["the model"] = " with hash ".join(run["origin"])
    check_unchanged(was, now, checkpoint)
    # Where the run started, and how its rows were split, stay true of it however often it is resumed.
    return run | {key: saved[key] for key in ("origin", "split") if saved.get(key)}


def _is_folder_of_run(model_name: str, checkpoint: Path) -> bool:
    """Whether the model was loaded from the run that is resumed: from its `output_dir` or any of its checkpoints."""
    output_dir = checkpoint.resolve().parent
    return bool(model_name) and Path(model_name).resolve() in (output_dir, *output_dir.glob("checkpoint-*"))


def check_unchanged(was: Mapping[str, Any], now: Mapping[str, Any], checkpoint: Path) -> None:
    """Raise a ValueError that names each setting in `was` that has another value in `now`."""
    if changed := [f"{name} was {old} and is {now.get(name)}" for name, old in was.items() if now.get(name) != old]:
        raise ValueError(f"Cannot resume {checkpoint}: {'; '.join(changed)}. Put that back, or {_WAY_OUT}.")


class KeepNewSettings(TrainerCallback):
    """Lets a resumed run change its learning rate, Adam's settings, and how often it logs, evaluates and saves.

    `Trainer` would replace all of those with the checkpoint's.
    """

    def __init__(self, trainer: Trainer, checkpoint: Path) -> None:
        self.trainer = trainer
        self.checkpoint = checkpoint
        self._new_groups: list[dict[str, Any]] = []

    def remember_optimizer(self) -> None:
        """Call this once the optimiser and scheduler are made, and before the checkpoint is loaded into them."""
        self._new_groups = [dict(group) for group in self.trainer.optimizer.param_groups]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)
        groups = self.trainer.optimizer.param_groups
        for group, new in zip(groups, self._new_groups, strict=True):
            group.update({name: new[name] for name in ("betas", "eps", "weight_decay") if name in new})

        scheduler = self.trainer.lr_scheduler
        if isinstance(scheduler, LambdaLR):
            # The rate is a function of the step times a base rate, so the new base rate can take over at once.
            scheduler.base_lrs = [new["initial_lr"] for new in self._new_groups]
            for group, base_rate, schedule in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
                group.update(initial_lr=base_rate, lr=base_rate * schedule(scheduler.last_epoch))
            scheduler.get_last_lr()[:] = [group["lr"] for group in groups]
        elif (saved_rate := read_marker(self.checkpoint)["learning_rate"]) is not None:
            name = "learning_rate, which this scheduler has taken over,"
            check_unchanged({name: saved_rate}, {name: args.learning_rate}, self.checkpoint)


def fixed_on_resume(trainer: Trainer) -> dict[str, Any]:
    """What may not change on resuming, for any trainer that reads `train_dataset` in the order that its seeds give."""
    reference = getattr(trainer, "ref_model", None)
    described = None if reference is None else description_of_model(reference)
    return fixed_rows_and_model(trainer) | {"the reference model": described}


def fixed_rows_and_model(trainer: Trainer) -> dict[str, Any]:
    return {
        "seed": trainer.args.seed,
        "data_seed": trainer.args.data_seed,
        "train_dataset": _describe_rows(trainer.train_dataset),
        "what is trained": description_of_trained(trainer.model, _trained_weights(trainer.model)),
        "the model": f"one whose frozen weights have hash {_hash_weights(trainer.model, trained=False)}",
        "the hash of all of train_dataset": _hash_large_dataset(trainer.train_dataset),
    }


# Models


def description_of_trained(model: nn.Module, weights: Mapping[str, Tensor]) -> str:
    """Describe the trained `weights`. Two runs differ in this if one cannot take over the other's optimiser state."""
    # ZeRO-3 empties a weight, and keeps its real shape in `ds_shape`.
    shapes = ";".join(f"{name}{list(getattr(weight, 'ds_shape', weight.shape))}" for name, weight in weights.items())
    text = f"{len(weights)} weights with hash {hashlib.sha256(shapes.encode()).hexdigest()[:8]}"
    adapter = getattr(model, "active_peft_config", None)
    if adapter is None:
        return text
    scaling = ", ".join(f"{name}={getattr(adapter, name, None)}" for name in ("r", "lora_alpha", "use_rslora"))
    return f"an adapter ({scaling}) of {text}"


def description_of_model(model: nn.Module) -> str:
    """Describe a critic, a reference or a reward model so as to tell it from any other. Call it before training."""
    text = f"a model with hash {_hash_weights(model)}"
    if trained := _trained_weights(model):
        text += f" ({description_of_trained(model, trained)})"
    return text


def _trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _hash_weights(model: nn.Module, trained: bool | None = None) -> str:
    """Hash the first few values of each weight, rounded to bfloat16 so that precision makes no difference.

    Args:
        trained: True for the trained weights alone, False for the frozen ones, None for all.
    """
    base = causal_lm(model)
    has_adapter = model is not base
    unrounded = {base.get_parameter(name): values for name, values in load_info(model).first_values.items()}
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        # A new adapter or head is random, and a checkpoint replaces it.
        is_new = (has_adapter and weight.requires_grad) or ".original_module." in name
        is_wanted = trained is None or weight.requires_grad == trained
        if is_wanted and not is_new and weight.is_floating_point() and not weight.is_meta:
            values = unrounded.get(weight, local_shard(weight).detach().flatten()[:HASHED_VALUES])
            digest.update(values.to(torch.bfloat16).float().cpu().numpy().tobytes())
    return digest.hexdigest()[:8]


# Rows


def hash_of_rows(rows: Iterable[Any]) -> str:
    """Hash rows by their contents. The order of a row's columns, and columns that hold None, make no difference."""
    digest = hashlib.sha256()
    for row in rows:
        if isinstance(row, Mapping):
            # DPO's reference log-probs round differently on each machine.
            row = {name: row[name] for name in sorted(row) if row[name] is not None and not name.endswith("_logps")}
        digest.update(json.dumps(row, skipkeys=True, default=_list_or_none).encode())
    return digest.hexdigest()[:12]


def _list_or_none(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else None


def _describe_rows(rows: Rows) -> str | None:
    """The number of rows, and the hash of an evenly spaced sample of them."""
    if not isinstance(rows, Dataset | list):
        # A stream cannot be read twice, and a class of the user's may give other rows each time.
        return f"{len(rows)} rows" if isinstance(rows, Sized) else None
    indices = np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS_SAMPLED)).astype(int).tolist()
    if isinstance(rows, Dataset):
        stored = rows.with_format("arrow")  # as they are stored, without any transform of the user's
        sample = (stored[index].to_pylist()[0] for index in indices)
    else:
        sample = (rows[index] for index in indices)
    return f"{len(rows)} rows with hash {hash_of_rows(sample)}"


def _hash_large_dataset(rows: Rows) -> str | None:
    """The hash of all rows, where there are more than `_describe_rows` reads. Otherwise None."""
    if not isinstance(rows, Dataset | list) or len(rows) <= _MOST_ROWS_SAMPLED:
        return None
    if isinstance(rows, list):
        return hash_of_rows(rows)
    return hash_of_rows(row for batch in rows.with_format("arrow").iter(1024) for row in batch.to_pylist())
