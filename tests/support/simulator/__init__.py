"""A simulated accelerator, `sim:0`, which computes on the CPU under a GPU's rules and counts what a GPU would do.

Its tensors are ordinary torch tensors with real values. Mixing them with CPU tensors raises, as it does under CUDA,
and so do the operations that a T4 or a Mac lacks. `meter` counts kernels, waits and bytes. The simulator says nothing
about time, CUDA graphs, NCCL, bitsandbytes or vLLM.

`install()` cannot be undone, so call it in a process of its own, before any training config is made. `Trainer` then
picks the device unless `use_cpu` is set.
"""

import torch

from .cards import A100, MAC, T4, Card, using
from .meter import meter

__all__ = ["A100", "MAC", "T4", "Card", "install", "meter", "missing_from_torch", "using"]

_PRIVATE_NAMES = (
    "utils.backend_registration._setup_privateuseone_for_python_backend",
    "utils.backend_registration._DummyBackendModule",
    "_C._acc.create_empty_tensor",
    "_C._construct_storage_from_data_pointer",
    "_C._dispatch_get_all_op_names",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._ExcludeDispatchKeyGuard",
)


def missing_from_torch():
    """The reason why this torch cannot run the simulator, or None if it can."""
    for name in _PRIVATE_NAMES:
        found = torch
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is None:
            return f"the simulated device needs torch.{name}, which torch {torch.__version__} lacks"
    if torch.accelerator.current_accelerator() is not None:
        return f"the simulated device needs a CPU build of torch, and {torch.__version__} is built for an accelerator"
    return None


def install():
    if reason := missing_from_torch():
        raise RuntimeError(reason)
    from . import backend

    backend.register()

    from . import autocast, fused, libraries, operators

    operators.register()
    fused.register()
    autocast.register()
    libraries.adapt()
