"""The time of the linear layers in one decoding step of SmolLM2-135M, for each way of multiplying.

The 210 layers run one after another, so that no weight stays in the CPU's cache. The int8 columns need `torchao`.
"""

import copy
import importlib.util
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hf_rlhf_ext.models import linear

_BLOCK = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
"""Each layer's inputs and outputs."""
_ROWS = (8, 32, 128)

Layer = Callable[[Tensor], Tensor]


@torch.no_grad()
def main(laps: int, only: list[str]) -> None:
    layers = nn.ModuleList(nn.Linear(*shape, bias=False) for shape in _BLOCK * 30)
    ways: dict[str, Sequence[Layer]] = {
        "linear(x, W)": list(layers),
        "W @ x.T": [partial(linear._weight_on_the_left, weight=layer.weight.T, bias=None) for layer in layers],
    }
    if linear._onednn_is_faster():
        ways["oneDNN"] = [linear.frozen_affine(layer.weight.T, None) for layer in layers]
    if importlib.util.find_spec("torchao"):
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

        configs = {"int8 weights": Int8WeightOnlyConfig, "int8 both": Int8DynamicActivationInt8WeightConfig}
        for name, config in configs.items():
            quantised = copy.deepcopy(layers)
            quantize_(quantised, config())
            ways[name] = list(quantised)

    print(f"\nMilliseconds, the best of {laps}\nrows{''.join(f'{name:>14}' for name in ways)}")
    for rows in _ROWS:
        by_size = {size: torch.randn(rows, size) for size, _ in _BLOCK}
        inputs = [by_size[layer.in_features] for layer in layers]
        times = (min(_seconds(way, inputs) for _ in range(laps)) for way in ways.values())
        print(f"{rows:4}{''.join(f'{1000 * seconds:14.0f}' for seconds in times)}", flush=True)


def _seconds(layers: Sequence[Layer], inputs: Sequence[Tensor]) -> float:
    start = time.perf_counter()
    for layer, rows in zip(layers, inputs, strict=True):
        layer(rows)
    return time.perf_counter() - start
