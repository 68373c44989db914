"""What `DPOTrainer`, `ValueTrainer` and `MathAnswer` rely on in TRL, transformers and math-verify."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer

from hf_rlhf_ext.runtime.processes import sealed, unsealed
from tests.support.pairs import PAIRS, build
from tests.support.tiny import byte_tokenizer, tiny_model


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


def test_log_probs_are_shifted_and_zero_outside_the_answers_and_the_chosen_come_first(trainer):
    batch = batch_of(trainer)
    outputs = []
    with trainer.model.register_forward_hook(lambda _model, _args, output: outputs.append(output)):
        trainer.compute_loss(trainer.model, batch)
    (output,) = outputs
    assert torch.equal(output.log_probs != 0, batch["completion_mask"][:, 1:].bool())
    sums = trainer.compute_ref_log_probs(trainer.model, batch)
    torch.testing.assert_close(sums, output.log_probs.sum(1).chunk(2))


def test_the_settings_that_we_read_have_these_defaults(trainer):
    args = trainer.args
    assert (args.truncation_mode, args.f_divergence_type, args.loss_type) == ("keep_start", "reverse_kl", ["sigmoid"])
    assert (args.ld_alpha, args.use_weighting, args.disable_dropout) == (None, False, True)
    assert (trainer.loss_types, trainer.loss_weights, trainer.aux_loss_enabled) == (["sigmoid"], [1.0], False)
    assert trl.DPOConfig.gradient_checkpointing is None and trl.DPOConfig.activation_checkpointing is None


def test_the_constructor_runs_the_reference_and_saves_its_log_probs_beside_the_rows(tmp_path):
    Dataset.from_list(PAIRS).save_to_disk(tmp_path / "rows")
    rows = Dataset.load_from_disk(tmp_path / "rows")
    prepared = build(tmp_path, library=trl, rows=rows, precompute_ref_log_probs=True).train_dataset
    assert {"ref_chosen_logps", "ref_rejected_logps"} <= set(prepared.column_names)
    assert {Path(file["filename"]).parent for file in prepared.cache_files} == {tmp_path / "rows"}


def plain_trainer(model, folder):
    args = trl.DPOConfig(str(folder), use_cpu=True, bf16=False)
    return trl.DPOTrainer(model, args=args, train_dataset=Dataset.from_list(PAIRS), processing_class=byte_tokenizer())


def test_with_no_reference_trl_loads_one_by_the_models_name(tmp_path):
    tiny_model("llama", byte_tokenizer()).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    model.lm_head.weight.data.zero_()
    assert plain_trainer(model, tmp_path).ref_model.lm_head.weight.any()


def test_a_trained_adapter_that_the_model_brings_is_copied_as_the_reference_and_the_copy_is_saved_too(tmp_path):
    model = get_peft_model(tiny_model("llama", byte_tokenizer()), LoraConfig(init_lora_weights=False))
    trainer = plain_trainer(model, tmp_path)
    trainer.save_model()
    assert trainer.ref_model is None and list(model.peft_config) == ["default", "ref"]
    assert (tmp_path / "ref/adapter_model.safetensors").is_file()
