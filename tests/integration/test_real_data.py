import json

import pytest

from hf_rlhf_ext import DPOCollator, PromptCollator, SFTCollator, StepCollator, ValueCollator, load_rows
from tests.support.rows import target_runs

COLLATORS = {
    "sft": SFTCollator,
    "preference": DPOCollator,
    "prompt": PromptCollator,
    "value": ValueCollator,
    "stepwise": StepCollator,
}
ROWS = {
    "imdb_reviews.csv": {"sft": 1000, "prompt": 1000},
    "c4_text.jsonl": {"sft": 300, "prompt": 300},
    "seed_tasks.jsonl": {"sft": 175, "prompt": 175},
    "oasst1_messages.jsonl": {"sft": 928, "preference": 1021, "prompt": 766},
    "sharegpt_tools.json": {"sft": 300, "prompt": 300},
    "sharegpt_pairs.json": {"sft": 300, "preference": 300, "prompt": 300, "value": 600},
    "ultrafeedback_flat.jsonl": {"sft": 200, "preference": 199, "prompt": 200, "value": 398},
    "ultrafeedback_messages.jsonl": {"sft": 16, "preference": 16, "prompt": 16, "value": 32},
    "verl_gsm8k.parquet": {"prompt": 1319},
    "verl_math.parquet": {"prompt": 500},
    "bootcamp_game24.jsonl": {"prompt": 64},
    "bootcamp_arithmetic.jsonl": {"prompt": 64},
    "gsm8k_test.jsonl": {"sft": 1319, "prompt": 1319},
    "processbench_gsm8k.json": {"stepwise": 400, "value": 400, "prompt": 400},
    "prm800k_raw.jsonl": {"stepwise": 6, "value": 6, "prompt": 6},
    "math_shepherd.jsonl": {"stepwise": 7, "value": 7, "prompt": 7},
}


@pytest.mark.parametrize(
    "share", [pytest.param(20, id="first-rows"), pytest.param(None, id="all", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ROWS)
def test_a_public_file_loads_and_collates_in_each_kind_that_fits(
    real_data, gpt2_tokenizer, smol_tokenizer, name, share
):
    for kind, collator in COLLATORS.items():
        if kind not in ROWS[name]:
            with pytest.raises(ValueError, match="cannot tell which columns"):
                load_rows(real_data / name, kind)
            continue
        rows = load_rows(real_data / name, kind)
        assert len(rows) == ROWS[name][kind]
        for tokenizer in (gpt2_tokenizer, smol_tokenizer):
            collate = collator(tokenizer, 1024)
            prepared = collate.prepare(rows.take(min(share or len(rows), len(rows))))
            batch = collate(list(prepared))
            assert len(batch["input_ids"]) == len(prepared) * (1 + (kind == "preference"))
            assert batch["input_ids"].shape[1] <= 1024
            if kind in ("sft", "stepwise"):
                assert (batch["labels"] != -100).any(-1).all()


def test_the_targets_of_real_tool_chats_are_the_files_own_assistant_turns(real_data, smol_tokenizer):
    records = json.loads((real_data / "sharegpt_tools.json").read_text())[:60]
    rows = SFTCollator(smol_tokenizer).prepare(load_rows(real_data / "sharegpt_tools.json", "sft", split="train[:60]"))
    for record, row in zip(records, rows, strict=True):
        turns = [turn for turn in record["conversations"] if turn["from"] in ("gpt", "function_call")]
        for turn, run in zip(turns, target_runs(smol_tokenizer, row["labels"]), strict=True):
            read = str.strip if turn["from"] == "gpt" else json.loads
            assert read(run.removesuffix("<|im_end|>")) == read(turn["value"])


def test_objects_in_bootcamp_and_verl_rows_survive_mixing(real_data):
    names = ["bootcamp_game24.jsonl", "bootcamp_arithmetic.jsonl"]
    written = [json.loads(line)["ground_truth"] for name in names for line in (real_data / name).open()]
    rows = load_rows([real_data / name for name in [*names, "verl_gsm8k.parquet"]], "prompt")
    assert rows[:129]["ground_truth"] == [*written, "18"]
