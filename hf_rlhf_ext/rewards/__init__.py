"""Reward functions, and adapters for those written for other libraries. See docs/rewards.md."""

from ..records import Span
from .adapters import Router, from_trlx, from_verl
from .dense import Dense
from .instructions import InstructionRules
from .json_fields import JsonFields
from .json_schema import JsonSchema
from .judge import Judge
from .math_answer import MathAnswer
from .protocol import reach
from .sentiment import Sentiment, SentimentArc
from .span_model import SpanModel
from .step_model import StepModel
from .teacher import Teacher

__all__ = [
    "Dense",
    "InstructionRules",
    "JsonFields",
    "JsonSchema",
    "Judge",
    "MathAnswer",
    "Router",
    "Sentiment",
    "SentimentArc",
    "Span",
    "SpanModel",
    "StepModel",
    "Teacher",
    "from_trlx",
    "from_verl",
    "reach",
]
