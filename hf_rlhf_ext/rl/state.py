"""The RL loop's part of a checkpoint: what carries over between rollouts, and each process's unfinished rollout."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.trainer import TRAINER_STATE_NAME

from ..models.critic import Critic
from ..models.layers import is_float32
from ..models.load_info import load_info
from ..models.reference import Reference
from ..records import check_version
from ..rollout import Rollout
from ..runtime.checkpoints import read_marker
from ..runtime.migrations import migrated_rollout, migrated_state
from ..runtime.resuming import check_unchanged
from ..terminal import get_logger
from .advantages import AdvantageEstimator
from .config import PPOConfig
from .entropy import EntropyBonus, EntropyState
from .metrics import Logs
from .shaping import RunningStd
from .source import PromptSource

logger = get_logger(__name__)

_STATE_FILE = "ppo_state.json"
_REFERENCE_FILE = "moved_reference.safetensors"
_FORMAT = 4
_SAME_NAMES = ("input_ids", "attention_mask", "group", "finished", "loss_mask", "logprobs", "values", "entropy")
_ROLLOUT_FIELDS = {
    **{name: name for name in (*_SAME_NAMES, "advantages", "returns", "ref_logprobs")},
    **{name: name for name in ("sampler_logprobs", "importance_weights")},
    "trunk": "frozen_hidden_states",
}
"""The keys of a rollout's file, each with its field of `Rollout`."""

_FIXED_ON_RESUME = (
    "seed",
    "data_seed",
    "num_rollouts",
    "num_generations",
    "advantage_estimator",
    "num_ppo_epochs",
    "num_layers_unfrozen",
    "train_attention_only",
    "max_completion_length",
    "temperature",
    "shuffle_dataset",
)


def fixed_settings(args: PPOConfig) -> dict[str, Any]:
    """The settings that a resumed run must keep, by the names that its error message shows."""
    return {
        **{name: getattr(args, name) for name in _FIXED_ON_RESUME},
        "the minibatch size": args.minibatch_size,
        # A saved rollout holds the reference's log-probs only if the loss needs them.
        "whether beta is set": bool(args.update_rules().kl_loss_coef),
    }


def has_loop_state(checkpoint: Path) -> bool:
    """False for a checkpoint that another trainer saved under `train_and_save`, such as TRL's."""
    return (checkpoint / _STATE_FILE).is_file()


@dataclass(kw_only=True)
class SavedState:
    """The content of `ppo_state.json`."""

    reference_signature: list[float]
    kl_coef: float
    running_std: RunningStd
    metrics: dict[str, float]
    """The last rollout's, for the logs."""
    first_kl_coef: float | None = None
    """The setting that `kl_coef` has been steered from."""
    draws: int = 0
    stream: dict[str, Any] | None = None
    """These two are the `PromptSource`'s state."""
    entropy_bonus: EntropyState | None = None
    """None unless the bonus is adaptive."""


class RLCheckpoint:
    """Saves and restores the state of the loop's parts. `Trainer` does the model, the optimiser and the step."""

    def __init__(
        self,
        args: PPOConfig,
        source: PromptSource,
        estimator: AdvantageEstimator,
        entropy_bonus: EntropyBonus,
        critic: Critic,
        reference: Reference,
        logs: Logs,
    ) -> None:
        self.args = args
        self.source = source
        self.estimator = estimator
        self.entropy_bonus = entropy_bonus
        self.critic = critic
        self.reference = reference
        self.logs = logs
        self._signature: list[float] = []
        self._restored_signature: list[float] | None = None
        self._before_step: dict[int, SavedState] = {}

    def begin_step(self, step: int) -> None:
        """Note the state before the step after `step` finished ones. If that step fails, this state is saved."""
        self._before_step = {step: self._current_state()}

    def save(self, folder: Path, step: int, rollout: Rollout | None) -> None:
        """Each process calls this. The critic is saved with the model, while its weights are gathered."""
        if self.args.should_save:
            state = self._before_step.get(step) or self._current_state()
            (folder / _STATE_FILE).write_text(json.dumps({"format_version": _FORMAT, **asdict(state)}, indent=1))
            if self.reference.moved_weights is not None:
                _save_tensors(self.reference.moved_weights, folder / _REFERENCE_FILE)
        if rollout is not None and not self.source.schedule.starts_rollout(step):
            _save_rollout(rollout, self._rollout_path(folder))

    def restore(self, folder: Path, fixed: dict[str, Any]) -> Rollout | None:
        """Returns this process's unfinished rollout, or None if the checkpoint fell between two rollouts."""
        state = self._read_state(folder, fixed)
        if read_marker(folder).get("is_from_other_rules") and self.args.should_log:
            logger.warning(
                f"{folder} is from an earlier release. The run goes on under today's rules, which CHANGELOG.md lists."
            )
        self._restored_signature = state.reference_signature
        self.source.load_state_dict({"draws": state.draws, "stream": state.stream})
        self.critic.load(folder)
        self.logs.latest = state.metrics
        self.estimator.running_std = state.running_std
        # A steered coefficient goes on from where it was, unless the user has given it a new start.
        if self.args.kl_target is not None and state.first_kl_coef in (None, self.args.kl_coef):
            self.estimator.kl_coef = state.kl_coef
        if self.args.use_adaptive_entropy and state.entropy_bonus is not None:
            self.entropy_bonus.state = state.entropy_bonus
        if (folder / _REFERENCE_FILE).is_file():
            self.reference.moved_weights = _load_tensors(folder / _REFERENCE_FILE, self.args.device)[0]
            self.reference.move_to_host()
        path = self._rollout_path(folder)
        return _load_rollout(path, self.args.device) if path.is_file() else None

    def restore_from_step(self, folder: Path) -> None:
        """For a checkpoint with no state of ours. Its step says how many rollouts were drawn."""
        step = json.loads((folder / TRAINER_STATE_NAME).read_text())["global_step"]
        self.source.load_state_dict({"draws": math.ceil(step / self.source.schedule.steps_per_rollout), "stream": None})
        if self.args.should_log:
            logger.warning(f"TRL's trainer saved {folder}. The run goes on with our own order of prompts.")

    def check_reference(self) -> None:
        """Take the reference's signature. After `restore`, raise if it is not the checkpoint's."""
        self._signature = self.reference.signature()
        saved, self._restored_signature = self._restored_signature, None
        if saved is None:
            return
        model = self.reference.policy.model
        is_exact = is_float32(model) and not load_info(model).was_in_16_bits
        distance = (torch.tensor(self._signature) - torch.tensor(saved)).abs().mean()
        if distance > (1e-3 if is_exact else 0.5):
            raise ValueError(
                "Cannot resume: the model is not the one that this run started from, so the KL penalty would change "
                "its meaning. Give the first model again, in the same precision; the checkpoint supplies the rest."
            )

    def _current_state(self) -> SavedState:
        return SavedState(
            reference_signature=self._signature,
            kl_coef=self.estimator.kl_coef,
            running_std=self.estimator.running_std,
            metrics=self.logs.latest,
            first_kl_coef=self.args.kl_coef,
            entropy_bonus=self.entropy_bonus.state if self.args.use_adaptive_entropy else None,
            **self.source.state_dict(),
        )

    def _read_state(self, folder: Path, fixed: dict[str, Any]) -> SavedState:
        path = folder / _STATE_FILE
        if not path.is_file():
            raise ValueError(f"{folder} is not a PPO checkpoint: it has no {_STATE_FILE}.")
        saved = json.loads(path.read_text())
        version = saved.pop("format_version")
        check_version(version, _FORMAT, path)
        step = json.loads((folder / TRAINER_STATE_NAME).read_text())["global_step"]
        saved = migrated_state(saved, version, step, self.source.schedule.steps_per_rollout)
        check_unchanged(saved.pop("fixed", {}), fixed, folder)
        saved["running_std"] = RunningStd(**saved["running_std"])
        if saved.get("entropy_bonus"):
            saved["entropy_bonus"] = EntropyState(**saved["entropy_bonus"])
        return SavedState(**saved)

    def _rollout_path(self, folder: Path) -> Path:
        return folder / f"rollout_{self.args.process_index}.safetensors"


def _save_rollout(rollout: Rollout, path: Path) -> None:
    tensors = rollout.tensors()
    _save_tensors({key: tensors[name] for key, name in _ROLLOUT_FIELDS.items() if name in tensors}, path)


def _load_rollout(path: Path, device: torch.device) -> Rollout:
    tensors = migrated_rollout(*_load_tensors(path, device))
    fields: dict[str, Any] = {_ROLLOUT_FIELDS[key]: tensor for key, tensor in tensors.items()}
    return Rollout(**fields)


def _save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_host, path, metadata={"format_version": str(_FORMAT)})


def _load_tensors(path: Path, device: torch.device) -> tuple[dict[str, Tensor], int]:
    """The file's tensors, and its format."""
    with safe_open(path, "pt") as file:
        version = int(file.metadata()["format_version"])
        check_version(version, _FORMAT, path)
        return {key: file.get_tensor(key).to(device) for key in file.offset_keys()}, version
