import csv
import html
import io
import json
import re
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from moemix.eval.report.cells import change_texts
from moemix.eval.report.figures import forest
from moemix.eval.report.formats import Table
from moemix.eval.report.page import Findings, gather_results, write_findings
from moemix.eval.results import Contrast, RunKey
from moemix.eval.scores import Scores

ARM = "=<b>$a_1$|&"
NAMES = st.text("ab_*|<>&$`[]()\\~!#", min_size=1, max_size=8)


def findings(seeds, **rest):
    """As from fine-tuning: scores, and no plan, ledger or routing."""
    random, ids = np.random.default_rng(0), list(map(str, range(40)))
    scores = {
        RunKey("", arm, seed): [
            Scores(
                "quiz",
                "task",
                ids,
                "maths",
                ["easy", "hard"] * 20,
                random.normal(bits, 1, 40),
                [10] * 40,
                [0] * 40,
            )
        ]
        for arm, bits in (("full", 20), (ARM, 10))
        for seed in range(seeds)
    }
    states = dict.fromkeys(scores, "finished") | {RunKey("", "lost", 0): "failed"}
    contrasts = [Contrast(arm, "full", ["quiz/bpb"]) for arm in (ARM, "lost")]
    return Findings("<i>title", "", states, scores, contrasts, **rest)


def test_a_report_from_scores_alone(tmp_path):
    page = write_findings(
        findings(3, sweep={"label": "$x", "points": {"full": 0, ARM: 1}}), tmp_path, pdf=True
    ).read_text()

    assert html.escape(ARM) in page
    assert not re.search(r"<b>|<i>|<script|(src|href)=\"(?!data:)", page)
    assert (
        page.index("failed: lost/seed-0") < page.index(">better<") < page.index("<img") < page.index("Scores")
    )
    assert "at chance" in page
    assert f"{ARM} vs full" in ElementTree.parse(tmp_path / "figures/forest.svg").getroot().itertext()
    assert (tmp_path / "figures/sweep.pdf").read_bytes().startswith(b"%PDF")
    [row] = csv.DictReader((tmp_path / "tables/primary.csv").read_text().splitlines())
    exact = json.loads((tmp_path / "results.json").read_text())["comparisons"][0]
    assert (row["arm"], float(row["delta"])) == (f"'{ARM}", exact["delta"])
    assert (
        r"=\textless{}b\textgreater{}\$a\_1\$\textbar{}\& & "
        in (tmp_path / "tables/dimensions-bpb.tex").read_text()
    )


def test_a_new_report_removes_the_outdated_files_of_the_last_and_no_others(tmp_path):
    write_findings(findings(1), tmp_path)
    assert "One seed cannot tell" in (tmp_path / "report.html").read_text()
    (tmp_path / "tables/mine.tex").touch()

    write_findings(Findings("", "", {RunKey("", "full", 0): "missing"}, {}, []), tmp_path)

    assert {path.stem for path in tmp_path.glob("*/*")} == {"runs", "mine"}


def test_a_full_disk_leaves_the_last_report_whole(tmp_path, disk_full_at):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    write_findings(findings(1), tmp_path)
    before = files()
    with (
        disk_full_at(2 * len(before[tmp_path / "results.json"])),
        pytest.raises(OSError, match=r"/report\.html"),
    ):
        write_findings(findings(2), tmp_path)

    assert files() == before


@given(NAMES)
def test_names_stay_text_in_markdown_and_csv(name):
    table = Table("caption", ["name", "n"], [[name, "1"]], range(1, 2), [{"name": name, "n": -1}])
    rendered = MarkdownIt("js-default").render(table.markdown())
    [cell] = re.findall(r'<td style="text-align:left">(.*)</td>', rendered)

    assert "<" not in cell
    assert html.unescape(cell) == name
    assert list(csv.reader(io.StringIO(table.csv())))[1] == [name, "-1"]


def test_an_end_near_zero_keeps_the_digits_that_decide_the_verdict():
    row = {"unit": "bpb", "delta": 0.1, "low": 0.00002, "high": 0.19998}

    assert change_texts(row) == ("+0.10000", "[+0.00002, +0.19998]")


@pytest.mark.parametrize("panels", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("reach", [0.3, 2.5, 30])
def test_the_forests_tick_labels_do_not_overlap(panels, reach):
    row = gather_results(findings(3))["comparisons"][0]
    row |= {"metric": "dimension[general_knowledge]/bpb", "baseline_score": 1, "low": -reach, "high": reach}
    drawing = forest([row | {"arm": f"arm{number}", "delta": 0} for number in range(panels)])
    drawing.draw_without_rendering()
    for axes in drawing.axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert all(left.x1 < right.x0 for left, right in pairwise(boxes))
