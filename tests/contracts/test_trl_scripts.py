"""What the recipes' flags and the reward protocol rely on in TRL."""

import inspect
from dataclasses import dataclass

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification
from trl.models.utils import add_hooks, remove_hooks

from tests.support.tiny import byte_tokenizer, tiny_model


@dataclass
class Flags:
    size: int = 1
    rate: float | None = None
    switch: bool | None = None


def test_the_parser_goes_through_the_methods_that_we_override_and_flags_win_over_the_file(tmp_path):
    types, calls = {}, []

    class Watched(trl.TrlParser):
        def add_argument(self, *names, **options):
            types[names[0]] = getattr(options.get("type"), "__name__", None)
            return super().add_argument(*names, **options)

        def set_defaults_with_config(self, **settings):
            calls.append(settings)
            return super().set_defaults_with_config(**settings)

        def parse_known_args(self, args=None, namespace=None):
            calls.append(args)
            namespace, unknown = super().parse_known_args(args, namespace)
            namespace.switch = True
            return namespace, unknown

    (tmp_path / "flags.yaml").write_text("size: 2\nrate: 0.5\n")
    (flags,) = Watched([Flags]).parse_args_and_config(["--config", str(tmp_path / "flags.yaml"), "--size", "3"])
    assert flags == Flags(3, 0.5, True)
    assert calls == [{"size": 2, "rate": 0.5}, ["--size", "3"]]
    assert types == {"-h": None, "--size": "int", "--rate": "float", "--switch": "string_to_bool"}


def test_by_default_the_model_flags_ask_for_float32_weights_and_nothing_else():
    flags = trl.ModelConfig()
    assert (flags.dtype, flags.model_revision, flags.attn_implementation) == ("float32", None, None)
    assert trl.get_peft_config(flags) is None and trl.get_quantization_config(flags) is None


def test_the_flags_give_the_same_adapter_and_4_bit_settings_as_load_model_does():
    flags = trl.ModelConfig(use_peft=True, load_in_4bit=True)
    adapter, bits = trl.get_peft_config(flags), trl.get_quantization_config(flags)
    assert (adapter.r, adapter.lora_alpha) == (16, 32)
    assert (bits.bnb_4bit_quant_type, bits.bnb_4bit_compute_dtype) == ("nf4", torch.float32)


def test_the_switches_for_zero3s_hooks_take_the_engine_alone():
    assert [list(inspect.signature(switch).parameters) for switch in (add_hooks, remove_hooks)] == [["model"]] * 2


def test_grpo_calls_a_reward_by_keyword_with_these_arguments(tmp_path):
    calls, tokenizer = [], byte_tokenizer()

    def reward(**arguments):
        calls.append(arguments)
        return [1.0, None]

    sizes = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2}
    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, save_strategy="no", disable_tqdm=True, **sizes)
    rows = Dataset.from_list([{"prompt": "Hi", "ground_truth": "7"}])
    trl.GRPOTrainer(tiny_model("llama", tokenizer), reward, args, rows, processing_class=tokenizer).train()
    (call,) = calls
    fixed = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
    assert call.keys() == fixed | {"ground_truth"}
    assert (call["prompts"], call["ground_truth"]) == (["Hi"] * 2, ["7"] * 2)
    assert call["completions"] == tokenizer.batch_decode(call["completion_ids"], skip_special_tokens=True)


def test_trl_trains_a_reward_model_on_raw_text_with_an_eos_at_its_end(tmp_path):
    tokenizer = byte_tokenizer()
    model = tiny_model("llama", tokenizer, auto=AutoModelForSequenceClassification, num_labels=1)
    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    args = trl.RewardConfig(str(tmp_path), use_cpu=True, bf16=False)
    trainer = trl.RewardTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
    assert tokenizer.decode(trainer.train_dataset[0]["chosen_ids"]) == "ab<eos>"
