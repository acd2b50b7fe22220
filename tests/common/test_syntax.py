import signal

import pytest
from moemix.common import syntax

PROGRAMS = {
    "python": 'def f(x):\n    # one\n    return "# no"  # two\n',
    "javascript": 'function f(x) { // one\n return "// no"; /* two */ }',
    "typescript": "const f = (x: number) => <b>// no</b>; // one\n/* two */",
    "java": 'class A { // one\n String f() { return "// no"; } /* two */ }',
    "c": 'char *f(void) { // one\n return "// no"; /* two */ }',
    "cpp": 'auto f() { // one\n return R"(// no)"; /* two */ }',
    "csharp": 'class A { // one\n string F() => @"// no"; /* two */ }',
    "go": "package a // one\nfunc f() string { return `// no` } /* two */\n",
    "rust": '/// one\nfn f() -> &\'static str { "// no" /* two */ }',
    "php": '<?php # one\nfunction f($x) { return "// no"; /* two */ }',
}


@pytest.mark.parametrize("language", syntax.LANGUAGES)
def test_comments_are_found_and_strings_are_not(language):
    source = PROGRAMS[language].encode()
    for tree in (syntax.parse(source, language), syntax.parse_exactly(source, language)):
        assert not list(syntax.errors(tree))
        assert [node.text.strip(b"#/* \n") for node in syntax.comments(tree)] == [b"one", b"two"]


@pytest.mark.parametrize("language", syntax.LANGUAGES)
def test_prose_is_no_program(language):
    prose = b"It was late, and the road ran on through the fields.\n" * 50
    assert syntax.parse_exactly(prose, language) is None
    assert list(syntax.errors(syntax.parse(prose, language)))


def test_a_csharp_documentation_comment_is_a_comment():
    tree = syntax.parse(b"/// <summary>One</summary>\nclass A {} // two", "csharp")
    assert [node.text.strip() for node in syntax.comments(tree)] == [b"/// <summary>One</summary>", b"// two"]


def test_docstrings():
    tree = syntax.parse(b'"""a"""\ndef f():\n  "b"\n  x = "no"\n  f"{g()}"\n  "no", 1\n', "python")
    assert [node.text for node in syntax.docstrings(tree)] == [b'"""a"""', b'"b"']


def test_names():
    names = ["C++", "c#", " Py", "TypeScript", "ruby", "en"]
    assert list(map(syntax.language_named, names)) == ["cpp", "csharp", "python", "typescript", None, None]
    assert [syntax.language_of_path(path) for path in ("a/b.RS", "go", "a.md")] == ["rust", None, None]


@pytest.mark.parametrize("source", [b"(" * 10**6, b"a<" * 10**5], ids=["brackets", "generics"])
def test_nesting_that_would_take_minutes_is_refused(source):
    assert syntax.parse(source, "csharp") is None


def test_indentation_that_would_crash_the_parser_is_refused():
    source = b"".join(b" " * depth + b"if f'{x}':\n" for depth in range(600)) + b" " * 600 + b"'a'\n"
    assert syntax.parse(source, "python") is None
    assert syntax.parse_exactly(source, "python") is None


def test_ctrl_c_within_the_parser_stays_ctrl_c():
    syntax.parse_exactly(b"", "python")
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 2e-4 + attempt * 1e-6)
                for number in range(10**5):
                    syntax.parse_exactly(b"x = %d\n" % number, "python")
    finally:
        signal.signal(signal.SIGALRM, before)
