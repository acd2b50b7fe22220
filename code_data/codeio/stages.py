"""The stages of a build.

Each stage streams one file into the next. Replies and executions are cached by their content, so a
rerun passes quickly through what is done, and a changed input never meets a stale result.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import UserError
from ...common.files import digest
from ...common.llm import LLM, LLMSettings, Prompt, Reply, Sample
from ...common.predictions import judge
from ...common.progress import note, progress
from ...common.records import read_records, write_records
from ...common.sandbox import Sandbox
from .functions import Dropped, examine
from .pairs import cached_runs, make_pairs
from .questions import bare, conversation, example, joined, questions
from .unify import REQUEST, parse_unified, read_sources

Row = dict[str, Any]
VERSION = 1  # of the outputs, and of the cached executions


@dataclass(frozen=True)
class BuildSettings:
    llm: LLMSettings | None = None
    pairs: int = 10  # the most for one function
    revisions: int = 1
    drop_wrong: bool = False
    held_out: float = 0.05  # the share of functions
    seed: int = 0


class Estimated(Exception):
    """Carries the estimate of the first stage that has requests to send."""


@dataclass
class Stages:
    settings: BuildSettings
    work: Path
    runs: Path
    sandboxes: list[Sandbox]
    llm: LLM | None
    send: bool

    def __post_init__(self) -> None:
        self.execute = partial(cached_runs, self.runs, self.sandboxes[0].workers)
        self.sizes: dict[str, int] = {}
        self.drops: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.verdicts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def run(self, files: list[Path]) -> Row:
        self.write("sources", read_sources(files, self.drops["sources"]))
        if not self.sizes["sources"] and not self.drops["sources"]:
            raise UserError(f"{files[0]}: holds no records")
        self.write("unified", self.examined(self.unified()))
        self.sizes["pairs"] = 0
        self.write("functions", self.with_pairs())
        for name, held_out in (("prompts", False), ("held_out", True)):
            functions = (row for row in self.read("functions") if row["held_out"] == held_out)
            self.write(name, (question for function in functions for question in questions(function)))
        self.write("held_out_direct", map(bare, self.read("held_out")))
        direct = (example(bare(row) | {"correct": True}, row["answer"]) for row in self.read("prompts"))
        self.write("direct", direct)
        if self.llm:
            self.respond()
        dropped = {stage: dict(reasons.most_common()) for stage, reasons in self.drops.items() if reasons}
        verdicts = {stage: dict(sorted(found.items())) for stage, found in self.verdicts.items()}
        return {"kept": self.sizes, "dropped": dropped, "verdicts": verdicts}

    def write(self, name: str, rows: Iterable[Row]) -> None:
        self.sizes[name] = write_records(self.work / f"{name}.jsonl", rows)

    def read(self, name: str) -> Iterator[Row]:
        return (record.fields for record in read_records(self.work / f"{name}.jsonl"))

    def ask(
        self, stage: str, source: str, prompt: Callable[[Row], Prompt | Sample | None]
    ) -> Iterator[tuple[Row, Reply | None]]:
        """Each row with the reply to its prompt, or with None if it has no prompt."""

        def prompts() -> Iterator[Prompt | Sample]:
            return filter(None, map(prompt, self.read(source)))

        assert self.llm
        cost = self.llm.estimate(prompts())
        if cost.requests and not self.send:
            raise Estimated(cost)
        note(f"{stage}: {cost}")
        replies = self.llm.map(prompts())
        with progress(stage, "requests", cost.requests + cost.cached) as advance:
            for row in self.read(source):
                reply = next(replies) if prompt(row) else None
                advance(reply is not None)
                yield row, reply
        next(replies, None)  # its last step raises if the server took no request

    def unified(self) -> Iterator[Row]:
        if not (raw := next((row for row in self.read("sources") if "raw" in row), None)):
            yield from self.read("sources")
            return
        if not self.llm:
            raise UserError(
                f"{raw['origin']}: is raw code, which a model must rewrite: give --server and --model"
            )
        for row, reply in self.ask(
            "unify", "sources", lambda row: REQUEST.format(code=row["raw"]) if "raw" in row else None
        ):
            try:
                if reply and not reply.ok:
                    raise Dropped(f"reply: {reply.failure}")
                yield parse_unified(reply.text) | {"origin": row["origin"]} if reply else row
            except Dropped as reason:
                self.drops["unified"][str(reason)] += 1

    def examined(self, functions: Iterable[Row]) -> Iterator[Row]:
        seen = set()
        for function in functions:
            try:
                found = examine(function)
                if found["function_id"] in seen:
                    raise Dropped("duplicate")
                seen.add(found["function_id"])
                yield found | function
            except Dropped as reason:
                self.drops["unified"][str(reason)] += 1

    def with_pairs(self) -> Iterator[Row]:
        most, seed = self.settings.pairs, self.settings.seed
        made = self.execute(
            lambda function: make_pairs(function, self.sandboxes, most, seed),
            lambda function: [VERSION, most, seed, function | {"origin": ""}],
            self.read("unified"),
        )
        with progress("pairs", "functions", self.sizes["unified"]) as advance:
            for function, result in made:
                advance(1)
                self.drops["pairs"].update(result["drops"])
                if result["dropped"]:
                    self.drops["functions"][result["dropped"]] += 1
                    continue
                del function["uses_sets"]
                self.sizes["pairs"] += len(result["ios"])
                draw = int(digest(["held out", function["function_id"]]), 16) / 16**16
                yield function | {"ios": result["ios"], "held_out": draw < self.settings.held_out}

    def respond(self) -> None:
        def kept(name: str, rows: Iterable[Row]) -> Iterator[Row]:
            for row in rows:
                if row["correct"] or not self.settings.drop_wrong:
                    yield row
                else:
                    self.drops[name]["wrong answer"] += 1

        last = "prompts"
        for number in range(1, self.settings.revisions + 2):
            self.write(f"turn_{number}", self.turn(number, last))
            last = f"turn_{number}"
        self.write("codeio", (example(row, row["turn_1"]) for row in kept("codeio", self.read("turn_1"))))
        if self.settings.revisions:
            self.write(
                "codeio_plus", (example(row, joined(row)) for row in kept("codeio_plus", self.read(last)))
            )

    def turn(self, number: int, source: str) -> Iterator[Row]:
        """Ask for a response to each row that is not yet right, and judge it."""
        turn, feedback = f"turn_{number}", f"feedback_{number}"

        def prompt(row: Row) -> Sample | None:
            is_open = number == 1 or (row[f"turn_{number - 1}"] and not row["correct"])
            return Sample(conversation(row), row["repeat"]) if is_open else None

        def answered() -> Iterator[Row]:
            for row, reply in self.ask(turn, source, prompt):
                if reply and not reply.ok:
                    self.drops[turn][f"reply: {reply.failure}"] += 1
                    if number == 1:  # a row whose revision fails keeps its earlier turns
                        continue
                yield row | {turn: (reply and reply.text) or None, feedback: None}

        judged = self.execute(
            lambda row: judge(row, row[turn], self.sandboxes[0]) if row[turn] else (),
            lambda row: row[turn] and [VERSION, row["prompt"], row["output_json"], row[turn]],
            answered(),
        )
        for row, verdict in judged:
            if verdict:
                status, row[feedback] = verdict
                row["correct"] = status == "correct"
                self.verdicts[turn][f"{row['kind']}: {status}"] += 1
            yield row
