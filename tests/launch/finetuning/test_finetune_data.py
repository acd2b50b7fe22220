import pytest
import torch
from moemix.common.errors import UserError
from moemix.common.files import write_json
from moemix.common.records import read_records, write_records
from moemix.launch.finetuning import runner
from moemix.launch.finetuning.plan import plan_finetune
from tokenizers import Tokenizer
from transformers import LlamaConfig


def request(prompt):
    return prompt.rpartition("User:\n")[2].removesuffix("\n\nAssistant:\n")


def texts(plan, arm, part=0):
    samples = plan.stages["", arm][0].portions[part].samples
    decode = Tokenizer.from_file(str(plan.bases[""].vocabulary.file)).decode
    return [decode([max(token, ~token) for token in samples[n].tolist()]) for n in range(len(samples))]


def test_parts_are_filtered_mixed_and_perturbed(load, llm_server):
    llm_server.respond = lambda _: "1. Add one to the number.\n2. Keep the sum."
    arms = """arms={python: {data: {set: code, where: {Language: Python, rank: '<10'}}},
        mixed: {data: [{set: code, share: 3}, {set: prose, share: 1}]},
        few: {data: [code, prose], samples: 24},
        steps: {data: {set: code, perturb: steps}}}"""
    with pytest.raises(UserError, match=r"give llm\.server"):
        plan_finetune(load(arms))
    plan = plan_finetune(load(arms, f"llm={{server: '{llm_server.url}', model: m}}", "held_out=0"))
    assert [text.split()[4] for text in texts(plan, "python")] == ["0.", "2.", "4.", "6.", "8."]
    taken = {arm: [taken for _, taken in plan.stages["", arm][0].portions] for arm in ("mixed", "few")}
    assert taken == {"mixed": [60, 20], "few": [14, 10]}
    assert ["Keep the sum" in text and "total" not in text for text in texts(plan, "steps")] == [True] * 60


def held_prompts(plan, name):
    return [record.fields["prompt"] for record in read_records(plan.held_out[name])]


def test_no_set_trains_on_a_held_out_request_or_group(load, tmp_path, code_record):
    records = [code_record(number) | {"meta": {"function": number // 5}} for number in range(160)]
    write_records(tmp_path / "grouped.jsonl", records)
    write_records(tmp_path / "raw.jsonl", [{"text": r["instruction"], "meta": r["meta"]} for r in records])
    sets = [
        f"sets.{name}={{source: {name}.jsonl, group_field: meta.function}}" for name in ("grouped", "raw")
    ]
    plan = plan_finetune(load(*sets, "arms.grouped=grouped", "arms.raw=raw"))
    code, grouped = (list(map(request, held_prompts(plan, name))) for name in ("code", "grouped"))
    assert not any(one in text for one in code + grouped for text in texts(plan, "code"))
    groups = [record["meta"] for record in records if record["instruction"] in grouped]
    mates = [record["instruction"] for record in records if record["meta"] in groups]
    assert (len(code), len(grouped), len(mates)) == (4, 3, 15)  # a fourth group would exceed a tenth
    assert not any(one in text for one in mates for text in texts(plan, "grouped") + texts(plan, "raw"))


def test_a_request_is_held_out_once_and_under_every_system_prompt(load, tmp_path, code_record):
    records = [code_record(number) | {"system": text} for number in range(50) for text in ("Be kind.", "Hm.")]
    write_records(tmp_path / "system.jsonl", records)
    plan = plan_finetune(load("sets.code=system.jsonl"))
    held = held_prompts(plan, "code")
    assert [prompt.startswith("System:\nBe kind.\n\nUser:") for prompt in set(held)] == [True] * 4
    assert len(trained := texts(plan, "code")) == 92
    assert not any(request(prompt) in text for prompt in held for text in trained)


def test_every_record_format_gives_the_same_sample(load, tmp_path):
    turns = [{"from": "human", "value": "Hi\n\nthere"}, {"from": "gpt", "value": "Hello"}]
    records = [
        {"instruction": "Hi", "input": "there", "output": "Hello"},
        {"instruction": "Hi", "context": "there", "response": "Hello"},
        {"conversations": turns},
        {"messages": [{"role": "user", "content": "Hi\n\nthere"}, {"role": "assistant", "content": "Hello"}]},
        {"instruction": "Hi", "output": " "},
        {"instruction": "Hi", "output": None},
        {"conversations": turns[:1]},
        {"content": "x = 1"},
    ]
    write_records(tmp_path / "all.jsonl", records)
    plan = plan_finetune(load("sets.code=all.jsonl"))
    assert texts(plan, "code") == ["User:\nHi\n\nthere\n\nAssistant:\nHello"] * 4 + ["x = 1"]
    assert plan.stages["", "code"][0].prepared[0].empty == 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("arms.code=cod", "unknown set in arms.code: 'cod'; did you mean 'code'"),
        ("arms.code={data: {set: code, perturb: rename-vars}}", "did you mean 'rename-variables'"),
        ("arms.code={data: {set: code, where: {language: c}}}", "no sample .* it has language: python"),
        ("arms.code={data: {set: code, where: {language: [python, js]}}}", "for language: js; it has"),
        ("arms.code={data: [{set: code, share: 999}, {set: prose, share: 1}]}", "prose gets none"),
        ("arms.code={data: {set: prose, perturb: remove-comments}}", "changes no sample"),
        ("arms.code={data: code, samples: 57}", "at most 56 can be drawn"),
        ("arms.code={data: [{set: code, share: 1}, prose]}", "a share to every part"),
        ("train.tokens=1M", "give epochs or max_steps"),
        ("train.seq_len=4", "every prompt fills all 4 tokens; raise"),
        ("sets.code=f.yaml.jsonl", r"f\.yaml\.jsonl:2: expected `messages`"),
        ("sets.code=none.jsonl", "no such file"),
        ("primary=['bpb[x]/code']", "has no group 'x'"),
        ("sets.code=.", "out lies in sets.code"),
        ("model.arm=full", "should be a study's"),
        ("model=./pickled", "cannot be loaded as a Hugging Face model"),
    ],
)
def test_faults_are_named_before_training(load, tmp_path, shared, code_record, override, message):
    write_records(tmp_path / "f.yaml.jsonl", [code_record(0), {"title": "a"}])
    LlamaConfig.from_pretrained(shared / "base").save_pretrained(tmp_path / "pickled")
    torch.save({}, tmp_path / "pickled/pytorch_model.bin")
    with pytest.raises(UserError, match=message):
        runner.finetune(load(override))
    assert not (tmp_path / "tuned/_stages").exists()


@pytest.mark.parametrize(
    "pattern", ["held-out-*.json", "held-out-*.jsonl", "samples-*.json", "samples-*/*.*"]
)
def test_damaged_data_is_made_again(load, tmp_path, pattern):
    plan_finetune(load())
    write_json(empty := tmp_path / "empty.json", {}, 1)
    for path in list(tmp_path.glob(f"tuned/_data/{pattern}")):
        whole = path.read_bytes()
        for damaged in (empty.read_bytes(), whole[::-1]):
            path.write_bytes(damaged)
            plan_finetune(load())
            assert path.read_bytes() == whole
    assert whole
