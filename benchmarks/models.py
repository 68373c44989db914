"""The models that are raced: real ones on a CPU, and on a GPU ones built from a config, in bfloat16."""

import random
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DistilBertConfig,
    PreTrainedTokenizerFast,
    Qwen2Config,
)

from .harness import ON_GPU, ROOT

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QWEN2_5 = {"vocab_size": 151_936, "num_key_value_heads": 2, "tie_word_embeddings": True, "pad_token_id": 0}
SHAPES = {
    "0.5B": {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14},
    "1.5B": {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12},
    "3B": {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16},
    "7B": {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    | {"num_key_value_heads": 4, "tie_word_embeddings": False, "vocab_size": 152_064},
}
RACED = ("0.5B", "1.5B")

_SMALL = {"vocab_size": 32_768, "hidden_size": 512, "tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": 1}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _SMALL
    | {"num_hidden_layers": 20, "intermediate_size": 1792, "num_attention_heads": 4, "num_key_value_heads": 1}
    | {"head_dim": 256, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "lfm2": _SMALL
    | {"num_hidden_layers": 16, "intermediate_size": 2816, "num_attention_heads": 8, "num_key_value_heads": 4}
    | {"block_auto_adjust_ff_dim": False, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "gemma4_text": _SMALL
    | {"num_hidden_layers": 20, "intermediate_size": 1536, "num_attention_heads": 4, "num_key_value_heads": 1}
    | {"head_dim": 128, "global_head_dim": 256, "sliding_window": 256, "num_kv_shared_layers": 8}
    | {"vocab_size_per_layer_input": 32_768, "hidden_size_per_layer_input": 32, "final_logit_softcapping": 30.0},
    "gpt_oss": _SMALL
    | {"num_hidden_layers": 12, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 2}
    | {"head_dim": 64, "sliding_window": 128, "num_local_experts": 8, "num_experts_per_tok": 2},
}
"""Models of about 100M weights, with the layers of Qwen 3.5, LFM2, Gemma 4 and GPT-OSS. They have random weights."""


def model_of(name: str, auto: Any = AutoModelForCausalLM, **settings: Any) -> Any:
    torch.manual_seed(0)
    if name in FAMILIES:
        return auto.from_config(AutoConfig.for_model(name, **FAMILIES[name] | settings), dtype=torch.float32)
    if name not in SHAPES:
        return auto.from_pretrained(name, dtype=torch.float32, **settings)
    with torch.device("cuda" if ON_GPU else "cpu"):
        return auto.from_config(Qwen2Config(**QWEN2_5 | SHAPES[name] | settings), dtype=torch.bfloat16)


def tokenizer_of(name: str) -> Any:
    if name in FAMILIES:
        return word_tokenizer(FAMILIES[name]["vocab_size"])
    tokenizer = word_tokenizer(int(QWEN2_5["vocab_size"])) if name in SHAPES else AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def judge_for(name: str) -> dict[str, Any]:
    """Arguments for `Sentiment`."""
    if name not in SHAPES:
        return {"model": JUDGE}
    config = DistilBertConfig(id2label={0: "negative", 1: "positive"})
    return {
        "model": AutoModelForSequenceClassification.from_config(config),
        "tokenizer": word_tokenizer(config.vocab_size),
    }


def prompts_for(name: str) -> list[str]:
    if name in SHAPES:
        return [random_words(64, seed) for seed in range(512)]
    return (ROOT / "recipes/samples/review_openings.txt").read_text().splitlines()


def random_words(count: int, seed: int, vocabulary: int = 30_000) -> str:
    """Text of exactly `count` tokens, for a model that was built from a config."""
    return " ".join(f"w{index}" for index in random.Random(seed).choices(range(3, vocabulary), k=count))


def word_tokenizer(count: int) -> Any:
    vocabulary = {
        word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *(f"w{i}" for i in range(3, count))])
    }
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")
