import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from recordings import opened, read
from rollcast import InputError
from shop_logs import COLUMNS, READING, save, shop_rows

FORMATS = ["a.csv", "a.parquet", "a.jsonl"]
NEW_YEAR = datetime.datetime(2023, 12, 30)


@pytest.mark.parametrize("name", FORMATS)
def test_rows_in_any_order_and_format_give_the_same_episodes(tmp_path, name, caplog):
    rows = shop_rows(11)
    oldest_first = opened(save(tmp_path / "b.csv", rows), **READING)
    for number, order in enumerate((rows[::-1], list(np.random.default_rng(0).permutation(rows)))):
        path = save(tmp_path / f"{number}{name}", order)
        assert opened(path, **READING).sha256_with_endings == oldest_first.sha256_with_endings
    episodes = read(path, **READING)
    assert [own[2] for own in episodes] == [list(range(a, a + 5)) for a in (0, 5, 100, 105)]
    own = oldest_first.policies["default_policy"]
    weathers, orders = ["fog", "rain", "sun"], ["large", "none", "small"]
    assert own.summary.categories == {"obs": {1: weathers}, "action": {0: orders}}
    seen = [[row["stock"], weathers.index(row["weather"])] for row in rows[::2]]
    assert episodes[0][0] == np.ravel(seen[:5]).tolist()
    assert episodes[0][1] == [orders.index(row["order"]) for row in rows[:10:2]]
    assert own.files.final_observations([0, 1]).tolist() == [seen[5], seen[10]]
    assert all("steps are left out" in message for message in caplog.messages)


def by_time(tmp_path, times, name="a.csv", **options):
    """Return each episode's rows, by their places among `times`. The file has the last first."""
    rows = [{"date": t, "obs": 0, "action": 0, "reward": i} for i, t in enumerate(times)]
    options = options if "max_gap" in options else {"horizon": len(rows)} | options
    return [own[2] for own in read(save(tmp_path / name, rows[::-1]), **options)]


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d.%m.%y"),
        *("%d-%b-%y", "%d %B %Y", "%A, %B %d, %Y", "%Y-%m-%dT%H:%M:%S.%fZ", "%m/%d/%Y %I:%M %p"),
    ],
)
def test_dates_are_read_as_they_are_written(tmp_path, form):
    days = (0, 1, 2, 4, 5, 33, 34)
    times = [(NEW_YEAR + datetime.timedelta(day)).strftime(form) for day in days]
    assert by_time(tmp_path, times, max_gap=1) == [[0, 1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    "times",
    [
        ["2024-10-27T02:30+02:00", "2024-10-27 02:10:00+01", "2024-10-26T22:00:00-03:30"],
        ["1/13/2024 12:05 AM", "1/13/2024 9:00 AM", "1/13/2024 12:01 PM", "1/13/2024 1:00 PM"],
        ["Nov 2023", "Dec-23", "2024-01", "2/2024"],
        [45321, 45322.5, 45330],
    ],
)
def test_zones_clocks_months_and_numbers_give_the_order(tmp_path, times):
    assert by_time(tmp_path, times) == [list(range(len(times)))]


def test_parquets_timestamps_go_through_a_change_of_the_clocks(tmp_path, caplog):
    first = datetime.datetime(2024, 10, 1, tzinfo=ZoneInfo("Europe/Berlin"))
    times = [first + datetime.timedelta(day) for day in range(60)]
    assert by_time(tmp_path, times, "a.parquet") == [list(range(60))]
    assert by_time(tmp_path, times, "a.parquet", max_gap=1) == [list(range(60))]
    assert not caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_a_date_and_a_time_of_day_can_be_two_columns(tmp_path, name):
    times = [NEW_YEAR + datetime.timedelta(hours=9 * step) for step in range(4)]
    rows = [
        {"day": t.date(), "hour": t.time(), "obs": 0, "action": 0, "reward": i}
        for i, t in enumerate(times)
    ]
    path = save(tmp_path / name, rows[::-1])
    assert read(path, horizon=4, columns={"t": ["day", "hour"]})[0][2] == [0, 1, 2, 3]


def test_an_open_order_of_day_and_month_is_asked_for(tmp_path):
    times = ["01/02/2024", "02/01/2024"]
    with pytest.raises(InputError, match=r"row 2: .*2024-01-02 or 2024-02-01.*`data.day_first`"):
        by_time(tmp_path, times)
    assert by_time(tmp_path, times, day_first=True) == [[1, 0]]
    assert by_time(tmp_path, times, day_first=False) == [[0, 1]]
    (tmp_path / "b").mkdir()
    save(tmp_path / "b/2.csv", [{"date": "13/01/2024", "obs": 0, "action": 0, "reward": 2}])
    (tmp_path / "a.csv").rename(tmp_path / "b/1.csv")
    assert read(tmp_path / "b", horizon=3)[0][2] == [1, 2, 0]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2024-02-28", "2024-02-30"], "row 2: `date` should be a date .*'2024-02-30'"),
        (["2024-02-28", "", "2024-03-01"], "row 3: `date` is empty"),
        (["13/01/2024", "01/14/2024"], "row 3 has a date with the day first, but .*row 2"),
        (["2024-01-05"] * 2, "row 3 has the same time as .*row 2: 2024-01-05.*columns.env_id"),
    ],
)
def test_bad_dates_are_refused_by_row(tmp_path, times, message):
    with pytest.raises(InputError, match=message):
        by_time(tmp_path, times)


def test_weekends_and_months_are_no_gaps_but_a_missing_day_is_told(tmp_path, caplog):
    days = np.busday_offset("2024-01-01", np.arange(30)).tolist()
    by_time(tmp_path, days)
    by_time(tmp_path, [f"{2020 + m // 12}-{m % 12 + 1:02}-01" for m in range(40)], "b.csv")
    assert not caplog.text
    assert by_time(tmp_path, days[:10] + days[11:], "c.csv") == [list(range(29))]
    assert "after 2024-01-12, the log goes on only at 2024-01-16" in caplog.text
    assert list(map(len, by_time(tmp_path, days[:10] + days[11:], "c.csv", max_gap=3))) == [10, 19]


def test_without_a_horizon_dated_rows_need_episodes(tmp_path, caplog):
    path = save(tmp_path / "a.csv", shop_rows(3)[::-1])
    for columns in (COLUMNS, COLUMNS | {"t": "date"}):
        with pytest.raises(InputError, match=r"give a horizon: `data\.horizon"):
            read(path, columns=columns)
    visits = COLUMNS | {"env_id": None, "episode_id": "shop"}
    assert read(path, columns=visits | {"t": "date"})[0][2] == [0, 1, 2]
    assert read(path, columns=visits)[0][2] == [102, 101, 100]  # as runs have been trained on it
    assert "`date` is not read" in caplog.text


def summary_of(tmp_path, *files, name="a.csv", **options):
    for number, cells in enumerate(files):
        rows = [{"x": cell, "action": 0, "reward": 0, "done": 1} for cell in cells]
        save(tmp_path / f"{number}{name}", rows)
    return opened(tmp_path, columns={"obs": "x"}, **options).policies["default_policy"].summary


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "cells",
    [["NA", "None", "007"], ["EU", "NA", "null"], ["F", "M"], ["S", "M", "XL", "42"], ["", "Bär"]],
)
def test_texts_stay_as_they_are(tmp_path, name, cells):
    assert summary_of(tmp_path, cells, name=name).categories == {"obs": {0: sorted(cells)}}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "cells",
    [
        ["1", "n/a", "n/a"],
        ["1.5", "1O", "2"],
        ["TRUE", "TRU", "FALSE"],
        ["0", "#DIV/0!"],
    ],
)
def test_numbers_with_a_slip_do_not_become_categories(tmp_path, name, cells):
    with pytest.raises(InputError, match=rf"should be numbers, not '{cells[1]}'.*categories: \[x"):
        summary_of(tmp_path, cells, name=name)
    assert summary_of(tmp_path, categories=["x"]).categories["obs"][0] == sorted(set(cells))


@pytest.mark.parametrize("cells", [["5 kg", "7 kg"], ["2024-01-05", "2024-01-06"]])
def test_nor_do_quantities_and_dates(tmp_path, cells):
    with pytest.raises(InputError, match="row 2: `x` should be numbers"):
        summary_of(tmp_path, cells)


def test_all_files_together_decide_what_a_column_holds(tmp_path):
    assert summary_of(tmp_path, ["F"], ["M"]).categories["obs"][0] == ["F", "M"]
    with pytest.raises(InputError, match=r"1a\.csv, row 2: `x` should be numbers, not 'n/a'"):
        summary_of(tmp_path, [1, 2, 3], ["n/a"])


def test_listed_categories_come_first_and_must_be_of_a_column(tmp_path):
    summary = summary_of(tmp_path, ["c", "b", "a"], categories={"x": ["z", "c"]})
    assert summary.categories["obs"][0] == ["z", "c", "a", "b"]
    with pytest.raises(InputError, match="names `y`, which is no column"):
        summary_of(tmp_path, categories=["y"])


@pytest.mark.parametrize("name", FORMATS)
def test_next_obs_shares_the_categories_of_obs(tmp_path, name):
    steps = [("b", "a"), ("c", "b"), ("a", None)]
    rows = [
        {"next_w": after, "w": now, "action": 0, "reward": 0, "done": not after}
        for now, after in steps
    ]
    assert [own[0] for own in read(save(tmp_path / name, rows), columns={"obs": "w"})] == [
        [2, 1, 0]
    ]


def test_money_and_percentages_are_numbers(tmp_path):
    cells = ["$1.50", "-$2", "(3.25)", "1 200 €", "12.5%"]
    rows = [{"obs": 0, "action": 0, "reward": cell} for cell in cells]
    assert read(save(tmp_path / "a.csv", rows), horizon=5)[0][2] == [1.5, -2, -3.25, 1200, 0.125]


@pytest.mark.parametrize(("cells", "texts"), [("FNT", ["F", "N", "T"]), ("YNy", None)])
def test_letters_are_truth_values_only_if_none_would_be_merged(tmp_path, cells, texts):
    rows = [{"obs": cell, "action": 0, "reward": 0, "done": 1} for cell in cells]
    summary = opened(save(tmp_path / "a.csv", rows)).policies["default_policy"].summary
    assert summary.categories.get("obs", {}).get(0) == texts
