import pytest
from moemix.code_data.perturb.generated import REQUESTS, read_reply
from moemix.code_data.perturb.kinds import KINDS
from moemix.code_data.perturb.samples import whole
from moemix.common.errors import UserError
from moemix.common.llm import LLMSettings
from moemix.common.records import read_records, write_records
from moemix.launch.commands.perturb import app
from moemix.launch.perturbing import perturb
from typer.testing import CliRunner

CODE = "def f(a):\n    if a:\n        g('b  c')\n    return a\n"
COMMENTED = "# about\n" + CODE.replace(":\n", ':\n    """Doc."""\n', 1)
GOOD = {
    "enhance-comments": f"```python\n{COMMENTED}```",
    "mislead-comments": f"```python\n{COMMENTED}```",
    "pseudocode": "```text\nIF a THEN call g\n```",
    "flowchart": "```mermaid\nflowchart TD\n  A --> B\n```",
    "steps": "1. Test a.\n2. Return it.",
    "imaginary-language": "```text\nzorp f <a> blim a\n```",
}


def test_every_generated_kind_has_a_prompt():
    assert set(REQUESTS) == set(GOOD) == {name for name, kind in KINDS.items() if kind.generated}


@pytest.mark.parametrize("kind", GOOD)
def test_only_whole_replies_become_data_and_none_is_paid_for_twice(kind, llm_server, tmp_path):
    good = f"Sure:\n{GOOD[kind]}"
    scripts = {
        "busy": [{"status": 429}, {"status": 429}, good],
        "slow": [{"delay": 6, "text": "late"}, good],
        "cut": [{"text": good, "finish_reason": "length"}],
        "empty": [""],
        "refused": ["I'm sorry, but I can't help with that."],
        "chatty": ["What a nice program!"],
    }
    llm_server.respond = lambda messages: next(
        s for name, s in scripts.items() if f"# {name}" in messages[0]["content"]
    ).pop(0)
    given = [
        {"instruction": "Go.", "output": f"Here:\n```python\n{CODE}# {name}\n```\nDone."} for name in scripts
    ]
    write_records(tmp_path / "in.jsonl", given)
    llm = LLMSettings(server=llm_server.url, model="m", timeout=2)
    for name in ("out.jsonl", "again.jsonl"):
        summary = perturb(kind, tmp_path / "in.jsonl", tmp_path / name, llm=llm)
        records = [record.fields for record in read_records(tmp_path / name)]
        assert [record["output"] for record in records[:2]] == [f"Here:\n{GOOD[kind]}\nDone."] * 2
        assert records[2:] == given[2:]
        assert (summary.changed, summary.counts["failed"], summary.counts["reply: cut off"]) == (2, 4, 1)
        assert len(llm_server.requests) == 9


@pytest.mark.parametrize(
    "changed",
    [
        COMMENTED.replace("return a", "return 1"),
        COMMENTED.replace("    return", "        return"),
        COMMENTED.replace("b  c", "b c"),
        COMMENTED.replace("        g", "        # g"),
        COMMENTED + "f(1)\n",
    ],
)
def test_comments_may_not_change_the_code(changed):
    assert read_reply("enhance-comments", whole(CODE, "python"), f"```python\n{changed}```") == "code changed"


def test_an_echo_is_no_perturbation():
    for reply in (CODE, COMMENTED.replace("(a)", "( a )")):
        assert read_reply("enhance-comments", whole(COMMENTED, "python"), reply) == "no new comment"
    assert read_reply("mislead-comments", whole(CODE, "python"), CODE) == "same as before"
    assert read_reply("pseudocode", whole(CODE, "python"), f"```\n{COMMENTED}```") == "still code"


def test_an_estimate_sends_nothing_and_a_dead_server_writes_nothing(llm_server, tmp_path):
    write_records(tmp_path / "in.jsonl", [{"text": CODE, "language": "python"}])
    arguments = ["perturb", "steps", str(tmp_path / "in.jsonl"), "--out", str(tmp_path / "out.jsonl")]
    result = CliRunner().invoke(app, [*arguments, "--server", llm_server.url, "--model", "m", "--estimate"])
    assert "1 requests to send" in result.stdout
    assert not llm_server.requests
    llm_server.respond = lambda _: {"status": 503}
    with pytest.raises(UserError, match="503"):
        perturb(
            "steps",
            tmp_path / "in.jsonl",
            tmp_path / "out.jsonl",
            llm=LLMSettings(server=llm_server.url, model="m", retries=0),
        )
    assert not (tmp_path / "out.jsonl").exists()


def test_remarks_around_the_steps_are_not_data():
    steps = "1. Test a.\n\n2. Return it.\n\n   It may be None."
    assert read_reply("steps", whole(CODE, "python"), f"Sure!\n\n{steps}\n\nHope this helps.").code == steps


def test_without_one_usable_reply_nothing_is_written(llm_server, tmp_path):
    write_records(tmp_path / "in.jsonl", [{"text": CODE, "language": "python"}])
    llm_server.respond = lambda _: "What a nice program!"
    llm = LLMSettings(server=llm_server.url, model="m")
    with pytest.raises(UserError, match="no reply was usable: 1 wrong form"):
        perturb("flowchart", tmp_path / "in.jsonl", tmp_path / "out.jsonl", llm=llm)
    assert not (tmp_path / "out.jsonl").exists()
