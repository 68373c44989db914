"""A `Trainer` as transformers gives it, at toy size."""

from transformers import Trainer, TrainingArguments

from tests.support.tiny import tiny_model

ROWS = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16


def stock(folder, kind=Trainer, callbacks=(), *, model=None, tokenizer=None, **settings):
    defaults = {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    return kind(
        tiny_model() if model is None else model,
        TrainingArguments(str(folder), **defaults | settings),
        train_dataset=ROWS,
        eval_dataset=ROWS[:2],
        processing_class=tokenizer,
        callbacks=list(callbacks),
    )
