"""Reward functions, and adapters for those written for other libraries. See docs/rewards.md."""

from ..records import Span
from .answers import MathAnswer
from .judge import Judge
from .router import Router
from .sentiment import Sentiment, SentimentArc
from .step_model import StepModel
from .teacher import Teacher
from .trlx import from_trlx
from .verl import from_verl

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
