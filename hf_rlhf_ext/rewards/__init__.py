"""Reward functions, and adapters for those written for other libraries. See docs/rewards.md."""

from ..records import Span
from .adapters import Router, from_trlx, from_verl
from .judge import Judge
from .math_answer import MathAnswer
from .sentiment import Sentiment, SentimentArc
from .step_model import StepModel
from .teacher import Teacher

__all__ = [
    "Judge",
    "MathAnswer",
    "Router",
    "Sentiment",
    "SentimentArc",
    "Span",
    "StepModel",
    "Teacher",
    "from_trlx",
    "from_verl",
]
