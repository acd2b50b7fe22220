import socket
import threading

import pytest
from moemix.common.cache import Cache
from moemix.common.errors import UserError
from moemix.common.llm import LLM, LLMSettings, Reply, Sample
from moemix.launch.commands.llm_options import llm_settings

KEY = "made-up-key-1234"


@pytest.fixture
def client(llm_server, tmp_path):
    def client(**changes):
        settings = {"server": llm_server.url, "model": "m", "retries": 2} | changes
        return LLM(LLMSettings(**settings), tmp_path / "replies.sqlite")

    return client


def test_requests_overlap_and_replies_keep_their_order(client, llm_server):
    together = threading.Barrier(4, timeout=20)
    llm_server.respond = lambda messages: (together.wait(), messages[0]["content"].upper())[1]
    with client(concurrency=4) as llm:
        assert [reply.text for reply in llm.map("abcdefgh")] == list("ABCDEFGH")
        assert llm.tokens == {"prompt_tokens": 80, "completion_tokens": 40}


def test_nothing_is_paid_for_twice(client, llm_server):
    llm_server.respond = lambda _: {"text": f"é {len(llm_server.requests)}", "delay": 0.05}
    with client() as llm:
        first = list(llm.map(["a"] * 8))
    with client(max_tokens=100) as llm:
        assert list(llm.map(["a"] * 8)) == first == [Reply("é 1")] * 8
        estimate = llm.estimate(["a", "b" * 350])
        assert vars(estimate) == {"requests": 1, "cached": 1, "prompt_tokens": 100, "most_reply_tokens": 100}
        assert llm.complete(Sample("a", 1)).text == "é 2"
    for changes, text in (({"model": "other"}, "é 3"), ({"temperature": 0}, "é 4")):
        with client(**changes) as llm:
            assert llm.complete("a").text == text


@pytest.mark.parametrize(
    "fault", [{"status": 429}, {"status": 503}, {"delay": 3}, {"headers": {"Content-Length": 9999}}]
)
def test_retries(client, llm_server, fault):
    script = [fault | {"text": "bad"}]
    llm_server.respond = lambda _: script.pop() if script else "good"
    with client(timeout=0.5) as llm:
        assert llm.complete("a") == Reply("good")


@pytest.mark.parametrize(
    ("reply", "failure", "cached"),
    [
        ({"text": " \n"}, "empty", True),
        ({"text": None}, "empty", True),
        ({"text": "<think>Hm.</think>\n"}, "empty", True),
        ({"text": "<think>Hm."}, "empty", True),
        ({"text": "<think>Hm.</think> I cannot help with that."}, "refused", True),
        ({"text": "half", "finish_reason": "length"}, "cut off", True),
        ({"text": "half", "finish_reason": "content_filter"}, "refused", True),
        ({"refusal": "no"}, "refused", True),
        ({"text": "I’m sorry, but I can’t help with that."}, "refused", True),
        ({"text": "half", "finish_reason": "abort"}, "no answer", False),
        ({"body": "<html>"}, "no answer", False),
        ({"body": '{"choices": []}'}, "no answer", False),
        ({"text": "half of \ud83d"}, "no answer", False),
        ({"text": ["a list"]}, "no answer", False),
        ({"status": 429}, "no answer", False),
        ({"status": 400}, "rejected", False),
    ],
)
def test_a_bad_reply_has_no_text(client, llm_server, reply, failure, cached):
    llm_server.respond = lambda _: reply
    with client() as llm:
        first = llm.complete("a")
        assert (first.text, first.failure, first.ok) == ("", failure, False)
        llm_server.respond = lambda _: "I apologize for the mistake. Here it is."
        assert llm.complete("a").ok != cached


def test_a_reasoning_models_thoughts_are_left_out(client, llm_server):
    llm_server.respond = lambda messages: messages[0]["content"]
    tagged = ["Split at </think> first.", "```html\n</think>\n```", "Use <think>\n</think>\nas tags."]
    with client() as llm:
        for thoughts in ("", "<think>\nHm.\n</think>\n\n", "Hm.\n</think>\n\n"):
            assert [reply.text for reply in llm.map(thoughts + text for text in tagged)] == tagged


def test_more_room_asks_again_for_what_was_cut_off(client, llm_server):
    llm_server.respond = lambda _: {"text": "half", "finish_reason": "length"}
    for max_tokens in (10, 10, 5, 20):
        with client(max_tokens=max_tokens) as llm:
            llm.complete("a")
    assert [request["max_tokens"] for request in llm_server.requests] == [10, 20]


def test_one_bad_request_costs_one_reply_but_a_bad_server_stops_the_job(client, llm_server):
    llm_server.respond = lambda _: {"status": 400, "body": "unknown model"}
    with client() as llm, pytest.raises(UserError, match="unknown model"):
        list(llm.map(map(str, range(10**6))))
    llm_server.respond = lambda messages: "fine" if messages[0]["content"] == "a" else {"status": 400}
    with client(concurrency=1) as llm:
        assert [reply.failure for reply in llm.map("ba" + "b" * 20)] == ["rejected", ""] + ["rejected"] * 20
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        llm = client(server=f"http://127.0.0.1:{deaf.getsockname()[1]}", retries=0)
        with llm, pytest.raises(UserError, match="Connection"):
            list(llm.map("az"))  # the first is cached, and the second must not pass as one failed sample


def test_the_cause_of_a_lost_sample_is_shown_once(client, llm_server, capsys):
    llm_server.respond = lambda turns: (
        "fine" if turns[0]["content"] == "a" else {"status": 400, "body": "long"}
    )
    with client(concurrency=1) as llm:
        list(llm.map("abc"))
    assert capsys.readouterr().err.count("status 400: long") == 1


def test_a_reasoning_model_gets_its_limit_under_the_name_it_asks_for(client, llm_server):
    refusal = {"status": 400, "body": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}
    llm_server.respond = lambda _: refusal if "max_tokens" in llm_server.requests[-1] else "fine"
    with client(concurrency=1, max_tokens=9) as llm:
        assert list(llm.map("ab")) == [Reply("fine")] * 2
        assert [request.get("max_completion_tokens") for request in llm_server.requests] == [None, 9, 9]
        llm_server.respond = lambda _: refusal
        assert llm.complete("c").failure == "rejected"


def test_the_key_reaches_the_server_and_no_output(client, llm_server, monkeypatch, tmp_path):
    monkeypatch.setenv("MOEMIX_API_KEY", KEY + "\n")
    llm_server.respond = lambda messages: f"you sent {KEY}"
    with client() as llm:
        assert llm.complete("a").text == "you sent [key]"
        llm_server.respond = lambda _: {"status": 401, "body": f"bad key {KEY}"}
        with pytest.raises(UserError, match=r"bad key \[key\]\. Set MOEMIX_API_KEY"):
            llm.complete("b")
    assert llm_server.requests[0]["headers"]["Authorization"] == f"Bearer {KEY}"
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.iterdir())


def test_a_short_key_is_hidden_in_errors(client, llm_server, monkeypatch):
    monkeypatch.setenv("MOEMIX_API_KEY", "EMPTY")
    with client() as llm:
        assert llm.complete("empty").text == "EMPTY"
        llm_server.respond = lambda _: {"status": 400, "body": "bad key EMPTY"}
        assert llm.complete("b").detail == "status 400: bad key [key]"


def test_only_the_named_server_is_asked_and_it_gets_no_other_key(client, llm_server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"authorization: Bearer {KEY}\n X-Gateway-Key : {KEY}")
    monkeypatch.setenv("OPENAI_BASE_URL", llm_server.url + "/other")
    llm_server.respond = lambda _: {"status": 307, "headers": {"Location": llm_server.url + "/other"}}
    with client() as llm, pytest.raises(UserError, match="status 307"):
        llm.complete("a")
    [request] = llm_server.requests
    assert request["path"] == "/v1/chat/completions" and KEY not in str(request["headers"])


def test_options(llm_server):
    root = llm_server.url.removesuffix("/v1")
    assert llm_settings(server=None, model=None) is None
    for typed in (root, f"{root}/v1/", f"{root}/v1/chat/completions"):
        assert llm_settings(server=typed, model="m").server == llm_server.url
    with pytest.raises(UserError, match="--timeout: "):
        llm_settings(server=root, model="m", timeout=1e30)
    with pytest.raises(UserError, match="--server: is required"):
        llm_settings(model="m")
    for typed in (root.removeprefix("http://"), root.replace("//", f"//me:{KEY}@"), f"{root}?key={KEY}"):
        with pytest.raises(UserError, match="--server: ") as error:
            llm_settings(server=typed, model="m")
        assert KEY not in str(error.value)


def test_a_damaged_cache_is_named(client, tmp_path):
    (tmp_path / "replies.sqlite").write_text("not a database" * 20)
    with pytest.raises(UserError, match=r"replies\.sqlite: this cache"):
        client()


def test_a_reply_is_on_disk_before_it_is_given_out(client, tmp_path):
    with client(concurrency=32) as llm, Cache(tmp_path / "replies.sqlite") as other_job:
        for number, reply in enumerate(llm.map(map(str, range(100)))):
            assert other_job.get(llm._request(str(number))[1])[0] == reply.text
