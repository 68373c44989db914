"""`hf-rlhf-ext check [ppo|grpo] FLAGS`: build the trainer that the flags describe, and try its rewards."""

import tempfile
from importlib import import_module

from ..rl.trainer import PPOTrainer
from ..scripting.checking import check_rewards
from ..scripting.parsing import UnknownSettingError


def main(argv: list[str]) -> None:
    """It leaves no folder behind, and touches none that the flags name."""
    with tempfile.TemporaryDirectory() as folder:
        check_rewards(_build_trainer([*argv, "--output_dir", folder, "--resume_from_checkpoint", "false"]))


def _build_trainer(argv: list[str]) -> PPOTrainer:
    """With no command named, the flags are `ppo`'s, unless only `grpo` knows them all."""
    if argv[0] in ("ppo", "grpo"):
        return _build_for(argv[0], argv[1:])
    try:
        return _build_for("ppo", argv)
    except UnknownSettingError as ppo_error:
        try:
            return _build_for("grpo", argv)
        except UnknownSettingError as grpo_error:
            raise ValueError(f"For ppo: {ppo_error} For grpo: {grpo_error}") from None


def _build_for(command: str, argv: list[str]) -> PPOTrainer:
    trainer, _script = import_module(f"hf_rlhf_ext.recipes.{command}").build_trainer(argv)
    return trainer
