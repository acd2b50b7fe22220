"""How well and how fast `moemix curate` sorts the sample corpus, with every label hidden.

    python benchmarks/curate.py CORPUS accuracy [--tuning]
    python benchmarks/curate.py CORPUS speed
    python benchmarks/curate.py CORPUS scale
    python benchmarks/curate.py CORPUS planted --benchmarks FOLDER

CORPUS holds a record file for each domain, with `text` and `source`.
The peer needs `pip install datatrove regex`.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moemix.common.records import find_files, read_records, write_records
from moemix.data_mix.curate.documents import Document, convert, sort
from moemix.data_mix.curate.pipeline import curate
from moemix.data_mix.curate.settings import CurateSettings
from moemix.launch.contamination import load_benchmarks

# The rules were fitted to these sources, chosen before any document was read, and to half of SHARED.
SHARED = "stackoverflow"
TUNING = {
    "rosetta_code", "monolog", "rust_by_example", "whirlwind_notebooks", "gsm8k_train_solution",
    "math_train_solution", "openlogic_proof", "openlogic_prose", "wikipedia_de", "cmrc2018", "c4",
}  # fmt: skip
COLUMNS = ("code", "code_nl", "math", "multilingual", "web")
Rows = list[dict[str, Any]]


def load(corpus: Path) -> Rows:
    return [
        record.fields | {"domain": path.name.partition(".")[0]}
        for path in find_files(corpus)
        for record in read_records(path)
    ]


def is_tuning(row: dict[str, Any]) -> bool:
    return row["source"] in TUNING or (row["source"] == SHARED and zlib.crc32(row["text"].encode()) % 2 == 0)


def accuracy(rows: Rows, scratch: Path) -> None:
    """The domain that each text is given, and how many then pass the filters and deduplication."""
    write_records(scratch / "in.jsonl", ({"text": row["text"], "n": n} for n, row in enumerate(rows)))
    report = curate(scratch / "in.jsonl", scratch / "out")
    kept = {r.fields["n"] for name in report["domains"] for r in read_records(scratch / "out" / name)}
    table: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    pair: Counter[str] = Counter()
    apart: Counter[str] = Counter()
    for number, row in enumerate(rows):
        document = Document(row["text"], "")
        convert(document)
        sort(document, CurateSettings().min_density)
        table[row["domain"], row["source"]].update([document.domain, "all", *["kept"] * (number in kept)])
        if row["domain"] in ("code", "code_nl"):
            right = document.domain == row["domain"]
            (apart if row["source"] == SHARED else pair).update(
                documents=1,
                own_domain=right,
                own_domain_and_kept=right and number in kept,
                code_or_not=(document.domain == "code") == (row["domain"] == "code"),
            )
        if row["domain"] == document.domain == "code":
            pair.update(programs=1, own_language=document.language == row["language"])
    print("| Label | Source | Documents |", " | ".join(COLUMNS), "| Kept |\n" + "|---" * 9 + "|")
    for (domain, source), counts in sorted(table.items()):
        cells = " | ".join(f"{counts[column]:,}" for column in ("all", *COLUMNS))
        print(f"| {domain} | {source} | {cells} | {counts['kept'] / counts['all']:.1%} |")
    for group, of in {f"without {SHARED}": pair, SHARED: apart, "all": pair + apart}.items():
        for name in ("own_domain", "own_domain_and_kept", "code_or_not"):
            print(f"{group}, {name}: {of[name]} of {of['documents']} = {of[name] / of['documents']:.2%}")
    print(f"own_language: {pair['own_language']} of {pair['programs']}")
    print({reason: entry["domains"] for reason, entry in report["dropped"].items()})


def timed(source: Path, out: Path, workers: int, size: int) -> None:
    """Through the command, start-up included."""
    command = [sys.executable, "-m", "moemix.launch", "curate", source, "--out", out, f"--workers={workers}"]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    kept = sum(of["documents"] for of in json.loads((out / "report.json").read_text())["domains"].values())
    print(
        f"{size / 1e6:.0f} MB, {workers} workers: {wall:.1f} s, {size / 1e6 / wall:.2f} MB/s; "
        f"{cpu:.1f} CPU s, {size / 1e6 / cpu:.2f} MB/s a core; "
        f"{usage.ru_maxrss / 1024:.0f} MiB at most; {kept:,} kept"
    )


def copies(corpus: Path, count: int) -> Iterator[dict[str, str]]:
    """Each copy after the first has its longer words and its Han changed, so that most are no duplicates."""
    for copy in range(count):
        letters = {
            ord(old): new
            for old, new in zip("的是在了一", "之为于过壹乃其而且亦也者所以"[copy:], strict=False)
        }
        for record in read_records(corpus):
            text = record.text()
            if copy:
                text = re.sub(r"(?<=[a-zа-я]{7})\b", "bcdfghjklm"[copy], text).translate(letters)
            yield {"text": text}


def write_copies(corpus: Path, count: int, path: Path) -> int:
    write_records(path, copies(corpus, count))
    return sum(len(record.text().encode()) for record in read_records(path))


def peer(corpus: Path) -> None:
    """datatrove's Gopher filters and MinHash signature alone, splitting words at spaces in place of spaCy."""
    from datatrove.data import Document as Wrapped
    from datatrove.pipeline.dedup import MinhashDedupSignature
    from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
    from datatrove.utils.word_tokenizers import WordTokenizer
    from xxhash import xxh64_intdigest

    class Spaces(WordTokenizer):
        word_tokenize, sent_tokenize, span_tokenize = staticmethod(str.split), None, None

    spaces = Spaces()
    filters = GopherRepetitionFilter(language=spaces), GopherQualityFilter(language=spaces)
    minhash = MinhashDedupSignature("memory://unused", language=spaces)
    minhash._hash_func = lambda text: xxh64_intdigest(text.encode())  # xxhash 4 takes no strings
    rows = load(corpus)[::5]
    passed: Counter[str] = Counter()
    began = time.process_time()
    for row in rows:
        if all(step.filter(Wrapped(row["text"], "")) is True for step in filters):
            passed[row["domain"]] += 1
            minhash.get_signature(minhash.get_shingles(row["text"]))
    rate = sum(len(row["text"].encode()) for row in rows) / 1e6 / (time.process_time() - began)
    shares = {name: f"{passed[name] / n:.0%}" for name, n in Counter(row["domain"] for row in rows).items()}
    print(f"datatrove, on every fifth document: {rate:.2f} MB/s a core; kept {shares}")


def planted(rows: Rows, folder: Path, scratch: Path) -> None:
    """Put 20 items of each benchmark inside documents, in three forms, and search the untouched corpus."""
    from moemix.common.overlap import NGRAM, word_hashes

    benchmarks, rng = load_benchmarks([str(folder)]), random.Random(0)
    hosts = [row["text"] for row in rows if row["domain"] == "wikipedia"]

    def edited(text: str) -> str:
        spot = rng.choice(list(re.finditer(r"[^\W_]", text)))
        return text[: spot.start()] + "q" + text[spot.end() :]

    forms = {"verbatim": str, "reformatted": lambda text: " ".join(text.upper().split()), "one_word": edited}
    for form, change in forms.items():
        items = [
            item
            for texts in benchmarks.values()
            for item in rng.sample([text for text in texts if len(word_hashes(text)) >= NGRAM], 20)
        ]
        write_records(
            scratch / f"{form}.jsonl", ({"text": f"{rng.choice(hosts)}\n{change(i)}"} for i in items)
        )
        report = curate(f"wikipedia={scratch / form}.jsonl", scratch / form, benchmarks=benchmarks)
        left = report["domains"].get("wikipedia", {}).get("documents", 0)
        print(f"{form}: {report['dropped']['contaminated']['count']} of {len(items)} found, {left} left")
    write_records(scratch / "in.jsonl", ({"text": row["text"]} for row in rows))
    report = curate(scratch / "in.jsonl", scratch / "out", benchmarks=benchmarks)
    print(f"untouched: {report['dropped']['contaminated']['count']} of {len(rows)} dropped")
    for name, entry in report["contamination"].items():
        print(name, entry["items"], "items,", entry["too_short"], "too short,", entry["domains"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("measure", choices=["accuracy", "speed", "scale", "planted"])
    parser.add_argument("--tuning", action="store_true", help="the tuning sources in place of the others")
    parser.add_argument("--benchmarks", type=Path, help="a folder of benchmarks' record files")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if args.measure == "accuracy":
            accuracy([row for row in load(args.corpus) if is_tuning(row) == args.tuning], scratch)
        elif args.measure == "planted":
            planted(load(args.corpus), args.benchmarks, scratch)
        else:
            size = write_copies(args.corpus, 10 if args.measure == "scale" else 1, scratch / "in.jsonl.zst")
            timed(scratch / "in.jsonl.zst", scratch / "out", args.workers, size)
            if args.measure == "speed":
                peer(args.corpus)


if __name__ == "__main__":
    main()
