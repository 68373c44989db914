"""What estimates each token's return for GAE: nothing, a head on the policy, or a model of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from accelerate.utils import broadcast
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import TrainingArguments

from ..records import Model, check_version
from ..rollout import Episodes, Rollout
from ..statistics import AllReduce, moments_of_parts
from .layers import backbone, causal_lm, dropout_restored, is_float32, model_inputs, switch_dropout_off, takes_positions
from .loading import save_beside_adapter
from .policy import Policy
from .predictor import Prediction
from .value_head import ValueHead

FOLDER = "value_model"
# One file and no folder: `Trainer` would load an adapter in a checkpoint's subfolder into the policy.
_CHECKPOINT_FILE = "value_model.safetensors"
HEAD_OPTIMIZER_FILE = "value_head_optimizer.safetensors"
_FORMAT = 1


class CriticSettings(Protocol):
    """The fields of `PPOConfig` that a separate value head reads."""

    device: torch.device
    cliprange_value: float
    critic_learning_rate: float
    vf_coef: float


class Critic:
    """The base class does nothing, as under GRPO and RLOO. All processes call `calibrate` and `update` together."""

    def add_values(self, episodes: Episodes) -> Episodes:
        """`episodes` with their values, unless the policy's own pass gave them."""
        return episodes

    def calibrate(self, episodes: Episodes, all_reduce: AllReduce) -> None:
        """See the episodes of a rollout before its updates. No value changes."""

    def loss(self, output: Prediction, batch: Rollout) -> Tensor | None:
        """The value loss summed over tokens, if the policy's update is to train the critic."""
        return None

    def update(self, batches: Sequence[Rollout], tokens: Tensor, rate: float, all_reduce: AllReduce) -> Tensor | None:
        """Learn from a minibatch, unless the policy's update does that, and give the value loss summed over tokens.

        `tokens` counts those of all processes, and `rate` is the fraction of the full learning rate to use.
        """
        return None

    def save(self, folder: Path, *, is_checkpoint: bool) -> None: ...

    def load(self, folder: Path) -> None:
        """From a checkpoint."""


class HeadCritic(Critic):
    """A value head on the policy. The policy's forward pass gives the values, and its optimiser trains the head."""

    def __init__(self, policy: Policy, head: ValueHead, cliprange: float) -> None:
        self.policy = policy
        self.head = head
        self.cliprange = cliprange

    def loss(self, output: Prediction, batch: Rollout) -> Tensor:
        mask = batch.loss_mask
        return value_loss(output.values, batch.values[mask], batch.returns[mask], self.cliprange).sum()

    def calibrate(self, episodes: Episodes, all_reduce: AllReduce) -> None:
        if not self.head.is_calibrated:
            hidden = (self.policy.forward(part).hidden for part in episodes.batches(self.policy.batch_size))
            self.head.calibrate(*moments_of_parts(hidden, all_reduce))

    def save(self, folder: Path, *, is_checkpoint: bool) -> None:
        self.head.save(folder)

    def load(self, folder: Path) -> None:
        self.head.load(folder)


class CriticOptimizer:
    """AdamW with its own gradient clip, for a critic's weights that no engine wraps.

    Args:
        groups: The weights by name, in groups that share a learning rate.
        rates: The full learning rate of each group.
    """

    def __init__(self, groups: Sequence[dict[str, Tensor]], rates: Sequence[float], args: TrainingArguments) -> None:
        self.weights = {name: weight for group in groups for name, weight in group.items()}
        self.rates = rates
        self.args = args
        for weight in self.weights.values():  # all processes start from the first one's
            broadcast(weight.data)
        self.optimizer = torch.optim.AdamW(
            [{"params": list(group.values())} for group in groups],
            betas=(args.adam_beta1, args.adam_beta2),
            eps=args.adam_epsilon,
            weight_decay=0.0,
        )

    def step(self, rate: float, all_reduce: AllReduce) -> None:
        """Add up the gradients of all processes, clip them, and step at that fraction of the full learning rates."""
        for weight in self.weights.values():  # an expert may have had no token on this process
            weight.grad = all_reduce(torch.zeros_like(weight) if weight.grad is None else weight.grad)
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self.args.max_grad_norm or torch.inf)
        if not norm.isfinite():
            raise FloatingPointError("The critic's gradient is NaN or infinite. Lower its learning rates.")
        for group, full_rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * full_rate
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, path: Path, tensors: dict[str, Tensor]) -> None:
        """Write `tensors` and Adam's state into one file. The state's keys are "weight's name/Adam's key"."""
        tensors = dict(tensors)
        if not self.args.save_only_model:
            for name, weight in self.weights.items():
                tensors |= {f"{name}/{key}": value for key, value in self.optimizer.state.get(weight, {}).items()}
        save_optimizer_file(path, tensors)

    @torch.no_grad()
    def load(self, path: Path, tensors: dict[str, Tensor]) -> None:
        """Read what `save` wrote: into `tensors`, and into Adam's state."""
        indices = {name: index for index, name in enumerate(self.weights)}
        state: dict[int, dict[str, Tensor]] = {}
        with safe_open(path, "pt") as file:
            check_version(int(file.metadata()["format_version"]), _FORMAT, path)
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))
            for entry in file.offset_keys():
                name, _, key = entry.partition("/")
                if key:
                    state.setdefault(indices[name], {})[key] = file.get_tensor(entry).clone()
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})


def save_optimizer_file(path: Path, tensors: dict[str, Tensor]) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_host, path, metadata={"format_version": str(_FORMAT)})


class SeparateHead(HeadCritic):
    """A detached head that is taken out of the model: DeepSpeed would clip its gradient together with the policy's."""

    def __init__(self, policy: Policy, head: ValueHead, args: CriticSettings) -> None:
        super().__init__(policy, head.to(args.device), args.cliprange_value)
        del causal_lm(policy.model).value_head
        self.args = args
        self.adam = CriticOptimizer([dict(head.named_parameters())], [args.critic_learning_rate], args)

    def loss(self, output: Prediction, batch: Rollout) -> Tensor:
        """The head's backward pass runs here, so the engine's never reaches it."""
        loss = super().loss(output, batch)
        loss.backward()
        return loss.detach()

    def update(self, batches: Sequence[Rollout], tokens: Tensor, rate: float, all_reduce: AllReduce) -> None:
        for weight in self.head.parameters():
            if weight.grad is not None:  # it is of the summed loss so far
                weight.grad *= self.args.vf_coef / tokens
        self.adam.step(rate, all_reduce)

    def save(self, folder: Path, *, is_checkpoint: bool) -> None:
        self.head.save(folder)
        if is_checkpoint:
            self.adam.save(folder / HEAD_OPTIMIZER_FILE, {})

    def load(self, folder: Path) -> None:
        self.head.load(folder)
        self.adam.load(folder / HEAD_OPTIMIZER_FILE, {})


class ValueModel(Critic):
    """A token's value is the model's own score for the text before it, if it gives one, plus a `ValueHead`'s.

    So a reward model starts from what it knows. Each process holds the whole model, which no engine wraps. It has its
    own AdamW and gradient clip, so however large its loss, the policy's step is the same.
    """

    def __init__(
        self, model: Model, args: TrainingArguments, max_new_tokens: int, head_learning_rate: float, cliprange: float
    ) -> None:
        self.model = model.eval()
        self.args = args
        self.max_new_tokens = max_new_tokens
        self.cliprange = cliprange
        whole = causal_lm(model)
        self.body = backbone(model)
        self.takes_positions = takes_positions(self.body)
        self.score = None
        """A reward model's own output layer, which stays frozen."""
        outputs = [module for name, module in whole.named_children() if name in ("score", "classifier")]
        if outputs and whole.config.num_labels == 1:
            self.score = outputs[0].requires_grad_(False)
        self.head = ValueHead(self._check_causal()).to(args.device)

        trained = {name: weight for name, weight in self.body.named_parameters("body") if weight.requires_grad}
        groups = [trained, dict(self.head.named_parameters("head"))]
        self.adam = CriticOptimizer(groups, [args.learning_rate, head_learning_rate], args)

    @torch.no_grad()
    def add_values(self, episodes: Episodes) -> Episodes:
        values = [self._values(part) for part in episodes.batches(self.args.per_device_train_batch_size)]
        return replace(episodes, values=episodes.unflatten(torch.cat(values)))

    @torch.no_grad()
    def calibrate(self, episodes: Episodes, all_reduce: AllReduce) -> None:
        if not self.head.is_calibrated:
            hidden = map(self._before_targets, episodes.batches(self.args.per_device_train_batch_size))
            self.head.calibrate(*moments_of_parts(hidden, all_reduce))

    @torch.enable_grad()
    def update(self, batches: Sequence[Rollout], tokens: Tensor, rate: float, all_reduce: AllReduce) -> Tensor:
        losses = []
        for batch in batches:
            old_values = batch.values[batch.loss_mask]
            returns = batch.returns[batch.loss_mask]
            with dropout_restored(self.model):
                switch_dropout_off(self.model)
                loss = value_loss(self._values(batch), old_values, returns, self.cliprange).sum()
                (loss / tokens).backward()
            losses.append(loss.detach())
        self.adam.step(rate, all_reduce)
        return torch.stack(losses).sum()

    def save(self, folder: Path, *, is_checkpoint: bool) -> None:
        """A checkpoint gets the trained weights with Adam's state. A final save gets a folder for `value_model=`."""
        if not is_checkpoint:
            self.model.save_pretrained(folder / FOLDER)
            if self.model is not causal_lm(self.model):
                self.model.config.architectures = [type(causal_lm(self.model)).__name__]
                save_beside_adapter(self.model.config, folder / FOLDER)
            self.head.save(folder / FOLDER)
            return
        self.adam.save(folder / _CHECKPOINT_FILE, self._state())

    def load(self, folder: Path) -> None:
        self.adam.load(folder / _CHECKPOINT_FILE, self._state())

    @torch.no_grad()
    def _check_causal(self) -> int:
        """Refuse a model in which a token's state depends on later tokens. Returns the size of a hidden state."""
        ids = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]], device=self.args.device)
        one, other = (self._hidden(row, torch.ones_like(row))[0, :3].float() for row in ids.split(1))
        tolerance = 1e-5 if is_float32(self.model) and not self.args.bf16 else 0.02
        if (one - other).norm() > tolerance * one.norm():
            raise ValueError(
                f"value_model is a {type(causal_lm(self.model)).__name__}, in which a token sees those after it. A "
                "critic must not see what comes next: use a causal language model, or a reward model made from one."
            )
        return one.shape[-1]

    def _state(self) -> dict[str, Tensor]:
        return {**self.adam.weights, **dict(self.head.named_buffers("head"))}

    def _values(self, episodes: Episodes) -> Tensor:
        """One for each of `episodes.targets`."""
        hidden = self._before_targets(episodes)
        values = self.head(hidden, episodes.loss_mask.nonzero()[:, 1] / self.max_new_tokens)
        if self.score is None:
            return values
        with torch.autocast(hidden.device.type, enabled=False):
            return values + self.score(hidden.to(self.score.weight.dtype))[:, 0].float()

    def _before_targets(self, episodes: Episodes) -> Tensor:
        """The hidden state at the position before each of `episodes.targets`."""
        return self._hidden(*episodes.model_inputs())[:, -episodes.loss_mask.shape[1] :][episodes.loss_mask]

    def _hidden(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # Never float16, whose gradients would need a scaler.
        with torch.autocast(input_ids.device.type, torch.bfloat16, enabled=bool(self.args.bf16)):
            inputs = model_inputs(input_ids, attention_mask, with_positions=self.takes_positions)
            return self.body(**inputs, use_cache=False).last_hidden_state


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """PPO's clipped value loss: max((v - return)², (clip(v, old ± cliprange) - return)²) / 2, for each token."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
