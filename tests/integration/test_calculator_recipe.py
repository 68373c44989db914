import json
from statistics import fmean

from hf_rlhf_ext import cli
from recipes import calculator
from tests.tiny import tiny_model


def rewards_for(row, messages):
    """Those of each call, and the one at the end."""
    environment, scores = calculator.Calculator(), []
    environment.reset(**row)
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        environment.calculate(**call["function"]["arguments"])
        scores.append(environment.get_turn_reward())
    return scores, calculator.solved([messages], [row["answer"]])[0]


def test_the_warm_up_is_right_only_by_chance_and_a_problem_is_solved_when_both_steps_are():
    results = [rewards_for(calculator.problem(n), calculator.demonstration(n)["messages"]) for n in range(900)]
    assert abs(fmean(score for scores, _ in results for score in scores) - 1 / 3) < 0.04
    assert abs(fmean(solved for _, solved in results) - 1 / 9) < 0.04
    assert all(solved for scores, solved in results if all(scores))


def test_it_runs_from_the_command_line(tmp_path, smol_tokenizer, monkeypatch):
    tiny_model("llama", smol_tokenizer, max_position_embeddings=512).save_pretrained(tmp_path / "tiny")
    smol_tokenizer.save_pretrained(tmp_path / "tiny")
    monkeypatch.setattr(calculator, "DEMONSTRATIONS", 8)
    flags = f"--model_name_or_path {tmp_path}/tiny --output_dir {tmp_path}/out --max_steps 2 --max_completion_length 2"
    cli.main(["calculator", *flags.split(), "--num_layers_unfrozen", "1"])
    after = json.loads((tmp_path / "out/report.json").read_text())["samples"]["After"][0]
    assert after["rewards/solved/mean"] == 0 and after["completions/clipped_ratio"] == 1
