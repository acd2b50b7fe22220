import base64
import itertools
import json
import pickle
import signal
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from moemix.common.errors import UserError
from moemix.common.records import read_records, write_records
from moemix.eval import math_answers
from moemix.eval.grading import chance, grade, pass_at_k
from moemix.eval.math_answers import same_answer
from moemix.eval.responses import grade_file
from moemix.eval.settings import Task
from moemix.eval.tasks.items import load_items


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("29", "$29.00"),
        ("29", "It costs $5 and $24, so $29.00 in all."),
        ("29", "#### $29.00"),
        ("1000", "1,000"),
        ("1,000", "1000"),
        ("1000", r"\boxed{1{,}000}"),
        ("1000", "#### 1,000"),
        ("18", "#### 18 dollars"),
        ("18", "#### Step 1\nWe get 18."),
        ("18", "#### 18\nChecked in 2 ways."),
        ("50", "答案是50元。"),
        ("-3", "so x = −3"),
        (r"\frac{1}{2}", "The answer is 0.5"),
        ("4.5e33", r"\boxed{4.5 \times 10^{33}}"),
        (r"1.6\times10^{-19}", "It is 1.6e-19 in all."),
        ("2, 3", r"$\boxed{3}$ and $\boxed{2}$"),
        ("3", r"Not \boxed{2}. Again: \boxed{3}"),
        ("$x^2+2x+1$", r"\boxed{(x+1)^2}"),
        (r"\{1, 2\}", r"\boxed{\{2,1\}}"),
        ("7", r"$\boxed 7$"),
        ("0", r"\boxed{\sqrt{4} - 2}"),
        ("12", "**Final answer:** 12"),
        ("18", "Final answer: Janet makes $18 every day."),
        ("18", "#### Final Answer: 18"),
        ("18", "#### The answer is 18"),
        ("18", "#### 18\r\nChecked in 2 ways.\r\n"),
        ("18", "#### 18<|endoftext|>"),
        ("18", "#### 18\n\nQuestion: 3 and 4?\nAnswer: 7\n#### 7"),
        ("18", "Restated.\nQuestion: 9 and 9?\nAnswer: 9 + 9\n#### 18"),
        ("18", r"<think>Is it \boxed{20}?</think><answer>18</answer>"),
        ("5", "#### 5 miles/hour"),
        ("5", r"\boxed{5 m}"),
        ("70000", r"\boxed{70\,000}"),
        ("1\xa0000", "1000"),
        ("-10", "The loss is -$10."),
        ("50", "答案是５０"),
        (r"2\sqrt{2}", r"The answer is \sqrt{8}"),
        (r"2\sqrt{2}", r" \sqrt{8}"),
        ("3t^2+2t", r"\boxed{2 t + 3 t^{2}}"),
        ("6+9i", r"\boxed{9i+6}"),
        ("y=2x+2", r"\boxed{y = 2(x+1)}"),
    ],
)
def test_right_answers(gold, response):
    assert same_answer(gold, response)


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("29", "$29.50"),
        ("29", "290"),
        ("1000", "1.000"),
        ("18", ""),
        ("18", "18 + 2 = 20\n#### 20"),
        ("3", r"\boxed{2} or \boxed{3}"),
        ("3", r"3 apples make \boxed{4}"),
        ("3", "-3"),
        ("2", r"\boxed{2x}"),
        ("1.6e-19", r"\boxed{9.1 \times 10^{-31}}"),
        ("0.0000001", "0.0000002"),
        ("0", r"\boxed{}"),
        ("2", r"The answer is 2\sqrt{3}"),
        ("3t^2+2t", r"\boxed{3t^2+2}"),
        ("a^2+2ab", r"\boxed{a^2+2}"),
        ("7", "#### 18\n\nQuestion: 3 and 4?\nAnswer: 7\n#### 7"),
        (r"\frac{1}{3} E_{1}+\frac{2}{3} E_{2}", r"\boxed{\frac{2}{3}}"),
        (r"I_p=\cos 30 t+8 \sin 30 t", r"\boxed{I_p=\cos 30 t+8 \sin 31 t}"),
        ("2", r"\boxed{" + "(" * 3000),
    ],
)
def test_wrong_answers(gold, response):
    assert not same_answer(gold, response)


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{9^{9^{9^9}}}",
        "$9^{9^{9^9}}$",
        r"\boxed{(10^{9})!}",
        pytest.param(rf"\boxed{{{'9' * 10**6}}}", id="digits"),
    ],
)
def test_an_answer_that_would_take_for_ever_is_wrong(response, monkeypatch):
    monkeypatch.setattr(math_answers, "SECONDS", 0.3)
    assert not same_answer("5", response)
    assert signal.getitimer(signal.ITIMER_PROF) == (0, 0)


@given(
    st.integers(-(10**9), 10**9),
    st.sampled_from(["{}", "{:,}", "{}.00"]),
    st.sampled_from(["#### {}", r"\boxed{{{}}}", "So {}."]),
)
def test_a_number_equals_itself_alone_however_it_is_written(number, spelling, frame):
    response = frame.format(spelling.format(number))
    assert same_answer(str(number), response)
    assert not same_answer(str(number + 1), response)


@pytest.mark.parametrize("alone", [0, 60])
def test_grading_a_file_keeps_its_order_and_fields(tmp_path, monkeypatch, alone):
    monkeypatch.setattr("moemix.eval.math_answers.ALONE", alone)
    monkeypatch.setattr("moemix.eval.math_answers.CHUNK", 2)
    records = [
        {"Answer": 4, "response": "4", "n": 0},
        {"answer": "4", "response": None},
        {"answer": 0, "response": 0},
    ]
    write_records(tmp_path / "in.jsonl", records)
    assert grade_file("gsm8k", tmp_path / "in.jsonl", tmp_path / "out.jsonl") == (2, 3)
    graded = [record.fields for record in read_records(tmp_path / "out.jsonl")]
    assert graded == [record | {"correct": n != 1} for n, record in enumerate(records)]


@pytest.mark.parametrize("text", ["", "answer,response\n4,\n5,\n"])
def test_a_file_without_responses_is_not_scored_as_zero(tmp_path, text):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(UserError, match="holds no response"):
        grade_file("math", tmp_path / "in.csv", tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_a_gold_answer_may_be_a_whole_solution(tmp_path):
    golds = ["2 * 9 = 18\n#### 18", r"Twice 9 is $\boxed{18}$."]
    write_records(tmp_path / "in.jsonl", [{"answer": gold, "response": n} for gold in golds for n in (18, 9)])
    grade_file("gsm8k", tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    assert [record.fields["correct"] for record in read_records(tmp_path / "out.jsonl")] == [True, False] * 2


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"answer": "4"}, "no field response"),
        ({"answer": "", "response": "4"}, "empty"),
        ({"answer": "so ####", "response": "4"}, "empty"),
        ({"answer": float("nan"), "response": "4"}, "empty"),
        ({"answer": "4", "response": ["4"]}, "one text"),
    ],
)
def test_a_bad_response_record_is_named_and_nothing_is_written(tmp_path, record, cause):
    write_records(tmp_path / "in.jsonl", [{"answer": "4", "response": "4"}, record])
    with pytest.raises(UserError, match=rf"in.jsonl:2: .*{cause}"):
        grade_file("math", tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_mean_over_every_draw(passed, data):
    k = data.draw(st.integers(1, len(passed)))
    draws = [any(draw) for draw in itertools.combinations(passed, k)]
    assert pass_at_k(len(passed), sum(passed), k) == pytest.approx(sum(draws) / len(draws))


def loaded(folder, name, records, **changes):
    write_records(folder / "items.jsonl", records)
    task = Task(name=name, source=str(folder / "items.jsonl"), shots=0, **changes)
    return task, load_items(task)


def test_chance_is_the_score_of_shuffled_answers(tmp_path):
    task, items = loaded(
        tmp_path, "bbh", [{"input": n, "target": answer} for n, answer in enumerate("AAABBC")]
    )
    others = [[other.gold for other in items if other is not item] for item in items]
    assert chance(task, items) == pytest.approx(sum(map(sum, grade(task, items, others))) / 30)


def test_one_response_to_everything_scores_its_chance(tmp_path):
    records = [{"id": n, "code": "def f(x): return x > 0", "input": n - 2, "output": n > 2} for n in range(8)]
    task, items = loaded(tmp_path, "cruxeval_input", records)
    assert chance(task, items) == pytest.approx(0)
    assert chance(task, items, [["f(99)"]] * 8) == pytest.approx(5 / 8)


DOUBLE = {"code": "def f(x):\n    return [abs(x)] * 2", "input": "3", "output": "[3, 3]", "id": "0"}
ADD = "class Solution:\n    def add(self, numbers: List[int], more: int):\n        return "
HIDDEN = json.dumps([{"input": "[5]\n5", "output": "10"}])
PROGRAMS = {
    "humaneval": (
        {
            "task_id": "0",
            "prompt": 'def inc(x):\n    """Add one."""\n',
            "entry_point": "inc",
            "canonical_solution": "    return x + 1\n",
            "test": "def check(f):\n    assert f(1) == 2",
        },
        ["\n    return x + 1"],
        [
            "\n    return x",
            "\n    raise SystemExit(0)",
            "\n    import os; os._exit(0)",
            "\n    while True: pass",
        ],
    ),
    "mbpp": (
        {
            "task_id": 11,
            "text": "Add one.",
            "code": "inc = 1",
            "test_setup_code": "one = inc(0)",
            "test_list": ["assert inc(1) == 2", "assert inc(one + 1) == 3"],
        },
        ["def inc(x): return x + 1\n"],
        ["def inc(x): return 2", ""],
    ),
    "cruxeval_input": (DOUBLE, [" f(3)", " f(x=-3)"], [" f(2)", " [3, 3]", " f(1) or True", " list([3, 3])"]),
    "cruxeval_output": (DOUBLE, [" [3,3]"], [" [3]", " f(3)", " 0 or True", ""]),
    "livecodebench": (
        {
            "question_id": "0",
            "question_content": "Add.",
            "difficulty": "easy",
            "starter_code": "class Solution:",
            "metadata": '{"func_name": "add"}',
            "public_test_cases": json.dumps([{"input": "[1]\n0", "output": "1"}]),
            "private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(HIDDEN))).decode(),
        },
        [ADD + "sum(numbers) + more", ADD + "sum(numbers) + more + bisect.bisect_left([], 0)"],
        [ADD + "sum(numbers)", ADD + "10 if more else True"],
    ),
    "codeforces": (
        {
            "id": "1/A",
            "rating": 800,
            "description": "Divide.",
            "input_format": "n",
            "output_format": "n, n / 3",
            "input_mode": "stdio",
            "interaction_format": None,
            "generated_checker": None,
            "examples": None,
            "official_tests": [{"input": "10000000\r\n", "output": "10000000\r\n3333333.333333\r\n"}],
        },
        ["n = int(input())\nprint(n, n / 3)"],
        [
            "print(10000001, 1e7 / 3)",
            "print(10000000)",
            "print(10000000, 'nan')",
            "print(10**7, 1e7 / 3); exit(1)",
        ],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_pass_only_if_right(tmp_path, name):
    record, right, wrong = PROGRAMS[name]
    task, items = loaded(tmp_path, name, [record], seconds=1)
    assert grade(task, items, [right + wrong]) == [[True] * len(right) + [False] * len(wrong)]


def test_damaged_hidden_cases_are_named(tmp_path):
    record = PROGRAMS["livecodebench"][0]
    cut = record | {"private_test_cases": record["private_test_cases"][:40]}
    with pytest.raises(UserError, match=":1: its test cases are cut off"):
        grade(*loaded(tmp_path, "livecodebench", [cut]), [[""]])


def test_a_field_called_function_does_not_change_how_cases_are_run(tmp_path):
    record, right, _ = PROGRAMS["codeforces"]
    assert grade(*loaded(tmp_path, "codeforces", [record | {"function": "divide"}]), [right]) == [[True]]


def test_generated_code_runs_in_the_sandbox(tmp_path):
    task, items = loaded(tmp_path, "humaneval", [PROGRAMS["humaneval"][0]])
    assert grade(task, items, [[f"\n    open({str(tmp_path / 'made')!r}, 'w')\n    return x + 1"]]) == [
        [False]
    ]
    assert not (tmp_path / "made").exists()


def test_grades_are_never_read_as_responses(tmp_path):
    write_records(tmp_path / "in.jsonl", [{"answer": "4", "response": "4"}])
    assert grade_file("math", tmp_path, str(tmp_path / "out.jsonl")) == (1, 1)
    with pytest.raises(UserError, match=r"out\.jsonl: is both an input and an output"):
        grade_file("math", tmp_path, tmp_path / "out.jsonl")
