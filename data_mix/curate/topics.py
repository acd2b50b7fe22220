"""What a text that is not a program is about, and which human language it is in."""

import re
import string

import pycld2

SAMPLE = 2000  # characters, from each of the start, the middle and the end


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Words that are rare outside their field, then words that other fields share.
_PROGRAMMING = _words("""
    python javascript typescript java c++ c# php golang kotlin scala haskell perl bash powershell sql mysql
    postgres postgresql sqlite mongodb redis html css json xml yaml regex jquery ajax nodejs npm webpack
    reactjs vue django numpy matplotlib tensorflow pytorch dataframe docker kubernetes git github gradle maven
    xcode vscode intellij jvm jdk sdk api apis cli gcc clang cmake compiler compilers debugger debug debugging
    runtime stdout stdin stderr localhost boolean bool int struct structs enum enums const async tuple tuples
    iterator iterators iterable constructor destructor callback callbacks subclass superclass namespace
    typedef instantiate instantiated immutable mutable recursion syntax parser refactor repo config util args
    params init null nullptr lambda mutex closures dereference malloc printf println stacktrace traceback
    deprecated middleware backend frontend dom div src env utf ascii unicode csv orm linq asp swiftui jsx
    stackoverflow serialization serialize deserialize concatenate initialize initialized initialization
    subquery pseudocode preprocessor linker bytecode commandline filename datetime timestamp sudo
    programmer programmers programmatically codebase refactoring compiling makefile makefiles svn emacs vim
    netbeans msbuild msdn wpf wcf winforms jdbc jsp servlet nunit junit iis nginx ssh tcp udp dll dlls gui
    opengl cuda lisp clojure erlang fortran matlab vba vb cmd posix unix cron webkit xhtml xslt xpath oop mvc
    hashtable varchar textbox checkbox executable executables binaries namespaces hostname multithreading
    parsing parsers recursive serializer webservice wsdl win32 x86 gitlab
""")
_COMPUTING = _words("""
    code function functions method methods variable variables array arrays string strings class classes object
    objects error errors exception exceptions compile compiled compiles parameter parameters argument
    arguments return returns returned loop loops pointer pointers library module modules package import
    script scripts
    query queries database server file files directory folder command output input value values type types
    integer float byte bytes thread threads memory interface implementation implement instance attribute
    element elements index column row operator expression declare declared declaration documentation docs
    install installed version framework component plugin dependency dependencies parse default execute
    executed program programming snippet template header request url http browser android ios linux ubuntu
    react angular node rust swift ruby flutter pandas shell terminal stack heap cache branch commit bug
    workaround configuration static override define defined undefined algorithm char scope build app
    character characters statement statements block keyword comma comments log logging test tests assign
    assigned call calls calling called invoke key keys dictionary map list lists binary numeric format
    encoding convert flag option options path process builtin property properties generic
    trait macro macros reference editor ide extension button click widget layout event handler user
    client response token endpoint schema table data load loaded run running runs fails warning
""")
_MATHEMATICS = _words("""
    theorem theorems lemma corollary equation equations polynomial polynomials integer integers quadratic
    algebra algebraic calculus derivative derivatives antiderivative integrals denominator numerator divisible
    divisor hypotenuse isosceles perpendicular logarithm logarithmic trigonometric cosine sine tangent
    eigenvalue eigenvalues matrices isomorphism isomorphic homomorphism morphism morphisms functor topological
    topology axiom axioms bijection injective surjective differentiable converges coefficient coefficients
    subset subsets finite infinite mathematical mathematics mathematician mathematicians geometry arithmetic
    conjecture proposition cardinality countable exponent parabola qed equals remainder triangle radius
    fraction probability multiply multiplied subtract factorial digits perimeter vertices quotient proof
""")
# As bytes, since str.translate is slow on any text that is not all ASCII.
_PUNCTUATION = bytes(32 if chr(n) in string.punctuation and chr(n) not in "+#" else n for n in range(256))
# Each pattern starts with a literal or a class, which the regular expression engine scans for quickly.
_FENCES = re.compile(r"```[^`]+```|~~~\w*\n[^~]+~~~|<(?:pre|code)>|>>> \w")
_CODE_MARKS = [
    re.compile(pattern)
    for pattern in (
        r"`[^`'\n]{1,80}`",
        r"\((?<=[a-z]{2}\()(?:\)|[\"'][^\n()]{0,80}\)|[^\n()]{0,80}\)[;.:{)]|[\w.]+, ?\w)",  # calls
        r";(?<=[)\]\"];)[ \r]*\n",
        r"\{(?<=[ )]\{)\r?\n",
        r"=(?:>|= ?[\w\"']|\"| ?(?:new |[\[{\"']|[a-zA-Z_]{3,}[.(\[]))",
        r"_(?<=[A-Za-z]{2}_)[A-Za-z]{2,}",
        r"[A-Z](?<=[a-z]{3}[A-Z])[a-z]{2,}",
        r"::\w|</\w+>|->(?<=\w->)[a-z]| --[a-z]{2,}\b(?<!\w--)",
        r"\.(?:py|js|ts|java|cs|cpp|h|rs|go|rb|sh|json|xml|ya?ml|dll|exe|jar|txt|config)\b",
        r"\.(?<=[a-z]{3}\.)[A-Z][a-z]+[A-Z(]|\.NET\b|Visual Studio|[Ss]ource (?:code|control)",
    )
]
_FORMULAS = [
    re.compile(pattern)
    for pattern in (
        r"\\(?:[dt]?frac|sqrt|sum|int|lim|cdots?|ldots|times|[lg]eq?|neq?|in|to|infty|pi|alpha|beta|theta"
        r"|sin|cos|log|boxed|math[a-z]+|left|subseteq|begin\{(?:align|eq|proof|lemma|theorem|.matrix)\w*)"
        r"(?![A-Za-z])",
        r"\$(?<![\w\\]\$)[^\s$][^$\n]{0,120}\$(?<![\s(\[/-]\$)(?![\w({])",
        r"\\[(\[][^\n]{1,200}?\\[)\]]",
        r"[∫∑∏√∞≤≥≠≈∈⊂⊆∀∃∂∠△⊥]",
        r"\^(?<=[a-z\d)]\^)[\d{(n]",
    )
]
_QUESTION = re.compile(r"\?\s")
_EQUALS = re.compile(r"= ?[-$(]?[\d.]")
_ARITHMETIC = re.compile(r"[\d)a-z%] ?(?:[-+*/×÷–]| x|(?<=\d)x) ?[$(]?[\d.][^=\n;]{0,30}$")
_URL = re.compile(r"https?://\S+|www\.\S+")
_UNPRINTABLE = re.compile("[\0-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef\ufffe\uffff\U00010000-\U0010ffff]")


def sample(text: str) -> str:
    if len(text) <= 3 * SAMPLE:
        return text
    middle = (len(text) - SAMPLE) // 2
    return "\n".join((text[:SAMPLE], text[middle : middle + SAMPLE], text[-SAMPLE:]))


def topic(text: str) -> str | None:
    """`code_nl`, `math`, or None for any other text."""
    programming, mathematics = scores(text)
    if max(programming, mathematics) < 1:
        return None
    return "code_nl" if programming > mathematics else "math"


def scores(text: str) -> tuple[float, float]:
    """The evidence for programming and for mathematics, where 1 is enough."""
    fences = len(_FENCES.findall(text)) if "```" in text or "~~~" in text or ">" in text else 0
    text = sample(text)
    if "://" in text or "www." in text:
        text = _URL.sub("", text)
    words = set(text.lower().encode().translate(_PUNCTUATION).decode().split())
    formulas = sum(len(pattern.findall(text)) for pattern in _FORMULAS)
    sums = sum(
        bool(_ARITHMETIC.search(text, max(found.start() - 40, 0), found.start()))
        for found in _EQUALS.finditer(text)
    )
    # No one kind of mark is enough: brand names are camel case too.
    marks = sum(min(len(set(pattern.findall(text))), 3) for pattern in _CODE_MARKS)
    programming = 6 * fences + marks + 1.5 * len(words & _PROGRAMMING) + 0.5 * len(words & _COMPUTING)
    if words & _PROGRAMMING and _QUESTION.search(text, 0, 600):  # programmers often ask with no code
        programming *= 1.5
    mathematics = 1.5 * formulas + 3 * sums + len(words & _MATHEMATICS)
    return programming / (2.7 + len(text) / 550), mathematics / (2 + len(text) / 700)


def human_language(text: str) -> str | None:
    """The code, such as `en` or `th`, of the language that most of the text is in, if CLD2 can tell."""
    _, _, found = pycld2.detect(_UNPRINTABLE.sub(" ", sample(text)), isPlainText=True)
    _, code, _, _ = max(found, key=lambda language: language[2])
    return None if code == "un" else code
