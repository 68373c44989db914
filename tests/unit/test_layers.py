import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny_ppo import AtStep, make_trainer

ROOT = Path(__file__).parents[2]
ORDER = (
    "pages records terminal background statistics rollout data models rewards collators runtime generation reports rl"
)
ORDER = [*ORDER.split(), "trainers", "compat", "scripting", "cli"]
PUBLIC = (
    "hf_rlhf_ext",
    "hf_rlhf_ext.rewards",
    "hf_rlhf_ext.scripting",
    "hf_rlhf_ext.compat.trlx",
    "hf_rlhf_ext.compat.games",
)


def imports_of(folder):
    """For each module, the project's modules that it imports, at its top or inside a function."""
    found = {}
    for path in (ROOT / folder).rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        names = {
            importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
        }
        found[".".join(parts)] = {name for name in names if name.startswith("hf_rlhf_ext")}
    return found


def test_imports_run_one_way():
    graph = imports_of("hf_rlhf_ext")
    del graph["hf_rlhf_ext.__init__"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    for module, names in graph.items():
        for name in names:
            assert ORDER.index(name.split(".")[1]) <= ORDER.index(module.split(".")[1]), f"{module} imports {name}"


@pytest.mark.parametrize(
    "settings", [{"num_layers_unfrozen": 1}, {"advantage_estimator": "grpo", "num_generations": 4}]
)
def test_an_iteration_crosses_at_most_25_files(tmp_path, settings):
    files = set()

    def note(frame, event, _argument):
        if event == "call" and frame.f_code.co_filename.startswith(str(ROOT / "hf_rlhf_ext")):
            files.add(frame.f_code.co_filename)

    callbacks = [AtStep(4, lambda _: sys.setprofile(note)), AtStep(8, lambda _: sys.setprofile(None))]
    make_trainer(tmp_path, max_steps=9, trainer={"callbacks": callbacks}, **settings).train()
    assert str(ROOT / "hf_rlhf_ext/generation/decoder.py") in files and len(files) <= 25, sorted(files)


def test_recipes_use_only_public_modules():
    for recipe, names in imports_of("recipes").items():
        assert names <= set(PUBLIC), recipe


def test_rewards_and_collators_load_neither_trl_nor_bitsandbytes():
    code = "import sys, hf_rlhf_ext.rewards; from hf_rlhf_ext import SFTCollator"
    code += "; print({'trl', 'bitsandbytes'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
