"""What is saved loads as the model that was trained, or the run is refused before its first step."""

import copy
import random
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

from hf_rlhf_ext import DPOConfig, DPOTrainer, PPOConfig, SFTCollator, cli, load_model, merge_adapter
from hf_rlhf_ext.scripting import RecipeArguments, train_and_save, warm_up
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import make_trainer, weights

IDS = torch.arange(1, 25)[None]
ROWS = [{"prompt": "the film", "completion": " is long"}, {"prompt": "a", "completion": " story"}]
INITS = [True, False, "gaussian", "pissa", "pissa_niter_4", "olora", "orthogonal"]
WAYS = {
    "architecture": ["llama", "gpt2", "mixtral"],
    "tied": [False, True],
    "start": ["files", "relative path", "memory", "added tokens", "merged", "warm-up", "8-bit", "4-bit"],
    "modules": [None, "default", "all-linear", "head", "embeddings", "both", "whole head", "tokens"],
    "init": INITS,
    "trainer": ["ppo", "sft", "dpo"],
}


def drawn(count):
    """Each value of each setting comes up equally often."""
    rng = random.Random(0)
    columns = {name: rng.sample((values * count)[:count], count) for name, values in WAYS.items()}
    return [{name: column[index] for name, column in columns.items()} for index in range(count)]


KNOWN_FAULTS = [
    {"start": "merged"},
    {"modules": "head"},
    {"modules": "embeddings"},
    {"init": "pissa_niter_4"},
    {"start": "warm-up"},
    {"start": "relative path"},
]
PLAIN = {"architecture": "llama", "tied": True, "start": "files", "modules": "default", "init": True, "trainer": "ppo"}


@torch.no_grad()
def logits_of(model):
    return model.eval()(IDS).logits.float()


def saved_base(folder, architecture="llama", **settings):
    experts = {"num_local_experts": 2} if architecture == "mixtral" else {}
    model = tiny_model(architecture, byte_tokenizer(), initializer_range=0.1, hidden_size=64, **experts | settings)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def adapter_for(way):
    attention, embeddings = ("c_attn", "wte") if way["architecture"] == "gpt2" else ("q_proj", "embed_tokens")
    own = {"head": ["lm_head"], "embeddings": [embeddings], "both": [embeddings, "lm_head"]}.get(way["modules"], [])
    return way["modules"] and LoraConfig(
        r=4,
        target_modules="all-linear" if way["modules"] == "all-linear" else [attention, *own],
        modules_to_save=["lm_head"] if way["modules"] == "whole head" else None,
        trainable_token_indices=[3, 4] if way["modules"] == "tokens" else None,
        init_lora_weights=way["init"],
        fan_in_fan_out=way["architecture"] == "gpt2",
        task_type="CAUSAL_LM",
    )


def model_for(way, base, run):
    """The model, its tokenizer, and how it is quantised."""
    tokenizer, start = byte_tokenizer(), way["start"]
    made = saved_base(base, way["architecture"], tie_word_embeddings=way["tied"])
    if start in ("8-bit", "4-bit"):
        bits = {"load_in_8bit": True} if start == "8-bit" else {"load_in_4bit": True}
        return load_model(base, peft_config=adapter_for(way), **bits), tokenizer
    if start == "warm-up":
        base = warm_up(RecipeArguments(model_name_or_path=str(base)), PPOConfig(str(run)), ROWS).model_name_or_path
    model = made if start == "memory" else load_model(base.name if start == "relative path" else base)
    if start == "added tokens":
        tokenizer.add_tokens(["<new>"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if start == "merged":
        model = merge_adapter(get_peft_model(model, adapter_for(way | {"modules": "default", "init": False})))
    return get_peft_model(model, adapter_for(way)) if way["modules"] else model, tokenizer


def trainer_for(kind, model, tokenizer, run):
    settings = {"max_steps": 2, "learning_rate": 1e-2, "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    if kind == "ppo":
        return make_trainer(run, model, tokenizer=tokenizer, **settings)
    if kind == "dpo":
        pairs = [{"prompt": "a", "chosen": " good", "rejected": " bad"}]
        return DPOTrainer(model, None, DPOConfig(str(run), **settings), None, Dataset.from_list(pairs), None, tokenizer)
    collator = SFTCollator(tokenizer)
    return Trainer(model, TrainingArguments(str(run), **settings), collator, collator.prepare(ROWS), None, tokenizer)


def name_of(way):
    return "-".join(map(str, way.values()))


@pytest.mark.parametrize(
    "way",
    [
        *(PLAIN | fault for fault in KNOWN_FAULTS),
        *drawn(24),
        *(pytest.param(x, marks=pytest.mark.slow) for x in drawn(168)),
    ],
    ids=name_of,
)
def test_any_model_is_saved_as_it_was_trained_and_loads_from_a_moved_folder(tmp_path, monkeypatch, way):
    monkeypatch.chdir(tmp_path)
    run, moved, is_quantised = tmp_path / "run", tmp_path / "far" / "away", way["start"].endswith("-bit")
    try:
        model, tokenizer = model_for(way, tmp_path / "start", run)
    except (
        ValueError,
        TypeError,
        RuntimeError,
        AttributeError,
    ):  # peft has no such initialisation for these layers, or there is no adapter
        assert is_quantised or way["init"] not in (True, False, "gaussian")
        return
    if way["trainer"] == "dpo" and (way["modules"] in ("head", "both") or way["modules"] == "tokens" and way["tied"]):
        with pytest.raises(ValueError, match="lm_head"):
            trainer_for("dpo", model, tokenizer, run)
        return
    before, trainer = logits_of(model), trainer_for(way["trainer"], model, tokenizer, run)
    try:
        train_and_save(trainer, RecipeArguments())
    except ValueError as error:
        assert is_quantised and "quantised model" in str(error) and trainer.state.global_step == 0
        return
    trained = logits_of(trainer.model)
    assert (trained - before).abs().max() > 1e-2
    shutil.move(run, moved)
    monkeypatch.chdir(moved.parent)

    def assert_is_trained(model, atol=1e-4):
        torch.testing.assert_close(logits_of(model), trained, atol=atol, rtol=0)

    assert_is_trained(loaded := load_model(moved))
    if not way["modules"]:
        return assert_is_trained(AutoModelForCausalLM.from_pretrained(moved))
    own = [path for path in (moved / "base", moved / "warm_up") if path.is_dir()]
    assert bool(own) == (
        way["start"] not in ("files", "relative path") and not is_quantised or way["init"] in INITS[3:6]
    )
    if is_quantised:
        config = BitsAndBytesConfig.from_dict(loaded.config.quantization_config.to_dict())
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "start", quantization_config=config, dtype=torch.float32)
        assert_is_trained(PeftModel.from_pretrained(base, moved), atol=0.1)  # it may repack them for inference
    elif own:
        assert_is_trained(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(own[0]), moved))
    else:
        assert_is_trained(AutoModelForCausalLM.from_pretrained(moved))
    cli.main(["merge", str(moved)])
    # An 8-bit layer also rounds its inputs, which the merged model does not.
    assert_is_trained(AutoModelForCausalLM.from_pretrained(moved / "merged"), 0.15 if way["start"] == "8-bit" else 2e-4)


def test_checkpoints_and_a_save_elsewhere_each_find_a_base_that_no_files_held(tmp_path):
    settings = {"max_steps": 2, "save_strategy": "steps", "trainer": {"peft_config": LoraConfig()}}
    (trainer := make_trainer(tmp_path / "run", "llama", **settings)).train()
    trainer.save_model(str(tmp_path / "elsewhere"))
    shutil.move(tmp_path / "run", tmp_path / "moved")
    for folder in ("moved/checkpoint-2", "elsewhere"):
        torch.testing.assert_close(logits_of(load_model(tmp_path / folder)), logits_of(trainer.model))
        shutil.rmtree(tmp_path / "moved", ignore_errors=True)


def test_a_trained_weight_that_an_adapter_would_not_save_is_refused(tmp_path):
    model = get_peft_model(tiny_model("llama", byte_tokenizer()), LoraConfig())
    model.base_model.model.model.norm.requires_grad_()
    with pytest.raises(ValueError, match="model.norm.weight is trained, but is no part of the adapter"):
        make_trainer(tmp_path, model).train()


def test_other_settings_for_a_saved_adapter_are_refused_and_use_peft_alone_goes_on_with_it(tmp_path):
    saved_base(tmp_path / "start")
    load_model(tmp_path / "start", peft_config=LoraConfig(r=4)).save_pretrained(folder := str(tmp_path / "adapter"))
    with pytest.raises(ValueError, match="an adapter with r=4, and the new settings ask for 32"):
        make_trainer(tmp_path, folder, trainer={"peft_config": LoraConfig(r=32)})
    with pytest.raises(ValueError, match="ask for 32"):
        RecipeArguments(model_name_or_path=folder, use_peft=True, lora_r=32).load_model()
    assert RecipeArguments(model_name_or_path=folder, use_peft=True).load_model().active_peft_config.r == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", WAYS["trainer"])
def test_a_model_that_transformers_loaded_in_16_bits_learns_as_in_float32(tmp_path, kind, dtype):
    saved_base(tmp_path / "start").to(dtype).save_pretrained(tmp_path / "start")
    assert (half := AutoModelForCausalLM.from_pretrained(tmp_path / "start")).dtype == dtype
    found = []
    for index, model in enumerate([copy.deepcopy(half).float(), half]):
        train_and_save(trainer := trainer_for(kind, model, byte_tokenizer(), tmp_path / str(index)), RecipeArguments())
        found.append(weights(trainer))
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_16_bits_that_the_user_asks_for_stand(tmp_path):
    saved_base(tmp_path / "start")
    (trainer := make_trainer(tmp_path, load_model(tmp_path / "start", dtype=torch.bfloat16), max_steps=1)).train()
    assert trainer.model.dtype == torch.bfloat16
