import random

import pytest
import torch

from hf_rlhf_ext.generation import decoder
from hf_rlhf_ext.generation.batch import DecodeBatch
from hf_rlhf_ext.generation.graphs import GraphBatch, GraphDecoder, GraphMemory
from hf_rlhf_ext.generation.stopping import Stopping
from hf_rlhf_ext.generation.tokens import TokenFilters, logits_processors
from hf_rlhf_ext.models.stop_tokens import eos_ids_of
from hf_rlhf_ext.rollout import Episodes
from tests.support.plain import plain_completion
from tests.support.tiny import ARCHITECTURES, byte_tokenizer, tiny_model
from tests.support.tiny_ppo import prompts_of, tiny_policy

TOKENIZER = byte_tokenizer()
PROMPTS = [TOKENIZER(text)["input_ids"] for text in ["a", "a longer prompt", "mid one", "xy", "and more"]]
MANY_ENDS = range(0, 257, 9)


def make_sampler(architecture="gpt2", eos_ids=MANY_ENDS, batch_size=64, **cut):
    return GraphDecoder(tiny_policy(architecture), Stopping(TOKENIZER, eos_ids), batch_size=batch_size, **cut)


def uniforms(tokens=12):
    return torch.rand(len(PROMPTS), tokens, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "bloom", "opt"])
def test_what_sampling_records_is_what_the_model_gives_each_row_alone(architecture):
    sampler = make_sampler(architecture, top_k=20, batch_size=3)
    policy, completions = sampler.policy, sampler.sample(prompts_of(PROMPTS, uniforms()))
    assert len({len(ids) for ids in completions.ids()}) > 1 and completions.frozen_hidden_states is not None

    for row, (prompt, ids) in enumerate(zip(PROMPTS, completions.ids(), strict=True)):
        output = policy.model(torch.tensor([[*prompt, *ids]]), output_hidden_states=True)
        before_each = slice(len(prompt) - 1, -1)
        plain = torch.distributions.Categorical(logits=output.logits[0, before_each] / 0.7)
        values = policy.value_head(output.hidden_states[-1][0, before_each], torch.arange(len(ids)) / 12)
        for found, expected in [
            (completions.logprobs, plain.log_prob(torch.tensor(ids))),
            (completions.entropy, plain.entropy()),
            (completions.values, values),
        ]:
            torch.testing.assert_close(found[row, : len(ids)], expected, atol=1e-4, rtol=0)
            assert not found[row, len(ids) :].any()
    torch.testing.assert_close(policy.logprobs(completions), completions.logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_prompt_gets_the_same_completion_padded_alone_or_without_a_cache(architecture):
    sampler = make_sampler(architecture)
    together = sampler.sample(prompts_of(PROMPTS, uniforms())).ids()
    assert [
        sampler.sample(prompts_of([prompt], uniforms()[[i]])).ids()[0] for i, prompt in enumerate(PROMPTS)
    ] == together
    sampler.policy.fast_paths.cache = False
    assert sampler.sample(prompts_of(PROMPTS, uniforms())).ids() == together


@pytest.mark.parametrize("interval", [1, 3])
@pytest.mark.parametrize("seed", range(4))
def test_rows_that_wait_take_the_places_of_finished_ones_and_get_the_same_completions(monkeypatch, seed, interval):
    rng, batches = random.Random(seed), []
    ids = [own for _ in range(8) for own in [rng.choice(PROMPTS)] * rng.randint(1, 4)]
    prompts = prompts_of(ids, torch.rand(len(ids), 12, generator=torch.Generator().manual_seed(seed)))
    prompts.max_new_tokens = [rng.choice([1, 5, 12, 12]) for _ in ids]
    penalty = logits_processors({"repetition_penalty": 1 + seed % 2})
    together = make_sampler("llama", processors=penalty).sample(prompts)

    def step(self, uniforms, own=DecodeBatch.step):
        batches.append(self.num_generated.tolist())
        return own(self, uniforms)

    monkeypatch.setattr(DecodeBatch, "step", step)
    monkeypatch.setattr(decoder, "steps_before_next_look", lambda *_: interval)
    sampler = make_sampler("llama", batch_size=4, processors=penalty)
    in_turn, read = sampler.sample(prompts), together.attention_mask[:, 1:] * together.attention_mask[:, :-1] == 1
    assert max(map(len, batches)) == 4 and any(len(set(counts)) > 1 for counts in batches)
    assert (
        in_turn.ids() == together.ids()
        and in_turn.finished.equal(together.finished)
        and sampler.policy.fast_paths.packed_prompts
    )
    for name in ("logprobs", "values", "entropy"):
        torch.testing.assert_close(getattr(in_turn, name), getattr(together, name), atol=1e-4, rtol=0)
    torch.testing.assert_close(*(x.frozen_hidden_states[read] for x in (in_turn, together)), atol=1e-4, rtol=0)


def test_a_row_with_less_room_is_cut_off_there_and_the_others_go_on():
    sampler, prompts = make_sampler(), prompts_of(PROMPTS, uniforms())
    whole = sampler.sample(prompts)
    lengths = list(map(len, whole.ids()))
    prompts.max_new_tokens = [max(length - row % 2, 1) for row, length in enumerate(lengths)]
    cut = sampler.sample(prompts)
    assert prompts.max_new_tokens != lengths
    assert cut.ids() == [ids[:room] for ids, room in zip(whole.ids(), prompts.max_new_tokens, strict=True)]
    assert cut.finished.equal(whole.finished & (torch.tensor(prompts.max_new_tokens) == torch.tensor(lengths)))


def test_the_models_generation_config_has_no_say():
    sampler = make_sampler()
    expected = sampler.sample(prompts_of(PROMPTS, uniforms())).ids()
    sampler.policy.model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0, temperature=0.1)
    assert sampler.sample(prompts_of(PROMPTS, uniforms())).ids() == expected


def test_top_k_of_one_is_transformers_greedy_search():
    sampler = make_sampler("llama", eos_ids=[0], top_k=1)
    for prompt, ids in zip(PROMPTS, sampler.sample(prompts_of(PROMPTS, uniforms())).ids(), strict=True):
        greedy = sampler.policy.model.generate(torch.tensor(prompt)[None], do_sample=False, max_new_tokens=12)
        assert ids == greedy[0, len(prompt) :].tolist()


def test_a_completion_ends_with_its_first_eos_of_several_or_at_the_limit():
    endless = make_sampler(eos_ids=[]).sample(prompts_of(PROMPTS, uniforms())).ids()
    assert all(len(ids) == 12 for ids in endless)
    eos_ids = [endless[0][0], endless[1][4]]
    expected = [ids[: next((i + 1 for i, token in enumerate(ids) if token in eos_ids), 12)] for ids in endless]
    assert len(expected[0]) == 1
    episodes = make_sampler(eos_ids=eos_ids).sample(prompts_of(PROMPTS, uniforms()))
    assert episodes.ids() == expected
    assert episodes.finished.tolist() == [ids[-1] in eos_ids for ids in expected] != [True] * 5


def test_an_eos_as_the_very_last_token_is_a_finish():
    endless = make_sampler(eos_ids=[]).sample(prompts_of(PROMPTS, uniforms())).ids()
    ids = next(ids for ids in endless if ids[-1] not in ids[:-1])
    assert make_sampler(eos_ids=ids[-1:]).sample(prompts_of(PROMPTS, uniforms())).finished[endless.index(ids)]


def test_eos_ids_come_from_the_tokenizer_and_the_generation_config():
    model = tiny_model("llama", TOKENIZER)
    model.generation_config.eos_token_id = [7, 9]
    assert eos_ids_of(model, TOKENIZER) == [0, 7, 9]


@pytest.mark.parametrize("unseen", [1, 3, 100])
@pytest.mark.parametrize(
    "text, stop, kept",
    [
        ("One.\n\nTwo.\n\n", "\n\n", "One.\n\n"),
        ("say unbelievable things", "believ", "say unbelievable"),
        ("fine 😀 more", "😀", "fine 😀"),
        ("done<|im_start|>user", "<|im_start|>", "done<|im_start|>"),
        ("no stop here", "END", None),
    ],
)
def test_a_stop_string_ends_on_the_token_that_completes_it(smol_tokenizer, unseen, text, stop, kept):
    stopping, ids = Stopping(smol_tokenizer, [2], [stop]), smol_tokenizer(text)["input_ids"]
    looks = ((ids[: seen + unseen], min(unseen, len(ids) - seen)) for seen in range(0, len(ids), unseen))
    length = next(filter(None, (stopping.length(*look) for look in looks)), None)
    assert (length and smol_tokenizer.decode(ids[:length])) == kept


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_the_steps_that_a_cuda_graph_records_decode_like_the_plain_ones(architecture):
    policy, ids = tiny_policy(architecture), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    assert policy.fast_paths.cuda_graphs
    policy.fast_paths.packed_prompts = False  # a packed prompt has no states for its padding
    plain = DecodeBatch(policy, TokenFilters(), ids, ids.sign())
    fixed = GraphBatch(policy, TokenFilters(), ids, ids.sign(), GraphMemory())
    for index, draws in enumerate(uniforms(6)[:2].T):
        fixed.uniforms.copy_(draws)
        found, expected = fixed.next_token() if index else fixed.step(draws), plain.step(draws)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_frozen_hidden_states_too_large_to_keep_are_computed_again(monkeypatch):
    monkeypatch.setattr(decoder, "_MOST_FROZEN_BYTES", 100)
    sampler = make_sampler()
    completions = sampler.sample(prompts_of(PROMPTS, uniforms()))
    assert completions.frozen_hidden_states is None
    torch.testing.assert_close(sampler.policy.logprobs(completions), completions.logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_completions_are_plain_transformers_and_the_policy_adds_what_another_sampler_left_out(architecture):
    sampler, prompts = make_sampler(architecture), prompts_of(PROMPTS, uniforms())
    sampled, policy = sampler.sample(prompts), sampler.policy
    rows = zip(PROMPTS, uniforms(), strict=True)
    assert sampled.ids() == [plain_completion(policy.model, *row, MANY_ENDS, 0.7) for row in rows]
    found = policy.add_logprobs(Episodes.from_ids(prompts, sampled.ids(), sampled.finished.tolist(), policy.device))
    for name in ("logprobs", "values", "entropy", "loss_mask", "finished"):
        torch.testing.assert_close(getattr(found, name), getattr(sampled, name), atol=1e-4, rtol=0)
