"""GEM's and TextArena's environments, each as a `text_environment`: `partial(GEM, "game:GuessTheNumber-v0-easy")`."""

import logging
from importlib import import_module
from typing import Any

__all__ = ["GEM", "TextArena"]

Step = tuple[str, float | None, bool, bool, dict[str, Any]]


class GEM:
    """`options` go to `gem.make`. An observation comes between the prefix and the suffix that GEM's `info` gives."""

    def __init__(self, env_id: str, **options: Any) -> None:
        self.env_id, self.env = env_id, _package("gem").make(env_id, **options)

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        text, info = self.env.reset(seed=seed)
        return _framed(text, info), info

    def step(self, text: str) -> Step:
        text, reward, terminated, truncated, info = self.env.step(text)
        return _framed(text, info), reward, terminated, truncated, info


class TextArena:
    """A game for one player; `options` go to `textarena.make`. Its reward comes with the last move."""

    def __init__(self, env_id: str, **options: Any) -> None:
        self.env_id, self.env = env_id, _package("textarena").make(env_id, **options)
        try:
            self.reset(0)
        except AssertionError as error:
            raise ValueError(f"TextArena's {env_id} is not a game for one player: {error}") from None

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.env.reset(num_players=1, seed=seed)
        return self._news(), {}

    def step(self, text: str) -> Step:
        done, info = self.env.step(text)
        if not done:
            return self._news(), None, False, False, info
        rewards, about = self.env.close()
        return self._news(), rewards[0], True, False, info | about[0]

    def _news(self) -> str:
        """The game's wrappers would give the whole history each time, and the chat has that already."""
        messages = self.env.state.get_current_player_observation()
        return "\n".join(str(text) for sender, text, _ in messages if sender != 0)


def _framed(text: str, info: dict[str, Any]) -> str:
    return "\n".join(part.strip("\n") for part in (info.get("prefix"), text, info.get("suffix")) if part)


def _package(name: str) -> Any:
    level = logging.root.level
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"This environment needs pip install 'hf-rlhf-ext[{name}]' ({error}).") from None
    finally:
        logging.root.setLevel(level)  # GEM turns on every library's INFO lines
