"""What PPOTrainer and whole checkpoints rely on in transformers, shown on a stock Trainer."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator
from transformers.distributed.fsdp import is_fsdp_enabled
from transformers.integrations import deepspeed

from hf_rlhf_ext.models.loading import unsharded_loading
from tests.contracts.stock import stock
from tests.support.tiny import ARCHITECTURES, byte_tokenizer, tiny_model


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


def test_fsdp_loading_follows_a_variable_that_is_read_each_time(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with unsharded_loading():
            assert not is_fsdp_enabled()
        assert is_fsdp_enabled()
    finally:
        torch.distributed.destroy_process_group()


def test_an_epoch_is_as_long_as_the_loader_even_if_nothing_is_read_from_it(tmp_path):
    class Ticking(Trainer):
        def get_train_dataloader(self):
            return DataLoader(range(4))

        def get_batch_samples(self, epoch_iterator, num_batches, device):
            ids = torch.tensor([[1, 2, 3]])
            return [{"input_ids": ids, "labels": ids}] * num_batches, None

    trainer = stock(tmp_path, Ticking, max_steps=5, gradient_accumulation_steps=2, save_strategy="no")
    trainer.train()
    assert (trainer.state.global_step, trainer.state.epoch) == (5, 2.5)


def test_the_order_of_calls_in_a_step_and_the_name_of_the_loss_in_the_log(tmp_path):
    events = []

    class Watched(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            events.append("training mode" if model.training else "evaluation mode")
            return super().compute_loss(model, *args, **kwargs)

        def log(self, logs, start_time=None):
            events.append("log a step" if "loss" in logs else "log the run")

        def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
            events.append("evaluate")
            self.callback_handler.on_evaluate(self.args, self.state, self.control, {})  # or it would be called again
            return {}

    class Listing(TrainerCallback):
        def on_step_end(self, args, state, control, **_kwargs):
            events.append(f"step ends, will save: {control.should_save}")

        def on_save(self, *_args, **_kwargs):
            events.append("saved")

        def on_epoch_end(self, *_args, **_kwargs):
            events.append("epoch ends")

    stock(tmp_path, Watched, [Listing()], max_steps=1, logging_steps=1, eval_strategy="steps").train()
    step = ["training mode", "step ends, will save: True", "log a step", "evaluate", "saved"]
    assert events == [*step, "epoch ends", "log the run"]


def test_a_group_added_in_create_optimizer_follows_the_schedule_from_its_own_rate(tmp_path):
    class Grouping(Trainer):
        def create_optimizer(self, *args, **kwargs):
            assert self.optimizer is None
            optimizer = super().create_optimizer(*args, **kwargs)
            optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.5})
            return optimizer

    trainer = stock(tmp_path, Grouping, learning_rate=0.25, save_strategy="no")
    trainer.train()
    assert trainer.lr_scheduler.base_lrs == [0.25, 0.25, 0.5]


def test_a_metric_is_found_without_its_prefix_and_a_reward_counts_as_better_when_higher(tmp_path):
    class Rewarded(Trainer):
        def evaluate(self, *_args, **_kwargs):
            return {"eval_reward": -self.state.global_step}

    best = {"save_strategy": "best", "metric_for_best_model": "reward"}
    trainer = stock(tmp_path, Rewarded, max_steps=3, eval_strategy="steps", eval_steps=1, **best)
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")


def test_trainer_turns_the_cache_off_in_the_config_and_keeps_a_pad_id_that_the_tokenizer_lacks(tmp_path):
    model = tiny_model(pad_token_id=0, use_cache=True)
    model.generation_config.eos_token_id = [0, 7]
    trainer = stock(tmp_path, model=model, tokenizer=byte_tokenizer(), save_strategy="no")
    trainer.data_collator = default_data_collator
    trainer.train()
    assert model.config.use_cache is False and trainer.deepspeed is None
    assert (model.config.pad_token_id, model.generation_config.eos_token_id) == (0, [0, 7])


def test_only_the_models_arguments_reach_a_collator_and_any_key_of_its_batch_reaches_the_model(tmp_path):
    trainer, columns, keys = stock(tmp_path, max_steps=1, save_strategy="no"), set(), set()

    def collate(rows):
        columns.update(rows[0])
        return default_data_collator(rows) | {"use_cache": False}

    trainer.train_dataset, trainer.data_collator = [row | {"text": "a"} for row in trainer.train_dataset], collate
    trainer.model.register_forward_pre_hook(lambda _model, _args, kwargs: keys.update(kwargs), with_kwargs=True)
    trainer.train()
    assert columns == {"input_ids", "labels"} and "use_cache" in keys
