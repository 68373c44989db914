"""`make test-oldest` must test the very versions that `pyproject.toml` promises."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]


def versions(lines, operator):
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {
        requirement.name: Version(clause.version)
        for requirement in requirements
        for clause in requirement.specifier
        if clause.operator == operator
    }


def test_the_constraints_are_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    pinned = versions((ROOT / ".ci/oldest.txt").read_text().splitlines(), "==")
    assert "torch" in pinned and pinned == versions(project["dependencies"] + extras, ">=")
