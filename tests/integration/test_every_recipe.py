"""What all recipes promise: adapters on quantised weights, resuming, and `accelerate launch`."""

import json
import shutil
from importlib import import_module

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification

from tests.launching import ROOT, launch
from tests.tiny import byte_tokenizer, tiny_model
from tests.tiny_ppo import assert_same_weights

RECIPES = {
    "ppo_imdb": f"--dataset {ROOT}/recipes/samples/review_openings.txt --eval_episodes 4 --num_rollouts 8",
    "sft": "--train_size 16 --eval_size 2 --test_size 2 --max_length 64",
    "dpo": "--eval_share 0.03",
    "value_model": "--eval_share 0.01",
    "rl_math": "--eval_size 4 --num_rollouts 8",
    "ppo": "--eval_size 4 --num_rollouts 8 --num_layers_unfrozen 2 --max_completion_length 4 --entropy_coef 0.1",
}


@pytest.fixture(scope="module")
def flags_of(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("models"), byte_tokenizer()
    labels = {0: "negative", 1: "positive"}
    judge = tiny_model("gpt2", tokenizer, auto=AutoModelForSequenceClassification, id2label=labels)
    for name, model in [("policy", tiny_model("llama", tokenizer, hidden_size=64)), ("judge", judge)]:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    common = f"--model_name_or_path {folder}/policy --max_steps 4 --per_device_train_batch_size 2 --save_strategy steps"
    common += " --save_steps 2 --save_total_limit 2 --disable_tqdm true"
    own = RECIPES | {"ppo_imdb": f"{RECIPES['ppo_imdb']} --reward_model {folder}/judge"}
    return lambda recipe, output: f"{common} {own[recipe]} --output_dir {output}".split()


def auto_class_of(recipe):
    return AutoModelForTokenClassification if recipe == "value_model" else AutoModelForCausalLM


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
