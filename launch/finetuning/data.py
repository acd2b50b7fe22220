"""From a fine-tuning file's sets to held-out responses, and to each part's tokenized samples."""

import operator
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from ...code_data.conversations import RESPONSES, is_conversation, to_messages, to_prompt
from ...code_data.perturb import kinds
from ...common.chat import USER, exchanges
from ...common.errors import UserError
from ...common.files import Unreadable, digest, read_json, remove, write_json
from ...common.progress import note, progress
from ...common.records import Record, find_files, read_records, write_records
from ...eval.tasks.templates import field
from ...train.finetune.samples import VERSION, Exchanges, Samples, Vocabulary, content_hash, write_samples
from .settings import Finetune, Part

MOST_HELD_OUT = 0.1  # of a set
BOUND = re.compile(r"([<>]=?)\s*(-?\d*\.?\d+)")
COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Prepared(NamedTuple):
    samples: Samples
    empty: int  # records with no response, which are left out
    changed: int | None  # records that the perturbation changed
    rho: float | None  # the tokens after the perturbation over those before


class Sets:
    """What it makes lies in `folder` under the name of all that decides it, and is redone if damaged."""

    def __init__(self, settings: Finetune, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self.hashes = {name: content_hash(find_files(one.source)) for name, one in settings.sets.items()}
        self.held_out: dict[str, Path] = {}
        self.barred: set[int] = set()  # no set trains on what any set holds out
        self._prepared: dict[Path, Prepared] = {}
        for name, one in settings.sets.items():
            key = digest([VERSION, self.hashes[name], one.group_field, settings.held_out, MOST_HELD_OUT])
            path = folder / f"held-out-{key}.jsonl"
            self.barred.update(keys := self._hold_out(name, path))
            if keys:
                self.held_out[name] = path

    def _keys(self, name: str, record: Record, pairs: Exchanges) -> list[int]:
        """Of the record's group, if the set has groups, and of its first request. Plain text has none."""
        texts = []
        if path := self.settings.sets[name].group_field:
            if (group := field(record, path)) is None:
                raise UserError(f"{record.place}: has no value for group_field {path!r}")
            texts.append(f"{path.casefold()} {group}")
        if request := pairs[0][0] and " ".join(to_prompt(record.fields).casefold().split()):
            texts.append(request)
        return [xxh3_64_intdigest(text.encode(errors="surrogatepass")) for text in texts]

    def _hold_out(self, name: str, path: Path) -> list[int]:
        """One exchange of each group or request with a low hash, so that parallel sets hold out the same."""
        with suppress(Unreadable, FileNotFoundError):
            if (about := read_json(path.with_suffix(".json"), VERSION))["content"] == content_hash([path]):
                return about["keys"]
        wanted, total, sizes = self.settings.held_out, 0, Counter[int]()
        firsts: dict[int, tuple[list[int], str, str]] = {}
        for record, pairs in self._read(name):
            total += 1
            if pairs and (keys := self._keys(name, record, pairs)):
                sizes[keys[0]] += 1
                if USER in pairs[0][0]:
                    first = keys, *pairs[0]
                    firsts[keys[0]] = min(firsts.get(keys[0], first), first)
                if len(firsts) > 2 * wanted:
                    firsts = dict(sorted(firsts.items())[:wanted])
        held, room = [], MOST_HELD_OUT * total
        for key in sorted(firsts)[:wanted]:
            if sizes[key] <= room:
                room -= sizes[key]
                held.append(firsts[key])
        write_records(path, ({"prompt": prompt, "response": response} for _, prompt, response in held))
        barred = [key for keys, *_ in held for key in keys]
        write_json(path.with_suffix(".json"), {"keys": barred, "content": content_hash([path])}, VERSION)
        return barred

    def _read(self, name: str) -> Iterator[tuple[Record, Exchanges]]:
        """A record with an empty response has no exchanges."""
        with progress(f"reading {name}", "records") as advance:
            for record in read_records(self.settings.sets[name].source):
                pairs = _exchanges(record)
                yield record, pairs if all(response.strip() for _, response in pairs) else []
                advance(1)

    def prepare(self, part: Part, vocabulary: Vocabulary, seq_len: int) -> Prepared:
        llm = self.settings.llm if part.perturb and kinds.KINDS[part.perturb].generated else None
        source = [self.hashes[part.set], self.settings.sets[part.set].group_field, sorted(self.barred)]
        change = [part.where, part.perturb and [part.perturb, kinds.VERSION]]
        writer = llm and [llm.model, llm.temperature, llm.max_tokens]
        tokens = asdict(vocabulary) | {"file": content_hash([vocabulary.file]), "seq_len": seq_len}
        folder = self.folder / f"samples-{digest([VERSION, source, change, writer, tokens])}"
        if folder not in self._prepared:
            try:
                about = read_json(folder.with_suffix(".json"), VERSION)
                prepared = Prepared(Samples(folder), about["empty"], about["changed"], about["rho"])
            except Unreadable:
                remove(folder)
                prepared = self._make(part, vocabulary, seq_len, folder)
            self._prepared[folder] = prepared
        return self._prepared[folder]

    def _make(self, part: Part, vocabulary: Vocabulary, seq_len: int, folder: Path) -> Prepared:
        about: dict[str, Any] = {"empty": 0, "changed": None, "rho": None}
        selected = self._select(part, about)
        texts = (pairs for _, pairs in selected)
        if part.perturb:
            from ..perturbing import perturb

            before, after = self.folder / "selected.jsonl", folder.with_suffix(".jsonl")
            write_records(before, (record.fields for record, _ in selected))
            summary = perturb(part.perturb, before, after, 0, vocabulary.file, self.settings.llm)
            before.unlink()
            note(f"{part.set}, {summary}")
            if not summary.changed:
                raise UserError(f"{part.label}: changes no sample, so the arm would test nothing")
            about.update(changed=summary.changed, rho=summary.rho)
            texts = (pairs for pairs in map(_exchanges, read_records(after)) if any(pairs[0]))
        samples = write_samples(texts, vocabulary, seq_len, folder)
        write_json(folder.with_suffix(".json"), about, VERSION)
        return Prepared(samples, **about)

    def _select(self, part: Part, about: dict[str, Any]) -> Iterator[tuple[Record, Exchanges]]:
        found, seen = False, dict[str, None]()
        unmet = dict.fromkeys((name, one) for name, wanted in part.where.items() for one in wanted)
        for record, pairs in self._read(part.set):
            values = {name: record.fields.get(record.key(name) or "") for name in part.where}
            met = [(name, one) for name in values for one in part.where[name] if _matches(values[name], one)]
            for condition in met:
                unmet.pop(condition, None)
            if len(seen) < 20:
                seen |= dict.fromkeys(f"{name}: {value!s:.30}" for name, value in values.items())
            if len(dict(met)) < len(values):
                continue
            if not pairs:
                about["empty"] += 1
            elif self.barred.isdisjoint(self._keys(part.set, record, pairs)):
                found = True
                yield record, pairs
        if unmet or not found:  # one misspelt value of several would quietly train on the others
            lacking = ", ".join(f"{name}: {one}" for name, one in unmet) or part.label
            source, others = self.settings.sets[part.set].source, f"; it has {', '.join(seen)}" * bool(seen)
            raise UserError(f"{source}: has no sample to train on for {lacking}{others}")


def _exchanges(record: Record) -> Exchanges:
    if not is_conversation(record.fields):
        if (key := record.key(*RESPONSES)) and record.fields[key] is None:
            return []
        if record.key("text", "content"):
            return [("", record.text())]
    try:
        return exchanges(to_messages(record.fields))
    except ValueError as error:
        raise UserError(f"{record.place}: {error}; it has {record.names()}") from None


def _matches(value: Any, wanted: str) -> bool:
    """Text in any letter case, or a number within a bound such as `< 0.5`."""
    if not (bound := BOUND.fullmatch(wanted)):
        return value is not None and str(value).strip().casefold() == wanted.casefold()
    try:
        return COMPARE[bound[1]](float(value), float(bound[2]))
    except (TypeError, ValueError):
        return False
