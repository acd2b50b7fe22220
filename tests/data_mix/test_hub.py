"""Hub datasets, through `datasets` and `huggingface_hub`, from a stand-in for the Hub on loopback."""

import io
import json
import re
import socket
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moemix.common.errors import UserError
from moemix.data_mix import hub
from moemix.eval.settings import Task
from moemix.eval.tasks.items import load_items

FIRST, SECOND = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = unquote(self.path).partition("?")
        found = re.fullmatch(r"(?:/api)?/datasets/owner/set(?:/(\w[\w-]+)/(\w+)/?(.*))?", path)
        if not found or self.server.refusing:
            self.reply(400 if found else 404)
            return
        action, revision, name = found.groups()
        commits = self.server.commits
        commit = revision if revision in commits else list(commits)[-1]
        files = commits[commit]
        listed = [{"type": "file", "path": n, "size": len(c), "oid": commit} for n, c in files.items()]
        if action == "resolve" and name in files:
            low, high = re.findall(r"\d+", self.headers.get("Range", "0-99999999"))
            self.reply(
                200,
                files[name][int(low) : int(high) + 1],
                {"X-Repo-Commit": commit, "ETag": sha256(files[name]).hexdigest()},
            )
        elif action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.reply(200, json.dumps([entry for entry in listed if entry["path"] in asked]).encode())
        elif name:
            self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif action == "tree" and query == "more":
            self.reply(200, json.dumps(listed[2:]).encode())
        elif action == "tree":  # the listing comes in two pages
            link = f'<{self.server.url}{path}?more>; rel="next"'
            self.reply(200, json.dumps(listed[:2]).encode(), {"Link": link})
        else:
            self.reply(200, json.dumps({"id": "owner/set", "sha": commit}).encode())

    do_HEAD = do_POST = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def parquet(texts):
    pq.write_table(pa.table({"text": pa.array(texts, pa.string())}), content := io.BytesIO())
    return content.getvalue()


@pytest.fixture
def server(monkeypatch, tmp_path):
    from huggingface_hub import HfFileSystem

    def loopback_only(host, *rest, resolve=socket.getaddrinfo, **options):
        return resolve(host, *rest, **options) if host == "127.0.0.1" else pytest.fail(f"it asks {host}")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = url = f"http://127.0.0.1:{server.server_port}"
        server.commits, server.refusing = {}, False
        for name, value in {
            "huggingface_hub.constants.ENDPOINT": url,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": url
            + "/{repo_id}/resolve/{revision}/{filename}",
            "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "hub cache"),
            "huggingface_hub.constants.HF_HUB_OFFLINE": False,
            "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY": True,
            "datasets.config.HF_ENDPOINT": url,
            "datasets.config.HF_HUB_OFFLINE": False,
            "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
            "datasets.config.HF_DATASETS_CACHE": tmp_path / "cache",
            "datasets.config.DOWNLOADED_DATASETS_PATH": tmp_path / "cache/downloads",
            "socket.getaddrinfo": loopback_only,
        }.items():
            monkeypatch.setattr(name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    hub._stream.cache_clear()
    HfFileSystem.clear_instance_cache()


def test_a_dataset_is_streamed_and_pinned(bench, server, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(near := tmp_path_factory.mktemp("working"))
    (near / "owner/set").mkdir(parents=True)
    (near / "owner/set/train.parquet").write_bytes(parquet(["not the Hub's"]))
    texts = bench.documents("a")
    server.commits[FIRST] = {f"train-{n}.parquet": parquet(texts[n * 50 : n * 50 + 50]) for n in range(5)}
    bench.prepare({"a": {"source": "owner/set", "max_tokens": 500}})
    assert len(bench.made("shards")) < 3
    server.commits[SECOND] = {"train-0.parquet": parquet(["later"])}
    assert bench.fingerprints(bench.prepare({"a": "owner/set"})) == bench.fingerprints(
        bench.prepare({"a": bench.write("a.jsonl", texts)})
    )
    assert bench.trained(bench.prepare({"a": {"source": "owner/set", "revision": SECOND}}), "a") == ["later"]
    with pytest.raises(UserError, match=r"owner/set: .*tset"):
        bench.prepare({"a": {"source": "owner/set", "split": "tset"}})
    server.refusing = True
    assert len(bench.prepare({"a": "owner/set"}, share=0).pools["a"][0]) == len(texts)


def test_a_cached_copy_of_another_commit_is_never_read(server, tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": ["old"]}, split="train").save_to_disk(tmp_path / "saved")
    (cached := tmp_path / "cache/owner___set/default/0.0.0" / FIRST).mkdir(parents=True)
    next((tmp_path / "saved").glob("*.arrow")).rename(cached / "set-train.arrow")
    splits = {"train": {"name": "train", "num_examples": 1, "dataset_name": "set"}}
    (cached / "dataset_info.json").write_text(json.dumps({"config_name": "default", "splits": splits}))
    server.refusing = True
    assert list(datasets.load_dataset("owner/set", split="train", revision=SECOND, streaming=True))
    with pytest.raises(UserError, match="a cached copy may be of another"):
        list(hub.HubPart("owner/set", None, "train", SECOND, 0).records())


def test_a_dataset_of_no_files_or_no_text_is_named(bench, server):
    server.commits = {FIRST: {}, SECOND: {"train.parquet": parquet([])}}
    for revision in server.commits:
        with pytest.raises(UserError, match="owner/set: "):
            bench.prepare({"a": {"source": "owner/set", "revision": revision}})


def test_a_task_loads_from_it_too(server, monkeypatch):
    monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)  # which another host serves
    server.commits[FIRST] = {"train-0.parquet": parquet(["a"])}
    task = Task(name="own", source="owner/set", split="train", prompt="{{text}}", answer="{{text}}")
    assert [item.gold for item in load_items(task)] == ["a"]
