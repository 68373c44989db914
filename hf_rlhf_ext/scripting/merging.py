"""`hf-rlhf-ext merge`: a saved adapter, folded into its base model."""

import argparse
from pathlib import Path

import torch
from transformers import GenerationConfig

from ..models.loading import load_with_its_head, tokenizer_of
from ..models.merging import merge_adapter
from ..runtime.checkpoints import saving_into


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="hf-rlhf-ext merge", description=__doc__)
    parser.add_argument("adapter", type=Path, help="a run's folder or checkpoint, trained with --use_peft")
    parser.add_argument("--output_dir", type=Path, help="by default ADAPTER/merged")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="to save in")
    arguments = parser.parse_args(argv)
    adapter, folder = arguments.adapter, arguments.output_dir or arguments.adapter / "merged"
    if not (adapter / "adapter_config.json").is_file():
        raise ValueError(f"{adapter} holds no adapter: it has no adapter_config.json.")
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose another --output_dir, or delete it.")

    model = merge_adapter(load_with_its_head(adapter)).to(getattr(torch, arguments.dtype))
    tokenizer = tokenizer_of(adapter if (adapter / "tokenizer_config.json").is_file() else model)
    if (adapter / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(adapter)
    with saving_into(folder):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"Saved in {folder}")
