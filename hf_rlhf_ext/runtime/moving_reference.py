"""Saving and restoring a reference model that moves during training, as under TRL's `sync_ref_model`."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer

from ..models.sharding import is_sharded
from ..records import check_version
from .processes import local_shard

_FORMAT = 1


def save_reference(trainer: Trainer, checkpoint: Path) -> None:
    """Write `trainer.ref_model` into a checkpoint. If the model is sharded, each process writes its own shards."""
    if trainer.args.should_save or is_sharded(trainer.accelerator):
        weights = {name: weight.cpu().contiguous() for name, weight in _local_weights(trainer.ref_model).items()}
        save_file(weights, _path(trainer, checkpoint), metadata={"format_version": str(_FORMAT)})


@torch.no_grad()
def restore_reference(trainer: Trainer, checkpoint: Path) -> bool:
    """Load the checkpoint's reference into `trainer.ref_model`. Returns False if the checkpoint holds none."""
    path = _path(trainer, checkpoint)
    if not path.is_file():
        return False
    if getattr(trainer, "ref_model", None) is None:
        raise ValueError(
            f"Cannot resume {checkpoint}: its reference model has moved (sync_ref_model), and this run keeps no "
            "reference model. Set sync_ref_model and precompute_ref_log_probs as they were."
        )
    with safe_open(path, "pt") as file:
        check_version(int(file.metadata()["format_version"]), _FORMAT, path)
        for name, weight in _local_weights(trainer.ref_model).items():
            weight.copy_(file.get_tensor(name))
    return True


def _path(trainer: Trainer, checkpoint: Path) -> Path:
    shard = trainer.args.process_index if is_sharded(trainer.accelerator) else 0
    return checkpoint / f"reference_{shard}.safetensors"


def _local_weights(model: nn.Module) -> dict[str, Tensor]:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # FSDP2 leaves some weights gathered after a forward pass.
    return {name: local_shard(weight).detach() for name, weight in model.named_parameters()}
