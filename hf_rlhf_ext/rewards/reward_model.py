"""A model that scores prompt and completion together, and the text that it is given, in training and as a reward."""

from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix
from pathlib import Path

from datasets import Dataset
from jinja2 import TemplateError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..data.encoding import template_options
from ..data.errors import count_and_warn
from ..data.examples import split_pair
from ..data.messages import as_turns, tools_as_text
from ..data.padding import pad_id_of
from ..models.loading import is_value_model, longest_input
from ..records import Content, Message, Row
from ..terminal import get_logger
from .classifier import Classifier, EncodedText
from .protocol import model_texts, prompt_text, template_columns
from .step_model import StepModel

logger = get_logger(__name__)


class RewardModel:
    """Scores a prompt and its completion together.

    A long prompt loses its start. A completion that still does not fit the model's context gets None, and so does one
    that the model's chat template cannot render.

    Args:
        model: A Hub id, a folder or a loaded model. It has a single output, as TRL's `RewardTrainer` makes; or it is
            one of `ValueTrainer`'s, and its value for the whole completion is the score.
        tokenizer: By default, the one that is saved with the model.
    """

    def __init__(self, model: str | Path | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self.classifier = classifier = Classifier(model, tokenizer)
        self.__name__ = Path(classifier.name).name
        self._value_model: StepModel | None = None
        self._counts: Counter[str] = Counter()
        config = classifier.model.config
        if config.num_labels != 1:
            if not is_value_model(config):
                raise ValueError(
                    f"{classifier.name} has the labels {', '.join(config.id2label.values())}, where a reward model has "
                    f"one output. Choose a label with Sentiment(label, model={classifier.name!r})."
                )
            self._value_model = StepModel(classifier.model, tokenizer=classifier.tokenizer)

    def __call__(
        self, prompts: Sequence[Content], completions: Sequence[Content], **columns: object
    ) -> list[float | None]:
        rows = template_columns(columns, len(prompts))
        if self._value_model is not None:
            return self._value_model._whole_values(prompts, model_texts(completions, None), rows)

        counts: Counter[str] = Counter()
        ids = [self._input_ids(*example, counts) for example in zip(prompts, completions, rows, strict=True)]
        count_and_warn(self.classifier.name, self._counts, counts)
        scores = self.classifier.forward(ids)[:, 0].tolist()
        return [score if row_ids else None for score, row_ids in zip(scores, ids, strict=True)]

    def _input_ids(self, prompt: Content, completion: Content, row: Row, counts: Counter[str]) -> list[int]:
        """The model's input, which is empty if the model cannot read all of the completion."""
        try:
            text = self._encode(prompt, completion, row)
        except (TemplateError, TypeError, RecursionError):
            self._encode(prompt, "", row)  # raises again, unless the fault lies in what the policy wrote
            counts["scored None, as the chat template cannot render the completion"] += 1
            return []

        excess = len(text.body) - self.classifier.room(text)
        if excess <= 0:
            return text.enclose(text.body)
        prompt_length = len(commonprefix([text.body, self._encode(prompt, "", row).body]))
        if excess > prompt_length:
            counts[f"scored None, as the completion is longer than {self.classifier.max_length} tokens"] += 1
            return []
        counts[f"cut to its {self.classifier.max_length} tokens, at the start of the prompt"] += 1
        return text.enclose(text.body[excess:])

    def _encode(self, prompt: Content, completion: Content, row: Row) -> EncodedText:
        tokenizer = self.classifier.tokenizer
        text = _render(prompt, completion, row, tokenizer, self.classifier.model.config)
        return self.classifier.encode([text], add_special_tokens=not _is_templated(prompt, tokenizer))[0]


def encode_pairs(
    rows: Dataset, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int | None
) -> Dataset:
    """Encode preference rows for TRL's `RewardTrainer`, exactly as the trained model will later read them as a reward.

    Args:
        rows: Preference rows, as `load_rows` gives them.
        model: The model to train. Its config gets the tokenizer's pad token.
        tokenizer: The model's tokenizer.
        max_length: The most tokens on either side; None for the model's context. A longer pair is dropped, as TRL
            does, and counted.

    Returns:
        A dataset with the columns `chosen_ids`, `rejected_ids` and `margin`.
    """
    if "weight" in rows.column_names and set(rows["weight"]) - {None, 1}:
        raise ValueError('A reward model cannot weigh its pairs. Leave that column out, with columns={"weight": None}.')
    model.config.get_text_config().pad_token_id = pad_id_of(tokenizer)
    context = longest_input(model.config, tokenizer)
    limit = min(max_length or context, context)

    def encode_side(prompt: Content, completion: Content, row: Row) -> list[int]:
        text = _render(prompt, completion, row, tokenizer, model.config)
        return tokenizer(text, add_special_tokens=not _is_templated(prompt, tokenizer), verbose=False)["input_ids"]

    def encode_pair(row: Row) -> Row:
        chosen, rejected = split_pair({name: value for name, value in row.items() if value is not None})
        return {
            "chosen_ids": encode_side(*chosen, row),
            "rejected_ids": encode_side(*rejected, row),
            "margin": float(row.get("margin") or 0),
        }

    pairs = rows.map(encode_pair, remove_columns=rows.column_names)
    kept = pairs.filter(lambda pair: max(len(pair["chosen_ids"]), len(pair["rejected_ids"])) <= limit)
    if len(rows) and not len(kept):
        raise ValueError(f"None of the {len(rows)} pairs fits in {limit} tokens. Raise --max_length.")
    if len(kept) < len(rows):
        logger.warning(f"{len(rows) - len(kept):,} of {len(rows):,} pairs are dropped: a side has over {limit} tokens.")
    return kept


def _is_templated(prompt: Content, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the text goes through the chat template, which writes the special tokens itself."""
    return not isinstance(prompt, str) and bool(tokenizer.chat_template)


def _render(
    prompt: Content, completion: Content, row: Row, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> str:
    """The text that a reward model reads, both in its training and as a reward."""
    options = template_options(row)
    if _is_templated(prompt, tokenizer):
        chat = _join_chat(as_turns(prompt, "user"), as_turns(completion, "assistant"))
        if options["tools"] and "tools" not in tokenizer.chat_template:
            # The template would ignore the tools. They go into the first turn, since it may lack a system turn too.
            chat = tools_as_text(chat, options.pop("tools"), in_first_turn=True)
        return tokenizer.apply_chat_template(chat, tokenize=False, **options)

    if options["tools"]:
        prompt = tools_as_text(as_turns(prompt, "user"), options["tools"])
    (answer,) = model_texts([completion], None)
    return prompt_text(prompt) + answer + _closing_text(config, tokenizer)


def _join_chat(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """The whole chat. If the prompt ends inside an assistant's turn, the reply continues that turn."""
    is_continued = bool(prompt) and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")
    if not is_continued:
        return prompt + reply
    continued = reply[0] | {"content": prompt[-1]["content"] + reply[0]["content"]}
    return [*prompt[:-1], continued, *reply[1:]]


def _closing_text(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> str:
    """The EOS to append to raw text, if the model's score was trained on an EOS, as `RewardTrainer` does."""
    eos_id = tokenizer.eos_token_id
    pad_id = config.get_text_config().pad_token_id
    # The head reads the last token that is not padding, so it never saw an EOS that is also the pad token.
    if eos_id is None or pad_id in (None, eos_id):
        return ""
    if is_value_model(config):  # `ValueTrainer` appends no EOS
        return ""
    tokenizer_adds_eos = tokenizer("a")["input_ids"][-1] == eos_id
    return "" if tokenizer_adds_eos else tokenizer.eos_token
