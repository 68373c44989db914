"""What PPOTrainer and whole checkpoints rely on in transformers, shown on a stock Trainer."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import deepspeed

from hf_rlhf_ext.engines import unsharded_loading
from tests.tiny import ARCHITECTURES, tiny_model

ROWS = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16


def stock(folder, kind=Trainer, callbacks=(), **settings):
    defaults = {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    return kind(
        tiny_model(),
        TrainingArguments(str(folder), **defaults | settings),
        train_dataset=ROWS,
        callbacks=list(callbacks),
    )


def test_batches_are_asked_for_once_a_step_and_a_scaled_loss_is_not_divided_again(tmp_path):
    calls = []

    class Watched(Trainer):
        def get_batch_samples(self, epoch_iterator, num_batches, device):
            calls.append((self.state.global_step, num_batches))
            return [{"anything": object()}] * num_batches, 7

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return next(model.parameters()).sum() * 0 + num_items_in_batch

    trainer = stock(tmp_path, Watched, gradient_accumulation_steps=3)
    trainer.loss_is_scaled_for_ga = True
    assert trainer.train().training_loss == 21
    assert calls == [(0, 3), (1, 3)]


def test_a_save_calls_save_model_first_and_deletes_old_checkpoints_before_on_save(tmp_path):
    events = []

    class Watched(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            events.append(_internal_call)
            super().save_model(output_dir, _internal_call)

    class Listing(TrainerCallback):
        def on_save(self, *_args, **_kwargs):
            events.append(sorted(path.name for path in tmp_path.glob("checkpoint-*")))

    stock(tmp_path, Watched, [Listing()], save_steps=1, save_total_limit=1).train()
    assert events == [True, ["checkpoint-1"], True, ["checkpoint-2"]]


def test_a_checkpoint_can_be_saved_outside_the_loop_and_leaves_out_the_keys_it_is_told_to(tmp_path):
    trainer = stock(tmp_path, save_strategy="no")
    trainer.train()
    trainer.model._keys_to_ignore_on_save = {"transformer.wpe.weight"}
    trainer._save_checkpoint(trainer.model_wrapped, None)
    assert (tmp_path / "checkpoint-2/optimizer.pt").is_file()
    assert "transformer.wpe.weight" not in load_file(tmp_path / "checkpoint-2/model.safetensors")


def test_the_count_of_gpus_for_data_parallel_is_kept_in_n_gpu(tmp_path):
    args = TrainingArguments(str(tmp_path), use_cpu=True)
    args._n_gpu = 3
    assert args.n_gpu == 3


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_cache_goes_in_and_out_under_that_name_and_can_lose_rows(architecture):
    model, ids = tiny_model(architecture), torch.arange(12).view(3, 4)
    cache = model(ids[:, :3], use_cache=True).get("cache")
    cache.reorder_cache(torch.tensor([0, 2]))
    torch.testing.assert_close(model(ids[::2, 3:], cache=cache).logits[:, 0], model(ids).logits[::2, 3])


def test_zero3_loading_can_be_switched_off_for_a_while():
    class Config:
        def is_zero3(self):
            return True

    deepspeed.set_hf_deepspeed_config(config := Config())
    try:
        with unsharded_loading():
            assert not deepspeed.is_deepspeed_zero3_enabled()
        assert deepspeed.is_deepspeed_zero3_enabled() and config
    finally:
        deepspeed.unset_hf_deepspeed_config()
