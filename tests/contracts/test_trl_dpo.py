"""What `DPOTrainer`, `ValueTrainer` and `MathAnswer` rely on in TRL, transformers and math-verify."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import trl
from transformers import AutoModelForSequenceClassification, Trainer

from hf_rlhf_ext.trainers.float_targets import sealed, unsealed
from tests.pairs import PAIRS, build
from tests.tiny import tiny_model


@pytest.fixture
def trainer(tmp_path):
    return build(tmp_path, library=trl, rows=[row | {"margin": 1.0} for row in PAIRS])


def batch_of(trainer):
    return next(iter(trainer.get_train_dataloader()))


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("_prepare_dataset", "dataset processing_class args dataset_name"),
        ("_set_signature_columns_if_needed", ""),
        ("_compute_loss", "model inputs return_outputs"),
        ("compute_ref_log_probs", "model inputs"),
        ("__init__", "model ref_model args data_collator train_dataset eval_dataset processing_class"),
    ],
)
def test_the_methods_that_we_override_start_with_these_parameters(method, parameters):
    found = list(inspect.signature(vars(trl.DPOTrainer)[method]).parameters)[1:]
    assert (found[:7] if method == "__init__" else found) == parameters.split()


def test_prepare_dataset_sees_the_rows_of_the_constructor_and_of_evaluate(tmp_path):
    names = []

    class Watching(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, processing_class, args, dataset_name):
            names.append(dataset_name)
            return super()._prepare_dataset(dataset, processing_class, args, dataset_name)

    trainer = build(tmp_path, library=SimpleNamespace(DPOTrainer=Watching, DPOConfig=trl.DPOConfig))
    trainer.evaluate(trainer.train_dataset)
    assert names == ["train", "eval"] and trainer._is_vision_dataset is False


def test_only_signature_columns_reach_the_collator(trainer):
    trainer.data_collator = lambda rows: {"columns": list(rows[0])}
    assert "margin" not in batch_of(trainer)["columns"]
    trainer._signature_columns.append("margin")
    assert "margin" in batch_of(trainer)["columns"]


def test_compute_loss_only_calls_the_model_and_reads_its_settings_each_time(trainer):
    batch, calls = batch_of(trainer), []
    expected = trainer.compute_loss(trainer.model, batch)
    chosen, rejected = trainer.compute_ref_log_probs(trainer.ref_model, batch)
    trainer.precompute_ref_logps, trainer.loss_weights, trainer.ref_model = True, [0.5], None

    def model(**inputs):
        calls.append(inputs)
        return trainer.model(**inputs)

    found = trainer._compute_loss(model, batch | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}, False)
    torch.testing.assert_close(found, expected / 2)
    assert [sorted(call) for call in calls] == [["attention_mask", "fused_lm_head", "input_ids", "labels", "use_cache"]]


def test_the_fused_head_scores_shift_labels_on_whatever_states_the_base_model_gives(trainer):
    model, ids = trainer.model, torch.tensor([[5, 6, 7, 8]])
    expected = model(input_ids=ids).logits[0, 2].log_softmax(-1)[9]

    def keep_one(module, args, output):
        output.last_hidden_state = output.last_hidden_state[:, 2:3]

    with model.base_model.register_forward_hook(keep_one):
        output = model(input_ids=ids, shift_labels=torch.tensor([[9]]), fused_lm_head=True)
    torch.testing.assert_close(output.log_probs, expected.view(1, 1))
    assert set(output) == {"loss", "log_probs", "entropy", "mean_logits", "is_top1", "label_mask"}


def test_trainer_does_not_cast_a_sealed_float_under_deepspeed():
    plugin = SimpleNamespace(hf_ds_config=SimpleNamespace(dtype=lambda: torch.bfloat16))
    trainer = Trainer.__new__(Trainer)
    trainer.args, trainer.is_deepspeed_enabled = SimpleNamespace(device="cpu"), True
    trainer.accelerator = SimpleNamespace(state=SimpleNamespace(deepspeed_plugin=plugin))
    batch = {"ref_chosen_logps": torch.tensor([-301.0])}
    assert trainer._prepare_inputs(batch)["ref_chosen_logps"].item() != -301
    assert unsealed(trainer._prepare_inputs(sealed(batch)), "cpu")["ref_chosen_logps"].item() == -301


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_decoders_sequence_head_reads_the_last_token_that_is_not_the_pad_id(architecture):
    model = tiny_model(architecture, auto=AutoModelForSequenceClassification, pad_token_id=0)
    padded, alone = (model(torch.tensor([ids])).logits for ids in ([5, 0, 7, 0, 0], [5, 0, 7]))
    torch.testing.assert_close(padded, alone)


def test_math_verifys_own_time_limit_fails_in_a_thread():
    math_verify = pytest.importorskip("math_verify")
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="threaded"):
        pool.submit(math_verify.parse, "$1$").result()
