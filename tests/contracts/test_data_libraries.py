"""What the loader and the collators rely on in transformers, TRL and datasets."""

import inspect

import datasets
import pyarrow as pa
import pytest
import torch
import trl
from datasets import Dataset

from hf_rlhf_ext import DPOCollator, SFTCollator, load_rows
from tests.support.rows import assistant, targets, user
from tests.support.tiny import tiny_model

CHAT = [user("Hi"), assistant("Hello"), user("Bye"), assistant("See you")]


def trl_batch(trainer, config, tokenizer, rows, tmp_path, **options):
    args = config(output_dir=tmp_path, use_cpu=True, bf16=False, report_to=[], **options)
    more = {"ref_model": tiny_model("llama", tokenizer)} if trainer is trl.DPOTrainer else {}
    made = trainer(tiny_model("llama", tokenizer), args=args, train_dataset=rows, processing_class=tokenizer, **more)
    return made.data_collator(list(made.train_dataset))


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "One text."}, {"text": "Another, longer text.<|im_end|>"}],
        [{"prompt": "Answer: ", "completion": "yes"}, {"prompt": "It was un", "completion": "believable, truly"}],
    ],
)
def test_raw_targets_equal_those_of_trls_sft_trainer(smol_tokenizer, tmp_path, rows):
    theirs = trl_batch(
        trl.SFTTrainer, trl.SFTConfig, smol_tokenizer, load_rows(Dataset.from_list(rows), "sft"), tmp_path
    )
    ours = SFTCollator(smol_tokenizer, 1024)(rows)
    assert torch.equal(ours["input_ids"], theirs["input_ids"])
    assert torch.equal(ours["labels"][:, 1:], theirs["labels"][:, 1:])  # the loss never reads the first


@pytest.mark.parametrize(
    "row, options",
    [({"messages": CHAT}, {"assistant_only_loss": True}), ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {})],
)
def test_chat_targets_equal_trls_but_for_the_newline_after_a_turn(smol_tokenizer, tmp_path, row, options):
    ours = SFTCollator(smol_tokenizer, 1024)([row])
    theirs = trl_batch(trl.SFTTrainer, trl.SFTConfig, smol_tokenizer, Dataset.from_list([row]), tmp_path, **options)
    assert torch.equal(ours["input_ids"], theirs["input_ids"])
    assert smol_tokenizer.decode(targets(ours)) == smol_tokenizer.decode(targets(theirs)).replace("|>\n", "|>")


@pytest.mark.parametrize("row", [{"messages": CHAT}, {"prompt": CHAT[:3], "completion": CHAT[3:]}])
def test_without_assistant_only_loss_chat_targets_equal_trls(smol_tokenizer, tmp_path, row):
    ours = SFTCollator(smol_tokenizer, 1024, assistant_only_loss=False)([row])
    theirs = trl_batch(trl.SFTTrainer, trl.SFTConfig, smol_tokenizer, Dataset.from_list([row]), tmp_path)
    assert torch.equal(ours["labels"][:, 1:], theirs["labels"][:, 1:])


@pytest.mark.parametrize(
    "rows",
    [
        [
            {"prompt": "Answer: ", "chosen": "yes", "rejected": "\nno"},
            {"prompt": "Q", "chosen": " a b", "rejected": " a"},
        ],
        [{"chosen": "The sky is blue.", "rejected": "The sky is green."}],
        [{"prompt": CHAT[:3], "chosen": CHAT[3:], "rejected": [assistant("See nobody ever again")]}],
        [{"chosen": CHAT, "rejected": [*CHAT[:3], assistant("No")]}],
    ],
)
def test_a_preference_batch_equals_that_of_trls_dpo_trainer(smol_tokenizer, tmp_path, rows):
    theirs = trl_batch(trl.DPOTrainer, trl.DPOConfig, smol_tokenizer, Dataset.from_list(rows), tmp_path)
    ours = DPOCollator(smol_tokenizer, 1024)(rows)
    assert {key: value.tolist() for key, value in ours.items()} == {
        key: value.tolist() for key, value in theirs.items()
    }


def test_smollm2s_template_gives_no_assistant_mask_and_drops_tool_calls(smol_tokenizer):
    assert not any(smol_tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True)["assistant_masks"])
    call = assistant("", tool_calls=[{"function": {"name": "CALLED"}}])
    assert "CALLED" not in smol_tokenizer.apply_chat_template([CHAT[0], call], tokenize=False)


def test_every_token_of_a_character_has_that_character_in_its_offsets(gpt2_tokenizer):
    assert gpt2_tokenizer(["a😀b"]).encodings[0].offsets == [(0, 1), (1, 2), (1, 2), (2, 3)]


def test_the_json_feature_of_datasets_changes_values_and_its_codec_can_be_replaced():
    feature = datasets.Json()
    assert feature.decode_example(feature.encode_example("007")) == 7
    assert list(inspect.signature(feature.decode_example).parameters) == ["example_data", "token_per_repo_id"]


def test_datasets_reads_its_offline_flag_at_each_load(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match="OfflineModeIsEnabled"):
        datasets.load_dataset("some/set")


def test_an_arrow_stream_is_mapped_as_it_is_and_a_subclass_of_json_decodes_it(tmp_path):
    class Verbatim(datasets.Json):
        def decode_example(self, example_data, token_per_repo_id=None):
            return f"<{example_data}>"

    features, path = datasets.Features({"mixed": Verbatim()}), str(tmp_path / "rows.arrow")
    with pa.ipc.new_stream(path, features.arrow_schema) as writer:
        writer.write_table(pa.table([pa.array(['"007"', "7"], pa.json_())], schema=features.arrow_schema))
    rows = Dataset.from_file(path, info=datasets.DatasetInfo(features=features))
    assert rows.cache_files == [{"filename": path}]
    assert list(rows.select([1, 0]).with_format(None)) == [{"mixed": "<7>"}, {"mixed": '<"007">'}]


def test_arrow_batches_follow_a_selection_and_a_transform_is_a_custom_format():
    rows = Dataset.from_dict({"n": [0, 1, 2]}).select([2, 0, 1])
    assert [table["n"].to_pylist() for table in rows.with_format("arrow").iter(2)] == [[2, 0], [1]]
    assert rows.with_transform(dict).format["type"] == "custom"


def test_a_batched_map_of_a_stream_may_drop_rows_and_reuse_a_removed_columns_name():
    stream = Dataset.from_dict({"n": [1, 2, 3], "text": list("abc")}).to_iterable_dataset()
    mapped = stream.map(lambda batch: {"n": batch["n"][1:]}, batched=True, remove_columns=stream.column_names)
    assert list(mapped) == [{"n": 2}, {"n": 3}]
