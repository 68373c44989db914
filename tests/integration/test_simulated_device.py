"""Runs `tests/simulated` in a process of its own, since the simulated device cannot be removed again."""

import subprocess
import sys

import pytest

from tests.support.launching import ROOT, environment
from tests.support.simulator import missing_from_torch


def test_the_tests_on_the_simulated_device_pass():
    if reason := missing_from_torch():
        pytest.skip(reason)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/simulated"]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
