"""`hf-rlhf-ext COMMAND ...`: the recipes, and a few tools."""

import argparse
import sys
from importlib.resources import files
from pkgutil import resolve_name

from ..version import __version__
from .pages import PAGES

_RECIPES = {
    "ppo": "PPO on your prompts, with your rewards",
    "grpo": "GRPO on your prompts, with the flags of `trl grpo`",
    "rloo": "RLOO on your prompts, with the flags of `trl rloo`",
    "ppo_imdb": "PPO: reviews that start negative and end positive",
    "instructions": "RL with dense credit on IFEval's kinds of rule",
    "extract": "GRPO: descriptions into JSON, with a score for each field",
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
    "check": "try rewards before a run, with the flags of ppo, grpo or rloo",
    "inspect": "show what a data file would train",
    "report": "make a run's report.html, or compare runs",
    "merge": "fold a saved adapter into its base model",
}
_TOOL_MODULES = {"check": "cli.check", "inspect": "reports.inspection", "report": "reports.runs", "merge": "cli.merge"}


def main(argv: list[str] | None = None) -> None:
    """Run the command that `argv` starts with. The rest of `argv` goes to that command's own `main`."""
    if argv is None:
        argv = sys.argv[1:]
    command = _parser().parse_args(argv[:1]).command
    if command in PAGES and {"-h", "--help"} & set(argv):
        print(PAGES[command])
        return

    # A command's module is imported only now, so that `inspect` and `--help` do not wait for torch.
    module = _TOOL_MODULES.get(command, f"recipes.{command}")
    command_main = resolve_name(f"hf_rlhf_ext.{module}:main")
    if command == "inspect":
        command_main(argv[1:])
    else:
        from ..scripting import run

        run(lambda: command_main(argv[1:]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-rlhf-ext",
        description="Fine-tune language models on your own files: RL with dense rewards, SFT, DPO and reward models.",
        epilog="hf-rlhf-ext COMMAND --help lists a command's flags.\n"
        f"The recipes, with their configs/ and launch/ files, are in\n  {files('hf_rlhf_ext.recipes')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in (_RECIPES | _TOOLS).items():
        subparsers.add_parser(name, help=purpose)
    return parser
