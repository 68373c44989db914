import json

from hf_rlhf_ext import cli
from recipes import calculator


def rewards_for(row, messages):
    """Those of each call, and the one at the end."""
    environment, scores = calculator.Calculator(), []
    environment.reset(**row)
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        environment.calculate(**call["function"]["arguments"])
        scores.append(environment.get_turn_reward())
    return scores, calculator.solved([messages], [row["answer"]])[0]


def test_the_warm_up_shows_calls_that_would_be_paid_but_no_word_for_an_operation():
    for seed in range(50):
        messages = calculator.demonstration(seed)["messages"]
        assert rewards_for(calculator.problem(seed, calculator.NO_WORDS), messages) == ([1, 1], 1)
        assert not any(text.split("{")[0] in messages[0]["content"] for x in calculator.WORDS.values() for text in x)


def test_a_right_step_from_a_wrong_result_is_paid_and_the_problem_is_not_solved():
    calls = [{"tool_calls": [{"function": {"arguments": {"expression": text}}}]} for text in ("5 - 2", "3 * 4")]
    row = {"start": 5, "steps": ["+ 2", "* 4"], "answer": 28}
    assert rewards_for(row, [*calls, {"content": "12"}]) == ([0, 1], 0)


def test_it_runs_from_the_command_line(tmp_path, tiny_chat_flags, monkeypatch):
    monkeypatch.setattr(calculator, "DEMONSTRATIONS", 8)
    cli.main(["calculator", *tiny_chat_flags, "--max_steps", "2", "--max_completion_length", "2"])
    after = json.loads((tmp_path / "out/report.json").read_text())["samples"]["After"][0]
    assert after["rewards/solved/mean"] == 0 and after["completions/clipped_ratio"] == 1
