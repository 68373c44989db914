import pytest
import torch

from hf_rlhf_ext.rewards import Teacher
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, letters, logged, make_trainer


def teacher_model():
    return tiny_model("llama", byte_tokenizer(), seed=1, initializer_range=0.15)


def test_each_token_earns_the_teachers_log_prob_less_the_policys():
    model, prompts, completions = teacher_model(), [[1, 2, 3], [1, 2, 3], [4]], [[5, 6], [5], [7, 8, 9]]
    own = [[-1.0] * len(ids) for ids in completions]
    found = Teacher(model, temperature=0.5)(prompt_ids=prompts, completion_ids=completions, logprobs=own)
    for prompt, ids, scores in zip(prompts, completions, found, strict=True):
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / 0.5
        assert scores == pytest.approx((logits.log_softmax(-1)[range(len(ids)), ids] + 1).tolist(), abs=1e-4)


def test_a_copy_of_the_teacher_earns_nothing_at_the_runs_temperature(tmp_path):
    trainer = make_trainer(tmp_path, teacher_model(), [Teacher(teacher_model()), letters], temperature=0.6)
    metrics = trainer.sample(PROMPTS).metrics
    assert abs(metrics["rewards/Teacher/mean"]) < 1e-3 < metrics["rewards/letters/mean"]


def test_the_policy_closes_on_the_teacher(tmp_path):
    teacher = teacher_model()
    teacher.lm_head.bias = torch.nn.Parameter(torch.arange(257) // 128 * 3.0)
    settings = {"advantage_estimator": "rloo", "num_generations": 8, "kl_coef": 0, "num_ppo_epochs": 1}
    settings |= {"num_rollouts": 32, "per_device_train_batch_size": 32, "max_steps": 20, "learning_rate": 1e-2}
    trainer = make_trainer(tmp_path, "llama", Teacher(teacher), **settings)
    trainer.train()
    assert logged(trainer, "reward")[-1] > 0.6 * logged(trainer, "reward")[0]


def test_another_vocabulary_or_a_column_in_the_way_is_refused(tmp_path, smol_tokenizer):
    tiny_model("llama", smol_tokenizer).save_pretrained(tmp_path / "other")
    smol_tokenizer.save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match=r"Teacher \(.*other\) has another vocabulary"):
        make_trainer(tmp_path, reward=Teacher(tmp_path / "other"))
    with pytest.raises(ValueError, match="own logprobs"):
        make_trainer(tmp_path, reward=Teacher(teacher_model()), prompts=[{"prompt": "a", "logprobs": [0.0]}])
