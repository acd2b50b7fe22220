"""In each case, ¤ marks the mentions that must be renamed, and ‹...› the text that must be added."""

import argparse
import ast
import inspect
import re
import shutil
import subprocess
import symtable

import pytest
from moemix.code_data.perturb.code import parse_code
from moemix.code_data.perturb.rename import GRAMMARS
from moemix.code_data.perturb.rules import perturb_code, perturb_samples

CASES = {
    "python": [
        "import os.path as p\nfrom a import b\n¤x = p.x + b\ndef f(¤b, ¤y=b): return {'x': ¤x, ¤y: "
        "f'{¤b:{¤y}} x'}",
        "¤n = 0\ndef f():\n global ¤n\n ¤n += 1\n ¤k = 1\n def g():\n  nonlocal ¤k\n  ¤k = len(¤k)",
        "def f(¤len): return ¤len\ndef g(¤x): return len(¤x)\nsum = sum([])",
        "¤y = 1\nclass A:\n y = 2\n def f(self, ¤z): self.z = ¤z + ¤y",
        "x = 1\nclass A:\n x = x",
        "def f(¤a, ¤b=1, *¤c, **¤d): pass\nf(¤b=2, ¤a=1, c=3)\nprint(end='')\ndef g(¤end): pass",
        "class A:\n def f(self, a, ¤b): pass\nA().f(a=1)",
        "def f(a): ¤b = a\nf(**options)\ndef g(¤c, d): pass\nh(g, **{'d': 1})",
        "from functools import partial\ndef f(¤a, b): pass\npartial(f, b=1)",
        "@app.route('/<a>')\ndef f(a): ¤b = a\n@cache\ndef g(¤c): pass",
        "def f(a, ¤b): return f'{a=}'\ndef g(c): return locals()\ndef h(d): return eval('d')",
        "import x\n[¤x for ¤x in x if (¤y := ¤x)]\nprint(¤y, x)",
        "with a as (¤b, ¤c), d as e.f: pass\ntry: pass\nexcept E as ¤g: print(¤g)\n¤b[i], *¤h = j",
        "match v:\n case P(x=¤x, y=[¤y, *¤z]) as ¤w if ¤w: pass\n case {'k': A.x, **¤r}: pass",
        "__all__ = ['a']\na = ¤b = 1\nf = lambda ¤x: ¤x\nP = namedtuple('P', 'x')",
        "def f(¤x, ¤label): plt.plot(¤x, label=¤label); '{x}'.format(x=¤x); g(**{'x': 1})",
        "class A:\n def __init__(self, ¤a, ¤b): pass\n def m(self, ¤a): pass\nA(¤a=1)",
        "class A:\n def __init__(self, a, b, ¤c): pass\nclass B(A):\n super().__init__(b=1)\nB(a=1)",
        "class A:\n def __init__(self, a): pass\n def m(self): type(self)(a=1)",
        "class A:\n def __call__(self, b): x(b=1)",
        "def f(a, ¤b): pass\n¤g = [f, lambda c: c]\n¤g[0](a=1, c=2)",
        "class A:\n def m(self, a): getattr(self, n)(a=1)",
        "def f(¤a): pass\nclass A:\n def f(self, ¤b): f(¤a=1)",
        "from m import f\nclass A:\n def f(self, a): f(a=1)",
        "a = sorted(a)\nb += 1\nprint(c)\nc, ¤d = 1, 2\n¤d += 1\n¤e: int = ¤d",
        "¤sum = 0\n¤sum += 1\nif a: input = b\ninput()\ndef f(): max()\nmax = f()",
        "from m import *\na = a + 1\ndef f(¤é): return 'é', ¤é",
    ],
    "javascript": [
        "import a, {b as c} from 'm'; const ¤b = {‹b: ›¤b, a, c: ¤b.b, [¤b]: `b${¤b}`}",
        "const {‹a: ›¤a, ‹b: ›¤b = z, c: [¤d], ...¤e} = o; ({‹a: ›¤a} = o)",
        "function f() { ¤a = 1; { var ¤a; let ¤b; } return b } for (const ¤k in o) ¤k; for (k of o) k",
        "const f = (¤x) => ¤x, fs = require('fs'), ¤y = function g() {}.call(); class A { y = ¤y; "
        "m(¤fs) {} }",
        "export const a = 1, g = (¤p) => ¤p; let b, ¤c; export {b}; export default ¤c",
        "let a; window.a; try {} catch (¤e) { e: for (;;) break e } function f() { let ¤a }",
        "function f(a) { eval('a') }",
        "const Tag = t, ¤div = 1; <Tag div={¤div}><div/></Tag>",
    ],
    "typescript": [
        "class A { constructor(private a: T, readonly b = 1, ¤c?: number) { this.a = ¤c } [k: string]: any }",
        "function f(¤x: unknown): ¤x is T { let ¤y: typeof ¤x; return ¤y as T } type U = [x: number]",
        "let a; enum E { a = 1, b = a }",
        "declare const a: T; enum E { b } const ¤b = E.b; interface I { b(¤n: T): void }",
    ],
    "java": [
        "class A { int x; A(int ¤x) { this.x = ¤x; } int x() { x++; int ¤x = x(); return ¤x; } }",
        "class A { int[] x; void f() { for (int ¤x : x) g(¤x); x = null; F ¤f = (¤a, ¤b) -> ¤a::b; } }",
        "class A { void f(int ¤a) { new B() { int a; int g() { return a; } }; try (R ¤r = o) {} "
        "catch (E ¤e) {} } }",
        "class A { void f(Object ¤o) { if (¤o instanceof S s && ¤o instanceof T ¤t) g(¤t); g(s); } S s; }",
        "record R(int x) { R { g(x); } } class A { void f(int RED, int... ¤l) { l: switch (c) { "
        "case RED: break l; } } }",
        "private int a; int ¤b = a;",
    ],
    "csharp": [
        "class A { int x; int P { get; } void F(int ¤P) { x = 1; var ¤o = new B { P = ¤P, Q = new "
        "int[¤P] }; ¤o?.P(); } }",
        'void F(int ¤a, int b, int c) { var ¤d = new { ‹a = ›¤a, d = ¤a }; F(b: 1); G(nameof(c), '
        '$"a{¤a,3:a}"); }',
        "void F(Color ¤Color) { Color ¤c = (Color)¤Color; G(out var ¤n); if (¤c is T { n: 1 } ¤t) "
        "H(¤t, ¤n); }",
        "var ¤q = from ¤a in l let ¤b = ¤a select ¤b; foreach (var (¤k, ¤v) in ¤q) F(¤x => ¤x + ¤k);",
        "void F(int ¤n) { G((n: ¤n, 1)); }",
        "record R(int x); class A { void F(int a, int ¤b, params int[] ¤r) { var ¤t = (a, ¤b); G(¤t.a); } }",
    ],
    "c": [
        "struct s { int x; }; int f(struct s *¤s, int ¤x) { struct s ¤t = {.x = ¤x}; return ¤s->x + "
        "sizeof(¤t); }",
        "extern int a; int ¤b; int f(void) { g(index); int ¤index = a, (*¤p)(int ¤z), h(int); "
        "return ¤index + ¤b; }",
        "#define M(a) (a + n)\n#define S(a) #a\nint f(int ¤a, int n, int b) { return M(¤a) + *S(b); }",
        "enum { k }; typedef int t; int f(¤a, ¤t) int ¤a; { { int ¤k; } return k; }",
        "void f(int i, int ¤j) {\n#pragma omp parallel private(i)\n j: goto j; }",
    ],
    "cpp": [
        "struct A { A(int ¤x) : x(¤x) {} int f() { return x; } int x; }; int x; int A::g(int ¤y) { "
        "return x + ¤y; }",
        "void f(int ¤n) { vector<int> ¤v(¤n); array<T, ¤n> ¤a; auto [¤p, ¤q] = ¤v.n; for (auto &¤e "
        ": ¤v) g(¤e); }",
        "namespace n { int a; } int b; int f(int ¤a, int ¤b) { return n::a + ::b + [&¤a, ¤c = "
        "¤b](int ¤d) { return ¤c; }(1); }",
        "template <int N> int f(int ¤max) { return std::max(¤max, N); }",
    ],
    "go": [
        'package m\nimport "url"\nfunc f(¤a int) (¤e error) { ¤url := url.Parse(¤a, ¤late); return '
        '¤url.a }\nvar ¤late, Big int',
        "package m\ntype T struct{ a int }\nfunc f(¤a, b int) { g(T{a: ¤a}, []*T{{a: 1}}, "
        "map[int]T{¤a: {a: 1}}, U{b: 1}) }",
        "package m\nfunc (¤r T) f() { for ¤i := range i { ¤r[¤i](1) }; switch ¤x := x.(type) { case "
        "int: g(¤x) }; for y = range z {} }",
    ],
    "rust": [
        "fn f(¤a: P) { let ¤len = len(¤a.a); let P { ‹x: ›¤x, ‹y: ›ref ¤y, z: ¤w } = P { ‹a: ›¤a, "
        "x: ¤len }; }",
        'fn f(¤a: T, ¤w: T) { println!("a {¤a:>¤w$} {{a}} {}", ¤a.a, "{a}"); assert_eq!(¤a, "{a}", '
        '"{¤a}"); vec![0..¤w]; }',
        "fn f(a: T, b: T, ¤c: T) { stringify!(a); vec![P { b }, m::c(¤c)]; }",
        "const K: T = 1; fn f() { if let Some(¤x) = x { ¤x } else { x }; match v { K | None => 1, "
        "¤n @ 1..=9 if ¤n > m => ¤n }; }",
        "fn f() { for ¤i in i { g(|¤a, ¤b: T| ¤a + ¤i) } }",
    ],
    "php": [
        '<?php class A { static $s; public $p; function __construct(private $q, $¤p) { $this->p = '
        '"$¤p {$¤p} ${¤p}" . A::$s . $q; } }',
        "<?php $¤a = $_GET['a']; function f() { global $¤a; return function () use (&$¤a) { return "
        "fn($¤b) => $¤a->$¤b; }; }",
        "<?php function f($a, $¤b) { return compact('a'); } function g($c) { return $$c; } function "
        "h($d, $¤e) {} h(d: 1);",
        "<?php $a = f($a); $b++; $c->p = 1; $¤d[$e] = 1; foreach ($l as $¤k => $¤v) [$¤x] = $¤v . $¤d;",
        "<?php function f($a) { include 'view.php'; } function g($¤a) { return '$a'; }",
    ],
}  # fmt: skip


def unmarked(case):
    return re.sub("¤|‹.*?›", "", case)


def expected(case):
    names = {}
    case = re.sub(r"¤(\w+)", lambda match: names.setdefault(match[1], f"var_{len(names)}"), case)
    return re.sub("[‹›]", "", case)


@pytest.mark.parametrize(
    ("language", "case"),
    [
        pytest.param(name, case, id=f"{name}{n}")
        for name, cases in CASES.items()
        for n, case in enumerate(cases)
    ],
)
def test_just_the_marked_names_change(language, case):
    assert perturb_code("rename-variables", unmarked(case) + "\n", language) == expected(case) + "\n"


def test_a_new_name_is_not_one_that_the_program_has():
    assert perturb_code("rename-variables", "a = var_0()", "python") == "var_1 = var_0()"


def test_the_blocks_of_a_sample_share_their_names():
    blocks = ["def f(a): return a\nb = c = 1", "f(a=b)", "c = = 2"]
    assert perturb_samples("rename-variables", [[(block, "python") for block in blocks]]) == [
        ["def f(var_0): return var_0\nvar_1 = c = 1", "f(var_0=var_1)", None]
    ]


def test_deep_nesting_needs_no_recursion_and_has_a_limit():
    assert perturb_code("rename-variables", "a = 1\nb = a" + " + a" * 1900, "python").count("var_0") == 1902
    assert perturb_code("rename-variables", "b = a" + " + a" * 2100, "python") is None


def test_the_tables_name_only_what_the_grammars_have():
    for grammar in set(GRAMMARS.values()):
        family = (
            ["c", "cpp"]
            if grammar in (GRAMMARS["c"], GRAMMARS["cpp"])
            else [k for k, v in GRAMMARS.items() if v is grammar]
        )
        known = [parse_code("", name).tree.language for name in family]
        for kind, rule in grammar.rules.items():
            assert any(one.id_for_node_kind(kind, True) for one in known), kind
            for field in {*rule.fields, *rule.outer} - {"first", "last"}:
                assert any(one.field_id_for_name(field) for one in known), (kind, field)


def test_python_s_own_symbol_tables_keep_their_shape():
    def shape(table):
        symbols = [
            (one.is_local(), one.is_global(), one.is_free(), one.is_parameter())
            for one in table.get_symbols()
        ]
        return table.get_name(), symbols, [shape(child) for child in table.get_children()]

    class AsGenerators(ast.NodeTransformer):
        """From Python 3.12 a comprehension's names are listed with its function's. A generator's are not."""

        def visit(self, node):
            node = self.generic_visit(node)
            if isinstance(node, ast.DictComp):
                return ast.GeneratorExp(ast.Tuple([node.key, node.value]), node.generators)
            return ast.GeneratorExp(node.elt, node.generators) if hasattr(node, "generators") else node

    def tables(code):
        return shape(symtable.symtable(ast.unparse(AsGenerators().visit(ast.parse(code))), "code", "exec"))

    old = inspect.getsource(argparse)
    new = perturb_code("rename-variables", old, "python")
    assert new.count("var_") > 1000
    assert tables(new) == tables(old)


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_javascript_prints_the_same():
    old = """function area({width, height = 2}, ...rest) { var total = width * height; return {total, rest}; }
        let width = 3; { let width = 4; console.log(`${width}`, area({width}, width)); }
        console.log({width});"""
    new = perturb_code("rename-variables", old, "javascript")
    assert "let width" not in new
    assert len({subprocess.check_output(["node", "-e", program]) for program in (old, new)}) == 1
