"""Preference pairs, and DPO trainers at toy size, for the tests that compare with TRL or with a plain loop."""

import torch
from datasets import Dataset

import hf_rlhf_ext
from tests.support.tiny import byte_tokenizer, tiny_model

PAIRS = [
    {"prompt": "Which planet is nearest to the sun? It is", "chosen": " Mercury.", "rejected": " Mars, I think."},
    {"prompt": "Spell the word for a young cat:", "chosen": " k-i-t-t-e-n", "rejected": " cub"},
    {"prompt": "Two and two make", "chosen": " four", "rejected": " fourteen"},
    {"prompt": "What colour is a ripe banana on the outside?", "chosen": " Yellow.", "rejected": "\nBlue."},
]


def build(folder, architecture="gpt2", *, library=None, rows=PAIRS, config=None, **settings):
    """Our `DPOTrainer` or that of `library`, with a reference that differs from the policy."""
    library, tokenizer = library or hf_rlhf_ext, byte_tokenizer()
    options = {name: settings.pop(name, None) for name in ("data_collator", "peft_config")}
    policy, reference = (
        tiny_model(architecture, tokenizer, seed=seed, initializer_range=0.1, **config or {}) for seed in (0, 1)
    )
    defaults = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "per_device_train_batch_size": 4}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "disable_tqdm": True}
    return library.DPOTrainer(
        policy,
        None if options["peft_config"] else reference,
        library.DPOConfig(str(folder), **defaults | settings),
        train_dataset=Dataset.from_list(rows) if isinstance(rows, list) else rows,
        processing_class=tokenizer,
        **options,
    )


def plain_logps(model, prompt, answer, tokenizer=byte_tokenizer()):  # noqa: B008
    """The log-probability of each token of `answer` and of its EOS, from one unpadded row."""
    start, ids = (
        len(tokenizer(prompt).input_ids),
        torch.tensor(tokenizer(prompt + answer + tokenizer.eos_token).input_ids),
    )
    logits = type(model).forward(model, input_ids=ids[None]).logits[0]
    return logits[start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None])[:, 0]


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))
