"""The run that made `tests/saved/format_2/zero2` and `zero3` under its release, and that resumes them today.

Arguments: the output folder, and a checkpoint to resume from. No gradient is clipped, since that release clipped the
value head's together with the policy's.
"""

import sys
from pathlib import Path

from tests.support.tiny_ppo import make_trainer

BASE = Path(__file__).parents[1] / "saved/format_1/base"

if __name__ == "__main__":
    settings = {"max_steps": 12, "num_layers_unfrozen": 1, "adam_epsilon": 1e-3, "max_grad_norm": 0}
    settings |= {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 5, "bf16": False}
    trainer = make_trainer(sys.argv[1], str(BASE), **settings)
    trainer.train(sys.argv[2] if len(sys.argv) > 2 else None)
    trainer.save_model()
