import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ORDER = [
    *("version", "cli.pages", "records", "terminal", "errors", "background", "statistics", "rollout", "data", "models"),
    *("rewards", "collators", "runtime", "generation", "reports", "rl", "trainers", "compat", "scripting", "cli"),
]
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


def layer(module):
    """The help pages import nothing, and the parser prints them too, so they lie below the rest of `cli`."""
    inside = module.removeprefix("hf_rlhf_ext.")
    return ORDER.index(inside if inside in ORDER else inside.split(".")[0])


def test_imports_run_one_way():
    graph = imports_of("hf_rlhf_ext")
    del graph["hf_rlhf_ext.__init__"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    for module, names in graph.items():
        for name in names:
            assert layer(name) <= layer(module), f"{module} imports {name}"


def test_recipes_use_only_public_modules():
    for recipe, names in imports_of("recipes").items():
        assert names <= set(PUBLIC), recipe


def test_rewards_and_collators_load_neither_trl_nor_bitsandbytes():
    code = "import sys, hf_rlhf_ext.rewards; from hf_rlhf_ext import SFTCollator"
    code += "; print({'trl', 'bitsandbytes'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
