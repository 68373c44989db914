"""What the trainers rely on in accelerate within one process. `tests/distributed` runs several."""

import random

import numpy as np
import pytest
import torch
from accelerate import DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.utils import broadcast, broadcast_object_list, gather_object, patch_environment, reduce, set_seed

from tests.contracts.stock import stock


def test_with_one_process_the_collectives_give_back_what_they_are_given():
    counts = torch.tensor([3, 4])
    assert reduce(counts, "sum").tolist() == broadcast(counts).tolist() == [3, 4]
    assert gather_object([("a", 1), None]) == [("a", 1), None]
    assert broadcast_object_list(["folder"]) == ["folder"]


def test_set_seed_seeds_every_generator_that_a_reward_might_use():
    def draws(seed):
        set_seed(seed)
        return np.array([random.random(), np.random.rand(), torch.rand(()).item()])

    assert (draws(1) == draws(1)).all() and (draws(1) != draws(2)).all()


def test_without_an_engine_there_are_no_plugins(tmp_path):
    trainer = stock(tmp_path)
    assert trainer.accelerator.state.deepspeed_plugin is None and trainer.args.deepspeed_plugin is None
    assert getattr(trainer.accelerator.state, "fsdp_plugin", None) is None and not trainer.args.fsdp


@pytest.mark.parametrize("gathers", [False, True])
def test_the_deepspeed_plugin_tells_its_stage_and_whether_it_gathers_weights_to_save(gathers):
    plugin = DeepSpeedPlugin(zero_stage=3, zero3_save_16bit_model=gathers, zero3_init_flag=False)
    assert plugin.zero_stage == 3
    assert plugin.get_value("zero_optimization.stage3_gather_16bit_weights_on_model_save") is gathers


def test_the_fsdp_plugin_tells_its_version_its_resharding_and_its_kind_of_state_dict():
    with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, reshard_after_forward=False, state_dict_type="FULL_STATE_DICT"
        )
    assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, False)
    assert "FULL_STATE_DICT" in str(plugin.state_dict_type)
