import subprocess
import sys

import pytest
from moemix.common.errors import UserError
from moemix.common.records import Record, write_records
from moemix.common.settings import load_settings
from moemix.eval.settings import DIMENSIONS, EvalSettings, Task, built_in
from moemix.eval.tasks.items import benchmark_texts, load_benchmarks, load_items
from moemix.eval.tasks.templates import render

SUMS = [{"question": f"{n} + 1?", "answer": f"<<{n}+1>>{n + 1}\n#### {n + 1}"} for n in range(20)]


def settings_of(folder, text):
    (folder / "eval.yaml").write_text(text)
    return load_settings(EvalSettings, folder / "eval.yaml")


def items_of(folder, records, limit=None, **task):
    write_records(folder / "items.jsonl", records)
    return load_items(Task(source=str(folder / "items.jsonl"), **task), limit=limit)


def test_every_dimension_has_valid_tasks():
    tasks = EvalSettings(tasks=[*DIMENSIONS, "mathbench"]).tasks
    assert {task.name for task in tasks} == set(built_in(DIMENSIONS))
    assert {task.dimension for task in tasks} == set(DIMENSIONS)
    assert all(task.metrics(False) for task in tasks)


def test_examples_from_the_test_split_are_never_the_item_itself(tmp_path):
    items = items_of(tmp_path, SUMS + SUMS, name="gsm8k")
    for item in items:
        assert len(set(item.shots)) == 5
        assert not any(item.prompt in shot for shot in item.shots)
    assert len({item.shots for item in items}) == 6


def test_a_limit_samples_the_whole_file_and_changes_no_item(tmp_path):
    every = {item.id: item.shots for item in items_of(tmp_path, SUMS, name="gsm8k")}
    few = {item.id: item.shots for item in items_of(tmp_path, SUMS, 6, name="gsm8k")}
    assert len(few) == 6 and few.items() < every.items()
    assert list(few) != list(every)[:6]


def test_a_folder_gives_each_task_its_subjects_and_their_own_examples(tmp_path):
    for split in ("test", "dev"):
        records = [
            {"question": f"{split} {subject} {n}", "subject": subject, "choices": ["a", "b"], "answer": 1}
            for subject in ("professional_law", "anatomy", "virology")
            for n in range(5)
        ]
        write_records(tmp_path / f"mmlu_{split}.jsonl", records)
    general, professional = load_benchmarks(
        settings_of(tmp_path, "{tasks: [mmlu, mmlu_professional], folder: .}")
    )
    assert {item.group for item in general.items} == {"anatomy", "virology"}
    assert {item.group for item in professional.items} == {"professional_law"}
    for item in general.items:
        assert item.shots == tuple(f"Question: dev {item.group} {n}\nAnswer: b\n\n" for n in range(5))


def test_mbpp_keeps_its_splits_apart_in_one_file(tmp_path):
    rest = {"code": "pass\r\n", "test_list": ["assert 1"], "test_setup_code": ""}
    items = items_of(
        tmp_path, [{"task_id": n, "text": f"t{n}", **rest} for n in (1, 2, 10, 11, 510, 511)], name="mbpp"
    )
    assert [item.id for item in items] == ["11", "510"]
    assert [shot.split()[1] for shot in items[0].shots] == ["t1", "t2", "t10"]


def test_arc_labels_may_count_from_one(tmp_path):
    record = {
        "id": "x",
        "question": "?",
        "choices": {"text": ["a", "b"], "label": ["1", "2"]},
        "answerKey": "1",
    }
    assert items_of(tmp_path, [record], name="arc_easy", shots=0)[0].right == 0


def test_mathbench_is_grouped_by_stage_without_its_open_questions(tmp_path):
    write_records(
        tmp_path / "high/single_choice_en.jsonl", [{"question": "?", "options": ["1", "2"], "answer": "B"}]
    )
    write_records(tmp_path / "primary/cloze_en.jsonl", [{"question": "?", "answer": "2"}])
    (item,) = load_items(Task(name="mathbench", source=str(tmp_path), shots=0))
    assert (item.group, item.gold) == ("high", "2")


def test_the_hub_is_asked_for_each_subset_and_split(monkeypatch):
    import datasets

    def load_dataset(name, subset, split, revision):
        assert name == "hf://datasets/EleutherAI/hendrycks_math"
        row = {"problem": f"{subset} {split}", "level": "Level 1", "solution": r"So $\boxed{\frac{1}{2}}$."}
        return datasets.Dataset.from_list([row])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    items = load_items(Task(name="math"))
    assert len(items) == 7 and items[0].gold == r"\frac{1}{2}"
    assert all("test" in item.prompt and "".join(item.shots).count(" train") == 4 for item in items)

    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: {}["offline"])
    with pytest.raises(UserError, match="offline"):  # where datasets would fall back on its cache
        load_items(Task(name="math", revision="v1"))

    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {}["offline"])
    with pytest.raises(UserError, match=r"cannot load openai/gsm8k main test(?s:.*)source: PATH"):
        load_items(Task(name="gsm8k"))


def test_a_folder_with_a_hub_datasets_name_is_not_read_in_its_place(tmp_path, monkeypatch):
    write_records(tmp_path / "lab/sums/test.jsonl", [{"question": "1 + 1?", "answer": "2"}])
    (tmp_path / "study").mkdir()
    task = "{name: own, source: lab/sums, split: test, prompt: '{{question}}', answer: '{{answer}}'}"
    settings = settings_of(tmp_path / "study", f"tasks: [{task}]")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for module in ("datasets.config", "huggingface_hub.constants"):
        monkeypatch.setattr(f"{module}.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="cannot load lab/sums test from the Hub"):
        load_benchmarks(settings)


def test_a_task_of_ones_own_reads_a_spreadsheet_beside_its_file(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/q.csv").write_text("Country;A;B;Key\nPeru;Quito;Lima;b\n")
    (tmp_path / "own/task.yaml").write_text(
        "name: capitals\nsource: q.csv\nprompt: 'Capital of {{country}}:'\n"
        "choices: ['{{a}}', '{{b}}']\nlabel: '{{key}}'"
    )
    (item,) = load_benchmarks(settings_of(tmp_path, "tasks: own/task.yaml"))[0].items
    assert (item.prompt, item.answers, item.right) == ("Capital of Peru:", [" Quito", " Lima"], 1)


def test_templates_fill_in_fields_and_run_nothing():
    record = Record({"a": "{{b}}", "b": None, "c": [0, {"d": " x "}]}, "here")
    assert render(r"{{a}} {{b or c.0}} \frac{{{c.1.d | strip}}}{2}", record) == r"{{b}} 0 \frac{x}{2}"
    with pytest.raises(UserError, match=r"has no field a\.__class__"):
        render("{{a.__class__}}", record)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("gsm8", "did you mean 'gsm8k'"),
        ("gsm8k, {name: gsm8k, shots: 1}", "gsm8k is there twice"),
        ("{name: mathematics, shots: 1}", "is a dimension"),
        ("{name: gsm8k, shot: 1}", "did you mean 'shots'"),
        ("{name: gsm8k, prompt: '{{a.upper()}}'}", "is not a field"),
        ("{name: gsm8k, prompt: '{{a | uper}}'}", "unknown filter"),
        ("{name: humaneval, pass_at: 5}", "cannot exceed samples"),
        ("{name: own, prompt: x, answer: y}", "give a source"),
        ("{name: own, source: a.csv, prompt: x, choices: [a, b]}", "label or its text"),
    ],
)
def test_bad_settings_are_named(tmp_path, task, cause):
    with pytest.raises(UserError, match=rf"eval.yaml:1: .*{cause}"):
        settings_of(tmp_path, f"tasks: [{task}]")


def test_a_dimension_stands_for_its_tasks_that_load_from_the_hub_and_takes_changes(tmp_path):
    tasks = settings_of(tmp_path, "tasks: [mathematics, {name: gsm8k, shots: 1}]").tasks
    assert len(tasks) == 6 and all(task.hub for task in tasks)
    assert [task.shots for task in tasks if task.name == "gsm8k"] == [1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"l": 2}, "index from 0"),
        ({"c": "a or b"}, "should be a list"),
        ({"c": ["a"]}, "two choices"),
        ({"q": None}, "empty"),
        ({"q": float("nan")}, "empty"),
        ({"id": "\ud800"}, "surrogate"),
    ],
)
def test_bad_records_are_named(tmp_path, change, cause):
    good = {"q": "?", "c": ["a", "b"], "l": 0, "id": 1}
    task = {"name": "own", "prompt": "{{q}}", "choices": "{{c}}", "label": "{{l}}", "group": "{{id}}"}
    with pytest.raises(UserError, match=rf"items.jsonl:2: .*{cause}"):
        items_of(tmp_path, [good, good | change], **task)


def test_a_fingerprint_follows_the_content_and_not_the_path(tmp_path):
    def fingerprint(name, records, **changes):
        write_records(tmp_path / name, records)
        task = {"name": "gsm8k", "source": str(tmp_path / name), **changes}
        return load_benchmarks(EvalSettings(tasks=[task], generate=True))[0].fingerprint

    first = fingerprint("a.jsonl", SUMS)
    assert fingerprint("b.jsonl.gz", SUMS) == first
    assert first not in (fingerprint("a.jsonl", SUMS[:-1]), fingerprint("a.jsonl", SUMS, max_tokens=9))


def test_texts_for_overlap_checks_are_all_the_questions_and_need_no_torch(tmp_path):
    write_records(tmp_path / "gsm8k.jsonl", SUMS)
    texts = benchmark_texts(EvalSettings(tasks=["gsm8k"], folder=tmp_path, limit=3))
    assert texts == {"gsm8k": [record["question"] for record in SUMS]}
    code = "import sys, moemix.eval.tasks.items; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_prompt_may_be_a_field_called_instruction(tmp_path):
    records = [{"instruction": "Add 1 and 2.", "output": "3"}]
    (item,) = items_of(tmp_path, records, name="t", prompt="{{instruction}}", answer="{{output}}")
    assert item.prompt == "Add 1 and 2."
