import json

from hf_rlhf_ext import cli
from recipes import game
from tests.support.rows import assistant, user


def test_a_guess_is_fined_if_the_hints_had_ruled_it_out():
    higher, lower = (user(f"The target number is {way}.") for way in ("higher", "lower"))
    chat = [
        assistant("[3]"),
        higher,
        assistant("[2]"),
        higher,
        assistant("[7]"),
        lower,
        assistant("7"),
        user("Invalid"),
    ]
    (spans,) = game.heeds_the_hints([[*chat, assistant("[4]")]], [[(0, 0)] * 5])
    assert [span.score for span in spans] == [0, -1, 0, -1, 0]


def test_the_warm_up_shows_legal_moves_that_do_not_heed_the_hints():
    chats = [game.demonstration(seed)["messages"][1:] for seed in range(50)]
    assert all(turn["content"].startswith("The target number") for chat in chats for turn in chat[1::2])
    rewards = game.heeds_the_hints(chats, [[(0, 0)] * len(chat[::2]) for chat in chats])
    for chat, spans in zip(chats, rewards, strict=True):
        guesses = [int(turn["content"][1:-1]) for turn in chat[::2]]
        hints = [(guess, "higher" in turn["content"]) for guess, turn in zip(guesses, chat[1::2], strict=False)]
        ruled_out = [any((guess > old) != up for old, up in hints[:count]) for count, guess in enumerate(guesses)]
        assert [-span.score for span in spans] == ruled_out
    assert any(span.score for spans in rewards for span in spans)


def test_it_runs_from_the_command_line(tmp_path, tiny_chat_flags, monkeypatch):
    monkeypatch.setattr(game, "DEMONSTRATIONS", 8)
    cli.main(["game", *tiny_chat_flags, "--max_steps", "2", "--max_completion_length", "2"])
    after = json.loads((tmp_path / "out/summary.json").read_text())["after"]
    assert after["rewards/won/mean"] == 0 and after["rewards/heeds_the_hints/mean"] == -1
