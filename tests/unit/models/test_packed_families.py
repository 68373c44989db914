"""Windows, sinks, and recurrent or convolutional layers on a packed sequence, against each row run alone."""

import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from hf_rlhf_ext import DPOConfig, DPOTrainer
from hf_rlhf_ext.generation.decoder import Decoder
from hf_rlhf_ext.generation.packed_cache import ReadPrompts
from hf_rlhf_ext.generation.stopping import Stopping
from hf_rlhf_ext.models.attention import AttentionRule, PaddedAttention, RowByRowAttention, Segment
from hf_rlhf_ext.models.loading import with_adapter
from hf_rlhf_ext.models.mixers import Mixers
from hf_rlhf_ext.models.packing import Packing, trunk_lengths
from hf_rlhf_ext.models.policy import Policy
from hf_rlhf_ext.models.recurrence import State
from tests.support.families import SIZES, model_of
from tests.support.plain import plain_completion, plain_logprobs
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import assert_same_weights, make_trainer, prompts_of

QUICK = ["qwen3_5_text", "lfm2", "gemma4_text", "gpt_oss", "granitemoehybrid", "mistral"]
UNPACKED = ["falcon_h1", "mamba2"]
FAMILIES = [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in SIZES if x not in UNPACKED]
ENDS = range(0, 257, 7)
# All but the last pass the window of 4 tokens.
PROMPTS = [*[[5, 6, 7, 8, 9, 10, 11, 13, 14, 15, 16]] * 3, *[[5, 6, 1, 2, 3, 4, 17]] * 3, [7]]


def tokens_run(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].numel()))
    return counts


def decoder_of(model, tokens=8, **settings):
    return Decoder(Policy(model, 1.0, tokens), Stopping(byte_tokenizer(), ENDS), **settings)


def seeded_prompts(ids, tokens=8):
    return prompts_of(ids, torch.rand(len(ids), tokens, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("name", FAMILIES)
def test_random_rows_have_the_logits_and_gradients_of_rows_alone(name):
    model, rng = model_of(name), random.Random(0)
    for _ in range(3):
        starts = [rng.choices([1, 2, 3], k=rng.randint(1, 7)) for _ in range(2)]
        rows = [rng.choice(starts) + rng.choices([1, 2], k=rng.randint(0, 5)) for _ in range(rng.randint(2, 5))]
        ids = torch.tensor([[0] * (left := rng.randint(0, 2)) + row + [0] * (14 - left - len(row)) for row in rows])
        packing = Packing(ids, ids > 0, model)
        with Mixers(model).diverted():
            found = model(**packing.inputs(), use_cache=False).logits[0, packing.token_indices[ids > 0]]
        expected = torch.cat([model(torch.tensor([row]), use_cache=False).logits[0] for row in rows])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        weights = list(model.parameters())
        gradients = (torch.autograd.grad(x.sin().mean(), weights, materialize_grads=True) for x in (found, expected))
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("lora, checkpointing", [(False, False), (True, True)], ids=["whole", "lora-checkpointed"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_update_reads_each_prompt_once_and_has_a_plain_loops_gradient(name, lora, checkpointing):
    model = model_of(name)
    if lora:
        torch.manual_seed(0)
        model = with_adapter(model, LoraConfig(target_modules=linear_layers(model), init_lora_weights=False)).eval()
    decoder = decoder_of(model)
    episodes = decoder.sample(seeded_prompts(PROMPTS))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    advantages = torch.randn(episodes.logprobs.shape, generator=torch.Generator().manual_seed(0))
    plain_loss = (plain_logprobs(model, episodes) * advantages[episodes.loss_mask]).sum()
    expected = torch.autograd.grad(plain_loss, weights, materialize_grads=True)

    if checkpointing:
        model.gradient_checkpointing_enable()
    policy, counts = decoder.policy, tokens_run(model)
    with policy.updating():
        loss, _ = policy.loss(policy.forward(episodes), episodes, lambda x: x * advantages, by_token=True)
        found = torch.autograd.grad(loss, weights, materialize_grads=True)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
    assert counts[0] <= 11 + 7 + 1 + episodes.loss_mask.sum()


def linear_layers(model):
    """peft refuses an adapter on the projections that a Mamba kernel reads directly."""
    names = {path.rpartition(".")[2] for path, layer in model.named_modules() if type(layer) is torch.nn.Linear}
    return sorted(names - {"lm_head", "out_proj"})


@pytest.mark.parametrize("batch_size", [None, 3], ids=["together", "queued"])
@pytest.mark.parametrize("name", FAMILIES)
def test_rows_that_leave_and_join_are_decoded_as_each_is_alone(name, batch_size, caplog):
    model, prompts = model_of(name), seeded_prompts(PROMPTS)
    plain = [plain_completion(model, *row, ENDS) for row in zip(PROMPTS, prompts.uniforms, strict=True)]
    decoder, counts = decoder_of(model, batch_size=batch_size), tokens_run(model)
    decoder.sample(prompts)
    counts.clear()
    found = decoder.sample(prompts)
    assert found.ids() == plain and len(set(map(len, plain))) > 1 and "switched off" not in caplog.text
    torch.testing.assert_close(found.logprobs[found.loss_mask], plain_logprobs(model, found), atol=1e-4, rtol=0)
    assert counts[0] <= (11 + 7 + 1 if batch_size is None else 11)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_later_turn_reads_only_what_is_new(name, caplog):
    model, rng, read = model_of(name), random.Random(0), ReadPrompts()
    decoder, counts, ids = decoder_of(model, 2), tokens_run(model), PROMPTS
    decoder.policy.checks.check_packing_once()
    added = sum(map(len, ids))
    for _ in range(3):
        prompts = seeded_prompts(ids, 2)
        prompts.read = read
        counts.clear()
        found = decoder.sample(prompts)
        assert counts[0] <= added
        torch.testing.assert_close(found.logprobs[found.loss_mask], plain_logprobs(model, found), atol=1e-4, rtol=0)
        # The first episode ends, and the template rewrites the second one's history.
        replies = [rng.choices(range(1, 99), k=rng.randint(1, 9)) for _ in ids[2:]]
        ids = [[9, 9, 9], *(row + reply for row, reply in zip(ids[2:], replies, strict=True))]
        added = 3 + sum(map(len, replies))
    assert "switched off" not in caplog.text


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoehybrid"])
def test_the_experts_balancing_loss_counts_a_shared_prompt_for_each_of_its_rows(name):
    model = model_of(name)
    decoder = decoder_of(model)
    episodes = decoder.sample(seeded_prompts(PROMPTS))
    inputs = decoder.policy.inputs(episodes.input_ids, episodes.attention_mask)
    expected = model(**inputs, output_router_logits=True).aux_loss
    counts = tokens_run(model)
    found = decoder.policy.forward(episodes, with_aux_loss=True).aux_loss
    weights = list(model.parameters())
    torch.testing.assert_close(
        *((x, torch.autograd.grad(x, weights, materialize_grads=True)) for x in (found, expected))
    )
    assert counts[0] <= 11 + 7 + 1 + episodes.loss_mask.sum()


def dpo_run(folder, model, **settings):
    prompts = ["a long prompt that both answers share", "a shorter one", "and a third prompt", "the last"]
    pairs = Dataset.from_list([{"prompt": x, "chosen": " good", "rejected": " not so"} for x in prompts])
    settings |= {"per_device_train_batch_size": 2, "max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "bf16": False}
    args = DPOConfig(str(folder), save_strategy="no", disable_tqdm=True, activation_checkpointing=True, **settings)
    counts = tokens_run(model)
    DPOTrainer(model, None, args, None, pairs, None, byte_tokenizer()).train()
    return model.state_dict(), counts[-1]


@pytest.mark.parametrize("name", FAMILIES)
def test_dpo_reads_a_pairs_prompt_once_and_makes_the_same_update(tmp_path, name, caplog):
    found, tokens = dpo_run(tmp_path / "shared", model_of(name))
    expected, plain_tokens = dpo_run(tmp_path / "apart", model_of(name), shared_prompt=False)
    assert_same_weights(found, expected, atol=1e-5)
    assert tokens < plain_tokens and "row of its own" not in caplog.text and "switched off" not in caplog.text


@pytest.mark.parametrize("trainer", ["rl", "dpo", "reentrant dpo"])
def test_a_recurrent_state_that_passes_no_gradient_back_is_found_out(tmp_path, monkeypatch, caplog, trainer):
    keep = State.update_recurrent_state
    monkeypatch.setattr(State, "update_recurrent_state", lambda self, states, *args: keep(self, states.detach(), *args))
    model = model_of("qwen3_5_text")
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as in a trained model, the state lasts for more than a token or two
            weight.data.fill_(-3)
    if trainer != "rl":
        dpo_run(tmp_path, model, gradient_checkpointing_kwargs={"use_reentrant": trainer == "reentrant dpo"})
    else:
        make_trainer(tmp_path, model, max_steps=1).train()
    assert "one packed sequence does not match" in caplog.text


def test_a_window_that_the_config_names_and_the_model_ignores_is_found_out(tmp_path, caplog):
    model = tiny_model("llama", byte_tokenizer(), initializer_range=0.2, sliding_window=100)
    dpo_run(tmp_path, model)
    assert "not exact" in caplog.text
    policy = Policy(model.eval(), 1.0, 4)
    policy.checks.check_packing_once()
    assert not policy.fast_paths.packed_batches and policy.model.config.sliding_window == 100


def test_a_run_says_first_which_fast_paths_are_off_and_why(tmp_path, capsys):
    make_trainer(tmp_path, model_of("falcon_h1"), max_steps=1, log_level="warning").train()
    lines = [line for line in capsys.readouterr().err.splitlines() if "Fast paths" in line]
    assert len(lines) == 1 and "layers of the type hybrid" in lines[0] and "one packed sequence" in lines[0]


@pytest.mark.parametrize("window", [None, 1, 40])
@pytest.mark.parametrize("has_sinks, softcap", [(False, None), (True, None), (True, 2.0)])
def test_both_devices_attention_follows_the_formula_on_long_rows(window, has_sinks, softcap):
    torch.manual_seed(0)
    query, key, value = torch.randn(1, 4, 600, 8), torch.randn(1, 2, 600, 8), torch.randn(1, 2, 600, 8)
    segments = [Segment([*range(320)], 320), Segment([*range(30), *range(320, 600)], 280)]
    rule = AttentionRule(0.3, window, torch.randn(4) if has_sinks else None, softcap)
    expected = torch.empty_like(query)
    for keys, count in segments:
        for place in range(len(keys) - count, len(keys)):
            seen = keys[: place + 1][-(window or 600) :]
            logits = 0.3 * (key[0][[0, 0, 1, 1]][:, seen] @ query[0, :, keys[place], :, None])[..., 0]
            weights = (softcap * (logits / softcap).tanh() if softcap else logits).exp()
            weights /= weights.sum(1, keepdim=True) + (rule.sinks.exp()[:, None] if has_sinks else 0)
            expected[0, :, keys[place]] = (weights[:, None] @ value[0][[0, 0, 1, 1]][:, seen])[:, 0]
    for attention in (RowByRowAttention(segments), PaddedAttention(segments, query.device)):
        torch.testing.assert_close(attention(query, key, value, rule), expected, atol=1e-5, rtol=0)


def test_a_trunk_is_a_groups_whole_prompt_and_not_the_start_that_all_groups_share():
    first, second = [1, 1, 2, 2, 2, 2], [1, 1, 3, 3, 3]
    rows = [[*first, 4, 4], [*first, 4, 5], [*first, 6], [*second, 4], [*second, 5], [7, 7]]
    assert trunk_lengths(rows) == [6, 6, 6, 5, 5, 2]
