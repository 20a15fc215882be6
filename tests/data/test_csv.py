import pytest

from recordings import as_rows, episodes_of, read, table
from rollcast import InputError

COLUMNS = table()
ROWS = as_rows(COLUMNS)
CLEAN = "\n".join(map(",".join, ROWS)) + "\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
QUOTED = "\n".join(",".join(f'"{cell.replace(".", ",")}"' for cell in row) for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace(",", " , ").replace("\n", "\r"),
        GERMAN.replace("True", "WAHR").replace("False", "FALSCH").replace("\n", "\r\n"),
        QUOTED,
        "\ufeff" + CLEAN.upper(),
        CLEAN.replace("episode_id", "Episode ID").replace("obs_", "Observation "),
        CLEAN.replace("True", "1.0").replace("False", "0"),
        "\n" + CLEAN.replace("\n", ",,\n\n,,,,\n"),
        "Rewards, actions and more\nby step\n\n" + CLEAN,
        ("sep=;\nMessung für März;;;\n" + GERMAN).encode("cp1252"),
        "\n".join(f"{i or ''},{line}" for i, line in enumerate(CLEAN.splitlines())),
        "obs,action,reward,done\n"
        + "".join(f'"[{x} {y}]",{a},{r},{d}\n' for x, y, a, r, d, *_ in ROWS[1:]),
    ],
    ids=lambda content: repr(content[:24]),
)
def test_it_reads_like_a_clean_file(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    assert read(tmp_path / "a.csv") == episodes_of(COLUMNS)


def test_a_title_is_not_skipped_without_a_word_even_from_the_cache(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("My data\n" + CLEAN)
    for count in (1, 2):
        read(tmp_path)
        assert caplog.text.count("a.csv, row 1 is above the header") == count


def test_ids_that_differ_only_in_windows_1252_letters_stay_distinct(tmp_path):
    content = "obs,action,reward,episode_id\n0,0,1,Bär\n0,0,2,Bör\n"
    (tmp_path / "a.csv").write_bytes(content.encode("cp1252"))
    assert [episode[2] for episode in read(tmp_path)] == [[1], [2]]


def rewards(tmp_path, *cells, **options):
    (tmp_path / "a.csv").write_text(
        "obs;action;done;reward\n" + "".join(f"0;0;1;{c}\n" for c in cells)
    )
    return [episode[2][0] for episode in read(tmp_path, **options)]


@pytest.mark.parametrize(
    ("cells", "decimal", "values"),
    [
        (["1,234", "0,5"], None, [1.234, 0.5]),
        (["0,5", "1.234,5", "2.000"], None, [0.5, 1234.5, 2000]),
        (["1,234,567", "2,000", "1.50-"], None, [1234567, 2000, -1.5]),
        (["1,234", "7"], ",", [1.234, 7]),
        (["1,234", "7"], ".", [1234, 7]),
        (["1.234,5", "1,5E-1"], ",", [1234.5, 0.15]),
    ],
)
def test_decimal_marks(tmp_path, cells, decimal, values):
    assert rewards(tmp_path, *cells, decimal=decimal) == values


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["7", "1,234"], "row 3: `reward` is 1,234, where `,` could be a decimal mark or group"),
        (["1.234"], "row 2: `reward` is 1.234, where `.` could be"),
        (["0,5", "0.5"], "ambiguous. .*row 2: `reward` is 0,5, but .*row 3: `reward` is 0.5"),
        (
            ["0.5", "1.234,5"],
            "ambiguous. .*row 2: `reward` is 0.5, but .*row 3: `reward` is 1.234,5",
        ),
        (["1", "1_0"], "row 3: `reward` should be numbers, not '1_0'"),
        (["1", ""], "row 3: `reward` is empty"),
        (["1\n", "nan"], "row 4: `reward` holds NaN"),
        (["1", "2;3"], "row 3 has 5 cells, but the header has 4"),
        (["1\n0;0"], "row 3 has 2 cells"),
        (['"1'], "row 2 is damaged"),
    ],
)
def test_what_cannot_be_read_for_sure_is_named(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        rewards(tmp_path, *cells)


@pytest.mark.parametrize("cell", ["[0,5; 1,5]", "[0.5, 1.5]", "[np.float64(0.5), np.float64(1.5)]"])
def test_arrays_in_a_cell(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f'obs;action;reward;done\n"{cell}";0;0;1\n')
    assert read(tmp_path)[0][0] == [0.5, 1.5]
