"""Real architectures at toy sizes."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_rlhf_ext.models.loading import unsharded_loading

ARCHITECTURES = ["gpt2", "llama", "qwen2", "gpt_neox"]


def tiny_config(architecture="gpt2", tokenizer=None, **overrides):
    settings = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    if tokenizer is not None:
        settings = {
            "vocab_size": len(tokenizer),
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        }
    settings |= {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 256}
    if architecture not in ("gpt2", "bloom"):
        settings["intermediate_size"] = 64
    if architecture not in ("gpt2", "bloom", "gpt_neox"):
        settings["num_key_value_heads"] = 2
    return AutoConfig.for_model(architecture, **settings | overrides)


def tiny_model(architecture="gpt2", tokenizer=None, *, auto=AutoModelForCausalLM, seed=0, **overrides):
    """A seeded model in evaluation mode; `overrides` go to its config."""
    with torch.random.fork_rng(), unsharded_loading():
        torch.manual_seed(seed)
        return auto.from_config(tiny_config(architecture, tokenizer, **overrides)).eval()


def byte_tokenizer():
    """A byte-level BPE with no merges: 257 tokens, and nothing to download."""
    vocabulary = {token: i for i, token in enumerate(["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", bos_token="<eos>")
