"""What every recipe needs: its flags, its model, a safe run, and a record of it."""

from ..reports.report import read_report, write_report
from ..rewards.reward_model import reward_pairs
from .arguments import RecipeArguments, RewardArguments
from .parsing import parse_arguments
from .reward_files import load_rewards
from .running import run, train_and_save, write_summary
from .sampling import write_samples
from .warming import warm_up

__all__ = [
    "RecipeArguments",
    "RewardArguments",
    "load_rewards",
    "parse_arguments",
    "read_report",
    "reward_pairs",
    "run",
    "train_and_save",
    "warm_up",
    "write_report",
    "write_samples",
    "write_summary",
]
