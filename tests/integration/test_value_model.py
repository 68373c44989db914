"""A critic and a reference that are models of their own."""

import copy

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModel, AutoModelForSequenceClassification

from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, AtStep, assert_same_weights, logged, make_trainer, weights, with_early_ends


def reward_model(architecture="llama", seed=1):
    settings = {"num_labels": 1, "pad_token_id": 0, "initializer_range": 0.1}
    return tiny_model(architecture, byte_tokenizer(), auto=AutoModelForSequenceClassification, seed=seed, **settings)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in [("reward", reward_model()), ("other", reward_model(seed=2)), ("lm", with_early_ends("gpt2"))]:
        model.save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
    return folder


def with_critic(folder, critic, lora=False, **settings):
    extra = {"value_model": critic, "peft_config": LoraConfig() if lora else None}
    return make_trainer(folder, with_early_ends("llama"), trainer=extra, **settings)


def critic_weights(trainer):
    return {name: tensor.detach().clone() for name, tensor in trainer.critic._state().items()}


def test_a_reward_models_first_values_are_its_scores_of_the_text_before_each_token(tmp_path):
    trainer = with_critic(tmp_path, copy.deepcopy(plain := reward_model()), max_steps=1)
    trainer.train()
    rollout = trainer.rollout
    for ids, mask, values in zip(rollout.input_ids, rollout.attention_mask, rollout.lists(rollout.values), strict=True):
        ids = ids[mask.bool()]
        expected = [plain(ids[None, :end]).logits.item() for end in range(len(ids) - len(values), len(ids))]
        assert values == pytest.approx(expected, abs=1e-5)


def test_the_value_model_learns_what_the_prompt_is_worth(tmp_path):
    settings = {"reward": lambda topic: [float(x % 2) for x in topic], "lam": 1.0, "kl_coef": 0, "num_rollouts": 16}
    trainer = with_critic(tmp_path, reward_model(), max_steps=64, critic_warmup_steps=64, **settings)
    trainer.train()
    explained = logged(trainer, "explained_variance")
    assert explained[0] < 0.2 and explained[-1] > 0.8


@pytest.mark.parametrize("critic", [None, reward_model])
def test_during_the_warm_up_only_the_critic_moves(tmp_path, critic):
    def state():
        head = {name: x for name, x in weights(trainer).items() if "value_head" in name}
        policy = {name: x for name, x in weights(trainer).items() if name not in head}
        return policy, critic_weights(trainer) if critic else head

    settings = {"critic_warmup_steps": 4, "max_steps": 5, "weight_decay": 0.1, "detach_critic": False}
    trainer, states = with_critic(tmp_path, critic and critic(), **settings), []
    trainer.add_callback(AtStep(4, lambda _: states.append(state())))
    first = state()
    trainer.train()
    assert_same_weights(states[0][0], first[0])
    assert all(not torch.equal(x, first[1][name]) for name, x in states[0][1].items() if name.endswith("weight"))
    assert any(not torch.equal(x, first[0][name]) for name, x in state()[0].items())


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["reward", "lm"])
def test_a_value_model_is_resumed_bit_for_bit_and_saved_for_a_later_run(tmp_path, saved, kind, lora):
    def trainer(name, critic=saved / kind, **more):
        return with_critic(tmp_path / name, str(critic), lora, max_steps=12, critic_warmup_steps=2, **more)

    (first := trainer("first", save_strategy="steps", save_steps=5)).train()
    assert all(("lora_" in name) == lora for name in critic_weights(first) if name.startswith("body"))
    (second := trainer("second")).train(str(tmp_path / "first/checkpoint-5"))
    assert_same_weights(weights(second), weights(first))
    assert_same_weights(critic_weights(second), critic_weights(first))

    first.save_model()
    later, rollout = trainer("later", tmp_path / "first/value_model"), first.rollout
    found, expected = (one.critic.add_values(rollout).values for one in (later, first))
    torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match="value_model was a model with hash"):
        trainer("third", saved / "other").train(str(tmp_path / "first/checkpoint-5"))


def test_however_large_the_value_models_loss_the_policys_first_step_is_the_same(tmp_path):
    def stepped(critic_rate):
        trainer = with_critic(tmp_path, reward_model(), max_steps=4, critic_learning_rate=critic_rate)
        trainer.train()
        return weights(trainer)

    assert_same_weights(stepped(100.0), stepped(1e-4))


def test_the_kl_is_to_ref_model_where_one_is_given(tmp_path, saved):
    seen = {}

    def reward(prompt_ids, completion_ids, logprobs):
        seen.update(rows=list(zip(prompt_ids, completion_ids, logprobs, strict=True)))
        return [0.0] * len(logprobs)

    settings = {"temperature": 0.7, "num_layers_unfrozen": 1, "trainer": {"ref_model": str(saved / "lm")}}
    trainer, reference = make_trainer(tmp_path, "llama", reward, **settings), with_early_ends("gpt2")
    kl, expected = trainer.sample(PROMPTS).metrics["kl"], 0.0
    for prompt, ids, logprobs in seen["rows"]:
        logits = reference(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / 0.7
        expected += sum(logprobs) - logits.log_softmax(-1)[range(len(ids)), ids].sum().item()
    assert kl == pytest.approx(expected / len(PROMPTS), abs=1e-4) and abs(kl) > 0.1


@pytest.mark.parametrize(
    "name, make, settings, named",
    [
        ("value_model", reward_model, {"advantage_estimator": "grpo", "num_generations": 2}, "grpo has no critic"),
        ("value_model", lambda: reward_model("bert"), {}, "a token sees those after it"),
        ("value_model", lambda: tiny_model("llama"), {}, "another vocabulary"),
        ("ref_model", lambda: tiny_model("llama"), {}, "another vocabulary"),
        ("ref_model", lambda: tiny_model("llama", byte_tokenizer(), auto=AutoModel), {}, "causal language model"),
    ],
)
def test_a_model_that_cannot_serve_is_refused_at_the_start(tmp_path, name, make, settings, named):
    with pytest.raises(ValueError, match=named):
        make_trainer(tmp_path, trainer={name: make()}, **settings)


@pytest.mark.parametrize("name", ["value_model", "ref_model"])
def test_the_policy_itself_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="shares its weights with the policy"):
        make_trainer(tmp_path, model := with_early_ends("gpt2"), trainer={name: model})


def test_llama_4s_language_model_can_be_the_critic(tmp_path):
    critic = tiny_model("llama4_text", byte_tokenizer(), head_dim=8, intermediate_size_mlp=32, num_local_experts=2)
    trainer = make_trainer(tmp_path, trainer={"value_model": critic}, max_steps=2)
    trainer.train()
    assert trainer.critic.head.weight.any()
