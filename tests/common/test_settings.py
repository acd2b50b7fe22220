import pytest
from hypothesis import given
from hypothesis import strategies as st
from moemix.common.errors import UserError
from moemix.common.settings import Count, Name, Settings, from_options, load_settings


class Inner(Settings):
    shorthand = "kind"
    kind: str = "plain"
    rate: float = 1.0


class Outer(Settings):
    tokens: Count = 1
    inner: Inner = Inner()
    named: dict[Name, Inner] = {}  # noqa: RUF012


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (tmp_path / "s.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(Outer, tmp_path / "s.yaml", overrides)

    return load


@pytest.mark.parametrize("typed", ["1.5M", "1.5m", "1500k", "1.5e6", "1_500_000", "1,500,000", "1.5 M"])
def test_counts_as_people_type_them(load, typed):
    assert load(f"tokens: {typed}").tokens == 1_500_000


@pytest.mark.parametrize("typed", ["1,5M", "1.5", "-3", "0", "2Mi", "1e99", "true"])
def test_what_is_no_count_is_refused(load, typed):
    with pytest.raises(UserError, match=rf"s\.yaml:1: tokens: .*'{typed}'(?!\))"):
        load(f"tokens: {typed}")


@given(st.integers(1, 10**9))
def test_counts_are_exact(thousandths):
    assert Outer(tokens=f"{thousandths // 1000}.{thousandths % 1000:03d}B").tokens == thousandths * 10**6


def test_yaml_guesses_nothing(load):
    loaded = load("named: {no: {rate: 1e-3}, 010: off}")
    assert loaded.named == {"no": Inner(rate=0.001), "010": Inner(kind="off")}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    assert load("tokens: 2k\r\n\r\ninner: é\r\n".encode(encoding)) == Outer(tokens=2000, inner="é")


def test_overrides_reach_into_shorthands_and_spare_aliases(load):
    loaded = load("inner: big\nnamed: {a: &a {rate: 2}, b: {<<: *a}}", "inner.rate=3", "named.a.rate=5")
    assert loaded.inner == Inner(kind="big", rate=3)
    assert (loaded.named["a"].rate, loaded.named["b"].rate) == (5, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "tokens: 1\nnamed:\n  a: {rat: 1}",
            r"s\.yaml:3: named\.a\.rat: unknown setting; did you mean 'rate'",
        ),
        ("tokens: 1\ntokens: 2", r"s\.yaml:2: 'tokens' is given twice"),
        ("inner:\n\trate: 1", r"s\.yaml:2: .*not tabs"),
        ("", "is empty"),
        ("tokens: 1\ninner:\xa0a", r"s\.yaml:2: has a no-break space"),
        ("inner:\r\n\xa0\xa0rate: 1", r"s\.yaml:2: has a no-break space"),
        ("```yaml\ntokens: 1\n```", "Markdown fence"),
        (r'inner: "C:\data"', "single quotes"),
        (r'inner: "a\0"', r"s\.yaml:1: no setting can hold"),
        (b"inner: \xe9t\xe9", "UTF-8"),
        ("a: &a [*a]", "over 20 levels"),
        ("a: " + "[" * 5000, "over 20 levels"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=range(13),
)
def test_faults_name_their_place(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def test_aliases_cannot_grow_without_bound(load):
    lines = ["a0: &a0 [x]"] + [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)]
    with pytest.raises(UserError, match="100,000 values"):
        load("\n".join(lines))


def test_a_faulty_option_is_named_as_it_was_typed():
    class Options(Settings):
        max_tokens: Count = 1
        server: str

    assert from_options(Options, {"max_tokens": "2k", "server": "a"}).max_tokens == 2000
    with pytest.raises(UserError, match=r"^--max-tokens: 'many' is not a count.*\n--server: is required$"):
        from_options(Options, {"max_tokens": "many"})
