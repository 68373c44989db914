"""Flags with which each recipe takes a second."""

from tests.support.launching import ROOT

RECIPES = {
    "ppo_imdb": f"--dataset {ROOT}/recipes/samples/review_openings.txt --eval_episodes 4 --num_rollouts 8",
    "sft": "--train_size 16 --eval_size 2 --test_size 2 --max_length 64",
    "dpo": "--eval_share 0.03",
    "reward": "--eval_share 0.03",
    "value_model": "--eval_share 0.01",
    "rl_math": "--eval_size 4 --num_rollouts 8",
    "ppo": "--eval_size 4 --num_rollouts 8 --num_layers_unfrozen 2 --max_completion_length 4 --entropy_coef 0.1",
}
