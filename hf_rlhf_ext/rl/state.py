"""PPO's part of a checkpoint: what carries over between rollouts, and each process's unfinished rollout."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.trainer import TRAINER_STATE_NAME

from ..records import check_version
from ..rollout import Rollout
from ..runtime.migrations import migrated_rollout, migrated_state
from ..runtime.resuming import check_unchanged
from .advantages import RunningStd

_STATE = "ppo_state.json"
_FORMAT = 3
_TENSORS = ("input_ids", "attention_mask", "group", "finished", "loss_mask", "logprobs", "values", "entropy")
_KEYS = {name: name for name in (*_TENSORS, "advantages", "returns", "ref_logprobs")} | {
    "trunk": "frozen_hidden_states"
}
"""A rollout file's keys, each with its field of `Rollout`."""


@dataclass
class SavedState:
    reference_signature: list[float]
    kl_coef: float
    running_std: RunningStd
    metrics: dict[str, float]
    """The last rollout's, for the logs."""
    first_kl_coef: float | None = None
    """The setting that `kl_coef` has been steered from."""
    draws: int = 0
    """Rollouts sampled so far, those for refilling included. The next prompts and random numbers follow from it."""
    stream: dict[str, Any] | None = None

    def save(self, folder: Path) -> None:
        (folder / _STATE).write_text(json.dumps({"format_version": _FORMAT, **asdict(self)}, indent=1))

    @classmethod
    def load(cls, folder: Path, fixed: dict[str, Any], steps_per_rollout: int) -> "SavedState":
        if not (folder / _STATE).is_file():
            raise ValueError(f"{folder} is not a PPO checkpoint: it has no {_STATE}.")
        saved = json.loads((folder / _STATE).read_text())
        check_version(version := saved.pop("format_version"), _FORMAT, folder / _STATE)
        step = json.loads((folder / TRAINER_STATE_NAME).read_text())["global_step"]
        saved = migrated_state(saved, version, -(-step // steps_per_rollout))
        check_unchanged(saved.pop("fixed", {}), fixed, folder)
        return cls(running_std=RunningStd(**saved.pop("running_std")), **saved)

    def check_reference(self, signature: list[float], exact: bool) -> None:
        distance = (torch.tensor(signature) - torch.tensor(self.reference_signature)).abs().mean()
        if distance > (1e-3 if exact else 0.5):
            raise ValueError(
                "Cannot resume: the model is not the one that this run started from, so the KL penalty would change "
                "its meaning. Give the first model again, in the same precision; the checkpoint supplies the rest."
            )


def save_rollout(rollout: Rollout, folder: Path, rank: int) -> None:
    tensors = {key: x.cpu().contiguous() for key, name in _KEYS.items() if (x := getattr(rollout, name)) is not None}
    save_file(tensors, folder / f"rollout_{rank}.safetensors", metadata={"format_version": str(_FORMAT)})


def load_rollout(folder: Path, rank: int, device: torch.device) -> Rollout | None:
    """None if the checkpoint fell between two rollouts."""
    if not (path := folder / f"rollout_{rank}.safetensors").is_file():
        return None
    with safe_open(path, "pt") as file:
        check_version(version := int(file.metadata()["format_version"]), _FORMAT, path)
        tensors = migrated_rollout({key: file.get_tensor(key).to(device) for key in file.offset_keys()}, version)
    fields: dict[str, Any] = {_KEYS[key]: tensor for key, tensor in tensors.items()}
    return Rollout(**fields)
