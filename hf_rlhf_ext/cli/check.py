"""`hf-rlhf-ext check [ppo|grpo|rloo] FLAGS`: build the trainer that the flags describe, and try its rewards."""

import sys
import tempfile
from importlib import import_module

from ..rl.trainer import PPOTrainer
from ..scripting.checking import check_rewards
from ..scripting.parsing import UnknownSettingError

_COMMANDS = ("ppo", "grpo", "rloo")
_WITHOUT_EFFECTS = ["--resume_from_checkpoint", "false", "--push_to_hub", "false", "--report_to", "none"]


def main(argv: list[str]) -> None:
    """It leaves no folder behind, touches none that the flags name, and makes no repository on the Hub."""
    with tempfile.TemporaryDirectory() as folder:
        check_rewards(_build_trainer([*argv, "--output_dir", folder, *_WITHOUT_EFFECTS]))


def _build_trainer(argv: list[str]) -> PPOTrainer:
    """With no command named, the flags are those of the first command that takes them.

    A command may know a flag and yet refuse its value: only `grpo` and `rloo` know TRL's rewards by their bare names.
    """
    if argv[0] in _COMMANDS:
        return _build_for(argv[0], argv[1:])
    errors: dict[str, ValueError] = {}
    for command in _COMMANDS:
        try:
            trainer = _build_for(command, argv)
        except ValueError as error:
            errors[command] = error
            continue
        if errors:
            print(f"Checking these flags as `hf-rlhf-ext {command}` takes them.", file=sys.stderr)
        return trainer

    # A command that knew all of the flags is the one that was meant, and its error is the real one.
    for refusal in errors.values():
        if not isinstance(refusal, UnknownSettingError):
            raise refusal
    raise ValueError(" ".join(f"For {command}: {refusal}" for command, refusal in errors.items()))


def _build_for(command: str, argv: list[str]) -> PPOTrainer:
    trainer, _script = import_module(f"hf_rlhf_ext.recipes.{command}").build_trainer(argv)
    return trainer
