"""Taking the value head out of a DeepSpeed checkpoint that holds it.

Today a detached value head has its own optimiser under DeepSpeed. In older checkpoints it is the last parameter group
of DeepSpeed's optimiser, split between the processes like any other weight.
"""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainingArguments

from ..models import value_head
from ..models.critic import HEAD_OPTIMIZER_FILE, save_optimizer_file
from .checkpoints import MARKER
from .processes import failing_together

_HEAD = "value_head."
_AVERAGES = ("exp_avg", "exp_avg_sq")
_LISTS_BY_GROUP = (
    *("single_partition_of_fp32_groups", "group_paddings", "param_alignment_paddings", "partition_count"),
    *("param_slice_mappings", "fp32_flat_groups"),
)
"""The entries of a ZeRO optimiser's state that have an item for each parameter group."""


def holds_value_head(checkpoint: Path) -> bool:
    is_deepspeeds = any(checkpoint.glob("global_step*"))
    has_head = (checkpoint / value_head.FILE).is_file()
    return is_deepspeeds and has_head and not (checkpoint / HEAD_OPTIMIZER_FILE).is_file()


@contextmanager
def without_value_head(checkpoint: Path, args: TrainingArguments) -> Iterator[Path]:
    """A temporary copy of the checkpoint in today's layout, inside `output_dir`. All processes enter together."""
    copy = Path(args.output_dir) / f"_migrated-{checkpoint.name}"
    try:
        with failing_together():
            if args.should_save:
                shutil.rmtree(copy, ignore_errors=True)  # a killed run may have left one
                copy.mkdir()
                _write_copy(checkpoint, copy)
        yield copy
    finally:
        if args.should_save:
            shutil.rmtree(copy, ignore_errors=True)


def _write_copy(checkpoint: Path, copy: Path) -> None:
    """Write the checkpoint into the empty folder `copy`, in today's layout. Unchanged files become links."""
    head_shapes: dict[str, torch.Size] = {}
    partitions: dict[int, dict[str, Any]] = {}
    for path in sorted(file for file in checkpoint.rglob("*") if file.is_file()):
        target = copy / path.relative_to(checkpoint)
        target.parent.mkdir(exist_ok=True)
        # DeepSpeed's files are pickles with its own classes, and DeepSpeed is about to unpickle them too.
        if path.name.endswith("_model_states.pt"):
            saved = torch.load(path, "cpu", weights_only=False)
            head_shapes = _pop_head_from_model(saved, checkpoint)
            torch.save(saved, target)
        elif path.name.endswith("_optim_states.pt"):
            saved = torch.load(path, "cpu", weights_only=False)
            rank = int(path.name.partition("pp_rank_")[2].partition("_")[0])
            partitions[rank] = _pop_last_group(saved["optimizer_state_dict"])
            torch.save(saved, target)
        elif path.name == "scheduler.pt":
            torch.save(_without_last_group(torch.load(path, weights_only=True)), target)
        elif path.name in (MARKER, "ppo_state.json"):
            saved = json.loads(path.read_text())
            # These two are hashes of the trained weights with the head among them. DeepSpeed still compares the shapes.
            saved.get("fixed", {}).pop("what is trained", None)
            saved.pop("origin", None)
            target.write_text(json.dumps(saved))
        else:
            target.symlink_to(path.absolute())
    in_order = [partitions[rank] for rank in sorted(partitions)]
    save_optimizer_file(copy / HEAD_OPTIMIZER_FILE, _joined_adam_state(in_order, head_shapes))


def _pop_head_from_model(saved: dict[str, Any], checkpoint: Path) -> dict[str, torch.Size]:
    """Returns the shapes of the head's weights, by their names in the model. Its values are in the head's own file."""
    head_shapes = saved["param_shapes"].pop()
    if not all(_HEAD in name for name in head_shapes):
        raise ValueError(
            f"In {checkpoint}, the value head shares a parameter group with the policy, as it does in an optimizer "
            "that you supply. Resume with detach_critic=False, or start a new run with this checkpoint as its model."
        )
    saved["module"] = {name: weight for name, weight in saved["module"].items() if _HEAD not in name}
    saved["buffer_names"] = [name for name in saved["buffer_names"] if _HEAD not in name]
    if saved.get("lr_scheduler") is not None:
        saved["lr_scheduler"] = _without_last_group(saved["lr_scheduler"])
    return head_shapes


def _pop_last_group(zero: dict[str, Any]) -> dict[str, Any]:
    """Returns this process's part of the head's Adam state. Under ZeRO-2, `fragments` says which values it holds."""
    adam = zero.get("base_optimizer_state") or zero["optimizer_state_dict"]
    adam["param_groups"].pop()
    partition = adam["state"].pop(max(adam["state"]))
    partition["fragments"] = zero["param_slice_mappings"][-1] if "param_slice_mappings" in zero else None
    for name in _LISTS_BY_GROUP:
        if isinstance(zero.get(name), list):
            zero[name] = zero[name][:-1]
    return partition


def _without_last_group(scheduler: dict[str, Any]) -> dict[str, Any]:
    by_group = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")
    return {name: value[:-1] if name in by_group else value for name, value in scheduler.items()}


def _joined_adam_state(partitions: list[dict[str, Any]], shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    """Adam's state for each of the head's weights, under the keys of `CriticOptimizer`'s file."""
    state = {}
    offset = 0
    for name, shape in shapes.items():
        # ZeRO-3 gives every process an equal, padded piece of each weight. ZeRO-2 cuts the flattened group anywhere.
        piece = math.ceil(shape.numel() / len(partitions))
        short_name = name.rpartition(_HEAD)[2]
        for key in _AVERAGES:
            pieces = []
            for partition in partitions:
                if partition["fragments"] is None:
                    pieces.append(partition[key][offset : offset + piece])
                elif fragment := partition["fragments"].get(name):
                    pieces.append(partition[key][fragment.start : fragment.start + fragment.numel])
            state[f"{short_name}/{key}"] = torch.cat(pieces)[: shape.numel()].view(shape).float()
        state[f"{short_name}/step"] = torch.tensor(float(partitions[0]["step"]))
        offset += piece
    return state
