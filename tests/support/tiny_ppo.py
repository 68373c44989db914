"""PPO runs that take a second."""

import itertools

import torch
from transformers import TrainerCallback

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.models.freezing import train_top_layers
from hf_rlhf_ext.models.policy import Policy
from hf_rlhf_ext.models.value_head import attach_value_head
from hf_rlhf_ext.rollout import Prompts
from tests.support.tiny import byte_tokenizer, tiny_model

PROMPTS = [{"prompt": text, "topic": i} for i, text in enumerate(["a", "the film", "so", "it was long", "ok then"])]


def letters(completion_texts, **_):
    return [float(sum(character.isascii() and character.isalpha() for character in text)) for text in completion_texts]


def numbered():
    """Without end, and of several lengths."""
    for number in itertools.count():
        yield {"prompt": f"{'so ' * (number % 7)}{number}", "number": number}


def one_in_three(number, completion_ids):
    """The groups of the other prompts teach nothing."""
    return [float(sum(ids) % 97) * (own % 3 == 0) for own, ids in zip(number, completion_ids, strict=True)]


def make_trainer(
    folder, model="gpt2", reward=letters, *, tokenizer=None, prompts=PROMPTS, trainer=None, kind=PPOTrainer, **settings
):
    tokenizer = tokenizer or byte_tokenizer()
    defaults = {
        "max_steps": 8,
        "num_rollouts": 8,
        "num_ppo_epochs": 2,
        "max_completion_length": 6,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    model = tiny_model(model, tokenizer) if isinstance(model, str) and "/" not in model else model
    defaults["per_device_train_batch_size"] = min(settings.get("num_rollouts") or 4, 4)
    config = PPOConfig(output_dir=str(folder), **defaults | settings)
    return kind(model, reward, config, prompts, processing_class=tokenizer, **trainer or {})


def tiny_policy(architecture, max_new_tokens=12, device="cpu"):
    """With every fast path, and a value head that is not 0."""
    model = tiny_model(architecture, byte_tokenizer(), initializer_range=0.2)
    train_top_layers(model, 1)
    torch.nn.init.normal_((head := attach_value_head(model)).weight, generator=torch.Generator().manual_seed(0))
    return Policy(model.to(device), 0.7, max_new_tokens, batch_size=2, value_head=head, use_graphs=True)


def prompts_of(ids, uniforms):
    return Prompts(list(range(len(ids))), [{}] * len(ids), ids, torch.arange(len(ids)), uniforms)


def with_early_ends(architecture, **overrides):
    model = tiny_model(architecture, byte_tokenizer(), initializer_range=0.1, **overrides)
    model.generation_config.eos_token_id = list(range(0, 257, 9))
    return model


def weights(trainer):
    return {name: tensor.detach().cpu().clone() for name, tensor in trainer.model.state_dict().items()}


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def assert_same_weights(found, expected, atol=0.0):
    torch.testing.assert_close(found, expected, atol=atol, rtol=0)


class AtStep(TrainerCallback):
    """Calls `action(control)` when a step has ended."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action(control)
