"""Gathering the weights that ZeRO-3 or FSDP has split between processes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ..records import Model


def is_sharded(accelerator: Accelerator) -> bool:
    deepspeed = accelerator.state.deepspeed_plugin
    fsdp = getattr(accelerator.state, "fsdp_plugin", None)
    return fsdp is not None or (deepspeed is not None and deepspeed.zero_stage == 3)


@contextmanager
def gather_weights(
    model: Model, engine: nn.Module | None = None, *, reshard_after_forward: bool = True
) -> Iterator[None]:
    """Inside, every process holds all weights, and forward passes exchange nothing. All processes enter together.

    So one process may sample for longer than another, and no weight is gathered for each token.

    Args:
        engine: The model as DeepSpeed wrapped it, once training has begun.
        reshard_after_forward: FSDP's setting, which is put back afterwards.
    """
    with ExitStack() as stack:
        if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
            _gather_zero3(model, engine, stack)
        elif isinstance(model, FSDPModule):
            _gather_fsdp(model, reshard_after_forward, stack)
        yield


def _gather_zero3(model: Model, engine: nn.Module | None, stack: ExitStack) -> None:
    import deepspeed
    from trl.models.utils import add_hooks, remove_hooks

    stack.enter_context(deepspeed.zero.GatheredParameters(list(model.parameters())))
    if engine is not None:  # its hooks would gather and release the weights again in every pass
        remove_hooks(engine)
        stack.callback(add_hooks, engine)


def _gather_fsdp(model: Model, reshard_after_forward: bool, stack: ExitStack) -> None:
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    # The root and the LM head are the first that a backward pass needs, so Accelerate leaves them whole until then.
    last = [unit for unit in units if unit is model or unit is model.get_output_embeddings()]

    def reshard() -> None:
        for unit in units:
            unit.reshard()
            unit.set_reshard_after_forward(reshard_after_forward, recurse=False)
        for unit in last:
            unit.set_reshard_after_forward(False, recurse=False)

    stack.callback(reshard)
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
