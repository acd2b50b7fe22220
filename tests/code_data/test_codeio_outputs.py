from collections import Counter

import pytest
from moemix.code_data.codeio.build import BuildSettings, build
from moemix.code_data.codeio.unify import read_sources
from moemix.code_data.codeio.verify import verify
from moemix.common.errors import UserError
from moemix.common.llm import LLMSettings
from moemix.common.records import read_records, write_records


@pytest.fixture
def source(tmp_path):
    ios = [{"input": {"x": n}, "output": n + 1} for n in range(2)]
    write_records(tmp_path / "in/a.jsonl", [{"refcode": "def main_solution(x): return x + 1", "ios": ios}])
    return tmp_path / "in"


def test_verify_never_reads_its_own_output(source):
    assert verify(source, str(source / "out.jsonl"), workers=1) == {"reproduced": 2}
    with pytest.raises(UserError, match=r"out\.jsonl: is both an input and an output"):
        verify(source, source / "out.jsonl")


def test_an_empty_build_keeps_the_earlier_sets_and_shows_its_counts(source, tmp_path, llm_server):
    out = tmp_path / "out"
    build(source, str(out), BuildSettings(held_out=0), workers=1)
    before = {path: path.read_bytes() for path in out.glob("*.json*")}
    settings = BuildSettings(LLMSettings(server=llm_server.url, model="m"), held_out=0)
    llm_server.respond = lambda _: {"text": "half", "finish_reason": "length"}
    with pytest.raises(UserError, match=r"(?s)no usable response.*4 reply: cut off"):
        build(source, out, settings, workers=1)
    write_records(tmp_path / "raw.jsonl", [{"content": "x = 1"}])
    with pytest.raises(UserError, match=r"(?s)no usable function.*1 reply: cut off"):
        build(tmp_path / "raw.jsonl", out, settings, workers=1)
    assert {path: path.read_bytes() for path in out.glob("*.json*")} == before


def test_each_form_of_prompt_has_its_held_out_questions(tmp_path):
    ios = [{"input": {"x": n}, "output": n} for n in range(2)]
    write_records(tmp_path / "in.jsonl", [{"refcode": "def main_solution(x): return x", "ios": ios}])
    prompts = {}
    for share, names in ((0, ("prompts", "direct")), (1, ("held_out", "held_out_direct"))):
        build(tmp_path / "in.jsonl", tmp_path / "out", BuildSettings(held_out=share), workers=1)
        for name in names:
            prompts[name] = [row.fields["prompt"] for row in read_records(tmp_path / f"out/{name}.jsonl")]
    assert prompts["held_out"] == prompts["prompts"] != prompts["direct"] == prompts["held_out_direct"]


def test_source_files_in_another_language_are_not_sent(tmp_path):
    (tmp_path / "a.js").write_text("let a = 1;")
    assert not list(read_sources([tmp_path / "a.js"], drops := Counter()))
    assert drops == {"not Python": 1}
