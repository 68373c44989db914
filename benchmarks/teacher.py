"""Reverse KL to a `Teacher` on held-out prompts, before and after training on nothing else, by plain `transformers`.

`teacher:FOLDER` has a run of the main job teach the model that it started from, and `teacher:smollm2` has
SmolLM2-360M teach SmolLM2-135M.
"""

import json
import tempfile
from typing import Any

import torch

from hf_rlhf_ext import PPOConfig, PPOTrainer
from hf_rlhf_ext.models.linear import faster_linear_layers
from hf_rlhf_ext.rewards import Teacher
from recipes import imdb

from .data import DATA
from .models import SMOLLM2, model_of, tokenizer_of
from .reviews import prompts_of

_HELD_OUT = 64
_SETTINGS = {"advantage_estimator": "rloo", "num_generations": 4, "reward_reach": [0], "kl_coef": 0, "temperature": 0.8}
_SETTINGS |= {"num_ppo_epochs": 1, "per_device_train_batch_size": 16, "max_completion_length": 32}


def main(laps: int, only: list[str]) -> None:
    for name in only or ["smollm2"]:
        if name == "smollm2":
            tasks = [json.loads(line) for line in (DATA / "seed_tasks.jsonl").read_text().splitlines()]
            rows: Any = [{"prompt": [{"role": "user", "content": task["instruction"]}]} for task in tasks]
            settings = {"total_episodes": 384, "num_layers_unfrozen": 8, "learning_rate": 5e-5}
            _teach(SMOLLM2, SMOLLM2.replace("135M", "360M"), rows[::2], rows[1::2], settings)
        else:
            trained = {key: imdb.DEFAULTS[key] for key in ("num_layers_unfrozen", "train_attention_only")}
            _teach(f"{name}/warm_up", name, *prompts_of(name), trained | {"total_episodes": 768, "learning_rate": 5e-4})


def _teach(student_name: str, teacher_name: str, rows: Any, held_out: Any, settings: dict[str, Any]) -> None:
    student, teacher, tokenizer = model_of(student_name), model_of(teacher_name), tokenizer_of(student_name)
    prompts = [row["prompt"] for row in held_out[:_HELD_OUT]]
    before = reverse_kl(student, teacher, tokenizer, prompts)
    with tempfile.TemporaryDirectory() as folder:
        args = PPOConfig(folder, **_SETTINGS, **settings, save_strategy="no", disable_tqdm=True)
        PPOTrainer(student, Teacher(teacher), args, rows, processing_class=tokenizer).train()
    after = reverse_kl(student, teacher, tokenizer, prompts)
    print(
        f"\n{student_name} taught by {teacher_name}, {settings}: {before:.3f} to {after:.3f} nats a token", flush=True
    )


@torch.no_grad()
def reverse_kl(student: Any, teacher: Any, tokenizer: Any, prompts: list[Any]) -> float:
    """Over the whole vocabulary, at each position of the student's own samples."""
    temperature, length = _SETTINGS["temperature"], _SETTINGS["max_completion_length"]
    if not isinstance(prompts[0], str):
        prompts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(student.device)
    torch.manual_seed(0)
    divergences = []
    with faster_linear_layers(student.eval()), faster_linear_layers(teacher):
        settings = {"temperature": temperature, "top_k": 0, "top_p": 1.0, "max_new_tokens": length, "use_cache": True}
        sampled = student.generate(**inputs, do_sample=True, **settings)[:, inputs["input_ids"].shape[1] :].tolist()
        for prompt, ids in zip(tokenizer(prompts)["input_ids"], sampled, strict=True):
            count = ids.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in ids else len(ids)
            context = torch.tensor([prompt + ids[: count - 1]], device=student.device)
            logits = (model(context, logits_to_keep=count).logits[0] for model in (student, teacher))
            ours, theirs = ((each / temperature).log_softmax(-1) for each in logits)
            divergences.append((ours.exp() * (ours - theirs)).sum(-1))
    return torch.cat(divergences).mean().item()
