"""What all recipes promise: adapters on quantised weights, resuming, and `accelerate launch`."""

import json
import shutil
from importlib import import_module

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification

from tests.support.launching import ROOT, launch
from tests.support.tiny_ppo import assert_same_weights
from tests.support.tiny_recipes import RECIPES


def auto_class_of(recipe):
    heads = {"value_model": AutoModelForTokenClassification, "reward": AutoModelForSequenceClassification}
    return heads.get(recipe, AutoModelForCausalLM)


@pytest.mark.parametrize("more", ["--load_in_8bit", "--load_in_4bit --dtype auto", "--bf16 --activation_checkpointing"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_adapter_trains_resumes_and_merges(tmp_path, flags_of, recipe, more):
    main, flags = import_module(f"recipes.{recipe}").main, [*flags_of(recipe, tmp_path), "--use_peft", *more.split()]
    main(flags)
    unbroken = load_file(tmp_path / "adapter_model.safetensors")
    unbroken = {name: weight.clone() for name, weight in unbroken.items()}
    shutil.rmtree(tmp_path / "checkpoint-4")
    main([*flags, "--resume_from_checkpoint", "true", "--merge_adapter"])
    assert_same_weights(load_file(tmp_path / "adapter_model.safetensors"), unbroken)
    assert not any(auto_class_of(recipe).from_pretrained(tmp_path / "merged", output_loading_info=True)[1].values())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_accelerate_launches_it_on_two_processes(tmp_path, flags_of, recipe):
    launch("cpu", ROOT / f"recipes/{recipe}.py", *flags_of(recipe, tmp_path))
    assert json.loads((tmp_path / "checkpoint-4/checkpoint.json").read_text())["processes"] == 2
    assert json.loads((tmp_path / "summary.json").read_text())["settings"]["use_cpu"]
    assert not any(auto_class_of(recipe).from_pretrained(tmp_path, output_loading_info=True)[1].values())
