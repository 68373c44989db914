"""What every recipe needs: its flags, its model, a safe run, and a record of it."""

from ..reports.runs import read_report, write_report
from .arguments import RecipeArguments, RewardArguments, load_rewards, parse_arguments
from .best_of_n import write_samples
from .checking import check_rewards
from .pairs import reward_pairs
from .running import run, train_and_save, write_results, write_summary
from .warm_up import warm_up

__all__ = [
    "RecipeArguments",
    "RewardArguments",
    "check_rewards",
    "load_rewards",
    "parse_arguments",
    "read_report",
    "reward_pairs",
    "run",
    "train_and_save",
    "warm_up",
    "write_report",
    "write_results",
    "write_samples",
    "write_summary",
]
