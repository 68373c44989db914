"""DPO's settings."""

from dataclasses import dataclass, field

import trl

from ..runtime.devices import device_setting, fill_in_device, take_one_gpu
from ..runtime.processes import check_launch


@dataclass
class DPOConfig(trl.DPOConfig):
    """TRL's `DPOConfig`, but the device and the precision follow from the machine. See docs/dpo.md."""

    shared_prompt: bool = field(
        default=True,
        metadata={"help": "Run a pair's prompt once for both answers, where that is exact and saves work."},
    )
    use_cpu: bool | None = device_setting("use_cpu")
    bf16: bool | None = device_setting("bf16")
    fp16: bool | None = device_setting("fp16")

    def __post_init__(self) -> None:
        fill_in_device(self)
        super().__post_init__()
        take_one_gpu(self)
        check_launch(self)
