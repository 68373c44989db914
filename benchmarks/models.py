"""The models that are raced: real ones on a CPU, and on a GPU ones built from a config, in bfloat16."""

import random
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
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


def model_of(name: str, auto: Any = AutoModelForCausalLM, **settings: Any) -> Any:
    torch.manual_seed(0)
    if name not in SHAPES:
        return auto.from_pretrained(name, dtype=torch.float32, **settings)
    with torch.device("cuda" if ON_GPU else "cpu"):
        return auto.from_config(Qwen2Config(**QWEN2_5 | SHAPES[name] | settings), dtype=torch.bfloat16)


def tokenizer_of(name: str) -> Any:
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
