"""Loading a model: whole, quantised, with a new adapter or a saved one, or as a value model."""

import copy
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import PartialState
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.integrations import deepspeed, is_fsdp_enabled
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file, find_adapter_config_file, logging

from ..records import Model, check_version
from ..terminal import get_logger
from .layers import causal_lm
from .load_info import load_info
from .precision import store_frozen_weights

logger = get_logger(__name__)


Task = Literal["causal_lm", "sequence_classification", "token_classification"]

_KEY, _FORMAT = "value_model", 2
"""What a value model keeps in its config, so that it is later given text in the form that it was trained on."""
# An adapter is saved without its model's config, and a config.json beside it would pass it off as a whole model.
_ADAPTER_FILE = "value_model_config.json"
_TASKS: dict[Task, tuple[Any, str]] = {
    "causal_lm": (AutoModelForCausalLM, "CAUSAL_LM"),
    "sequence_classification": (AutoModelForSequenceClassification, "SEQ_CLS"),
    "token_classification": (AutoModelForTokenClassification, "TOKEN_CLS"),
}
NEW_HEADS = ("score", "classifier", "pre_classifier")
BASE_FOLDER, _QUANTISATION_FILE, _QUANTISATION_FORMAT = "base", "base_quantization.json", 1
HUB_SETTINGS = ("revision", "token", "subfolder", "cache_dir", "local_files_only", "trust_remote_code")
QUANTISED_WITHOUT_ADAPTER = (
    "8-bit and 4-bit weights cannot be trained themselves. Add an adapter with --use_peft "
    "(use_peft=True or peft_config= in Python), or load the model whole."
)


def load_model(
    model_name_or_path: str | Path,
    *,
    task: Task = "causal_lm",
    use_peft: bool = False,
    peft_config: PeftConfig | None = None,
    load_in_8bit: bool = False,
    load_in_4bit: bool = False,
    dtype: torch.dtype | str | None = None,
    frozen_dtype: torch.dtype | None = None,
    **from_pretrained_kwargs: Any,
) -> Any:
    """A model that is ready to train.

    Args:
        model_name_or_path: A Hub id or a folder. A saved adapter comes back on its base model, quantised if it was
            trained so, and goes on training.
        task: Which Auto class loads it.
        use_peft: Train a LoRA adapter of rank 16 in place of the weights. `peft_config` gives any other adapter.
        load_in_8bit, load_in_4bit: Quantise the base model with bitsandbytes. Needs an adapter.
        dtype: Of the weights. Small updates vanish in 16 bits, so the default is float32 whatever was saved. With the
            default, our trainers store an adapter's frozen base in 16 bits when they run on an accelerator.
        frozen_dtype: With no `dtype`, load an adapter's frozen base in this dtype straight away, so that the host never
            holds a float32 copy. The trained weights are still float32.
    """
    if task not in _TASKS:
        raise ValueError(f"task is {task!r}; expected one of {', '.join(_TASKS)}.")
    if load_in_8bit and load_in_4bit:
        raise ValueError("Choose one of load_in_8bit and load_in_4bit.")
    name, peft_task = str(model_name_or_path), _TASKS[task][1]
    kwargs = from_pretrained_kwargs
    saved_adapter = find_adapter_config_file(name, revision=kwargs.get("revision"), token=kwargs.get("token"))
    if saved_adapter is not None and peft_config is not None:
        _check_same_adapter(name, json.loads(Path(saved_adapter).read_text()), peft_config)
    if use_peft and peft_config is None:
        peft_config = LoraConfig(r=16, lora_alpha=32)

    given_dtype = dtype
    if given_dtype is not None or (peft_config is None and saved_adapter is None):
        frozen_dtype = None
    if given_dtype is None:
        # A base that will be cast to `frozen_dtype` is first read as it was saved.
        dtype = torch.float32 if frozen_dtype is None else "auto"

    if load_in_8bit or load_in_4bit:
        kwargs.setdefault("quantization_config", quantization(load_in_8bit, given_dtype or frozen_dtype))
    if saved_adapter is not None and "quantization_config" not in kwargs:
        kwargs["quantization_config"] = _saved_quantisation(name)
    if kwargs.get("quantization_config") is not None:
        if peft_config is None and saved_adapter is None:
            raise ValueError(QUANTISED_WITHOUT_ADAPTER)
        if task != "causal_lm":  # a new head is trained, and transformers would quantise it if it has a bias
            kwargs["quantization_config"] = config = copy.deepcopy(kwargs["quantization_config"])
            config.llm_int8_skip_modules = [*(config.llm_int8_skip_modules or ()), *NEW_HEADS]
        kwargs.setdefault("device_map", {"": PartialState().device})

    if saved_adapter is None:
        model = _pretrained(task, name, dtype=dtype, **kwargs)
        if task == "causal_lm":  # GPT-2's class does not name its loss, and transformers would warn that it assumes it
            model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"
        model = model if peft_config is None else with_adapter(model, peft_config, peft_task)
    else:
        # A folder has no revisions, so there one can only mean the base model's.
        revision = None if Path(name).is_dir() else kwargs.pop("revision", None)
        base_name = _base_of(Path(name), json.loads(Path(saved_adapter).read_text())["base_model_name_or_path"])
        base = _pretrained(task, base_name, dtype=dtype, **kwargs)
        model = PeftModel.from_pretrained(base, name, is_trainable=True, revision=revision)
        model.active_peft_config.base_model_name_or_path = base_name
        model.loaded_from = name  # its config names the base model, and PPO looks for a value head beside the adapter
    load_info(model).dtype_was_given = given_dtype not in ("auto", None)
    load_info(model).dtype_is_default = given_dtype is None
    if frozen_dtype is not None:
        store_frozen_weights(model, frozen_dtype)
    return model


def _base_of(adapter: Path, name: str | None) -> str:
    """A base that a run keeps in its own folder moves with that folder."""
    if not name:
        raise ValueError(
            f"The adapter in {adapter} names no base model. Load it with peft's PeftModel.from_pretrained."
        )
    is_a_runs = Path(name).is_absolute() and Path(name).name in (BASE_FOLDER, "warm_up")
    folders = [adapter, *[adapter.parent] * (adapter.name.startswith("checkpoint-") or not Path(name).is_dir())]
    own = (folder / Path(name).name for folder in folders if is_a_runs)
    return next((str(folder.absolute()) for folder in own if folder.is_dir()), name)


def _check_same_adapter(name: str, saved: dict[str, Any], config: PeftConfig) -> None:
    for setting in ("peft_type", "r", "lora_alpha", "use_dora", "use_rslora", "target_modules", "modules_to_save"):
        ours, theirs = (
            set(x) if isinstance(x, list | set) else x for x in (getattr(config, setting, None), saved.get(setting))
        )
        if ours not in (None, "all-linear", theirs):
            raise ValueError(
                f"{name} is an adapter with {setting}={theirs}, and the new settings ask for {ours}. Leave them out to "
                "go on training it, or merge it first."
            )


def save_quantisation(model: Model, folder: Path) -> None:
    """Beside an adapter, which has learned to make up for its base model's rounding."""
    if isinstance(config := getattr(model.config, "quantization_config", None), BitsAndBytesConfig):
        thresholds = (x.state.threshold for x in model.modules() if hasattr(getattr(x, "state", None), "threshold"))
        settings = config.to_dict() | {"llm_int8_threshold": next(thresholds, config.llm_int8_threshold)}
        (folder / _QUANTISATION_FILE).write_text(json.dumps({"format_version": _QUANTISATION_FORMAT, **settings}))


def _saved_quantisation(name: str) -> BitsAndBytesConfig | None:
    if (path := cached_file(name, _QUANTISATION_FILE, _raise_exceptions_for_missing_entries=False)) is None:
        return None
    settings = json.loads(Path(path).read_text())
    check_version(settings.pop("format_version"), _QUANTISATION_FORMAT, path)
    return BitsAndBytesConfig.from_dict(settings)


def _pretrained(task: Task, name: str, **kwargs: Any) -> Any:
    """A language model that is loaded as a classifier gets a new head on purpose, so that alone is not reported."""
    kwargs = {key: value for key, value in kwargs.items() if key != "quantization_config" or value is not None}
    hub = {key: kwargs[key] for key in HUB_SETTINGS if key in kwargs}
    saved = None if task == "causal_lm" else AutoConfig.from_pretrained(name, **hub)
    if saved is None or task_of((saved.architectures or [""])[0]) is not None:
        model = _TASKS[task][0].from_pretrained(name, **kwargs)
    else:
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # `from_pretrained` has no argument for the weights that are meant to be new
        try:
            model, report = _TASKS[task][0].from_pretrained(name, output_loading_info=True, **kwargs)
        finally:
            logging.set_verbosity(verbosity)
        new = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        if new := sorted(key for key in new if key.partition(".")[0] not in NEW_HEADS):
            logger.warning(f"{name} lacks {len(new)} weights beside the head, which start at random: {new[0]}, ...")
    keep_4bit_trainable(model)
    return model


def load_with_its_head(name: str | Path) -> Any:
    """A saved language model, reward model or value model, whole or an adapter, as what it is."""
    try:
        config = load_config(str(name))
    except ValueError:
        if find_adapter_config_file(str(name)) is None:
            raise
        task = task_of_adapter(PeftConfig.from_pretrained(str(name)))  # which does not say how many outputs it has
        if task != "sequence_classification":
            return load_model(name, task=task)
        model = load_model(name, task=task, num_labels=1)
        with suppress(OSError, ValueError):  # `RewardTrainer` took the model's pad token from the tokenizer
            model.config.get_text_config().pad_token_id = tokenizer_of(name).pad_token_id
        return model
    return load_model(name, task=task_of((config.architectures or [""])[0]) or "causal_lm", config=config)


def tokenizer_of(model: Model, **from_pretrained_kwargs: Any) -> Any:
    """The tokenizer that is saved with `model`: a Hub id, a folder, or a model that was loaded from one."""
    name = model if isinstance(model, str | Path) else getattr(getattr(model, "config", None), "name_or_path", None)
    if not name:
        raise ValueError("This model has no name to find its tokenizer by; pass it as processing_class=.")
    return AutoTokenizer.from_pretrained(name, **from_pretrained_kwargs)


def check_vocabulary(model: Model, name: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """`model`, which `name` stands for in the error, is to read the token ids of the policy's `tokenizer`."""
    ours, theirs = tokenizer.get_vocab(), {}
    with suppress(OSError, ValueError):  # a model may be saved without its tokenizer
        theirs = tokenizer_of(model).get_vocab()
    differing = sum(theirs.get(token, index) != index for token, index in ours.items())
    if differing > len(tokenizer.added_tokens_decoder) or len(model.get_input_embeddings().weight) < len(ours):
        raise ValueError(
            f"{name} ({model.config.name_or_path or type(model).__name__}) has another vocabulary than the policy, "
            "whose token ids it must read. Use a model of the same family."
        )


def keep_4bit_trainable(model: Model) -> None:
    """On a CPU with AVX512-BF16, bitsandbytes repacks a 4-bit layer the first time that it runs with no gradient.

    From then on no gradient passes through the layer, and nothing says so.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
                raise ValueError(
                    "This 4-bit model has already run on this CPU, and bitsandbytes repacked it in a form that cannot "
                    "be trained. Load it again, with load_model if it must run before training."
                )
            layer.support_avx512bf16_for_cpu = False


def quantise_rows_alike(model: Model) -> None:
    """8-bit layers choose outlier columns over the batch, so a row's logits would depend on its neighbours."""
    for layer in model.modules():
        if hasattr(getattr(layer, "state", None), "threshold"):
            layer.state.threshold = 0.0


def peft_task_of(model: Model) -> str:
    return _TASKS[task_of(type(model).__name__) or "causal_lm"][1]


def task_of_adapter(peft_config: PeftConfig) -> Task:
    return next(task for task, (_, peft_task) in _TASKS.items() if peft_task == peft_config.task_type)


def quantization(in_8bit: bool, dtype: torch.dtype | str | None) -> BitsAndBytesConfig:
    if in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    compute_dtype = torch.float32 if dtype in ("auto", None) else dtype
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype)


def with_adapter(model: Model, peft_config: PeftConfig, peft_task: str = "CAUSAL_LM") -> Any:
    """`model` with a new adapter."""
    config = fitted_to(model, peft_config)
    config.task_type = peft_task
    if peft_task != "CAUSAL_LM" and getattr(config, "target_modules", None) == "all-linear":
        config.exclude_modules = config.exclude_modules or set(NEW_HEADS)  # the head is trained whole
    return get_peft_model(model, config)


def fitted_to(model: Model, peft_config: PeftConfig) -> Any:
    """A copy of `peft_config`, with the settings that follow from `model`, which may be a name."""
    config, modules = copy.deepcopy(peft_config), [] if isinstance(model, str) else list(model.modules())
    if config.peft_type == "LORA" and not (config.target_modules or config.target_parameters):
        targets = DEFAULT_TARGETS.get((load_config(model) if isinstance(model, str) else model.config).model_type)
        config.target_modules = set(targets) if isinstance(targets, list) else targets or "all-linear"
        if not targets and any(hasattr(module, "conv1d") and hasattr(module, "out_proj") for module in modules):
            config.exclude_modules = config.exclude_modules or {"out_proj"}  # Mamba's kernels read its weight directly
    if hasattr(config, "fan_in_fan_out") and any(isinstance(module, Conv1D) for module in modules):
        config.fan_in_fan_out = True
    return config


@contextmanager
def unsharded_loading() -> Iterator[None]:
    """Under ZeRO-3 or FSDP, `from_pretrained` gives a process some of the weights, or none. In here it gives all."""
    zero3, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    fsdp = os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = zero3
        if fsdp is not None:
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = fsdp


def has_loaded_weights() -> bool:
    """False where FSDP leaves loading to a machine's first process."""
    return not is_fsdp_enabled() or os.environ.get("LOCAL_RANK", "0") == "0"


def record_settings(model: Model, step_separator: str, kinds: Sequence[str] = ()) -> None:
    """`kinds` are a span model's. Any other model is still of format 1."""
    own = {"format_version": _FORMAT, "span_kinds": list(kinds)} if kinds else {"format_version": 1}
    setattr(model.config, _KEY, own | {"step_separator": step_separator})
    if kinds:
        model.config.id2label = dict(enumerate(["no span", *kinds]))
        model.config.label2id = {label: index for index, label in model.config.id2label.items()}
    model.config.architectures = [type(causal_lm(model)).__name__]


def _saved_settings(config: PreTrainedConfig) -> dict[str, Any]:
    settings = getattr(config, _KEY, None) or {}
    check_version(settings.get("format_version", 1), _FORMAT, "This value model")
    return settings


def span_kinds(config: PreTrainedConfig) -> list[str]:
    """The labels of a span model's classes after the first; none for any other model."""
    return _saved_settings(config).get("span_kinds", [])


def saved_separator(config: PreTrainedConfig) -> str:
    return _saved_settings(config).get("step_separator", "\n\n")


def is_value_model(config: PreTrainedConfig) -> bool:
    return hasattr(config, _KEY)


def save_beside_adapter(config: PreTrainedConfig, folder: str | Path) -> None:
    config.to_json_file(Path(folder, _ADAPTER_FILE))


def is_bare_adapter(name: str) -> bool:
    """One that was saved without its model's config, as TRL saves them."""
    has_config = cached_file(name, _ADAPTER_FILE, _raise_exceptions_for_missing_entries=False) is not None
    return not has_config and find_adapter_config_file(name) is not None


def load_config(name: str) -> Any:
    """The config of a saved value model, be it whole or an adapter."""
    beside_adapter = cached_file(name, _ADAPTER_FILE, _raise_exceptions_for_missing_entries=False)
    if beside_adapter is None:
        return AutoConfig.from_pretrained(name)
    settings = json.loads(Path(beside_adapter).read_text(encoding="utf-8"))
    settings.pop("quantization_config", None)  # It would claim that the base model's files are quantised.
    return AutoConfig.for_model(**settings)


def task_of(architecture: str) -> Task | None:
    """The kind of value model that a class name such as `GPT2ForTokenClassification` stands for."""
    if architecture.endswith("ForTokenClassification"):
        return "token_classification"
    return "sequence_classification" if architecture.endswith("ForSequenceClassification") else None


def longest_input(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    positions = getattr(config and config.get_text_config(), "max_position_embeddings", None)
    return min(tokenizer.model_max_length, positions or 2**31)
