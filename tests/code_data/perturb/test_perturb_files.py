import json
import textwrap

import pytest
from moemix.code_data.perturb import batches, files
from moemix.common.errors import UserError
from moemix.common.records import read_records, write_records
from moemix.launch.commands.perturb import app
from moemix.launch.perturbing import perturb
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

OLD, NEW = "def f(a):\n    return a  # a\n", "def f(var_0):\n    return var_0  # a\n"


@pytest.fixture
def run(tmp_path):
    def run(records, kind="rename-variables", **options):
        write_records(tmp_path / "in.jsonl", records)
        summary = perturb(kind, tmp_path / "in.jsonl", tmp_path / "out.jsonl.gz", **{"workers": 1} | options)
        return [record.fields for record in read_records(tmp_path / "out.jsonl.gz")], summary

    return run


def formats(answer):
    asked = f"```python\n{OLD}```"
    return [
        {"id": 1, "instruction": asked, "input": "", "output": answer},
        {"Instruction": asked, "context": "a", "Response": answer, "category": "qa"},
        {"conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": answer, "weight": 1}]},
        {
            "messages": [
                {"role": role, "content": text} for role, text in [("user", asked), ("assistant", answer)] * 2
            ]
        },
    ]


@pytest.mark.parametrize(
    "layout",
    [
        lambda code: code,
        lambda code: f"Use a:\n```python\n{code}```\nand a.\n```sql\nselect a\n```",
        lambda code: f"```\n{code}```",
        lambda code: f"~~~~ Py title=a\n{code}~~~~\n".replace("\n", "\r\n"),
        lambda code: (
            "1. Use a:\n" + "".join(f"   {line}\n" for line in ["```python", *code.splitlines(), "```"])
        ),
        lambda code: f"  ```python\n{code} \n  ```",
        lambda code: "  ```python\r\n\r\n \r\n" + textwrap.indent(code, "  ") + "  ```",
        lambda code: f"Cut off:\n```python3\n{code}",
    ],
)
def test_only_the_code_in_responses_changes(run, layout):
    records, summary = run(formats(layout(OLD)))
    assert records == formats(layout(NEW))
    assert summary.changed == summary.samples == 4


def test_every_sample_keeps_its_place_and_is_counted(run):
    texts = [
        (OLD, "Python"),
        ("def (", "python"),
        ("f()", "python"),
        ("a = 1", "ruby"),
        (OLD, None),
        ("Hello there.", None),
    ]
    given = [{"text": text, "language": language} for text, language in texts]
    given.append({"instruction": "a", "output": f"```py\n{OLD}```\n```py\ndef (\n```"})
    records, summary = run(given)
    assert records == [
        json.loads(json.dumps(one).replace(json.dumps(OLD)[1:-1], json.dumps(NEW)[1:-1])) for one in given
    ]
    assert summary.as_json()["outcomes"] == {
        "changed": 2, "partly changed": 1, "nothing to change": 1, "no code": 2, "unparsed": 1, "failed": 0,
    }  # fmt: skip
    assert summary.as_json()["languages"] == {
        "python": {"changed": 2, "partly changed": 1, "nothing to change": 1, "unparsed": 1}
    }
    assert "python 2 of 5 (40.0%)" in str(summary)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("python", "Like this:\n```python\n¤a = 1\n```"),
        ("javascript", "Answer:\n```js\nlet ¤a = 1\n```"),
        ("php", "Set it.\n```php\n<?php $¤a = 1; ?>\n```\n```py\n¤a = 1\n```"),
        ("python", '¤a = """é\n```py\nb = 1\n```\n"""'),
        ("python", 'def (\n"""\n```py\nb = 1\n```\n"""'),
        ("javascript", "let ¤a = 1 /*\n```js\nlet b\n```\n*/"),
    ],
)
def test_a_labelled_text_may_be_markdown_or_hold_some(run, language, text):
    records, _ = run([{"text": text.replace("¤", ""), "language": language}])
    assert records[0]["text"] == text.replace("¤a", "var_0")


def test_other_languages_that_happen_to_parse_stay(run):
    answers = [
        "<table>\n  <tr>\n    <th>A b</th>\n  </tr>\n</table>",
        "SELECT SUM(salary) FROM Employees WHERE department = 'Marketing';",
        "#!/usr/bin/env bash\na=1\nb=2",
    ]
    _, summary = run([{"instruction": "a", "output": answer} for answer in answers], "strip-whitespace")
    assert summary.counts["no code"] == 3


def test_rho_is_the_ratio_of_tokens(run, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    _, summary = run([{"instruction": "two words", "output": OLD}], "remove-comments", tokenizer=tmp_path)
    assert summary.rho == (2 + 4) / (2 + 6)
    assert "density compressed" in str(summary)


@pytest.mark.parametrize("kind", ["swap-comments-local", "swap-comments-global"])
def test_workers_and_stops_change_nothing(run, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(batches, "BATCH_BYTES", 200)
    monkeypatch.setattr(batches, "SWAP_BYTES", 200)
    given = [{"text": f"# a{n}\nb = 1  # c{n}\nd = 2  # e{n}", "language": "python"} for n in range(41)]
    whole = run(given, kind, workers=2)
    calls = []

    def stopping(job, records):
        calls.append(records[0].place)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return batches.by_rule(job, records)

    monkeypatch.setattr(files, "by_rule", stopping)
    arguments = kind, tmp_path / "in.jsonl", tmp_path / "again.jsonl"
    with pytest.raises(KeyboardInterrupt):
        perturb(*arguments, workers=1)
    assert not arguments[2].exists()
    summary = perturb(*arguments, workers=1)
    assert ([record.fields for record in read_records(arguments[2])], summary) == whole
    assert len(calls) == len(set(calls)) + 1
    assert not list(tmp_path.glob(".*"))


def test_a_damaged_batch_is_made_again(run, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 200)
    whole = run([{"text": f"total{n} = {n}\nprint(total{n})", "language": "python"} for n in range(41)])

    def damage_and_stop(path, *rest, write=files.write_json):
        write(path, *rest)
        path.write_text(path.read_text().replace("print", "qrint", 1))
        raise KeyboardInterrupt

    arguments = "rename-variables", tmp_path / "in.jsonl", tmp_path / "again.jsonl"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write_json", damage_and_stop)
        perturb(*arguments, workers=1)
    assert "qrint" in next(tmp_path.rglob("0.json")).read_text()
    summary = perturb(*arguments, workers=1)
    assert ([record.fields for record in read_records(arguments[2])], summary) == whole


def test_source_files(tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/a.py").write_bytes(OLD.replace("\n", "\r\n").encode())
    (tmp_path / "in/b.h").write_text("class B { int f(int a); };")
    (tmp_path / "in/c.png").write_bytes(b"\0")
    for source, out in (("in", "out"), ("in/b.h", "one.h"), ("in", "all.jsonl")):
        result = CliRunner().invoke(
            app, ["perturb", "Rename_Variables", str(tmp_path / source), "--out", str(tmp_path / out)]
        )
        assert result.exit_code == 0, result.exception
    assert (tmp_path / "out/deep/a.py").read_bytes() == NEW.replace("\n", "\r\n").encode()
    assert (
        (tmp_path / "out/b.h").read_text()
        == (tmp_path / "one.h").read_text()
        == "class B { int f(int var_0); };"
    )
    assert len(list(read_records(tmp_path / "all.jsonl"))) == 2
    for source, out, message in (
        ("in", "out", "exists already"),
        ("in", "in/new", "the input"),
        ("one.h", "one.h", "the input"),
    ):
        with pytest.raises(UserError, match=message):
            perturb("remove-comments", tmp_path / source, tmp_path / out)


@pytest.mark.parametrize(
    ("record", "kind", "message"),
    [
        ({"title": "a"}, "remove-comments", "in.jsonl:1: expected `text`.*'title'"),
        ({"text": 3}, "remove-comments", "in.jsonl:1: 'text' should be text"),
        ({"messages": ["a"]}, "remove-comments", "in.jsonl:1: a turn needs `role`"),
        ({"text": "a"}, "remove-coments", "remove-comments"),
        ({"text": "a"}, "flowchart", "--server and --model"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(run, tmp_path, record, kind, message):
    with pytest.raises(UserError, match=message):
        run([record], kind)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_a_folder_of_both_records_and_source_files_is_refused(tmp_path):
    write_records(tmp_path / "in/a.jsonl", [{"text": OLD}])
    (tmp_path / "in/load.py").write_text(OLD)
    with pytest.raises(UserError, match="both records"):
        perturb("remove-comments", tmp_path / "in", tmp_path / "out.jsonl")


def test_an_empty_input_is_refused(run, tmp_path):
    with pytest.raises(UserError, match="holds no records"):
        run([])
    assert not (tmp_path / "out.jsonl.gz").exists()


def test_a_source_file_that_looks_like_a_record_is_still_code(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.py").write_text(text := '{"text": "x = 1", "path": "../b.py"}\n')
    perturb("strip-whitespace", tmp_path / "in", tmp_path / "out")
    assert (tmp_path / "out/a.py").read_text() == text.replace(": ", ":").replace(", ", ",").strip()
