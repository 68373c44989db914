"""What stopping and resuming rely on in transformers, shown on a stock Trainer."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from tests.contracts.stock import stock
from tests.support.tiny import tiny_model


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_the_names_of_a_checkpoint_and_of_its_files(tmp_path):
    stock(tmp_path).train()
    assert {"model.safetensors", "optimizer.pt", "training_args.bin"} <= names_in(tmp_path / "checkpoint-2")
    tiny_model().save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(list(tmp_path.glob("shards/model*.safetensors"))) > 1


def test_a_run_resumes_without_its_pickled_arguments_and_knows_its_step_when_training_begins(tmp_path):
    stock(tmp_path).train()
    (tmp_path / "checkpoint-2/training_args.bin").unlink()
    steps = []

    class Listing(TrainerCallback):
        def on_train_begin(self, args, state, control, **_kwargs):
            steps.append((state.global_step, state.max_steps))

    stock(tmp_path, callbacks=[Listing()], max_steps=3).train(str(tmp_path / "checkpoint-2"))
    assert steps == [(2, 3)]


@pytest.mark.parametrize(("has_batches", "last_step"), [(True, 3), (False, 2)])
def test_a_finished_run_takes_one_more_step_unless_it_is_given_no_batches(tmp_path, has_batches, last_step):
    stock(tmp_path).train()
    trainer = stock(tmp_path, save_strategy="no")
    if not has_batches:
        trainer.get_batch_samples = lambda *_: ([], None)
    assert trainer.train(str(tmp_path / "checkpoint-2")).global_step == last_step


def test_a_resumed_run_asks_for_batches_before_it_restores_the_random_state(tmp_path):
    states = []

    class Watched(Trainer):
        def get_batch_samples(self, *args):
            states.append(torch.get_rng_state())
            return super().get_batch_samples(*args)

    stock(tmp_path, Watched, save_steps=1).train()
    stock(tmp_path, Watched).train(str(tmp_path / "checkpoint-1"))
    assert len(states) == 3 and not torch.equal(states[1], states[2])


def test_a_callback_can_save_and_stop_after_any_step_and_can_lift_the_limit_on_checkpoints(tmp_path):
    class Stopping(TrainerCallback):
        def on_step_end(self, args, state, control, **_kwargs):
            control.should_save, control.should_training_stop = True, state.global_step == 2

    trainer = stock(tmp_path, callbacks=[Stopping()], max_steps=5, save_strategy="no", save_total_limit=1)
    trainer.args.save_total_limit = None
    trainer.train()
    assert names_in(tmp_path) == {"checkpoint-1", "checkpoint-2"}


@pytest.mark.parametrize("renamed", [True, False])
def test_weights_that_are_renamed_as_they_are_saved_are_skipped_on_resuming(tmp_path, renamed):
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=2)
    trainer = stock(tmp_path, model=model, max_steps=1)
    model.save_pretrained = partial(model.save_pretrained, save_original_format=renamed)
    trainer.train()
    folder, weights = tmp_path / "checkpoint-1", model.state_dict()
    assert (load_file(folder / "model.safetensors").keys() != weights.keys()) == renamed
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), weights)

    other = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=2, seed=1)
    trainer = stock(tmp_path, model=other, max_steps=1, save_strategy="no")
    trainer.get_batch_samples = lambda *_: ([], None)
    trainer.train(str(folder))
    assert all(torch.equal(weights[name], weight) for name, weight in other.state_dict().items()) != renamed


def test_resuming_an_adapter_keeps_its_parameters_and_leaves_a_module_beside_it_trainable(tmp_path):
    def adapted():
        model = get_peft_model(tiny_model("llama"), LoraConfig(task_type="CAUSAL_LM"))
        model.get_base_model().beside = torch.nn.Linear(1, 1)
        return model

    def trained(model):
        return {name: id(parameter) for name, parameter in model.named_parameters() if parameter.requires_grad}

    stock(tmp_path, model=adapted(), max_steps=1).train()
    assert not any("beside" in name for name in load_file(tmp_path / "checkpoint-1/adapter_model.safetensors"))
    before = trained(model := adapted())
    stock(tmp_path, model=model, save_strategy="no").train(str(tmp_path / "checkpoint-1"))
    assert trained(model) == before and "base_model.model.beside.weight" in before
