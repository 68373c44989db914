"""`hf-rlhf-ext merge`: fold a saved adapter into its base model."""

import argparse
from pathlib import Path

import torch

from ..models.adapters import merge_adapter
from ..models.loading import load_with_its_head, tokenizer_of
from ..models.precision import saving_in_dtype
from ..models.stop_tokens import add_stop_tokens
from ..runtime.checkpoints import saving_into


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="hf-rlhf-ext merge", description="Fold a saved adapter into its base model.")
    parser.add_argument("adapter", type=Path, help="the folder of a run with --use_peft, or one of its checkpoints")
    parser.add_argument("--output_dir", type=Path, help="where the merged model is saved (default: ADAPTER/merged)")
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="the dtype of the saved weights"
    )
    arguments = parser.parse_args(argv)
    adapter = arguments.adapter
    folder = arguments.output_dir or adapter / "merged"
    if not (adapter / "adapter_config.json").is_file():
        raise ValueError(f"{adapter} holds no adapter: it has no adapter_config.json.")
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose another --output_dir, or delete it.")

    model = merge_adapter(load_with_its_head(adapter)).float()
    tokenizer = tokenizer_of(adapter)
    add_stop_tokens(model, tokenizer)  # An adapter that another trainer saved has no generation config.
    with saving_into(folder), saving_in_dtype(model, getattr(torch, arguments.dtype)):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"Saved in {folder}")
