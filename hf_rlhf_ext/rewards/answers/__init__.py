"""Checking a completion's final answer against a gold one. See docs/checked-answers.md."""

from .math_answer import MathAnswer

__all__ = ["MathAnswer"]
