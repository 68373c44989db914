"""`Teacher(base_url=...)`, against a stand-in that runs a tiny model behind vLLM's routes, and a real server."""

import json
import re
import subprocess
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from hf_rlhf_ext.errors import ServerError
from hf_rlhf_ext.rewards import Teacher, vllm_client
from hf_rlhf_ext.rewards.protocol import Run
from hf_rlhf_ext.runtime.checkpoints import is_complete
from tests.integration.test_vllm import SERVE, free_port
from tests.support.tiny import byte_tokenizer, tiny_model
from tests.support.tiny_ppo import PROMPTS, AtStep, letters, make_trainer

TOKENIZER = byte_tokenizer()
CONTEXT = 24
BATCH = {
    "prompt_ids": [[1, 2, 3], [1, 2, 3], [4]],
    "completion_ids": [[5, 6], [66], [7, 8, 0]],
    "logprobs": [[-1.0, -2.0], [-1.0], [-3.0, -1.0, -0.5]],
}


def teacher_model():
    return tiny_model("llama", TOKENIZER, seed=1, initializer_range=0.15)


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "teacher", "max_model_len": CONTEXT}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.startswith("/detokenize"):
            return self.reply(200, {"prompt": TOKENIZER.decode(body["tokens"])})
        ids = body["prompt"]
        if fault := self.server.fault(ids):
            return self.reply(*fault)
        if len(ids) + body["max_tokens"] > CONTEXT or max(ids) >= len(TOKENIZER):
            return self.reply(400, {"error": {"message": "The prompt is too long, or out of vocabulary."}})
        with torch.no_grad():
            logprobs = self.server.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        self.reply(*scored(ids, logprobs[range(len(ids) - 1), ids[1:]].tolist()))

    def reply(self, status, content):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *_):
        pass


def scored(ids, logprobs):
    entries = [{str(token): {"logprob": logprob}} for token, logprob in zip(ids[1:], logprobs, strict=False)]
    return 200, {"choices": [{"prompt_logprobs": [None, *entries]}]}


@pytest.fixture
def stand_in(monkeypatch):
    """Set its `fault` to a function of the ids that returns a status and a reply, or None to score them."""
    monkeypatch.setattr(vllm_client, "PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Routes) as server:
        server.model = teacher_model()
        server.fault = lambda ids: None
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_same_scores(found, expected):
    for served, local in zip(found, expected, strict=True):
        assert served == (None if local is None else pytest.approx(local, abs=1e-4))


def test_a_served_teacher_gives_a_local_teachers_scores(stand_in):
    found = Teacher("teacher", base_url=f"{stand_in.url}/v1/", temperature=1, batch_size=2)(**BATCH)
    assert_same_scores(found, Teacher(teacher_model(), temperature=1)(**BATCH))


def test_a_served_copy_of_the_policy_earns_nothing(stand_in, tmp_path):
    trainer = make_trainer(tmp_path, teacher_model(), [Teacher("teacher", base_url=stand_in.url), letters])
    metrics = trainer.sample(PROMPTS).metrics
    assert abs(metrics["rewards/Teacher/mean"]) < 1e-3 < metrics["rewards/letters/mean"]


def test_a_temperature_that_the_server_would_ignore_is_refused(stand_in):
    with pytest.raises(ValueError, match="only at the temperature 1"):
        Teacher("teacher", base_url=stand_in.url, temperature=0.7)
    with pytest.raises(ValueError, match="the run samples at 0.7"):
        Teacher("teacher", base_url=stand_in.url).bind(Run(TOKENIZER, 0.7))
    Teacher("teacher", base_url=stand_in.url, temperature=1).bind(Run(TOKENIZER, 0.7))


def test_another_vocabulary_or_model_is_refused_before_training(stand_in, monkeypatch):
    other = byte_tokenizer()
    monkeypatch.setattr(other, "decode", lambda ids: TOKENIZER.decode([257 - token for token in ids]))
    with pytest.raises(ValueError, match=r"Teacher \(teacher\) has another vocabulary"):
        Teacher("teacher", base_url=stand_in.url).bind(Run(other, 1.0))
    with pytest.raises(ServerError, match="serves teacher, and not the teacher tutor"):
        Teacher("tutor", base_url=stand_in.url).bind(Run(TOKENIZER, 1.0))
    with pytest.raises(ValueError, match="the name under which"):
        Teacher(stand_in.model, base_url=stand_in.url)


def test_a_completion_past_the_context_or_the_vocabulary_is_none_and_is_counted(stand_in, caplog):
    completions = [[5] * (CONTEXT - 2), [5] * (CONTEXT - 1), [999]]
    logprobs = [[0.0] * len(ids) for ids in completions]
    teacher = Teacher("teacher", base_url=stand_in.url, temperature=1)
    fits, *unread = teacher(prompt_ids=[[1]] * 3, completion_ids=completions, logprobs=logprobs)
    assert len(fits) == CONTEXT - 2 and unread == [None, None]
    assert f"1 row scored None, as longer than the teacher's {CONTEXT - 1} tokens" in caplog.text


@pytest.mark.parametrize(
    "fault, cause",
    [
        (lambda ids: (500, {"error": "out of memory"}), "500: .*out of memory"),
        (lambda ids: (200, b"<html>\xff"), "not vLLM's"),
        (lambda ids: (200, {"choices": [{"prompt_logprobs": None}]}), "not vLLM's"),
        (lambda ids: scored(ids, [-1.0]), "not vLLM's"),
        (lambda ids: scored(ids, [None] * 9), "not vLLM's"),
        (lambda ids: scored(ids, [-9999.0] * 9), "not finite"),
        (lambda ids: scored(ids, [float("nan")] * 9), "not finite"),
    ],
)
def test_a_row_that_the_server_fails_on_is_none_and_the_others_are_scored(stand_in, fault, cause):
    stand_in.fault = lambda ids: fault(ids) if 66 in ids else None
    notes = {}
    found = Teacher("teacher", base_url=stand_in.url, temperature=1)(**BATCH, log_extra=notes.__setitem__)
    assert [scores is None for scores in found] == [False, True, False]
    assert notes["teacher/fault"][0] is None and re.search(cause, notes["teacher/fault"][1])


def test_a_request_that_times_out_is_none_and_is_not_sent_again(stand_in):
    released = threading.Event()
    waiting = []
    stand_in.fault = lambda ids: 66 in ids and (waiting.append(ids), released.wait(60), None)[-1]
    found = Teacher("teacher", base_url=stand_in.url, temperature=1, timeout=2)(**BATCH)
    released.set()
    assert found[1] is None and len(waiting) == 1


def test_a_busy_server_is_asked_again(stand_in):
    replies = [(503, {}), (429, {})]
    stand_in.fault = lambda ids: replies.pop() if replies else None
    assert None not in Teacher("teacher", base_url=stand_in.url, temperature=1, batch_size=1)(**BATCH)


def test_a_server_that_gives_logits_is_refused(stand_in):
    stand_in.fault = lambda ids: scored(ids, [3.0] * 9)
    with pytest.raises(ServerError, match="logits in place of log-probs"):
        Teacher("teacher", base_url=stand_in.url, temperature=1)(**BATCH)


def test_a_server_that_breaks_stops_the_run_after_a_save_and_no_password_is_shown_or_saved(stand_in, tmp_path, caplog):
    url = stand_in.url.replace("//", "//me:hunter2@") + "?api_key=hunter3"
    breaks = AtStep(4, lambda _: setattr(stand_in, "fault", lambda ids: (500, {"error": "the engine is dead"})))
    trainer = make_trainer(tmp_path, reward=Teacher("teacher", base_url=url), trainer={"callbacks": [breaks]})
    with pytest.raises(ServerError, match="the engine is dead") as caught:
        trainer.train()
    assert is_complete(tmp_path / "checkpoint-4")
    assert stand_in.requests[-1] == ("/v1/completions?api_key=hunter3", f"Basic {b64encode(b'me:hunter2').decode()}")
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"hunter" not in saved + f"{caught.value}{caplog.text}".encode()


@pytest.mark.parametrize("form", ["me:hunter2@{}", "http://me:hunter/2@{}", "http://me:hunter#2@{}", ""])
def test_a_url_that_cannot_be_parsed_is_refused_and_not_quoted(stand_in, form):
    with pytest.raises(ValueError, match="has the form") as caught:
        Teacher("teacher", base_url=form.format(stand_in.url.removeprefix("http://")))
    assert "hunter" not in str(caught.value)


@pytest.fixture
def real_server(tmp_path):
    """The model's folder and the URL. It has no --enable-lora, with which vLLM on a CPU dies of prompt log-probs."""
    if not SERVE.exists():
        pytest.skip("../shared/vllm is not beside this checkout")
    folder = tmp_path / "teacher"
    tiny_model("llama", TOKENIZER, hidden_size=128, initializer_range=0.1).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen([SERVE, folder, str(port)], stdout=log, stderr=log)
    try:
        vllm_client.Server(url, timeout=480).wait_for_start()
        yield str(folder), url
    finally:
        process.terminate()
        process.wait()


@pytest.mark.slow
def test_a_real_vllm_server_gives_a_local_teachers_scores(real_server, tmp_path, smol_tokenizer):
    folder, url = real_server
    served = Teacher(folder, base_url=url)
    local = Teacher(folder)
    for teacher in (served, local):
        teacher.bind(Run(TOKENIZER, 1.0))

    # The prompts fill a block of the prefix cache. The last three rows: the longest that fits the model's 256 tokens,
    # one that is too long, and one with an id that the model lacks.
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(257, (150,), generator=generator).tolist()
    completions = [torch.randint(257, (length,), generator=generator).tolist() for length in (1, 20, 20, 105, 120)]
    completions.append([999])
    batch = {"prompt_ids": [prompt] * 6, "completion_ids": completions}
    batch["logprobs"] = [[-5.0] * len(ids) for ids in completions]
    expected = local(**batch)
    assert [scores is None for scores in expected] == [False] * 4 + [True] * 2
    for _ in range(2):  # the second time, the server has seen the prompt
        assert_same_scores(served(**batch), expected)

    metrics = make_trainer(tmp_path / "run", folder, Teacher(folder, base_url=url)).sample(PROMPTS).metrics
    assert abs(metrics["rewards/Teacher/mean"]) < 1e-3
    with pytest.raises(ValueError, match="another vocabulary"):
        Teacher(folder, base_url=url).bind(Run(smol_tokenizer, 1.0))
