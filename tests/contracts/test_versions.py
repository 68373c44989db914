"""The files of versions that `make` installs must agree with what `pyproject.toml` promises."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def versions(lines, operator):
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {
        requirement.name: Version(clause.version)
        for requirement in requirements
        for clause in requirement.specifier
        if clause.operator == operator
    }


def test_the_oldest_versions_are_the_lower_bounds():
    extras = [line for extra in PROJECT["optional-dependencies"].values() for line in extra]
    pinned = versions((ROOT / ".ci/oldest.txt").read_text().splitlines(), "==")
    assert "torch" in pinned and pinned == versions(PROJECT["dependencies"] + extras, ">=")


def test_all_that_make_installs_has_a_tested_version_within_its_range():
    tested = versions((ROOT / ".ci/tested.txt").read_text().replace("_", "-").lower().splitlines(), "==")
    extras = PROJECT["optional-dependencies"]
    for requirement in map(Requirement, PROJECT["dependencies"] + extras["math"] + extras["dev"]):
        assert requirement.name == PROJECT["name"] or tested[requirement.name] in requirement.specifier
