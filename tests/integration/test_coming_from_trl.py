"""Another trainer's checkpoints, 16-bit models, notebooks and the commands, as a user of TRL meets them."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hf_rlhf_ext.recipes import sft
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from hf_rlhf_ext import cli, load_model
from hf_rlhf_ext.runtime import checkpoints
from tests.support.mock_hub import mock_hub
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, assert_same_weights, logged, make_trainer, weights


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def dtypes_in(folder):
    return {weight.dtype for weight in load_file(folder / "model.safetensors").values()}


@pytest.mark.parametrize("steps", [1, 2])
def test_another_trainers_checkpoint_is_refused_by_name_and_left_alone(tmp_path, flags_of, steps):
    folder = tmp_path / "theirs"
    args = TrainingArguments(folder, max_steps=steps, save_steps=1, use_cpu=True, disable_tqdm=True)
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    theirs = Trainer(tiny_model("gpt2", byte_tokenizer()), args, train_dataset=rows)
    theirs.train()
    before = files_in(folder)
    last = str(folder / f"checkpoint-{steps}")

    message = f"TRL or a plain Trainer saved it.*model={last!r}"
    for output_dir, resume in [(folder, True), (folder, last), (tmp_path / "other", last)]:
        with pytest.raises(ValueError, match=message):
            make_trainer(output_dir).train(resume)
    with pytest.raises(ValueError, match=message):
        sft.main([*flags_of("sft", folder), "--resume_from_checkpoint", "true"])
    assert files_in(folder) == before
    assert torch.equal(make_trainer(tmp_path / "other", last).model.lm_head.weight, theirs.model.lm_head.weight)


def test_a_first_save_of_ours_that_was_cut_short_is_not_taken_for_another_trainers(tmp_path, flags_of, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    flags = [*flags_of("sft", tmp_path), "--max_steps", "2", "--resume_from_checkpoint", "true"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "mark_complete", killed)
        sft.main(flags)
    assert (tmp_path / "checkpoint-2/trainer_state.json").is_file()
    sft.main(flags)
    assert checkpoints.is_complete(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("given_as", ["a folder", "a model"])
def test_a_bfloat16_model_trains_and_resumes_in_float32_and_is_saved_in_bfloat16(tmp_path, caplog, given_as):
    start = tmp_path / "start"
    tiny_model("gpt2", byte_tokenizer()).bfloat16().save_pretrained(start)

    def trainer_in(name):
        model = str(start) if given_as == "a folder" else AutoModelForCausalLM.from_pretrained(start)
        return make_trainer(tmp_path / name, model, max_steps=4, save_strategy="steps", save_steps=2)

    trainer = trainer_in("out")
    trainer.train()
    trained = weights(trainer)
    trainer.save_model()
    assert caplog.text.count("The model came in bfloat16") == 1
    assert_same_weights(weights(trainer), trained)
    assert dtypes_in(tmp_path / "out") == {torch.bfloat16}
    assert dtypes_in(tmp_path / "out/checkpoint-2") == {torch.float32}
    assert (tmp_path / "out/model.safetensors").stat().st_size == (start / "model.safetensors").stat().st_size
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    for name, weight in saved.items():  # within one step of bfloat16
        torch.testing.assert_close(weight.float(), trained[name], rtol=2**-7, atol=0)

    resumed = trainer_in("resumed")
    resumed.train(str(tmp_path / "out/checkpoint-2"))
    assert_same_weights(weights(resumed), trained)


def fraction_of_update_kept(start, trained, saved):
    """The saved model's move from the start, projected on the move that training made."""
    made, kept = (
        torch.cat([(own[name].float() - start[name].float()).flatten() for name in start]) for own in (trained, saved)
    )
    return float(made @ kept / (made @ made))


@pytest.mark.parametrize("bf16", [False, True])
def test_the_model_saved_in_bfloat16_keeps_small_updates_or_is_the_one_that_mixed_precision_ran(tmp_path, bf16):
    tiny_model("gpt2", byte_tokenizer()).bfloat16().save_pretrained(tmp_path / "start")
    start = load_file(tmp_path / "start/model.safetensors")
    trainer = make_trainer(tmp_path / "out", str(tmp_path / "start"), max_steps=2, learning_rate=5e-6, bf16=bf16)
    trainer.train()
    trainer.save_model()
    trained, saved = weights(trainer), load_file(tmp_path / "out/model.safetensors")
    nearest = {name: trained[name].bfloat16() for name in saved}
    assert fraction_of_update_kept(start, trained, nearest) < 0.5
    if bf16:
        assert_same_weights(saved, nearest)
    else:
        assert fraction_of_update_kept(start, trained, saved) == pytest.approx(1, abs=0.1)


def test_an_adapter_that_is_merged_into_bfloat16_keeps_its_small_update(tmp_path):
    tiny_model("llama", byte_tokenizer()).bfloat16().save_pretrained(tmp_path / "start")
    model = load_model(tmp_path / "start", peft_config=LoraConfig(target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=3e-5, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(tmp_path / "adapter")
    byte_tokenizer().save_pretrained(tmp_path / "adapter")
    for dtype in ("float32", "bfloat16"):
        cli.main(["merge", str(tmp_path / "adapter"), "--dtype", dtype, "--output_dir", str(tmp_path / dtype)])
    start, exact, saved = (
        load_file(tmp_path / name / "model.safetensors") for name in ("start", "float32", "bfloat16")
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "bfloat16").dtype == torch.bfloat16
    assert dtypes_in(tmp_path / "bfloat16") == {torch.bfloat16}
    assert fraction_of_update_kept(start, exact, {name: weight.bfloat16() for name, weight in exact.items()}) < 0.5
    assert fraction_of_update_kept(start, exact, saved) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("dtype, expected", [(None, torch.bfloat16), ("float32", torch.float32)])
def test_a_recipe_saves_in_the_dtype_of_the_models_files_unless_one_is_named(tmp_path, flags_of, dtype, expected):
    tiny_model("llama", byte_tokenizer()).bfloat16().save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    flags = [*flags_of("sft", tmp_path / "out"), "--model_name_or_path", str(tmp_path / "start"), "--max_steps", "1"]
    sft.main(flags + ["--dtype", dtype] * bool(dtype))
    assert dtypes_in(tmp_path / "out") == {expected}


def test_torch_dtype_is_followed_in_python_and_pointed_to_dtype_in_yaml(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    assert load_model(tmp_path, torch_dtype=torch.bfloat16).dtype == torch.bfloat16
    (tmp_path / "job.yaml").write_text("torch_dtype: bfloat16\n")
    with pytest.raises(ValueError, match="Its counterpart here is dtype"):
        sft.main(["--config", str(tmp_path / "job.yaml")])


@pytest.mark.parametrize("save_strategy", ["no", "steps"])
def test_each_way_out_that_a_repeated_cell_is_offered_works(tmp_path, save_strategy):
    def cell(folder=tmp_path / "out", resume=None):
        trainer = make_trainer(folder, max_steps=1, save_strategy=save_strategy)
        trainer.train(resume)
        trainer.save_model()

    cell()
    with pytest.raises(FileExistsError) as refusal:
        cell()
    message = str(refusal.value)
    assert ("resume_from_checkpoint=True" in message) == (save_strategy == "steps")
    if save_strategy == "steps":
        cell(resume=True)
    cell(re.search("such as '(.*?)'", message)[1])
    shutil.rmtree(re.search(r"shutil.rmtree\('(.*?)'\)", message)[1])
    cell()


def test_a_notebooks_table_shows_the_reward_the_length_and_the_kl(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    from transformers.utils.notebook import NotebookProgressCallback

    from hf_rlhf_ext.rl.notebook_table import RewardTable

    monkeypatch.setattr("transformers.trainer.DEFAULT_PROGRESS_CALLBACK", NotebookProgressCallback)
    monkeypatch.setattr("hf_rlhf_ext.rl.reporting.is_in_notebook", lambda: True)
    monkeypatch.setattr("IPython.display.display", lambda *_, **__: None)
    pages = []
    monkeypatch.setattr("IPython.display.HTML", pages.append)
    settings = {"max_steps": 2, "disable_tqdm": False, "eval_strategy": "steps", "eval_steps": 2}
    trainer = make_trainer(tmp_path, trainer={"eval_dataset": PROMPTS}, **settings)
    trainer.train()

    def last_table():
        return [re.findall("<t[hd]>(.*)</t[hd]>", row) for row in pages[-1].split("<tr")[1:]]

    headings, first, second = last_table()
    assert headings == ["Step", "Reward", "Length", "KL", "Held-out reward"]
    names = ("step", "reward", "completions/mean_length", "kl", "eval_reward")
    assert second == [f"{logged(trainer, name)[-1]:.4g}" for name in names] and first[-1] == ""

    table = RewardTable()
    table.on_train_begin(trainer.args, trainer.state, trainer.control)
    table.on_log(trainer.args, trainer.state, trainer.control, {"loss": 0.0, "reward": 1.5})
    assert last_table()[1] == ["2", "1.5", "", "", ""]


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A YAML file for `trl grpo` and `trl rloo`, in the current folder with its model, data and reward."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    tiny_model("llama", byte_tokenizer()).save_pretrained("policy")
    byte_tokenizer().save_pretrained("policy")
    for folder, split, count in [("data", "train", 8), ("data", "test", 3), ("unsplit", "train", 8)]:
        Path(folder).mkdir(exist_ok=True)
        rows = (json.dumps({"prompt": f"{split} {number}"}) + "\n" for number in range(count))
        Path(folder, f"{split}.jsonl").write_text("".join(rows))
    Path("own.py").write_text("def length(completions, **_):\n    return [len(text) for text in completions]\n")
    settings = {"model_name_or_path": "policy", "dataset_name": "data", "reward_funcs": ["own.py:length"], "beta": 0.1}
    settings |= {"max_steps": 1, "max_completion_length": 4, "output_dir": "out", "save_strategy": "no"}
    Path("job.yaml").write_text(json.dumps(settings))
    return ["--config", "job.yaml"]


@pytest.mark.parametrize(
    "command, flags, prompts, measured_on",
    [
        ("grpo", "", ["test"] * 3, "held-out prompts"),
        ("rloo", "", ["test"] * 3, "held-out prompts"),
        ("grpo", "--dataset_name unsplit --eval_share 0.25", ["train"] * 2, "held-out prompts"),
        ("grpo", "--dataset_name unsplit --eval_size 4", ["train"] * 4, "training prompts"),
    ],
)
def test_the_commands_end_with_ppos_table_and_summary(job, capsys, command, flags, prompts, measured_on):
    cli.main([command, *job, *flags.split()])
    assert re.search(r"before +after\nreward +[\d.]+ +[\d.]+\n", capsys.readouterr().out)
    summary = json.loads(Path("out/summary.json").read_text())
    assert set(summary) == {"format_version", "settings", "measured_on", "before", "after"}
    assert summary["measured_on"] == measured_on
    assert [sample["prompt"].split()[0] for sample in summary["after"]["samples"]] == prompts
    card = Path("out/README.md").read_text()
    assert f"with {command.upper()}, on `{'unsplit' if flags else 'data'}`" in card
    assert ("Held-out figures" in card) == (measured_on == "held-out prompts")
    assert f"| training rows | {6 if 'eval_share' in flags else 8} |" in card


@pytest.mark.parametrize(
    "flags",
    [
        "--config job.yaml --push_to_hub",
        "grpo --config job.yaml --loss_type dr_grpo",
        "--config job.yaml --normalize_advantages",
        "--model_name_or_path policy --dataset data/train.jsonl --max_completion_length 4"
        " --reward_funcs own.py:length get_soft_overlong_punishment",
    ],
)
def test_check_takes_what_the_training_commands_take_and_leaves_nothing_behind(job, capsys, tmp_path, flags):
    with mock_hub(tmp_path / "cache") as hub:
        cli.main(["check", *flags.split()])
    assert "length" in capsys.readouterr().out
    assert not hub.repos and not Path("out").exists()


def test_check_gives_the_error_of_the_command_that_knows_the_flags(job, capsys):
    with pytest.raises(SystemExit):
        cli.main(["check", *job, "--beta", "-1"])
    assert "error: beta is -1.0" in capsys.readouterr().err
