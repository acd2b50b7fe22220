import contextlib
import json
import os
import resource
import signal
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import settings

# Tests run side by side, and threads that wait for each other on a busy core are very slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Many tests fork, which autograd refuses once it has a GPU's threads. So only `-m gpu` sees a GPU."""
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def autograd_counts_its_devices():
    """It does so once. In a CUDA build, it would later count the stand-in that torch.compile leaves."""
    import torch

    torch.ones((), requires_grad=True).backward()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU, and `-m gpu`")


SMALL_STUDY = """
out: out
data: {corpus}/prepared
tokenizer: {{train: 300}}
held_out: 2000
domains:
  code:  {{source: {corpus}/code.jsonl,  weight: 0.5}}
  prose: {{source: {corpus}/prose.jsonl, weight: 0.3}}
  math:  {{source: {corpus}/math.jsonl,  weight: 0.2}}
model: {{preset: tiny, hidden: 32, head_size: 16, experts: 4, expert_width: 32}}
train: {{tokens: 3072, seq_len: 32, batch_size: 8, lr: 3e-3,
        routing_warmup_steps: 6, checkpoint_every: 4, device: cpu}}
arms:
  full: {{}}
  no_code: {{drop: [code]}}
"""


@pytest.fixture(scope="session")
def small_corpus(tmp_path_factory):
    """Three domains of real text, from the standard library."""
    import argparse
    import inspect
    import json
    import statistics
    from pydoc_data.topics import topics

    folder = tmp_path_factory.mktemp("corpus")
    texts = {
        "code": inspect.getsource(argparse),
        "prose": "\n".join(sorted(set(topics.values()))),
        "math": inspect.getsource(statistics),
    }
    for name, text in texts.items():
        lines = (json.dumps({"text": text[start : start + 200]}) for start in range(0, 40_000, 200))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture
def small_study(small_corpus, tmp_path):
    """The path of a study of 12 steps a run, which writes to `out` beside it."""
    path = tmp_path / "study.yaml"
    path.write_text(SMALL_STUDY.format(corpus=small_corpus))
    return path


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path, "headers": self.headers})
        reply = self.server.respond(request["messages"])
        reply = {"text": reply} if isinstance(reply, str) else reply
        time.sleep(reply.get("delay", 0))
        message = {"role": "assistant", "content": reply.get("text"), "refusal": reply.get("refusal")}
        choice = {"index": 0, "message": message, "finish_reason": reply.get("finish_reason", "stop")}
        usage = {"prompt_tokens": 10, "completion_tokens": 5}
        body = reply.get("body", json.dumps({"choices": [choice], "usage": usage})).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body), "Retry-After": 0.01}
        with contextlib.suppress(ConnectionError):  # the client gave up
            self.send_response(reply.get("status", 200))
            for name, value in (headers | reply.get("headers", {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture
def llm_server(monkeypatch):
    """An OpenAI-compatible server on loopback, with `.url` and the `.requests` that it has had.

    Set `.respond` to a function of the messages. It returns the reply's text, or a dict with any of
    text, finish_reason, refusal, status, delay (seconds), headers and body (raw).
    """
    monkeypatch.delenv("MOEMIX_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ChatServer(("127.0.0.1", 0), ChatHandler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}/v1", []
        server.respond = lambda messages: messages[-1]["content"].upper()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def disk_full_at():
    """Within `disk_full_at(size)`, no file grows beyond that many bytes."""

    @contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited
