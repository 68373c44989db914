"""The example on a model card: code that loads the saved model and runs it on one input."""

import json

import transformers

from ..models.layers import causal_lm
from ..models.loading import task_of
from ..models.model_classes import TASKS
from ..records import Model

_CONTINUE_TEXT = """\
inputs = tokenizer("Once upon a time", return_tensors="pt")"""
_ANSWER_CHAT = """\
messages = [{"role": "user", "content": "What is 17 + 25?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
_GENERATE = """\
output = model.generate(**inputs.to(model.device), max_new_tokens=64)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_SCORE_TEXT = """\
inputs = tokenizer("What is 17 + 25? It is 42.", return_tensors="pt")"""
_SCORE_CHAT = """\
messages = [{"role": "user", "content": "What is 17 + 25?"}, {"role": "assistant", "content": "It is 42."}]
inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")"""
_SCORE = """\
print(model(**inputs.to(model.device)).logits)"""


def usage_example(model: Model, hub_id: str | None, *, is_chat: bool, has_own_base: bool) -> str:
    """Python source. It needs only `transformers` and `peft`, wherever those load the model as it was trained.

    Args:
        hub_id: Where the model is published. With None, the example runs in the model's folder.
        has_own_base: The model is an adapter, and its base was made by the run and is kept beside it.
    """
    task = task_of(type(causal_lm(model)).__name__)
    imports, loading = _loading_lines(model, has_own_base=has_own_base)
    name = 'name = "."  # the folder of this card' if hub_id is None else f"name = {json.dumps(hub_id)}"
    if task is None:
        running = [_ANSWER_CHAT if is_chat else _CONTINUE_TEXT, _GENERATE]
    else:
        running = [_SCORE_CHAT if is_chat else _SCORE_TEXT, _SCORE]
    return "\n".join([*imports, "", name, *loading, "", *running])


def _loading_lines(model: Model, *, has_own_base: bool) -> tuple[list[str], list[str]]:
    """The imports, and the lines that load `tokenizer` and `model` from `name`."""
    base = causal_lm(model)
    class_name = type(base).__name__.removeprefix("FSDP")  # FSDP2 gives the model a subclass.
    task = task_of(class_name)
    has_remote_code = type(base).__module__.startswith("transformers_modules")
    arguments = "name, trust_remote_code=True" if has_remote_code else "name"
    tokenizer = f"tokenizer = AutoTokenizer.from_pretrained({arguments})"

    if model is base and (has_remote_code or hasattr(transformers, class_name)):
        auto_class = TASKS[task or "causal_lm"].auto_class.__name__
        imports = [f"from transformers import {auto_class}, AutoTokenizer"]
        return imports, [tokenizer, f"model = {auto_class}.from_pretrained({arguments})"]

    has_vision_tower = base.config.get_text_config() is not base.config
    is_plain_adapter = not (task or has_own_base or has_vision_tower or getattr(base, "is_quantized", False))
    if model is not base and is_plain_adapter:
        imports = [
            "from peft import AutoPeftModelForCausalLM",
            "from transformers import AutoTokenizer, GenerationConfig",
        ]
        return imports, [
            tokenizer,
            f"model = AutoPeftModelForCausalLM.from_pretrained({arguments})",
            "model.generation_config = GenerationConfig.from_pretrained(name)  # the tokens that end an answer",
        ]

    if task is not None:
        arguments += f', task="{task}", num_labels={base.config.num_labels}'
    imports = ["from hf_rlhf_ext import load_model", "from transformers import AutoTokenizer"]
    return imports, [tokenizer, f"model = load_model({arguments}).eval()"]
