"""Making a saved model stop where it was taught to.

A base model's EOS is often not the token with which its chat template ends a turn. After training on chats, the model
writes the template's token, and `generate` stops there only if the generation config lists it.
"""

from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from ..data.encoding import Encoder
from ..data.errors import RowError
from ..records import Message, Model
from .layers import causal_lm


def eos_ids_of(model: Model, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end an answer: the tokenizer's EOS, the generation config's, and the chat template's."""
    end_of_turn = tokenizer.get_added_vocab().get(Encoder(tokenizer).end_of_turn)
    found = [tokenizer.eos_token_id, *_configured_eos_ids(model), end_of_turn]
    return list(dict.fromkeys(token for token in found if token is not None))


def end_of_turn_strings(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The text that ends the chat template's turns, if the tokenizer has no single token for it. Otherwise empty."""
    end_of_turn = Encoder(tokenizer).end_of_turn
    return [end_of_turn] if end_of_turn and end_of_turn not in tokenizer.get_added_vocab() else []


def add_stop_tokens(model: Model, tokenizer: object) -> None:
    """Add to the model's generation config whatever ends an answer under `tokenizer`, which may be a processor.

    Does nothing for a model that does not generate text, such as a reward model.
    """
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    config = getattr(causal_lm(model), "generation_config", None)
    if config is None or not isinstance(tokenizer, PreTrainedTokenizerBase):
        return
    ids = list(dict.fromkeys([*eos_ids_of(model, tokenizer), *_end_of_tool_calls(tokenizer)]))
    if set(ids) != set(_configured_eos_ids(model)):
        config.eos_token_id = ids
    if strings := end_of_turn_strings(tokenizer):
        earlier = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
        config.stop_strings = list(dict.fromkeys([*earlier, *strings]))


def _configured_eos_ids(model: Model) -> list[int]:
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ids is None:
        return []
    return list(ids) if isinstance(ids, list | tuple) else [ids]


def _end_of_tool_calls(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Some templates end a turn that calls tools with a token of its own, such as GPT-OSS's `<|call|>`."""
    if "tool_calls" not in str(tokenizer.chat_template):
        return []
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    chat: list[Message] = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [call, call]},
    ]
    with suppress(RowError):
        rendered = Encoder(tokenizer).chat(chat, {})
        turn = "".join(rendered.text[start:end] for start, end in rendered.ranges)
        # A token that closes each of the two calls does not end the turn.
        return [
            index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special and turn.endswith(token.content) and turn.count(token.content) == 1
        ]
    return []
