"""PPO's part of a checkpoint: what carries over between rollouts, and each process's unfinished rollout."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ..algorithms.shaping import RunningStd
from ..episodes import Rollout
from ..runtime.resuming import check_unchanged
from ..versions import check_version

_STATE = "ppo_state.json"
_FORMAT = 2
_IMPLIED_BY_FORMAT_1 = {"num_generations": 1, "advantage_estimator": "gae", "value_model": None, "ref_model": None}


@dataclass
class SavedState:
    reference_signature: list[float]
    kl_coef: float
    running_std: RunningStd
    metrics: dict[str, float]
    """The last rollout's, for the logs."""
    first_kl_coef: float | None = None
    """The setting that `kl_coef` has been steered from."""

    def save(self, folder: Path) -> None:
        (folder / _STATE).write_text(json.dumps({"format_version": _FORMAT, **asdict(self)}, indent=1))

    @classmethod
    def load(cls, folder: Path, fixed: dict[str, Any]) -> "SavedState":
        """Format 1 holds what is `fixed` on resuming here, and not in the checkpoint's marker."""
        if not (folder / _STATE).is_file():
            raise ValueError(f"{folder} is not a PPO checkpoint: it has no {_STATE}.")
        saved = json.loads((folder / _STATE).read_text())
        check_version(version := saved.pop("format_version"), _FORMAT, folder / _STATE)
        if version == 1:
            check_unchanged(saved.pop("fixed") | _IMPLIED_BY_FORMAT_1, fixed, folder)
            saved["running_std"], saved["metrics"] = saved.pop("spread"), saved.pop("figures")
        return cls(**saved | {"running_std": RunningStd(**saved["running_std"])})

    def check_reference(self, signature: list[float], exact: bool) -> None:
        distance = (torch.tensor(signature) - torch.tensor(self.reference_signature)).abs().mean()
        if distance > (1e-3 if exact else 0.5):
            raise ValueError(
                "Cannot resume: the model is not the one that this run started from, so the KL penalty would change "
                "its meaning. Give the first model again, in the same precision; the checkpoint supplies the rest."
            )


def save_rollout(rollout: Rollout, folder: Path, rank: int) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in rollout.tensors().items()}
    save_file(tensors, folder / f"rollout_{rank}.safetensors", metadata={"format_version": str(_FORMAT)})


def load_rollout(folder: Path, rank: int, device: torch.device) -> Rollout | None:
    """None if the checkpoint fell between two rollouts."""
    if not (path := folder / f"rollout_{rank}.safetensors").is_file():
        return None
    with safe_open(path, "pt") as file:
        check_version(version := int(file.metadata()["format_version"]), _FORMAT, path)
        tensors: dict[str, Any] = {name: file.get_tensor(name).to(device) for name in file.offset_keys()}
    if version == 1:  # it trained every sampled token. Updates read neither `group` nor `finished`.
        tensors["loss_mask"] = mask = tensors["attention_mask"][:, -tensors["logprobs"].shape[1] :].bool()
        tensors |= {"group": torch.arange(len(mask), device=device), "finished": ~mask[:, -1]}
    return Rollout(**tensors)
