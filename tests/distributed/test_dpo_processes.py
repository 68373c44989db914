import functools
import importlib.util

import pytest
import torch

from tests.distributed import dpo_worker
from tests.support.launching import launch

SCENARIOS = ["whole", "lora", "precomputed", "resumed_with_a_moving_reference", "steps"]
DEEPSPEED = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return functools.cache(lambda scenario: getattr(dpo_worker, scenario)(tmp_path_factory.mktemp(scenario)))


@pytest.fixture(
    scope="module", params=["cpu", *(pytest.param(f"deepspeed_zero{stage}", marks=DEEPSPEED) for stage in (2, 3))]
)
def launched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    launch(request.param, dpo_worker.__file__, folder, *SCENARIOS)
    return request.param, folder


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_processes_make_the_updates_and_evaluation_of_one(launched, alone, scenario):
    name, folder = launched
    first, second = (torch.load(folder / f"{scenario}-{rank}.pt") for rank in range(2))
    expected = alone(scenario)
    assert first["engine"] == ("MULTI_CPU" if name == "cpu" else "DEEPSPEED")
    torch.testing.assert_close(first["own"], second["own"], atol=0, rtol=0)
    torch.testing.assert_close(first["saved"], expected["saved"], atol=1e-5, rtol=0)
    assert first["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    for key in ["eval_accuracy", "eval_f1"] if scenario == "steps" else ["eval_loss", "eval_rewards/margins"]:
        assert first["metrics"][key] == pytest.approx(expected["metrics"][key], abs=1e-3)
