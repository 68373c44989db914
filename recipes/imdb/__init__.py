"""The data, rewards and default settings of `ppo_imdb.py`. Copy this folder and `samples/` along with that file."""

from .data import load_prompts, load_reviews, warm_up_rows
from .defaults import DEFAULTS, defaults_for
from .rewards import sentiment_reward_and_metrics, style_rewards

__all__ = [
    "DEFAULTS",
    "defaults_for",
    "load_prompts",
    "load_reviews",
    "sentiment_reward_and_metrics",
    "style_rewards",
    "warm_up_rows",
]
