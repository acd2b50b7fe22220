"""Every command as users type it, on the sample data and on ten times as much.

    python benchmarks/commands.py DATA WORK [--times 1 10] [--only REGEX]

DATA holds corpus/, benchmarks/, codeio/ and instructions/, as docs/sample-data.md describes them.
WORK is a scratch folder. With --only, a command finds there what the commands before it made in an
earlier call. Each copy of the data is changed a little, so that no cache or duplicate filter drops it.
The language model is a local stand-in that answers at once, so its row times our side alone.
`demo` and `check-engine` are left out: their size is fixed, and the second needs a GPU.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from string import ascii_lowercase as LETTERS

from curate import copies
from moemix.common.files import remove
from moemix.common.records import read_records, write_records

DOMAINS = ("web", "code", "code_nl", "math", "wikipedia", "books", "multilingual")
# The command, and what it writes.
COMMANDS = [
    ("--help", ""),
    ("curate raw.jsonl.zst --out curated", "curated"),
    ("prepare one.yaml", "prepared"),
    ("plan one.yaml", ""),
    ("train one.yaml", "one"),
    ("eval one.yaml", "one/full/seed-0/scores"),
    ("eval one.yaml --task gsm8k --generate", ""),
    ("routing one.yaml", ""),
    ("export one.yaml --out exported", "exported"),
    ("export one.yaml --blend --out blend.json", "blend.json"),
    ("study many.yaml", "many"),
    ("study  many.yaml", ""),  # again, with nothing left to do
    ("runs many.yaml", ""),
    ("report many.yaml", ""),
    ("grade gsm8k gsm8k.jsonl --out graded.jsonl", "graded.jsonl"),
    ("grade math math.jsonl --out graded.jsonl", "graded.jsonl"),
    ("scaffold train --positive positive.jsonl --negative negative.jsonl --out classifier", "classifier"),
    ("scaffold score classifier corpus --out scored.jsonl", "scored.jsonl"),
    ("scaffold audit classifier corpus/math.* --top 0.2 --out audit.html", "audit.html"),
    ("perturb rename-variables code.jsonl --out renamed.jsonl", "renamed.jsonl"),
    ("perturb rename-variables alpaca.jsonl --out renamed.jsonl", "renamed.jsonl"),
    ("perturb swap-comments-global code.jsonl --out swapped.jsonl", "swapped.jsonl"),
    ("instructions --code alpaca.jsonl --prose dolly.jsonl --out sets --server {url} --model m", "sets"),
    ("codeio verify functions.jsonl --out verified.jsonl", "verified.jsonl"),
    ("codeio build functions.jsonl --out codeio", "codeio"),
    ("finetune tuned.yaml", "tuned"),
]
PROGRAMS = {
    "python": "print(1)",
    "java": "class A { int a; }",
    "javascript": "let a = 1;",
    "typescript": "let a: number = 1;",
    "php": "<?php echo 1;",
    "c": "int a;",
    "cpp": "int a;",
    "csharp": "class A { int a; }",
    "go": "package main\nvar a = 1\n",
    "rust": "fn main() {}",
}


class StandIn(BaseHTTPRequestHandler):
    """Answers every request with a program in each language."""

    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        text = "\n".join(f"```{language}\n{code}\n```" for language, code in PROGRAMS.items())
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        body = json.dumps({"choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def write_inputs(data: Path, folder: Path, times: int) -> None:
    def multiply(source: str, name: str, field: str, mark: Callable[[str, int], str]) -> None:
        records = [record.fields for record in read_records(data / source)]
        marked = (each | {field: mark(each[field], copy)} for copy in range(times) for each in records)
        write_records(folder / name, marked)

    def numbered(text: str, copy: int) -> str:
        return f"({copy}) {text}"

    def enciphered(text: str, copy: int) -> str:
        """No near duplicate of another copy, and of the same structure."""
        return text.translate(str.maketrans(LETTERS, LETTERS[copy:] + LETTERS[:copy]))

    def responses(source: str, field: str) -> Iterator[dict[str, str]]:
        """Half are right. Every copy pairs the other half differently."""
        golds = [record.fields[field] for record in read_records(data / source)]
        for copy in range(times):
            for at, gold in enumerate(golds):
                yield {"answer": gold, "response": numbered(golds[at - at % 2 * (copy + 1)], copy)}

    write_records(folder / "raw.jsonl.zst", copies(data / "corpus", times))
    for domain in DOMAINS:
        multiply(name := f"corpus/{domain}.jsonl.zst", name, "text", numbered)
    multiply("corpus/code.jsonl.zst", "code.jsonl", "text", lambda text, copy: text + "\n" * copy)
    for name, source in {"positive.jsonl": "corpus/code.jsonl.zst", "negative.jsonl": "corpus/w*"}.items():
        multiply(source, name, "text", enciphered)
    multiply("benchmarks/gsm8k_test.jsonl.zst", "tasks/gsm8k_test.jsonl", "question", numbered)
    multiply("benchmarks/piqa.jsonl.zst", "tasks/piqa.jsonl", "goal", numbered)
    multiply("instructions/code_alpaca.jsonl.gz", "alpaca.jsonl", "instruction", numbered)
    multiply("instructions/dolly.jsonl.gz", "dolly.jsonl", "instruction", numbered)
    multiply("codeio/rawcode_1k_parsed.jsonl.zst", "functions.jsonl", "refcode", "{}\nCOPY = {}".format)
    write_records(folder / "gsm8k.jsonl", responses("benchmarks/gsm8k_test.jsonl.zst", "answer"))
    write_records(folder / "math.jsonl", responses("benchmarks/math_test.jsonl.zst", "solution"))
    study = {
        "data": "prepared",
        "tokenizer": {"train": 4096},
        "domains": {name: {"source": f"corpus/{name}.jsonl.zst", "weight": 1} for name in DOMAINS},
        "model": "tiny",
    }
    one = {"train": {"tokens": 300_000 * times}, "eval": {"folder": "tasks", "tasks": ["gsm8k", "piqa"]}}
    many = {
        "train": {"tokens": 50_000},
        "arms": {"full": {}, "no_code": {"drop": ["code"]}},
        "seeds": list(range(2 * times)),
        "held_out": {"tokens": 10_000},
    }
    tuned = {"model": {"source": "one.yaml"}, "sets": {"code": "alpaca.jsonl"}, "arms": {"code": "code"}}
    files = {"one": study | one, "many": study | many, "tuned": tuned | {"train": {"epochs": 1}}}
    for name, content in files.items():
        (folder / f"{name}.yaml").write_text(json.dumps(content | {"out": name}))


def measure(command: str, folder: Path) -> str:
    """Seconds on the clock and of CPU, and the peak MiB of the largest process, as a table's cells."""
    with (folder / "log.txt").open("a") as log:
        print(f"$ moemix {command}", file=log, flush=True)
        # A process starts with its parent's peak, so a small one starts the command and reports on it.
        script = (
            "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=2);"
            "_, status, use = os.wait4(child.pid, 0); print(status, use[0] + use[1], use.ru_maxrss)"
        )
        arguments = [sys.executable, "-c", script, sys.executable, "-m", "moemix.launch"]
        began = time.perf_counter()
        done = subprocess.run(
            arguments + shlex.split(command), cwd=folder, stdout=subprocess.PIPE, stderr=log
        )
    status, cpu, peak = map(float, done.stdout.split())
    if status:
        return f"failed: see {log.name} | |"
    return f"{time.perf_counter() - began:.1f} | {cpu:.1f} | {peak / 1024:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--times", type=int, nargs="+", choices=range(1, 11), default=[1, 10])
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    folders = [args.work / f"{times}x" for times in args.times]
    for times, folder in zip(args.times, folders, strict=True):
        if not (folder / "tuned.yaml").exists():
            write_inputs(args.data, folder, times)
    os.environ["no_proxy"] = "127.0.0.1"
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("| Command |", *(f"{times}x: s | CPU s | MiB |" for times in args.times))
    for command, output in COMMANDS:
        if re.search(args.only, command):
            for folder in folders if output else ():
                remove(folder / output)
            typed = command.format(url=f"http://127.0.0.1:{server.server_port}/v1")
            print(f"| `{command}` |", *(f"{measure(typed, folder)} |" for folder in folders), flush=True)


if __name__ == "__main__":
    main()
