"""What every recipe needs: its flags, its model, a safe run, and a record of it."""

from ..reports.page import write_report
from .arguments import RecipeArguments
from .parsing import parse_arguments
from .running import run, train_and_save, write_summary

__all__ = ["RecipeArguments", "parse_arguments", "run", "train_and_save", "write_report", "write_summary"]
