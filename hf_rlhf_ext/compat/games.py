"""GEM's and TextArena's games, each as a `text_environment`: `partial(GEM, "game:GuessTheNumber-v0-easy")`."""

import logging
from collections import Counter
from importlib import import_module
from types import ModuleType
from typing import Any

from ..data.errors import count_and_warn

__all__ = ["GEM", "TextArena"]

Info = dict[str, Any]
Step = tuple[str, float | None, bool, bool, Info]
"""The observation, the reward, terminated, truncated and the info, as in Gymnasium."""

_PLAYER = 0
_FAILED_MOVES: Counter[str] = Counter()


class GEM:
    """An environment of GEM's. Each observation comes between the prefix and the suffix that GEM's `info` gives.

    Args:
        env_id: GEM's name for the environment.
        options: Passed to `gem.make`.
    """

    def __init__(self, env_id: str, **options: object) -> None:
        self.env_id = env_id
        self.env = _import_extra("gem").make(env_id, **options)

    def reset(self, seed: int) -> tuple[str, Info]:
        """Begin the task that `seed` chooses, and return the first observation."""
        text, info = self.env.reset(seed=seed)
        return _with_prefix_and_suffix(text, info), info

    def step(self, text: str) -> Step:
        """Play the model's `text` as a move."""
        try:
            observation, reward, terminated, truncated, info = self.env.step(text)
        except Exception as error:
            return _end_unscored(self.env_id, error)
        return _with_prefix_and_suffix(observation, info), reward, terminated, truncated, info


class TextArena:
    """A TextArena game for one player. The reward comes with the last move.

    Args:
        env_id: TextArena's name for the game.
        options: Passed to `textarena.make`.
    """

    def __init__(self, env_id: str, **options: object) -> None:
        self.env_id = env_id
        self.env = _import_extra("textarena").make(env_id, **options)
        try:
            self.reset(0)
        except AssertionError as error:
            raise ValueError(f"TextArena's {env_id} is not a game for one player: {error}") from None

    def reset(self, seed: int) -> tuple[str, Info]:
        """Begin the game that `seed` chooses, and return the first observation."""
        self.env.reset(num_players=1, seed=seed)
        return self._new_messages(), {}

    def step(self, text: str) -> Step:
        """Play the model's `text` as a move."""
        try:
            done, info = self.env.step(text)
        except Exception as error:
            return _end_unscored(self.env_id, error)
        if not done:
            return self._new_messages(), None, False, False, info
        rewards, game_info = self.env.close()
        return self._new_messages(), rewards[_PLAYER], True, False, info | game_info[_PLAYER]

    def _new_messages(self) -> str:
        """TextArena's wrappers would give the whole history each time, and the chat holds that already."""
        messages = self.env.state.get_current_player_observation()
        return "\n".join(str(text) for sender, text, _ in messages if sender != _PLAYER)


def _end_unscored(env_id: str, error: Exception) -> Step:
    """End an episode whose move the game could not handle, such as a number of 5,000 digits.

    The user cannot mend another package's game, and nothing that a model writes may end the run.
    """
    cause = f"ended with no reward for the last move, on which the game raised {type(error).__name__}"
    count_and_warn(env_id, _FAILED_MOVES, Counter([cause]))
    return "", None, False, True, {"error": repr(error)}


def _with_prefix_and_suffix(text: str, info: Info) -> str:
    return "\n".join(part.strip("\n") for part in (info.get("prefix"), text, info.get("suffix")) if part)


def _import_extra(name: str) -> ModuleType:
    level = logging.root.level
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"This environment needs pip install 'hf-rlhf-ext[{name}]' ({error}).") from None
    finally:
        logging.root.setLevel(level)  # importing GEM turns on every library's INFO lines
