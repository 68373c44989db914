"""Making torch, accelerate and transformers treat the simulated device as they treat a real one."""

import os

import torch

from . import cards
from .backend import as_simulated, is_simulated


def adapt():
    _adapt_torch()
    os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"

    import accelerate.accelerator
    import safetensors.torch
    import transformers.integrations.hub_kernels
    import transformers.training_args

    # Both libraries accept bfloat16 on all three cards: a T4 emulates it.
    accelerate.accelerator.is_bf16_available = lambda *_args: True
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    accelerate.accelerator.get_grad_scaler = lambda *_args, **settings: torch.amp.GradScaler("sim", **settings)
    # safetensors knows devices by name, so it reads onto the CPU, from where the weights are copied.
    open_file = safetensors.torch.safe_open
    safetensors.torch.safe_open = lambda *args, device=None, **kwargs: open_file(*args, **kwargs)
    # The Hub has no kernels for this device. As a CPU, it is given none and downloads nothing.
    transformers.integrations.hub_kernels.get_device_type = lambda _device: "cpu"


def _adapt_torch():
    torch.accelerator.is_available = lambda: True
    torch.accelerator.empty_cache = lambda: None
    torch.Tensor.is_cuda = property(lambda tensor: is_simulated(tensor) and cards.current().is_cuda)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cuda.get_device_capability = lambda _device=None: cards.current().capability
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or cards.current().has_bfloat16
    # Moving a model to CUDA keeps each `Parameter` object, and so keeps tied weights tied.
    torch.__future__.set_swap_module_params_on_conversion(True)

    def load(storage, location):
        if not location.startswith("sim"):
            return None
        return as_simulated(torch.empty(0, dtype=torch.uint8).set_(storage)).untyped_storage()

    torch.UntypedStorage.cpu = lambda storage: getattr(storage, "host_storage", storage)  # `torch.save` calls it
    torch.serialization.register_package(1, lambda _storage: None, load)
