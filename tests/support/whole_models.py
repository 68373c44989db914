"""Current models as their makers publish them, with a vision tower, at toy size."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.tiny import byte_tokenizer, tiny_config

END_OF_TURN = "<|im_end|>"
CHAT_ML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = {
    "qwen3_5": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma4": {
        "head_dim": 8,
        "global_head_dim": 8,
        "sliding_window": 16,
        "final_logit_softcapping": 30.0,
        "vocab_size_per_layer_input": 261,
        "hidden_size_per_layer_input": 8,
    },
    "llama4": {"head_dim": 8, "intermediate_size_mlp": 32, "num_local_experts": 2},
}
_VISION = {
    "qwen3_5": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "llama4": _TOWER
    | {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
}
WHOLE_MODELS = list(_TEXT)


def base_model_tokenizer():
    """Like a base model's: its chat template ends a turn with a token that is not its EOS."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", END_OF_TURN, "<pad>", "<unk>"], special_tokens=True)
    tokenizer.pad_token = "<pad>"
    tokenizer.unk_token = "<unk>"
    tokenizer.chat_template = CHAT_ML
    return tokenizer


def save_model(folder, architecture):
    """Save one of `WHOLE_MODELS`, or any plain architecture, with `base_model_tokenizer`. Returns the folder's name."""
    tokenizer = base_model_tokenizer()
    settings = {"num_hidden_layers": 2, "initializer_range": 0.1}
    torch.manual_seed(0)
    if architecture in WHOLE_MODELS:
        text = tiny_config(f"{architecture}_text", tokenizer, **settings, **_TEXT[architecture])
        config = AutoConfig.for_model(architecture, text_config=text.to_dict(), vision_config=_VISION[architecture])
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(tiny_config(architecture, tokenizer, **settings))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
