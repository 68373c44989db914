import os
import random
import runpy
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_rlhf_ext.models import linear
from tests.support.tiny import ARCHITECTURES, byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, make_trainer, weights

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
IDS = torch.arange(1, 22).view(3, 7)


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(linear, "_onednn_is_faster", lambda: True)


def uses_onednn(call):
    with mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=torch.ops.mkldnn._linear_pointwise) as spy:
        call()
    return spy.called


def matrix(rng, rows, columns):
    """In one of the ways that a tensor can lie in memory."""
    return rng.choice(
        [
            torch.randn(rows, columns),
            torch.randn(columns, rows).T,
            torch.randn(rows + 2, columns)[2:],
            torch.randn(rows, 2 * columns + 1)[:, 1::2],
            torch.randn(columns, rows + 3)[:, 3:].T,
            torch.randn(1, columns).expand(rows, -1),
        ]
    )


def test_products_are_those_of_float64_for_any_shape_and_layout():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(500):
        rows, inner, columns = rng.choices([0, 1, 2, 17, 64], k=3)
        left, right, into = matrix(rng, rows, inner), matrix(rng, inner, columns), torch.ones(rows, columns)
        expected = (left.double() @ right.double()).float()
        linear.add_product(into, left, right)
        torch.testing.assert_close(linear.product(left, right), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(into, expected + 1, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_gives_its_own_logits_and_gradients_and_is_left_as_it_was(architecture, lora):
    model = tiny_model(architecture, byte_tokenizer(), initializer_range=0.2).eval()
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def results():
        logits = model(IDS).logits
        return logits, torch.autograd.grad(logits.square().mean(), trained)

    with linear.faster_linear_layers(model):
        found = results()
        assert uses_onednn(results)
    torch.testing.assert_close(found, results(), atol=2e-5, rtol=1e-4)
    assert not uses_onednn(results)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@torch.no_grad()
def test_frozen_layers_give_the_models_logits_and_hold_no_stale_weights_afterwards(architecture):
    model = tiny_model(architecture, byte_tokenizer(), initializer_range=0.2).eval()
    for _ in range(2):
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
        with linear.faster_linear_layers(model, frozen=True):
            found = model(IDS).logits
        torch.testing.assert_close(found, model(IDS).logits, atol=2e-5, rtol=1e-4)


def test_torchs_own_switch_and_autocast_are_obeyed(monkeypatch):
    model = tiny_model("gpt2", byte_tokenizer())
    with linear.faster_linear_layers(model):
        with torch.autocast("cpu"):
            assert model(IDS).logits.dtype == torch.bfloat16
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        assert not uses_onednn(lambda: model(IDS))


@pytest.mark.parametrize("settings", [{}, {"activation_checkpointing": True}, {"num_layers_unfrozen": 1}])
def test_ppo_makes_the_same_updates(tmp_path, monkeypatch, settings):
    fast, plain = (make_trainer(tmp_path, optim="sgd", **settings) for _ in range(2))
    assert uses_onednn(fast.train)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not uses_onednn(plain.train)
    assert_same_weights(weights(fast), weights(plain), atol=1e-6)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="with no MKL, torch's own choice stands")
@pytest.mark.parametrize(("is_amd", "expected"), [(True, "64"), (False, None)])
def test_the_caches_are_bounded_only_where_it_is_used_and_a_users_size_stands(monkeypatch, is_amd, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": is_amd})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(os, "environ", {"LRU_CACHE_CAPACITY": "7"})
    runpy.run_path(linear.__file__, run_name=linear.__name__ + "_again")
    assert (os.environ.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY"), os.environ["LRU_CACHE_CAPACITY"]) == (expected, "7")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_without_onednn_decoding_puts_the_weight_on_the_left_and_gives_the_same_logits(architecture, monkeypatch):
    monkeypatch.setattr(linear, "_onednn_is_faster", lambda: False)
    model = tiny_model(architecture, byte_tokenizer(), initializer_range=0.2)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.normal_()
    with (
        linear.faster_linear_layers(model, frozen=True),
        mock.patch.object(linear, "affine", wraps=linear.affine) as spy,
    ):
        found = model(IDS).logits
    torch.testing.assert_close(found, model(IDS).logits, atol=2e-5, rtol=1e-4)
    assert spy.called == (architecture == "gpt2")  # its weights are stored transposed, and keep the usual order
