"""`hf-rlhf-ext COMMAND ...`: the recipes, and a few tools."""

import argparse
import sys
from importlib import import_module
from importlib.resources import files
from pkgutil import resolve_name

from .pages import PAGES

_RECIPES = {
    "ppo": "RL on your prompts, with your rewards",
    "grpo": "GRPO, with the flags of `trl grpo`",
    "ppo_imdb": "PPO: reviews that start negative and end positive",
    "instructions": "RL with dense credit on IFEval's kinds of rule",
    "rl_math": "PPO or GRPO with a checked answer",
    "sft": "supervised fine-tuning on any mix of files",
    "dpo": "DPO on preference pairs",
    "reward": "a reward model, from preference pairs",
    "value_model": "a value model, a step model or a span model",
    "sample": "score a model's own completions, and make training data of them",
    "game": "an example with a text game, and a reward on each turn",
    "calculator": "an example with a tool, and a reward on each turn",
}
_TOOLS = {
    "check": "try rewards before a run, with the flags of ppo",
    "inspect": "show what a data file would train",
    "report": "make a run's report.html, or compare runs",
    "merge": "fold a saved adapter into its base model",
}
_FUNCTIONS = {"check": "recipes.ppo:check", "report": "reports.runs:main", "merge": "scripting.running:merge"}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    commands = _RECIPES | _TOOLS
    parser = argparse.ArgumentParser(
        prog="hf-rlhf-ext",
        epilog="hf-rlhf-ext COMMAND --help lists a command's flags.\n"
        f"The recipes, with their configs/ and launch/ files, are in\n  {files('hf_rlhf_ext.recipes')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in commands.items():
        subparsers.add_parser(name, help=purpose)
    command = parser.parse_args(argv[:1]).command

    # Imported only now, so that `inspect` and `--help` do not wait for torch.
    if command in PAGES and {"-h", "--help"} & set(argv):
        print(PAGES[command])
    elif command == "inspect":
        import_module("hf_rlhf_ext.reports.inspection").main(argv[1:])
    else:
        function = resolve_name("hf_rlhf_ext." + _FUNCTIONS.get(command, f"recipes.{command}:main"))
        import_module("hf_rlhf_ext.scripting").run(lambda: function(argv[1:]))
