"""What users' programs rely on. `interface.txt` may gain a line, or a last or keyword-only argument with a default.

Any other change needs an upgrade step in the changelog. What transformers or TRL supplies is not listed.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

from hf_rlhf_ext import PPOConfig, cli
from hf_rlhf_ext.compat import trlx
from hf_rlhf_ext.rollout import Episode, Evaluation
from hf_rlhf_ext.scripting import RecipeArguments

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("interface.txt")
MODULES = [
    "",
    ".rewards",
    ".scripting",
    ".compat.pfpo",
    ".compat.verl",
    ".compat.bootcamp",
    ".compat.trlx",
    ".compat.games",
]
RECIPES = ["ppo_imdb", "rl_math", "sft", "dpo", "value_model", "ppo", "reward", "sample", "grpo", "extract"]
BY_THE_ESTIMATOR = ("scale_rewards", "whiten_advantages")  # pinned as they are filled in for the default one


def is_ours(kind):
    return kind.__module__.startswith(("hf_rlhf_ext", "recipes"))


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return re.sub(r"<class '(\w+)'>", r"\1", str(inspect.Signature(bare)))


def own_fields(kind):
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base).get("__annotations__", ())}
    return [field for field in dataclasses.fields(kind) if field.name in names]


def setting(field, kind=PPOConfig):
    choices = field.metadata.get("choices")
    default = getattr(kind(), field.name) if field.name in BY_THE_ESTIMATOR else field.default
    return f"{field.name} = {default!r}" + (f", of {', '.join(choices)}" if choices else "")


def lines_for(name, thing):
    if dataclasses.is_dataclass(thing) and not all(map(is_ours, thing.__mro__[:-1])):
        yield from (f"{name}.{setting(field, thing)}" for field in own_fields(thing))
    else:
        yield name + signature(thing)
    if inspect.isclass(thing):
        inherited = {member for base in thing.__mro__ if not is_ours(base) for member in vars(base)}
        for member, value in inspect.getmembers(thing):
            if not member.startswith("_") and member not in inherited:
                if inspect.isfunction(value) or inspect.ismethod(value):
                    yield f"{name}.{member}{signature(value)}"
                elif isinstance(value, property):
                    yield f"{name}.{member}"


def interface():
    for suffix in MODULES:
        module = import_module(f"hf_rlhf_ext{suffix}")
        for name in sorted(module.__all__):
            yield from lines_for(f"{suffix}.{name}"[1:], getattr(module, name))
    for result in (Evaluation, Episode):
        yield from lines_for(f"PPOTrainer.sample: {result.__name__}", result)
    for recipe in RECIPES:
        fields = own_fields(import_module(f"recipes.{recipe}").Arguments)
        yield from (f"{recipe} --{setting(field)}" for field in fields if field not in own_fields(RecipeArguments))
    yield from (f"JSON key {key}" for key in sorted(trlx.NAMES))


def help_of(capsys, *command):
    with pytest.raises(SystemExit):
        cli.main([*command, "--help-all" if command and command[0] in RECIPES else "--help"])
    return capsys.readouterr().out


def test_the_public_interface_is_the_pinned_one():
    assert list(interface()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_takes_the_common_flags(capsys, recipe):
    common = "model_name_or_path dataset output_dir seed max_steps resume_from_checkpoint use_peft load_in_8bit"
    flags = set(re.findall(r"--(\w+)", help_of(capsys, recipe)))
    assert flags >= {*common.split(), "load_in_4bit", "merge_adapter"}


def test_inspect_keeps_its_flags(capsys):
    flags = "help kind model model_name_or_path max_length max-length rows sample columns split json"
    flags += " as_chat as-chat no-as_chat no-as-chat on_error on-error encoding delimiter"
    assert set(re.findall(r"--([\w-]+)", help_of(capsys, "inspect"))) == set(flags.split())


def test_the_manual_names_everything_that_is_exported():
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))))
    assert {name for suffix in MODULES for name in import_module(f"hf_rlhf_ext{suffix}").__all__} <= words


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n")
