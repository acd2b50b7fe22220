"""Parallel instruction sets: as many answers in code, evenly over ten languages, as in natural language."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from ..common.errors import UserError
from ..common.files import atomic, digest, read_json, refuse_overwrite, write_json
from ..common.llm import LLM, Estimate, LLMSettings, Reply
from ..common.printing import tallied
from ..common.programs import find_language
from ..common.progress import note, progress
from ..common.records import Record, find_files, read_records, write_records
from ..common.syntax import LANGUAGES, language_named, require_parsers
from .conversations import to_messages, to_prompt
from .perturb.code import parse_code
from .perturb.comments import remove_comments
from .perturb.files import REPLIES
from .perturb.generated import title
from .perturb.samples import fenced

VERSION = 1
TEMPLATES = (
    "{task}\n\nWrite the solution in {language}.",
    "{task}\n\nUse {language}.",
    "{task}\n\nAnswer with {language} code.",
    "{task}\n\nThe code should be in {language}.",
    "{task}\n\nShow me how in {language}.",
    "{task}\n\nI need this in {language}.",
    "{task}\n\nPlease give a {language} implementation.",
    "{task}\n\nHow would that look in {language}?",
    "{task}\n\nOur project is written in {language}.",
    "{task}\n\n(Language: {language})",
    "Solve this in {language}:\n\n{task}",
    "Using {language}, do the following.\n\n{task}",
    "Write {language} code for this task.\n\n{task}",
    "I am working in {language}. {task}",
    "Here is a task for a {language} programmer.\n\n{task}",
    "Language: {language}\nTask: {task}",
    "Can you help me with some {language}? {task}",
    "Give a working {language} solution to this problem:\n\n{task}",
    "Implement the following in idiomatic {language}.\n\n{task}",
    "For my {language} course: {task}",
)
SYSTEM = "Put the whole program in one fenced code block. Keep any explanation short."
# Languages, and libraries or fields that go with one. Names that are also words count only in capitals.
SPECIFIC = re.compile(
    r"(?<![\w-])(?:(?i:python\d?|java|javascript|typescript|js|php|golang|kotlin|scala|perl|haskell|matlab|lua"
    r"|bash|powershell|shell (?:script|command)|\w*sql\w*|html\d?|css\d?|xml|jquery|node\.?js|angular|vue"
    r"|django|flask|numpy|pandas|dataframe|matplotlib|tensorflow|pytorch|scikit-learn|linq|mongodb|android"
    r"|web ?(?:page|site|app)s?|(?:list|dictionary) comprehension"
    r"|in (?:rust|ruby|swift)|in (?:c|go|r)(?=[.,?]| to ))"
    r"|Rust|Ruby|Swift|React|DOM|(?:[Ii]n|[Uu]sing|[Aa]n?|[Tt]he|this|following|given) (?:C|Go|R))(?![\w-])"
    r"|(?<!\w)[Cc](?:\+\+|#)|\.NET\b"
)
# The categories that the paper leaves out.
NOT_PROSE = re.compile(r"(?i)cod(e|ing)|program|agent|summari[sz]")
MAX_TRIES = 10  # requests in a language for each answer wanted, lest one bad language cost without end
Item = TypeVar("Item")
Source = str | Path


def build_sets(
    code: Source, prose: Source, out: Source, llm: LLMSettings, size: int | None = None, seed: int = 0
) -> dict[str, Any]:
    """Write code.jsonl, prose.jsonl and report.json, and return the report. A stopped job goes on."""
    out = Path(out)
    outputs = [out / name for name in ("code.jsonl", "prose.jsonl", "report.json")]
    refuse_overwrite([*find_files(code), *find_files(prose)], outputs)
    if (found := [path for path in outputs if path.exists()]) and not _is_report(outputs[-1]):
        raise UserError(f"{found[0]}: is in the way, and `moemix instructions` did not write it")
    tasks, samples, quota, report = _inputs(code, prose, size, seed)
    answers: dict[str, list[dict[str, str]]] = {language: [] for language in LANGUAGES}
    asked, faults = Counter[str](), Counter[str]()
    with (
        LLM(llm, out / REPLIES) as client,
        progress("Answering", "answers", quota * len(LANGUAGES)) as advance,
    ):
        note(str(_estimate(client, tasks, quota, seed)))
        # Each round asks only for what is still missing, so that no answer is paid for and left unused.
        while requests := _requests(tasks, quota, answers, asked, seed):
            before = sum(map(len, answers.values()))
            replies = client.map(_prompt(request) for request in requests)
            for request, reply in zip(requests, replies, strict=True):
                language = request["language"]
                asked[language] += 1
                if fault := _fault(reply, language):
                    faults[fault] += 1
                else:
                    answers[language].append(request | {"output": reply.text})
                    advance(1)
            if not before and not any(answers.values()):
                break
    each, unused = min(map(len, answers.values())), tallied(faults)
    if not each:
        missing = ", ".join(language for language in LANGUAGES if not answers[language])
        raise UserError(f"{llm.model} gave no usable answer in {missing} (in all, {unused})")
    if each < quota:
        note(f"The tries ran out at {each:,} usable answers a language, not {quota:,} ({unused})")
    records = [record for language in LANGUAGES for record in answers[language][:each]]
    Random(seed).shuffle(records)
    report |= {
        "size": len(records),
        "unused_replies": dict(faults),
        "languages": {name: {"asked": asked[name], "usable": len(answers[name])} for name in LANGUAGES},
    }
    # Neither set appears before both are written, nor before the report, which marks them as ours.
    with atomic(outputs[0]) as code_set, atomic(outputs[1]) as prose_set:
        write_records(code_set, records)
        write_records(prose_set, ({"messages": messages} for messages in samples[: len(records)]))
        write_json(outputs[2], report, VERSION)
    return report


def _is_report(path: Path) -> bool:
    try:
        return "unused_replies" in read_json(path, VERSION, edited_ok=True)
    except UserError:
        return False


def estimate_sets(
    code: Source, prose: Source, out: Source, llm: LLMSettings, size: int | None = None, seed: int = 0
) -> Estimate:
    """What `build_sets` needs if every answer parses. Sends nothing."""
    tasks, _, quota, _ = _inputs(code, prose, size, seed)
    with LLM(llm, Path(out, REPLIES)) as client:
        return _estimate(client, tasks, quota, seed)


def _estimate(client: LLM, tasks: Sequence[str], quota: int, seed: int) -> Estimate:
    requests = _requests(tasks, quota, {language: [] for language in LANGUAGES}, Counter(), seed)
    return client.estimate(_prompt(request) for request in requests)


def _inputs(
    code: Source, prose: Source, size: int | None, seed: int
) -> tuple[list[str], list[list[dict[str, str]]], int, dict[str, Any]]:
    """The tasks and prose samples in a seeded order, the answers wanted in each language, and counts."""
    require_parsers("parsers,llm", "openai")
    if size and size % len(LANGUAGES):
        raise UserError(f"the size is shared among ten languages, so it cannot be {size:,}")

    def holds_code(text: str) -> bool:
        return "```" in text or any(find_language(part) for part in (text, text.partition("\n\n")[2]) if part)

    def task(record: Record) -> tuple[str, str, str | None]:
        text = to_prompt(record.fields).strip()
        return text, text, "language-specific" if SPECIFIC.search(text) or holds_code(text) else None

    def sample(record: Record) -> tuple[list[dict[str, str]], str, str | None]:
        messages, category = to_messages(record.fields), record.fields.get(record.key("category") or "")
        answers = [turn["content"] for turn in messages if turn["role"] == "assistant"]
        fault = None if answers and all(map(str.strip, answers)) else "empty"
        if NOT_PROSE.search(str(category)) or any(holds_code(turn["content"]) for turn in messages):
            fault = "code or category"
        return messages, to_prompt(record.fields), fault

    tasks, task_counts = _distinct(code, task, seed)
    samples, sample_counts = _distinct(prose, sample, seed)
    most = min(len(tasks), len(samples) // len(LANGUAGES))
    quota = size // len(LANGUAGES) if size else min(len(tasks), len(samples)) // len(LANGUAGES)
    if not 0 < quota <= most:
        raise UserError(
            f"{code} has {len(tasks):,} usable instructions and {prose} has {len(samples):,} usable samples, "
            + (f"which allow a size of at most {most * len(LANGUAGES):,}" if size else "and each needs ten")
        )
    return tasks, samples, quota, {"instructions": task_counts, "prose": sample_counts}


def _distinct(
    source: Source, read: Callable[[Record], tuple[Item, str, str | None]], seed: int
) -> tuple[list[Item], dict[str, int]]:
    """`read` gives an item, its request, and any reason to drop it. Case and spacing make no request new."""
    kept: dict[str, Item] = {}
    counts = Counter[str]()
    for record in read_records(source):
        try:
            item, request, fault = read(record)
        except ValueError as error:
            raise UserError(f"{record.place}: {error}") from None
        key = " ".join(request.casefold().split())
        outcome = fault or ("empty" if not key else "duplicate" if key in kept else "kept")
        counts[outcome] += 1
        if outcome == "kept":
            kept[key] = item
    return Random(seed).sample(list(kept.values()), len(kept)), dict(counts)


def _requests(
    tasks: Sequence[str], quota: int, answers: dict[str, list[dict[str, str]]], asked: Counter[str], seed: int
) -> list[dict[str, str]]:
    """The next instructions, with their languages. Each language starts at its own tenth of the tasks."""
    most = min(len(tasks), MAX_TRIES * quota)
    # Once one language has had all its tries, the others need no more answers than it has.
    quota = min([quota, *(len(answers[name]) for name in LANGUAGES if asked[name] == most)])

    def of(number: int, language: str) -> Iterator[dict[str, str]]:
        for turn in range(asked[language], min(asked[language] + quota - len(answers[language]), most)):
            task = tasks[(number * len(tasks) // len(LANGUAGES) + turn) % len(tasks)]
            template = Random(f"{seed} {language} {task}").choice(TEMPLATES)
            instruction = template.format(task=task, language=title(language))
            # Several languages can get one task, and must then be held out together.
            yield {"instruction": instruction, "language": language, "task_id": digest(task)}

    return [request for number, language in enumerate(LANGUAGES) for request in of(number, language)]


def _prompt(request: dict[str, str]) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": request["instruction"]}]


def _fault(reply: Reply, language: str) -> str | None:
    """Blocks that show a command or its output are not checked."""
    if not reply.ok:
        return reply.failure
    blocks = [block for block in fenced(reply.text) if block.code.strip()]
    own = [block for block in blocks if language_named(block.language) == language]
    if not (own := own or [block for block in blocks if not block.language][:1]):
        return "no code in the language"
    parsed = [
        code for block in own if (code := parse_code(block.code, language)) and code.language == language
    ]
    if len(parsed) < len(own):
        return "syntax error"
    return None if any(remove_comments(code).strip() for code in parsed) else "only comments"
