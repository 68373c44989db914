"""DPO's settings."""

from dataclasses import dataclass, field

import trl

from ..runtime.devices import fill_in_device, take_one_gpu
from ..runtime.processes import check_launch


@dataclass
class DPOConfig(trl.DPOConfig):
    """TRL's `DPOConfig`, but the device and the precision follow from the machine. See docs/dpo.md."""

    shared_prompt: bool = field(
        default=True,
        metadata={"help": "Run a pair's prompt once for both answers, where that is exact and saves work."},
    )
    use_cpu: bool | None = field(default=None, metadata={"help": "By default, true where there is no accelerator."})
    bf16: bool | None = field(
        default=None, metadata={"help": "Mixed precision in bfloat16. By default, true on a GPU that has it."}
    )
    fp16: bool | None = field(
        default=None, metadata={"help": "Mixed precision in float16. By default, true on a GPU with no bfloat16."}
    )

    def __post_init__(self) -> None:
        fill_in_device(self)
        super().__post_init__()
        take_one_gpu(self)
        check_launch(self)
