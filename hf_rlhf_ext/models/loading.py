"""Loading a model to train: whole or quantised, with a new adapter or a saved one, as a language or a value model."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftConfig, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from transformers import (
    AutoConfig,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations import deepspeed, is_deepspeed_zero3_enabled, is_fsdp_enabled
from transformers.pytorch_utils import Conv1D
from transformers.utils import GENERATION_CONFIG_NAME, cached_file, find_adapter_config_file, logging

from ..records import Model, check_version
from .layers import causal_lm
from .load_info import load_info, source_name
from .model_classes import (
    TASKS,
    Task,
    is_classification,
    language_model_class,
    loads_without_vision_tower,
    register_classifier,
)
from .precision import note_original_dtype, store_frozen_weights
from .saved_adapters import BASE_FOLDER, NEW_HEADS, SavedAdapter, abridged

HUB_SETTINGS = ("revision", "token", "subfolder", "cache_dir", "local_files_only", "trust_remote_code")
"""The arguments of `from_pretrained` that say where files are found. A tokenizer and a config take them too."""
QUANTISED_WITHOUT_ADAPTER = (
    "8-bit and 4-bit weights cannot be trained themselves. Add an adapter with --use_peft "
    "(use_peft=True or peft_config= in Python), or load the model whole."
)
BASE_BESIDE_ADAPTER = f"./{BASE_FOLDER}"
"""How an adapter on the Hub names a base model that was uploaded with it."""

_QUANTISATION_FILE = "base_quantization.json"
_QUANTISATION_FORMAT = 1
_VALUE_MODEL_KEY = "value_model"
"""A value model keeps settings under this key of its config, so that it is later given text as in training."""
_VALUE_MODEL_FORMAT = 2
_VALUE_MODEL_CONFIG_FILE = "value_model_config.json"
"""An adapter is saved without its model's config, and a config.json beside it would pass it off as a whole model."""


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
) -> Model:
    """Load a model that is ready to train.

    Args:
        model_name_or_path: A Hub id or a folder. A saved adapter comes back on its base model, quantised if it was
            trained so, and goes on training. Under a classification `task`, a language model's adapter gets a new head.
        task: "causal_lm", "sequence_classification", "token_classification", or "image_text_to_text" for a multimodal
            model with its vision tower.
        use_peft: Train a LoRA adapter of rank 16 in place of the weights. `peft_config` gives any other adapter.
        load_in_8bit, load_in_4bit: Quantise the base model with bitsandbytes. Needs an adapter.
        dtype: The dtype of the weights. Small updates vanish in 16 bits, so the default is float32 whatever was saved.
            With the default, our trainers store an adapter's frozen base in 16 bits when they run on an accelerator,
            and save a model that was trained whole in the dtype of its files.
        frozen_dtype: With no `dtype`, load an adapter's frozen base in this dtype straight away, so that the host never
            holds a float32 copy. The trained weights are still float32.
        from_pretrained_kwargs: Passed to `from_pretrained`, such as `token` or `num_labels`.

    Returns:
        A `transformers` model, or a `PeftModel` if there is an adapter.

    Raises:
        ValueError: If the files lack a weight other than a new classification head, or an adapter does not fit.

    Example:
        >>> model = load_model("distilbert/distilgpt2", use_peft=True)
    """
    if task not in TASKS:
        raise ValueError(f"task is {task!r}; expected one of {', '.join(TASKS)}.")
    if load_in_8bit and load_in_4bit:
        raise ValueError("Choose one of load_in_8bit and load_in_4bit.")
    name = str(model_name_or_path)
    kwargs = from_pretrained_kwargs
    older_name = kwargs.pop("torch_dtype", None)  # `from_pretrained` would let our default `dtype` win over it.
    dtype = dtype or older_name
    hub = _adapter_hub_settings(kwargs)
    saved_adapter = SavedAdapter.find(name, hub)
    if saved_adapter is not None and peft_config is not None:
        saved_adapter.check_matches(peft_config)
    if use_peft and peft_config is None:
        peft_config = LoraConfig(r=16, lora_alpha=32)
    has_adapter = peft_config is not None or saved_adapter is not None

    if dtype is not None or not has_adapter:
        frozen_dtype = None
    # A base that will be cast to `frozen_dtype` is first read as it was saved.
    kwargs["dtype"] = dtype or (torch.float32 if frozen_dtype is None else "auto")

    quantisation = kwargs.pop("quantization_config", None)
    if quantisation is None and (load_in_8bit or load_in_4bit):
        quantisation = bitsandbytes_config(in_8bit=load_in_8bit, compute_dtype=dtype or frozen_dtype)
    if quantisation is None and saved_adapter is not None:
        quantisation = _saved_quantisation(name, hub)
    if quantisation is not None:
        kwargs = _quantisation_kwargs(quantisation, task, has_adapter=has_adapter) | kwargs

    if saved_adapter is not None:
        model = _load_adapter_on_its_base(saved_adapter, task, hub, kwargs)
    else:
        model = _load_pretrained(name, task, kwargs)
        if peft_config is not None:
            model = with_adapter(model, peft_config, TASKS[task].peft_task)
    load_info(model).dtype_was_given = dtype not in ("auto", None)
    load_info(model).dtype_is_default = dtype is None
    if dtype is not None:
        load_info(model).original_dtype = None
    if frozen_dtype is not None:
        store_frozen_weights(model, frozen_dtype)
    return model


def load_with_its_head(name: str | Path) -> Model:
    """Load a saved language model, reward model or value model, whole or an adapter, for the task it was saved with."""
    name = str(name)
    if not is_bare_adapter(name):
        config = load_config(name)
        return load_model(name, task=_saved_task(config) or "causal_lm", config=config)

    adapter = SavedAdapter.find(name, {})
    assert adapter is not None
    task = task_for_peft(adapter.peft_task)
    if task != "sequence_classification":
        return load_model(name, task=task)
    # A bare adapter does not say how many outputs its head has. TRL's `RewardTrainer` saves such adapters, with one.
    model = load_model(name, task=task, num_labels=1)
    with suppress(OSError, ValueError):  # `RewardTrainer` took the model's pad token from the tokenizer.
        model.config.get_text_config().pad_token_id = tokenizer_of(name).pad_token_id
    return model


def _load_adapter_on_its_base(
    adapter: SavedAdapter, task: Task, hub: Mapping[str, Any], kwargs: dict[str, Any]
) -> Model:
    if not Path(adapter.name).is_dir():
        # The revision is the adapter's. A folder has no revisions, so there it can only mean the base model's.
        kwargs = {key: value for key, value in kwargs.items() if key != "revision"}
    base_name = _find_base(adapter, hub)
    base = _load_pretrained(base_name, task, kwargs, whole=adapter.is_for_whole_model)
    model = adapter.attach(base, TASKS[task].peft_task)
    model.active_peft_config.base_model_name_or_path = base_name
    load_info(model).adapter_name = adapter.name
    generation_config = _find_file(adapter.name, GENERATION_CONFIG_NAME, hub)
    if generation_config is not None and base.can_generate():
        base.generation_config = GenerationConfig.from_pretrained(generation_config.parent)
    return model


def _find_base(adapter: SavedAdapter, hub: Mapping[str, Any]) -> str:
    """The Hub id or folder of an adapter's base. A base that was uploaded with the adapter is downloaded with it."""
    base_name = adapter.base_name()
    if base_name != BASE_BESIDE_ADAPTER:
        return base_name
    folder = adapter.name
    if not Path(folder).is_dir():
        folder = snapshot_download(adapter.name, allow_patterns=f"{BASE_FOLDER}/*", **hub)
    return str(Path(folder, BASE_FOLDER).absolute())


def _load_pretrained(name: str, task: Task, kwargs: dict[str, Any], whole: bool | None = None) -> PreTrainedModel:
    """Call `from_pretrained` on the right class, and check that every weight arrived.

    Args:
        whole: Whether a multimodal checkpoint must be loaded with its vision tower, or without. None leaves that to
            the task's Auto class.
    """
    hub = {key: kwargs[key] for key in (*HUB_SETTINGS, "gguf_file") if key in kwargs}
    config = AutoConfig.from_pretrained(name, **hub)
    has_new_head = is_classification(task) and _saved_task(config) != task
    if is_classification(task):
        auto_class = TASKS[task].auto_class
        kwargs = _classifier_kwargs(config, task, kwargs, whole)
    else:
        auto_class = language_model_class(config, whole=bool(whole) or task == "image_text_to_text")
    if has_new_head and _saved_task(config) is not None:
        kwargs = kwargs | {"ignore_mismatched_sizes": True}  # The other task's head may have the same name.

    # `from_pretrained` would warn of a new head, and has no argument to say that it is meant.
    with _without_warnings() if has_new_head else nullcontext():
        model, report = auto_class.from_pretrained(name, output_loading_info=True, **kwargs)
    missing = list(report["missing_keys"])
    if has_new_head:
        missing += [key for key, *_ in report["mismatched_keys"]]
        missing = [key for key in missing if not _is_in_new_head(key, model)]
    if missing and has_loaded_weights():
        unused = sorted(report["unexpected_keys"])
        raise ValueError(
            f"{name} lacks weights that {type(model).__name__} needs: {abridged(sorted(missing))}. They would be "
            f"random. Weights in its files that were not used: {abridged(unused)}. Check that it is a whole model of "
            "this kind, or load it with its own class and pass the loaded model."
        )

    if not is_classification(task):
        # GPT-2's class does not name its loss, and `transformers` would warn that it assumes this one.
        model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"
    keep_4bit_trainable(model)
    note_original_dtype(model, config.dtype or config.get_text_config().dtype)
    return model


def _classifier_kwargs(
    config: PreTrainedConfig, task: Task, kwargs: dict[str, Any], whole: bool | None
) -> dict[str, Any]:
    """Make sure that the task's Auto class has a classifier for `config`. Returns the arguments that load it."""
    has_whole_classifier = type(config) in TASKS[task].by_config
    if not loads_without_vision_tower(config) or (has_whole_classifier and whole is not False):
        register_classifier(config, task)
        return kwargs

    # The head goes on the language model alone. Given a config, `from_pretrained` would not apply `num_labels` to it.
    text_config = copy.deepcopy(kwargs.get("config", config).get_text_config())
    kwargs = dict(kwargs)
    for key in [key for key in kwargs if key != "dtype" and hasattr(text_config, key)]:
        setattr(text_config, key, kwargs.pop(key))
    register_classifier(text_config, task)
    return kwargs | {"config": text_config}


def _is_in_new_head(key: str, model: PreTrainedModel) -> bool:
    """An encoder's pooler belongs to its classification head, though it lies in the model's body."""
    return not key.startswith(f"{model.base_model_prefix}.") or "pooler" in key.split(".")


@contextmanager
def _without_warnings() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _adapter_hub_settings(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`'s arguments with which an adapter's files are found."""
    names = ("revision", "token", "cache_dir", "local_files_only")
    return {name: value for name, value in kwargs.items() if name in names}


def _find_file(name: str, file: str, hub: Mapping[str, Any] | None = None) -> Path | None:
    """The local path of a model's file, or None if the model has none. Raises if the Hub cannot be reached."""
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **(hub or {}))
    return None if path is None else Path(path)


@contextmanager
def unsharded_loading() -> Iterator[None]:
    """Make `from_pretrained` give this process all weights. Under ZeRO-3 or FSDP it would give some, or none."""
    zero3_config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed._hf_deepspeed_config_weak_ref = None
    fsdp_switch = os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = zero3_config
        if fsdp_switch is not None:
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = fsdp_switch


def has_loaded_weights() -> bool:
    """False on the processes for which FSDP leaves loading to the machine's first process."""
    return not is_fsdp_enabled() or os.environ.get("LOCAL_RANK", "0") == "0"


# Tasks


def task_of(architecture: str) -> Task | None:
    """The classification task of a class name such as `GPT2ForTokenClassification`, or None for any other class."""
    if architecture.endswith("ForTokenClassification"):
        return "token_classification"
    if architecture.endswith("ForSequenceClassification"):
        return "sequence_classification"
    return None


def _saved_task(config: PreTrainedConfig) -> Task | None:
    return task_of(config.architectures[0]) if config.architectures else None


def peft_task_of(model: Model) -> str:
    """The `task_type` that an adapter for `model` needs, such as "SEQ_CLS"."""
    return TASKS[task_of(type(model).__name__) or "causal_lm"].peft_task


def task_for_peft(peft_task: str) -> Task:
    """Our name for one of peft's task types."""
    for task, classes in TASKS.items():
        if classes.peft_task == peft_task:
            return task
    raise ValueError(f"The adapter's task_type is {peft_task}; expected CAUSAL_LM, SEQ_CLS or TOKEN_CLS.")


# Tokenizers


def tokenizer_of(model: str | Path | Model, **from_pretrained_kwargs: Any) -> Any:
    """Load the tokenizer that is saved with `model`: a Hub id, a folder, or a model that was loaded from one.

    An adapter's own tokenizer comes first, as training may have changed its tokens or its chat template. An adapter
    that was saved without one gets its base model's.
    """
    if isinstance(model, str | Path):
        name = str(model)
    else:
        name = source_name(model)
    if not name:
        raise ValueError("This model has no name to find its tokenizer by; pass it as processing_class=.")
    hub = _adapter_hub_settings(from_pretrained_kwargs)
    if find_adapter_config_file(name, **hub) and _find_file(name, "tokenizer_config.json", hub) is None:
        adapter = SavedAdapter.find(name, hub)
        assert adapter is not None
        name = adapter.base_name()
        from_pretrained_kwargs.pop("revision", None)
    return AutoTokenizer.from_pretrained(name, **from_pretrained_kwargs)


def check_vocabulary(model: Model, name: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise unless `model` can read the token ids of the policy's `tokenizer`. The error calls the model `name`."""
    policy_vocabulary = tokenizer.get_vocab()
    model_vocabulary = {}
    with suppress(OSError, ValueError):  # A model may be saved without its tokenizer.
        model_vocabulary = tokenizer_of(model).get_vocab()
    differing = sum(model_vocabulary.get(token, index) != index for token, index in policy_vocabulary.items())
    has_too_few_embeddings = len(model.get_input_embeddings().weight) < len(policy_vocabulary)
    # Models of one family may differ in their added tokens.
    if differing > len(tokenizer.added_tokens_decoder) or has_too_few_embeddings:
        raise ValueError(
            f"{name} ({model.config.name_or_path or type(model).__name__}) has another vocabulary than the policy, "
            "whose token ids it must read. Use a model of the same family."
        )


def longest_input(config: PreTrainedConfig | None, tokenizer: PreTrainedTokenizerBase) -> int:
    """The most tokens that both the model and its tokenizer allow."""
    positions = None if config is None else getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(tokenizer.model_max_length, positions or 2**31)


# New adapters


def with_adapter(model: Model, peft_config: PeftConfig, peft_task: str = "CAUSAL_LM") -> Model:
    """Wrap `model` in a new adapter. `peft_config` is left as it is."""
    if model is not causal_lm(model):
        raise ValueError("The model already has an adapter; leave out peft_config, or merge that adapter first.")
    config = _fit_config(peft_config, model)
    config.task_type = peft_task
    adapts_all_layers = getattr(config, "target_modules", None) == "all-linear"
    if peft_task != "CAUSAL_LM" and adapts_all_layers and not isinstance(config.exclude_modules, str):
        config.exclude_modules = {*(config.exclude_modules or ()), *NEW_HEADS}  # The head is trained whole.
    # ZeRO-3 gathers small weights into one buffer, so it cannot hold a float32 adapter on a 16-bit base.
    return get_peft_model(model, config, autocast_adapter_dtype=not is_deepspeed_zero3_enabled())


def _fit_config(peft_config: PeftConfig, model: PreTrainedModel) -> PeftConfig:
    """A copy of `peft_config`, with the settings that follow from the model's architecture."""
    config = copy.deepcopy(peft_config)
    modules = list(model.modules())
    if config.peft_type == "LORA" and not (config.target_modules or config.target_parameters):
        targets = DEFAULT_TARGETS.get(model.config.model_type)
        config.target_modules = set(targets) if isinstance(targets, list) else targets or "all-linear"
        has_mamba_layers = any(hasattr(module, "conv1d") and hasattr(module, "out_proj") for module in modules)
        if not targets and has_mamba_layers:
            # Mamba's kernels read this layer's weight directly, and would pass over an adapter on it.
            config.exclude_modules = config.exclude_modules or {"out_proj"}
    if getattr(config, "target_modules", None) == "all-linear" and not config.exclude_modules:
        # The router of Llama 4's experts is a subclass of `Linear` that returns a tuple, which no adapter can wrap.
        routers = {
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and type(module).__name__.endswith("Router")
        }
        config.exclude_modules = routers or None
    if hasattr(config, "fan_in_fan_out") and any(isinstance(module, Conv1D) for module in modules):
        config.fan_in_fan_out = True  # GPT-2 stores its weights transposed.
    return config


# Quantisation


def bitsandbytes_config(*, in_8bit: bool, compute_dtype: torch.dtype | str | None) -> BitsAndBytesConfig:
    """LLM.int8() in 8 bits, and otherwise QLoRA's 4-bit NF4."""
    if in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    if compute_dtype in ("auto", None):
        compute_dtype = torch.float32
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype)


def _quantisation_kwargs(config: Any, task: Task, *, has_adapter: bool) -> dict[str, Any]:
    """The arguments of `from_pretrained` for any of `transformers`' quantisation configs."""
    if getattr(config, "dequantize", False):
        return {"quantization_config": config}  # The weights become floats, and can be trained.
    if not has_adapter:
        raise ValueError(QUANTISED_WITHOUT_ADAPTER)
    if is_classification(task):
        # A new head is trained, and `transformers` would quantise it if it has a bias.
        config = copy.deepcopy(config)
        config.llm_int8_skip_modules = [*(config.llm_int8_skip_modules or ()), *NEW_HEADS]
    return {"quantization_config": config, "device_map": {"": PartialState().device}}


def save_quantisation(model: Model, folder: Path) -> None:
    """Record beside an adapter how its base was quantised, as the adapter has learned to make up for that rounding."""
    config = getattr(model.config, "quantization_config", None)
    if not isinstance(config, BitsAndBytesConfig):
        return
    settings = {"format_version": _QUANTISATION_FORMAT, **config.to_dict()}
    if layers := _8bit_layers(model):
        settings["llm_int8_threshold"] = layers[0].state.threshold  # `quantise_rows_alike` may have changed it.
    (folder / _QUANTISATION_FILE).write_text(json.dumps(settings))


def _saved_quantisation(name: str, hub: Mapping[str, Any]) -> BitsAndBytesConfig | None:
    path = _find_file(name, _QUANTISATION_FILE, hub)
    if path is None:
        return None
    settings = json.loads(path.read_text())
    check_version(settings.pop("format_version"), _QUANTISATION_FORMAT, path)
    return BitsAndBytesConfig.from_dict(settings)


def keep_4bit_trainable(model: Model) -> None:
    """Stop bitsandbytes from repacking 4-bit layers for inference.

    On a CPU with AVX512-BF16, it repacks a layer the first time that the layer runs with no gradient. From then on no
    gradient passes through the layer, and nothing says so.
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
    """Switch off the outlier columns of 8-bit layers.

    They are chosen over the whole batch, so a row's logits would depend on its neighbours.
    """
    for layer in _8bit_layers(model):
        layer.state.threshold = 0.0


def _8bit_layers(model: Model) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(getattr(layer, "state", None), "threshold")]


# The settings that a value model keeps in its config


def record_settings(model: Model, step_separator: str, kinds: Sequence[str] = ()) -> None:
    """Write into the model's config what stands between steps and, for a span model, the `kinds` of span."""
    if kinds:
        settings = {"format_version": _VALUE_MODEL_FORMAT, "span_kinds": list(kinds)}
        model.config.id2label = dict(enumerate(["no span", *kinds]))
        model.config.label2id = {label: index for index, label in model.config.id2label.items()}
    else:
        settings = {"format_version": 1}  # Format 2 added only the kinds of span.
    setattr(model.config, _VALUE_MODEL_KEY, settings | {"step_separator": step_separator})
    model.config.architectures = [type(causal_lm(model)).__name__]


def is_value_model(config: PreTrainedConfig) -> bool:
    """Whether `ValueTrainer` made this model."""
    return hasattr(config, _VALUE_MODEL_KEY)


def span_kinds(config: PreTrainedConfig) -> list[str]:
    """The labels of a span model's classes after the first, which is "no span". Empty for any other model."""
    return _saved_settings(config).get("span_kinds", [])


def saved_separator(config: PreTrainedConfig) -> str:
    """The text that stood between two steps when this value model was trained."""
    return _saved_settings(config).get("step_separator", "\n\n")


def _saved_settings(config: PreTrainedConfig) -> dict[str, Any]:
    settings = getattr(config, _VALUE_MODEL_KEY, None) or {}
    check_version(settings.get("format_version", 1), _VALUE_MODEL_FORMAT, "This value model")
    return settings


def save_beside_adapter(config: PreTrainedConfig, folder: str | Path) -> None:
    """Save a value model's config in its adapter's folder, where `load_config` finds it."""
    config.to_json_file(Path(folder, _VALUE_MODEL_CONFIG_FILE))


def is_bare_adapter(name: str) -> bool:
    """Whether `name` is an adapter that was saved without its model's config, as TRL saves them."""
    return _find_file(name, _VALUE_MODEL_CONFIG_FILE) is None and find_adapter_config_file(name) is not None


def load_config(name: str) -> Any:
    """Load the config of a whole model, or of a value model's adapter.

    If the config names a classifier that `transformers` lacks, its Auto class can load that classifier afterwards.
    """
    beside_adapter = _find_file(name, _VALUE_MODEL_CONFIG_FILE)
    if beside_adapter is None:
        config = AutoConfig.from_pretrained(name)
    else:
        settings = json.loads(beside_adapter.read_text(encoding="utf-8"))
        settings.pop("quantization_config", None)  # It would claim that the base model's files are quantised.
        config = AutoConfig.for_model(**settings)
    if task := _saved_task(config):
        register_classifier(config, task)
    return config
