"""The switches of the shortcuts that a policy takes. `verify.py` switches off one that gives a wrong result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

from torch import nn

from ..records import Model
from .frozen_layers import count_frozen_layers
from .layers import causal_lm, takes_positions
from .packing import obstacle_to_packing


def _path(description: str) -> Any:
    return field(default=False, metadata={"description": description})


@dataclass
class FastPaths:
    """With all of them off, the policy runs the model's plain forward pass."""

    chunked_head: bool = _path("Running the LM head in chunks")
    packed_batches: bool = _path("Running a batch as one packed sequence")
    packed_balancing: bool = _path("Packing a batch that needs the experts' balancing loss")
    fused_layers: bool = _path("Fusing the norms and the adapter's layers")
    frozen_layers: bool = _path("Reusing the frozen blocks' output")
    cache: bool = _path("Sampling with a cache")
    packed_prompts: bool = _path("Reading a group's prompt once while sampling")
    folded_adapter: bool = _path("Folding the adapter in while sampling")
    cuda_graphs: bool = _path("Sampling with CUDA graphs")

    @classmethod
    def for_model(cls, model: Model, *, sharded: bool, use_graphs: bool) -> "FastPaths":
        """The paths that the model's structure allows. `sharded` says that ZeRO-3 or FSDP splits its weights."""
        obstacles = find_obstacles(model, sharded=sharded, use_graphs=use_graphs)
        return cls(**{name: obstacle is None for name, obstacle in obstacles.items()})

    @classmethod
    def describe(cls, name: str) -> str:
        return next(path.metadata["description"] for path in fields(cls) if path.name == name)

    @contextmanager
    def only(self, *names: str) -> Iterator[None]:
        """Switch all other paths off for a while."""
        others = [name for name, is_on in vars(self).items() if is_on and name not in names]
        vars(self).update(dict.fromkeys(others, False))
        try:
            yield
        finally:
            vars(self).update(dict.fromkeys(others, True))


def find_obstacles(model: Model, *, sharded: bool, use_graphs: bool) -> dict[str, str | None]:
    """For each path that this run has a use for, why the model cannot take it, or None if it can."""
    lm = causal_lm(model)
    head = lm.get_output_embeddings()
    is_plain_head = type(head) is nn.Linear and not hasattr(head, "_hf_hook")
    sharding = "the weights are sharded" if sharded else None
    packing = obstacle_to_packing(lm, sharded=sharded)
    obstacles = {
        "chunked_head": None if is_plain_head else "the LM head is not a plain linear layer",
        "packed_batches": packing,
        "fused_layers": sharding,
        "cache": None,
        "packed_prompts": packing,
    }
    if hasattr(lm.config.get_text_config(), "output_router_logits"):
        obstacles["packed_balancing"] = packing
    if count_frozen_layers(model) > 0:
        obstacles["frozen_layers"] = sharding
    if model is not lm:
        obstacles["folded_adapter"] = sharding
    if use_graphs:
        shapes = None if has_fixed_shapes(model) else "the model's decoding steps differ from one another"
        obstacles["cuda_graphs"] = sharding or shapes
    return obstacles


def describe_obstacles(obstacles: dict[str, str | None]) -> list[str]:
    """A sentence for each reason why some paths are off."""
    sentences = []
    for reason in dict.fromkeys(filter(None, obstacles.values())):
        paths = [FastPaths.describe(name) for name, obstacle in obstacles.items() if obstacle == reason]
        sentences.append(f"Fast paths that are off, because {reason}: {'; '.join(paths)}.")
    return sentences


def has_fixed_shapes(model: Model) -> bool:
    """Whether a decoding step runs the same kernels on the same memory each time, with no decision on the host."""
    lm = causal_lm(model)
    config = lm.config.get_text_config()
    if layer_types := getattr(config, "layer_types", None):
        has_only_full_attention = set(layer_types) == {"full_attention"}
    else:
        has_only_full_attention = not getattr(config, "sliding_window", None)
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    return (
        takes_positions(lm)
        and lm.config._attn_implementation == "sdpa"
        and has_only_full_attention
        and rope_type in ("default", "linear", "llama3", "yarn")  # the others change with the length
        and not getattr(lm, "is_quantized", False)
        and not any(name.endswith("experts") or hasattr(module, "_hf_hook") for name, module in lm.named_modules())
    )
