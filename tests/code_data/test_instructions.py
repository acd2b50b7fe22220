import re
from collections import Counter

import pytest
from moemix.code_data.conversations import to_messages
from moemix.code_data.instructions import SPECIFIC, TEMPLATES, build_sets, estimate_sets
from moemix.code_data.perturb.generated import title
from moemix.common.errors import UserError
from moemix.common.llm import LLMSettings
from moemix.common.records import read_records, write_records
from moemix.common.syntax import LANGUAGES
from moemix.launch.cli import app
from typer.testing import CliRunner

SOLUTIONS = dict.fromkeys(LANGUAGES, "int f() { return 1; }") | {
    "python": "f = 1", "javascript": "f = 1", "typescript": "f = 1", "php": "$f = 1;",
    "go": "var f = 1", "rust": "fn f() {}",
}  # fmt: skip


def solve(messages):
    words = re.findall(r"[\w+#]+", messages[-1]["content"])
    (language,) = [language for language in LANGUAGES if title(language) in words]
    return f"```{language}\n{SOLUTIONS[language]}\n```"


@pytest.fixture
def arguments(tmp_path, llm_server):
    tasks = [f"Add {n} numbers." for n in range(30)] + ["add  0 NUMBERS.", "Sort a list in Python.", " "]
    write_records(tmp_path / "tasks.jsonl", ({"instruction": task} for task in tasks))
    prose = [{"instruction": f"Name {n} rivers.", "response": "The Nile."} for n in range(40)]
    prose += [
        {"instruction": "a", "response": "b", "category": "summarization"},
        {"instruction": "c", "response": "```\nd\n```"},
    ]
    write_records(tmp_path / "prose.jsonl", prose)
    llm_server.respond = solve
    llm = LLMSettings(server=llm_server.url, model="m", timeout=4, concurrency=1)
    return tmp_path / "tasks.jsonl", tmp_path / "prose.jsonl", tmp_path / "out", llm


def test_the_sets_are_even_and_equal_in_spite_of_bad_replies(arguments, llm_server):
    script = [
        {"status": 429},
        {"delay": 8},
        {"text": "```python\nf = 1", "finish_reason": "length"},
        "```python\ndef (\n```",
        "Prose.",
    ]
    llm_server.respond = lambda messages: script.pop(0) if script else solve(messages)
    assert estimate_sets(*arguments).requests == 30
    assert not llm_server.requests
    report = build_sets(*arguments)
    code, prose = (
        [record.fields for record in read_records(arguments[2] / name)]
        for name in ("code.jsonl", "prose.jsonl")
    )
    assert Counter(record["language"] for record in code) == dict.fromkeys(LANGUAGES, 3)
    assert all(record["task_id"] for record in code)
    assert all(record["output"] == solve([{"content": record["instruction"]}]) for record in code)
    assert len({record["messages"][0]["content"] for record in prose}) == len(prose) == 30
    assert report["instructions"] == {"kept": 30, "duplicate": 1, "language-specific": 1, "empty": 1}
    assert report["prose"] == {"kept": 40, "code or category": 2}
    assert report["unused_replies"] == {"cut off": 1, "syntax error": 1, "no code in the language": 1}
    assert len(llm_server.requests) == 35
    assert build_sets(*arguments) == report
    assert len(llm_server.requests) == 35


def test_sets_that_cannot_be_made_are_refused(arguments, llm_server):
    with pytest.raises(UserError, match="at most 40"):
        build_sets(*arguments, size=50)
    llm_server.respond = lambda _: "No."
    with pytest.raises(UserError, match="no usable answer in python"):
        build_sets(*arguments, size=10)
    assert len(llm_server.requests) == 10


def test_language_specific_instructions():
    assert len(set(TEMPLATES)) == 20
    for text in (
        "Port this to C++.",
        "Write a C program",
        "Write a MySQL query",
        "Do it in Go.",
        "Build a web page",
        "in c#",
    ):
        assert SPECIFIC.search(text), text
    for text in (
        "Go through a list.",
        "Print A, B and C.",
        "Remove rust from words",
        "Convert 3 C to F",
        "Parse JSON",
    ):
        assert not SPECIFIC.search(text), text


def test_an_input_is_never_overwritten(arguments, llm_server):
    tasks, prose, out, *others = arguments
    with pytest.raises(UserError, match=r"prose\.jsonl: is both an input and an output"):
        build_sets(tasks, prose, out.parent, *others)
    assert not llm_server.requests


def test_comments_alone_are_no_answer(arguments, llm_server):
    script = ["```python\n# Your code here\n```"]
    llm_server.respond = lambda messages: script.pop() if script else solve(messages)
    assert build_sets(*arguments)["unused_replies"] == {"only comments": 1}


def test_open_orcas_system_prompt_is_kept():
    record = {"system_prompt": "Be brief.", "question": "Why?", "response": "So."}
    assert [turn["content"] for turn in to_messages(record)] == ["Be brief.", "Why?", "So."]


@pytest.mark.parametrize("name", ["code.jsonl", "prose.jsonl", "report.json"])
def test_a_file_of_the_users_is_never_overwritten(arguments, llm_server, name):
    write_records(arguments[2] / name, [{"version": 1}])
    with pytest.raises(UserError, match=f"{name}: is in the way"):
        build_sets(*arguments)
    assert not llm_server.requests


def test_both_missing_extras_are_named_at_once(arguments, monkeypatch):
    monkeypatch.setattr("moemix.common.errors.find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"\[parsers,llm\]"):
        build_sets(*arguments)


def test_a_language_that_always_fails_is_given_up(arguments, llm_server):
    llm_server.respond = lambda messages: "No." if "PHP" in messages[-1]["content"] else solve(messages)
    with pytest.raises(UserError, match=r"no usable answer in php \("):
        build_sets(*arguments, size=10)
    assert len(llm_server.requests) == 9 + 10


def test_the_command_passes_on_its_options(arguments, llm_server):
    code, prose, out, _ = arguments
    options = ["--server", llm_server.url, "--model", "m", "--max-tokens", "2k", "--temperature", "0"]
    line = ["instructions", "--code", code, "--prose", prose, "--out", out, "--size", 10, *options]
    assert CliRunner().invoke(app, list(map(str, line))).exit_code == 0
    assert {(request["max_tokens"], request["temperature"]) for request in llm_server.requests} == {(2000, 0)}
