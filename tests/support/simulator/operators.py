"""Every operator that has a CPU kernel, for simulated tensors: check the rules, count, and compute on the host."""

import mmap

import torch

from . import cards, rules
from .backend import CPU_KERNEL, as_host, as_simulated
from .meter import meter

aten = torch.ops.aten
LIBRARY = torch.library.Library("aten", "IMPL")
"""Registrations last as long as this object."""

_LARGE = 2**18
"""From this many values on, a card that does not compute skips a float tensor."""


def all_operators():
    """Yields each operator of `aten`, with the name by which the dispatcher knows it."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        if namespace == "aten":
            name, _, overload = rest.partition(".")
            yield qualified, name, overload or "default"


def register():
    for qualified, name, overload in all_operators():
        if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU") or qualified == "aten::mm.dtype":
            LIBRARY.impl(getattr(getattr(aten, name), overload), _kernel(name, overload), "PrivateUse1")
    LIBRARY.impl("_copy_from", _copy, "PrivateUse1")
    # Torch leaves convolutions to each backend, under names of their own.
    LIBRARY.impl("convolution_overrideable", _kernel("convolution", "default"), "PrivateUse1")
    LIBRARY.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")


def _convolution_backward(upstream, inputs, weight, *settings):
    return _kernel("convolution_backward", "default")(upstream, inputs, weight, [len(weight)], *settings)


def each_tensor(function, value):
    """`value` with `function` applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: each_tensor(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [each_tensor(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(each_tensor(function, item) for item in value)
    return value


def _kernel(name, overload):
    operator = getattr(getattr(aten, name), overload)
    if operator.is_view or name in ("set_", "is_set_to"):  # these touch no values, so the CPU's code serves as it is
        return lambda *args, **kwargs: operator.redispatch(CPU_KERNEL, *args, **kwargs)
    schema = operator._schema.arguments
    tensor_positions = [i for i, x in enumerate(schema) if str(x.type) == "Tensor" and not x.kwarg_only]

    def compute(*args, **kwargs):
        if (name, overload) == ("mm", "dtype"):
            return args[0].float() @ args[1].float()
        if name == "histc":  # CUDA counts integers too, and a CPU does not
            return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if all(isinstance(args[position], torch.Tensor) for position in tensor_positions):
            return operator(*args, **kwargs)
        return operator.overloadpacket(*args, **kwargs)  # the 2 of `x + 2` arrives as a number, for another overload

    def kernel(*args, **kwargs):
        tensors = []
        each_tensor(tensors.append, (args, kwargs))
        rules.enforce(name, overload, args, kwargs, tensors)
        rules.count(name, args, kwargs)

        on_host = {id(tensor): as_host(tensor) for tensor in tensors}
        args, kwargs = each_tensor(lambda tensor: on_host[id(tensor)], (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if cards.current().computes:
            result = compute(*args, **kwargs)
        else:
            result = _skip_if_large(name, operator, compute, args, kwargs, list(on_host.values()))

        arguments = {id(on_host[id(tensor)]): tensor for tensor in tensors}
        return each_tensor(lambda output: _returned(output, arguments.get(id(output))), result)

    return kernel


def _returned(output, argument):
    """An operator that works in place returns its `argument`, which it may have resized."""
    if argument is None:
        return as_simulated(output)
    if output.size() != argument.size() or output.stride() != argument.stride():
        return as_simulated(output, argument)
    return argument


def _copy(source, target, non_blocking=False):
    if target.is_cpu:
        meter.wait("download")
    elif source.is_cpu and not non_blocking:
        meter.wait("upload")
    else:
        meter.launch("copy")
    if cards.current().computes or not _is_large(target):
        as_host(target).copy_(as_host(source))
    return target


def _is_large(tensor):
    return tensor.is_floating_point() and tensor.numel() >= _LARGE


def _skip_if_large(name, operator, compute, args, kwargs, tensors):
    """Work out only the shapes of a large result, and back it with pages that the system never has to provide."""
    if name.startswith("empty"):
        return _blank(compute(*args, **kwargs | {"device": torch.device("meta")}))
    needs_values = name == "equal" or (name == "index" and any(tensor.dtype == torch.bool for tensor in tensors))
    if needs_values or not any(map(_is_large, tensors)):
        return compute(*args, **kwargs)
    if not operator._schema.returns:
        return None
    if name.endswith("_"):
        return args[0]
    shapes = each_tensor(
        lambda x: torch.empty_strided(x.size(), x.stride(), dtype=x.dtype, device="meta"), (args, kwargs)
    )
    result = each_tensor(_blank, compute(*shapes[0], **shapes[1]))
    return result.fill_(1) if name == "sum" else result  # a softmax divides by its sum


def _blank(shape):
    size = shape.untyped_storage().nbytes()
    if size < _LARGE:
        memory = torch.zeros(size, dtype=torch.uint8)
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
    return torch.empty(0, dtype=shape.dtype).set_(memory.untyped_storage(), 0, shape.size(), shape.stride())
