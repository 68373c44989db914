"""SFT and DPO on the files of `sample` train the ids that were sampled, under each of TRL's chat templates."""

import json
import random
import zlib
from collections import Counter

import pytest
from datasets import Dataset

from hf_rlhf_ext import DPOCollator, PPOConfig, SFTCollator, cli, load_rows
from hf_rlhf_ext.rl.prompts import PromptEncoder
from hf_rlhf_ext.scripting import RecipeArguments, write_samples
from hf_rlhf_ext.scripting.best_of_n import rows_of
from tests.support.rows import assistant, system, user, write_jsonl
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.unit.collators.test_every_template import NAMES, TOOLS, with_template

PROMPTS = [[user("Hi")], [system("S"), user("Is it?"), assistant("It is")], [user("A"), assistant("B"), user("C")]]


def sampled_files(folder, tokenizer, rows, **settings):
    """A random model writes broken characters, which no text can spell. Returns what the reward was shown."""
    model, seen = tiny_model("llama", tokenizer, initializer_range=0.1, max_position_embeddings=4096), []
    model.generation_config.eos_token_id = list(range(0, 257, 5))

    def reward(prompt_ids, completion_ids):
        seen.extend(zip(prompt_ids, completion_ids, strict=True))
        return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]

    script = type(
        "Script", (RecipeArguments,), {"load_model": lambda _: model, "load_tokenizer": lambda _: tokenizer}
    )()
    config = PPOConfig(
        str(folder), num_generations=4, num_rollouts=12, max_completion_length=6, disable_tqdm=True, **settings
    )
    write_samples(script, config, Dataset.from_list(rows), [reward], pass_score=None)
    return seen


def trained_ids(folder, tokenizer):
    """(prompt, targets) of SFT's rows, and then of both sides of DPO's."""
    found = []
    for row in SFTCollator(tokenizer).prepare(load_rows(str(folder / "best.jsonl"), "sft")):
        targets = [label for label in row["labels"] if label != -100]
        found.append((row["input_ids"][: -len(targets)], targets))
    for row in DPOCollator(tokenizer).prepare(load_rows(str(folder / "pairs.jsonl"), "preference")):
        found += [(row["prompt_ids"], row["chosen_ids"]), (row["prompt_ids"], row["rejected_ids"])]
    return found


@pytest.mark.parametrize("name", [*NAMES, None])
def test_what_is_trained_is_what_was_sampled(tmp_path, caplog, name):
    rng, tokenizer = random.Random(name), with_template(name) if name else byte_tokenizer()
    settings = rng.choice([None, {"enable_thinking": False}, {"enable_thinking": True, "reasoning_effort": "high"}])
    own = rng.choice([{}, {"tools": json.dumps(TOOLS)}, {"chat_template_kwargs": {"enable_thinking": True}}])
    rows = [{"prompt": prompt, **own} for prompt in PROMPTS] if name else [{"prompt": x} for x in ("a", "b ", "c\n")]
    seen = sampled_files(tmp_path, tokenizer, rows, chat_template_kwargs=settings)
    found = trained_ids(tmp_path, tokenizer)
    assert len(found) >= 6 and all(pair in seen for pair in found) and "encoded from their text" not in caplog.text


def test_an_edited_text_or_another_tokenizer_is_encoded_afresh_and_counted(tmp_path, smol_tokenizer, caplog):
    sampled_files(tmp_path, tokenizer := with_template("qwen2_5"), [{"prompt": prompt} for prompt in PROMPTS])
    first = json.loads((tmp_path / "best.jsonl").read_text().splitlines()[0])
    edited = load_rows(write_jsonl(tmp_path / "edited.jsonl", [first | {"completion": [assistant("Mine")]}]), "sft")
    (row,) = SFTCollator(tokenizer).prepare(edited)
    assert tokenizer.decode([x for x in row["labels"] if x != -100]) == "Mine<|im_end|>"
    assert "1 encoded from their text" in caplog.text
    (row,) = SFTCollator(smol_tokenizer).prepare([first])
    assert smol_tokenizer.decode(row["input_ids"]).count("<|im_start|>") == 3


@pytest.mark.parametrize(
    "name, prompt, text, expected",
    [
        ("deepseek_r1_distill", [user("Q")], "So.\n</think>\n\n4", "<think>\nSo.\n</think>\n\n4"),
        ("qwen2_5", [user("Q"), assistant("It is")], " 4", "It is 4"),
    ],
)
def test_the_text_is_one_whole_turn_for_any_other_trainer_to_read(name, prompt, text, expected):
    line = {"completion": text, "reward": 1, "finished": True, "right": True}
    made = dict(rows_of({"prompt": prompt}, [line], Counter(), PromptEncoder(with_template(name), None, {"x": 1})))
    assert made["best"] == {
        "prompt": [user("Q")],
        "completion": [assistant(expected)],
        "chat_template_kwargs": {"x": 1},
    }


def test_text_prompts_for_a_chat_model_get_the_notice_that_ppo_gives(tmp_path, capsys):
    with_template("qwen2_5").save_pretrained(tmp_path)
    tiny_model("llama", byte_tokenizer()).save_pretrained(tmp_path)
    (tmp_path / "rows.csv").write_text("prompt,ground_truth\nthe film,1\n")
    flags = f"--model_name_or_path {tmp_path} --dataset {tmp_path}/rows.csv --output_dir {tmp_path}/out"
    cli.main(["sample", *flags.split(), "--max_completion_length", "2"])
    assert "the chat template is not used. --as_chat uses it" in capsys.readouterr().err
