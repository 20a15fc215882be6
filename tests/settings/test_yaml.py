import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollcast import InputError
from rollcast.settings import overrides, yaml_io


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "experiment.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return yaml_io.load(path)

    return load


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 3e-4),
        ("1e6", 1e6),
        ("100_000", 100_000),
        (".0003", 3e-4),
        ("-1.5E+2", -150.0),
        ("010", 10),
        ("1:30", "1:30"),
        ("2024-01-01", "2024-01-01"),
        ("'1e6'", "1e6"),
        ("True", True),
        ("~", None),
    ],
)
def test_scalars_mean_what_people_mean(load, text, value):
    found = load(f"key: {text}")["key"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_windows_line_ends(load, encoding):
    assert load("a: é\r\nb: [1, 2]\r\n".encode(encoding)) == {"a": "é", "b": [1, 2]}


def test_a_merged_key_may_be_overridden(load):
    assert load("a: &x {b: 1, c: 2}\nd: {<<: *x, b: 3}")["d"] == {"b": 3, "c": 2}


LAUGHS = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: duplicate key `a`, first given on line 1"),
        ("c: {lr: 1, lr: 2}", "duplicate key `lr`"),
        ("a: !!python/object/apply:os.getcwd []", "only plain data"),
        (LAUGHS, "aliases expanded"),
        ("a: &a [*a]", "refers to the value that holds it"),
        ("a: " + "[" * 60 + "]" * 60, "nested more than"),
        ("a: " + "[" * 2000 + "]" * 2000, "nested more than|maximum nesting depth"),
        ("a: 1\n" + "#" * 1_000_000, "larger than 1 MB"),
        ("a: [1", "line 1"),
        ("a: !!int x", "cannot be read"),
        ("# nothing", "is empty"),
        ("- a", "should hold keys"),
        (b"a: 1\nb: \xe9", "line 2: not UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files_are_refused_with_the_cause(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text("0123456789e._-+x:truno é", max_size=6),
)


@given(st.dictionaries(st.text("ab1", min_size=1), scalars | st.lists(scalars)))
def test_what_is_written_reads_back(values):
    assert yaml_io.loads(yaml_io.dumps(values), "test") == values


def test_an_override_replaces_one_value_and_its_other_spellings():
    shared = {"x": 1}
    values = {"config": {"lambda": 0.9, "lr": {"start": 1}, "a": shared, "b": shared}}
    given = ["config.lambda_=0.5", "config.lr=0", "config.a.x=2", "stop.env_steps=2e5"]
    assert overrides.apply(values, overrides.parse(given)) == {
        "config": {"lambda_": 0.5, "lr": 0, "a": {"x": 2}, "b": {"x": 1}},
        "stop": {"env_steps": 200_000},
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["config.lr"], "is not an override"),
        (["config..lr=1"], "is not an override"),
        (["a="], "has no value"),
        (["a=1", "a=2"], "overridden twice"),
        (["a=1", "a.b=2"], "`a` is 1, which has no keys"),
    ],
)
def test_bad_overrides(arguments, message):
    with pytest.raises(InputError, match=message):
        overrides.apply({}, overrides.parse(arguments))
