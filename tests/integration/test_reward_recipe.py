import json

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from hf_rlhf_ext import ValueCollator, cli, load_model, load_rows
from hf_rlhf_ext.models.loading import load_with_its_head
from hf_rlhf_ext.rewards import StepModel
from hf_rlhf_ext.rewards.reward_model import RewardModel
from hf_rlhf_ext.scripting import reward_pairs
from tests.support.rows import assistant, user
from tests.support.tiny import byte_tokenizer, tiny_model


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tiny_model("llama", tokenizer).save_pretrained("base")
    tokenizer.save_pretrained("base")
    lines = (f"Say {n}:,{'yes' + '!' * (n % 3)},{'no' + '!' * (n % 4)}\n" for n in range(40))
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\n" + "".join(lines))

    def run(name, flags):
        cli.main([name, *f"--model_name_or_path base --dataset pairs.csv --output_dir {name} {flags}".split()])
        return json.loads((tmp_path / name / "summary.json").read_text())

    return run


@pytest.mark.parametrize("adapter", ["", "--use_peft"])
def test_the_manuals_way_from_sft_to_reward_to_ppo(command, adapter):
    command("sft", "--packing --max_length 64 --learning_rate 1e-2")
    assert command("reward", f"--model_name_or_path sft --learning_rate 1e-2 {adapter}")["accuracy"] == 1
    flags = "--model_name_or_path sft --reward_model_name_or_path reward --value_model_name_or_path reward"
    summary = command("ppo", f"{flags} --max_steps 2 --num_rollouts 8 --max_completion_length 6")
    assert "rewards/reward/mean" in summary["after"]

    ids = torch.tensor([AutoTokenizer.from_pretrained("reward")("Say 1:yes<eos>")["input_ids"]])
    expected = load_with_its_head("reward").eval()(ids).logits.item()
    assert RewardModel("reward")(["Say 1:", "A longer one"], ["yes", "no"])[0] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="is a reward model"):
        StepModel("reward")


def test_a_value_model_of_preferences_is_a_reward(command):
    command("value_model", "--kind value --learning_rate 1e-2 --num_train_epochs 3")
    batch = ValueCollator(AutoTokenizer.from_pretrained("value_model"))(
        [{"prompt": "Say 1:", "completion": text, "label": True} for text in ("yes", "no")]
    )
    expected = AutoModelForSequenceClassification.from_pretrained("value_model")(**batch).logits.softmax(1)[:, 1]
    found = RewardModel("value_model")(["Say 1:"] * 2, ["yes", "no"])
    assert found == pytest.approx(expected.tolist(), abs=1e-4) and found[0] > found[1]


@pytest.mark.parametrize("has_template", [True, False])
def test_a_chat_is_trained_as_the_ids_that_are_later_scored_and_long_ones_counted(smol_tokenizer, has_template, caplog):
    tokenizer = smol_tokenizer if has_template else byte_tokenizer()
    model, seen = tiny_model("llama", tokenizer, auto=AutoModelForSequenceClassification, num_labels=1), []
    chats = [
        {"chosen": [user("Hi"), assistant(x)], "rejected": [user("Hi"), assistant("No")]} for x in ("Yes", "é " * 99)
    ]
    pairs = reward_pairs(load_rows(Dataset.from_list(chats), kind="preference"), model, tokenizer, 64)
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: seen.extend(args[0].tolist()))
    RewardModel(model, tokenizer)([[user("Hi")]], [[assistant("Yes")]])
    assert list(pairs["chosen_ids"]) == seen and "1 of 2 pairs are dropped" in caplog.text


def test_packing_gives_the_update_of_the_rows_apart(command):
    flags = "--max_steps 1 --per_device_train_batch_size 64 --learning_rate 1 --optim sgd --max_length 64"
    apart, _ = command("sft", flags), command("sft", f"{flags} --packing --output_dir packed")
    found, expected = (AutoModelForCausalLM.from_pretrained(name).state_dict() for name in ("packed", "sft"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert apart["test_loss"] < apart["test_loss_before"]


@pytest.mark.parametrize("recipe", ["sft", "reward"])
def test_merge_gives_a_plain_model_that_computes_what_the_adapter_does(command, recipe):
    command(recipe, "--use_peft --learning_rate 1e-2")
    cli.main(["merge", recipe])
    ids, auto = (
        torch.arange(1, 9)[None],
        AutoModelForCausalLM if recipe == "sft" else AutoModelForSequenceClassification,
    )
    merged = auto.from_pretrained(f"{recipe}/merged")
    torch.testing.assert_close(merged(ids).logits, load_with_its_head(recipe).eval()(ids).logits, atol=1e-4, rtol=0)
    assert not merged.model.layers[0].self_attn.q_proj.weight.equal(
        load_model("base").model.layers[0].self_attn.q_proj.weight
    )
    with pytest.raises(SystemExit):
        cli.main(["merge", recipe])
