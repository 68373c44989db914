"""The device itself: `torch.sim`, and tensors whose memory is really the host's."""

import contextlib
import weakref

import torch
from torch.utils import backend_registration

from . import cards
from .meter import meter

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.cuda` or `torch.mps` is to a real device. Random numbers come from the CPU's generator."""

    def __getattr__(self, name):
        """The two kinds of device report their memory under different names."""
        card = cards.current()
        if card.is_cuda:
            reports = {
                "mem_get_info": (card.memory - meter.allocated, card.memory),
                "memory_allocated": meter.allocated,
                "memory_reserved": meter.allocated,
                "get_device_name": card.name,
            }
        else:
            reports = {"recommended_max_memory": card.memory, "current_allocated_memory": meter.allocated}
        if name not in reports:
            raise AttributeError(name)
        return lambda _device=None: reports[name]

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, _index):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        meter.wait("synchronize")

    def set_device(self, _device): ...

    def empty_cache(self): ...


def register():
    backend_registration._setup_privateuseone_for_python_backend("sim", DeviceModule())


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def as_host(tensor):
    """A CPU tensor that shares the memory of a simulated one. Any other value is returned as it is."""
    if not is_simulated(tensor):
        return tensor
    memory = tensor.untyped_storage().host_storage
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.size(), tensor.stride())


def as_simulated(tensor, target=None):
    """A simulated tensor that takes over a CPU tensor's memory. With `target`, that tensor is pointed at the memory."""
    card = cards.current()
    if tensor.dtype == torch.float64 and not card.is_cuda:
        raise TypeError("A Mac's GPU has no float64.")
    memory = tensor.untyped_storage()
    if meter.allocated + memory.nbytes() > card.memory:
        if card.is_cuda:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {memory.nbytes()} bytes.")
        raise RuntimeError(f"MPS backend out of memory. Tried to allocate {memory.nbytes()} bytes.")

    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("sim:0"), memory.nbytes())
    storage.host_storage = memory  # which keeps the memory alive
    meter.allocate(memory.nbytes())
    weakref.finalize(storage, meter.free, memory.nbytes())
    if target is None:
        target = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    point_at = torch.ops.aten.set_.source_Storage_storage_offset
    point_at.redispatch(CPU_KERNEL, target, storage, tensor.storage_offset(), tensor.size(), tensor.stride())
    return target
