"""A MkDocs hook that fills the reference pages from the source.

`<!-- settings: PPOConfig -->` becomes a table of the settings that the class declares, with the texts of `--help`.
`<!-- names: hf_rlhf_ext -->` becomes the documentation of every name that the module exports.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from typing import Any

import hf_rlhf_ext


def on_page_markdown(markdown: str, **_context: Any) -> str:
    markdown = re.sub(r"<!-- settings: (\w+) -->", lambda match: settings_table(match[1]), markdown)
    return re.sub(r"<!-- names: ([\w.]+) -->", lambda match: exported_names(match[1]), markdown)


def settings_table(class_name: str) -> str:
    """The settings that this project declares for the class. Those that it only inherits are left out."""
    config = getattr(hf_rlhf_ext, class_name)
    ours = [base for base in config.__mro__ if base.__module__.startswith("hf_rlhf_ext")]
    if config is not hf_rlhf_ext.PPOConfig:
        ours = [base for base in ours if base is not hf_rlhf_ext.PPOConfig]
    declared = {name for base in ours for name in inspect.get_annotations(base)}

    rows = ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for field in dataclasses.fields(config):
        if field.name in declared and field.init and not field.name.startswith("_"):
            default = field.default_factory() if field.default is dataclasses.MISSING else field.default
            meaning = field.metadata.get("help", "").replace("%%", "%").replace("|", r"\|")
            if choices := field.metadata.get("choices"):
                meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
            rows.append(f"| `{field.name}` | `{default!r}` | {' '.join(meaning.split())} |")
    return "\n".join(rows)


def exported_names(module_name: str) -> str:
    module = import_module(module_name)
    blocks = []
    for name in sorted(module.__all__, key=str.lower):
        exported = getattr(module, name)
        # A config's fields are on the page of settings, and a trainer's other methods are those of `Trainer`.
        options = "\n    options:\n      members: false" if name.endswith(("Config", "Trainer")) else ""
        blocks.append(f"::: {exported.__module__}.{exported.__qualname__}{options}")
    return "\n\n".join(blocks)
