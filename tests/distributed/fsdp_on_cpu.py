"""`ppo_worker.py` under FSDP2 on CPUs. Torch shards over gloo, but accelerate offers FSDP only to accelerators."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from accelerate import DistributedType, state

from hf_rlhf_ext.runtime import processes

plain_init = state.AcceleratorState.__init__


def as_if_on_gpus(self, *args, **kwargs):
    state.PartialState(cpu=True)
    kinds = SimpleNamespace(**DistributedType.__members__ | {"MULTI_GPU": DistributedType.MULTI_CPU})
    with patch.object(state, "DistributedType", kinds):
        plain_init(self, *args, **kwargs)


if __name__ == "__main__":
    state.AcceleratorState.__init__ = as_if_on_gpus
    processes.check_launch = lambda args: None
    runpy.run_path(str(Path(__file__).with_name("ppo_worker.py")), run_name="__main__")
