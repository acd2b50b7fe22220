import pytest
from moemix.common.errors import UserError
from moemix.scaffold_classifier import measures
from moemix.scaffold_classifier.audit import Document, write_audit

QUESTION = "A farmer has twelve hens and each hen lays three eggs on every day of the week"


def test_measures():
    assert measures.symbol_density("So, x+y = 2.") == 2 / 9
    assert measures.steps(r"a = b <= c \leq d \left( e \right) ⇒ f") == 4
    assert measures.indented("a\n  b\n\n\tc\nd") == 0.5


@pytest.mark.parametrize(
    ("text", "program", "block"),
    [
        ("def area(r):\n    return 3.14 * r * r + offset(r)\n", True, False),
        ("```c\nint twice(int n) {\n  return 2 * n + 0;\n}\n```", True, True),
        ("Draw it.\n[asy]\ndraw(a--b);\ndot(a);\ndot(b);\n[/asy]\nSo $x = 2$.", False, True),
        ("Let $x = 2$. Then\nx = 2y;\nand so $y = 1$.", False, False),
        ("\\item first of all;\n\\item the second;\n\\item a third;\n", False, False),
        ("Here is how to do it:\n<?php\n$a = f(1, 2, 3) + g(4, 5, 6);\n", False, False),
        ("42", False, False),
        ("x = f(2)", False, False),
    ],
)
def test_source_code_is_told_from_maths(text, program, block):
    assert (measures.is_program(text), measures.holds_code(text)) == (program, block)


def test_the_page_counts_what_was_planted_and_shows_text_as_text(classifier, texts, tmp_path):
    prose = texts.prose(30, seed=4)
    prose[0] += f" {QUESTION}"
    documents = [
        *(
            Document(f"{text}// <script>alert(1)</script>", "<b>repo</b>", "a:1")
            for text in texts.code(10, 4)
        ),
        *(Document(text, "novel", "b:1") for text in prose),
    ]
    out = tmp_path / "audit.html"
    figures = write_audit(classifier, documents, out, top=0.25, benchmarks={"eggs": [QUESTION]})
    assert figures["counts"] == {
        "Is source code": (10, 0), "Holds a block of code": (0, 0), "Repeats an item of eggs": (0, 1),
    }  # fmt: skip
    assert figures["sources"] == [("<b>repo</b>", 10, 10), ("novel", 30, 0)]
    assert figures["measures"]["Derivation steps"]["medians"] == [10, 0]
    assert figures["measures"]["Indented lines, %"]["auc"] == 1
    page = out.read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>repo" not in page
    assert "was not checked" not in page


def test_a_large_input_is_sampled_throughout_and_the_page_says_so(classifiers, texts, tmp_path):
    documents = [Document(text, "s", "p") for text in texts.prose(900) + texts.code(300)]
    figures = write_audit(classifiers["structure"], documents, tmp_path / "a.html", tau=0.5, samples=120)
    assert (figures["documents"], figures["audited"]) == (1200, 120)
    assert 18 < figures["picked"] < 42
    page = (tmp_path / "a.html").read_text()
    assert "random sample of 1,200" in page and "was not checked" in page
    with pytest.raises(UserError, match=r"\.html"):
        write_audit(classifiers["structure"], documents, tmp_path / "math.jsonl")
