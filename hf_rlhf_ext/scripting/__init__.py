"""What every recipe needs: its flags, its model, a safe run, and a record of it."""

from ..reports.page import write_report
from .arguments import RecipeArguments
from .parsing import parse_arguments
from .reward_files import load_rewards
from .running import run, train_and_save, write_summary
from .warming import warm_up

__all__ = [
    "RecipeArguments",
    "load_rewards",
    "parse_arguments",
    "run",
    "train_and_save",
    "warm_up",
    "write_report",
    "write_summary",
]
