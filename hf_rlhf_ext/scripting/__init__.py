"""What every recipe needs: its flags, its model, a safe run, and a record of that run."""

from ..reports.runs import read_report, write_report
from .arguments import HeldOutArguments, RecipeArguments, RewardArguments
from .checking import check_rewards
from .pairs import reward_pairs
from .parsing import parse_arguments
from .results import write_card, write_results, write_summary
from .running import run, train_and_save
from .sampling_run import write_samples
from .user_code import load_rewards
from .warm_up import warm_up

__all__ = [
    "HeldOutArguments",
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
    "write_card",
    "write_report",
    "write_results",
    "write_samples",
    "write_summary",
]
