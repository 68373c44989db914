"""Following the changes to a config of which a trainer holds a copy."""

from dataclasses import fields
from typing import Any

from transformers import TrainingArguments


class GivenConfig:
    """The config object that a user gave. `Trainer` keeps that very object, so scripts go on changing it."""

    def __init__(self, args: TrainingArguments) -> None:
        self._args = args
        self._seen = self._settings()

    def pass_changes_to(self, own: TrainingArguments) -> None:
        """Give the trainer's `own` copy each setting that has been changed since the last call."""
        settings = self._settings()
        for name, value in settings.items():
            if value is not self._seen[name]:
                setattr(own, name, value)
        self._seen = settings

    def _settings(self) -> dict[str, Any]:
        return {declared.name: getattr(self._args, declared.name) for declared in fields(self._args)}
