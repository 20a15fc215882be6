import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recordings import episodes_of, opened, pick, read, save_csv, save_npz, save_parquet, table
from rollcast import InputError

LENGTHS = st.lists(st.integers(1, 6), min_size=1, max_size=6)
SEEDS = st.integers(0, 1000)


def in_files(folder, columns, cuts, save=save_parquet):
    bounds = sorted({0, *(cut % len(columns["reward"]) for cut in cuts)})
    for number, (start, stop) in enumerate(zip(bounds, [*bounds[1:], None], strict=True)):
        save(folder / f"part-{number * 4}", pick(columns, slice(start, stop)))
    return folder


@given(
    LENGTHS,
    st.lists(SEEDS, max_size=3),
    st.sampled_from(["done", "t", "done episode_id", "t episode_id"]),
)
def test_episodes_that_span_files(tmp_path_factory, lengths, cuts, marks):
    columns = table(lengths)
    kept = pick(columns, without={"done", "t", "episode_id"} - set(marks.split()))
    assert read(in_files(tmp_path_factory.mktemp("data"), kept, cuts)) == episodes_of(columns)


@given(
    LENGTHS, SEEDS, st.lists(SEEDS, max_size=2), st.sampled_from([["t"], ["done"], ["t", "done"]])
)
def test_interleaved_rows(tmp_path_factory, lengths, seed, cuts, without):
    columns = table(lengths)
    columns["episode_id"] += 10**9
    turns = np.random.default_rng(seed).permutation(columns["episode_id"])
    mixed = pick(columns, turns.argsort(kind="stable").argsort())
    folder = in_files(tmp_path_factory.mktemp("data"), pick(mixed, without=without), cuts)
    assert read(folder) == episodes_of(mixed)


@given(LENGTHS, SEEDS)
def test_shuffled_rows_are_ordered_by_their_timestep(tmp_path_factory, lengths, seed):
    columns = table(lengths)
    shuffled = pick(columns, np.random.default_rng(seed).permutation(sum(lengths)))
    path = save_parquet(tmp_path_factory.mktemp("data") / "a", shuffled)
    assert sorted(read(path)) == sorted(episodes_of(columns))


def test_vector_envs_rows_with_no_episode_id(tmp_path):
    first, second = table([2, 2], seed=1), table([3, 1], seed=2)
    rows = {name: np.stack([first[name], second[name]], 1).reshape(8, -1) for name in first}
    rows = pick(rows, without=["episode_id", "t"]) | {"env_id": np.arange(8) % 2}
    found = read(save_npz(tmp_path / "a.npz", rows))
    assert sorted(found) == sorted(episodes_of(first) + episodes_of(second))


@pytest.mark.parametrize("without", [[], ["t"], ["done"], ["t", "done"]])
def test_files_that_each_count_their_episodes_from_zero(tmp_path, without):
    recordings = [pick(table(seed=seed), slice(7)) for seed in (1, 2)]  # the last is unfinished
    for number, columns in enumerate(recordings):
        save_csv(tmp_path / f"{number}.csv", pick(columns, without=without))
    assert read(tmp_path) == episodes_of(recordings[0]) + episodes_of(recordings[1])


def test_what_the_data_leaves_open_is_asked_or_told(tmp_path, caplog):
    only_ids = pick(table([4]), without=["t", "done"])
    (folder := tmp_path / "ids").mkdir()
    in_files(folder, only_ids, [2])
    with pytest.raises(InputError, match="part-4, row 1: the episode id 0 is also in .*part-0"):
        read(folder)
    assert [len(read(folder, episodes_span_files=span)) for span in (True, False)] == [1, 2]

    only_done = pick(table([2, 4]), without=["t", "episode_id"])
    for save, count, notice in (
        (save_csv, 2, "taken to go on"),
        (save_npz, 3, "kept as truncated"),
    ):
        (folder := tmp_path / save.__name__).mkdir()
        assert len(read(in_files(folder, only_done, [4], save))) == count
        assert notice in caplog.text


@given(LENGTHS, SEEDS, st.lists(SEEDS, min_size=1, max_size=4))
def test_interleaved_envs_in_many_files(tmp_path_factory, lengths, seed, cuts):
    columns = table(lengths)
    columns["env_id"] = columns["episode_id"] * 3 // len(lengths)
    turns = np.random.default_rng(seed).permutation(columns["env_id"])
    mixed = pick(columns, turns.argsort(kind="stable").argsort())
    folder = in_files(
        tmp_path_factory.mktemp("data"), pick(mixed, without=["t", "episode_id"]), cuts
    )
    assert read(folder) == episodes_of(mixed)


@pytest.mark.parametrize("cut", range(1, 12))
def test_interleaved_small_ids_cut_anywhere(tmp_path, cut):
    columns = table([3, 4, 5])
    mixed = pick(columns, columns["t"].argsort(kind="stable"), without=["t"])
    assert read(in_files(tmp_path, mixed, [cut])) == episodes_of(columns)


def test_a_file_for_each_episode(tmp_path):
    columns = table()
    in_files(tmp_path, pick(columns, without=["t", "done", "episode_id"]), [3, 4])
    assert read(tmp_path, episodes_span_files=False) == episodes_of(columns)


@pytest.mark.parametrize(
    ("changes", "notice"),
    [
        ({"episode_id": np.array([0, 0, 1, 0])}, "row 5: the episode id 0 comes back"),
        ({"t": np.arange(4), "done": np.arange(4) == 2}, "row 5: the episode id 0 comes again"),
    ],
)
def test_doubtful_ids_are_told(tmp_path, caplog, changes, notice):
    read(save_csv(tmp_path / "a.csv", pick(table([4]), without=["t", "done"]) | changes))
    assert notice in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0, 1, 3], "row 4: this row's episode has no step 2"),
        ([0, 1, 1, 2], "row 4: .* step 1 twice"),
    ],
)
def test_missing_and_repeated_steps(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read(save_csv(tmp_path / "a.csv", pick(table([5]), rows)))


def test_the_statistics_cover_every_block(tmp_path, monkeypatch):
    columns = table([5, 9, 2, 7, 30])
    whole = opened(save_npz(tmp_path / "a.npz", columns)).policies["default_policy"].summary
    for module in ("episodes", "cache_builder", "readers.arrays"):
        monkeypatch.setattr(f"rollcast.data.{module}.CHUNK_BYTES", 200)
    by_step = pick(columns, columns["t"].argsort(kind="stable"))
    summary = opened(save_npz(tmp_path / "b.npz", by_step)).policies["default_policy"].summary
    rewards = [rewards for _, _, rewards in episodes_of(columns)]
    assert summary.returns.tolist() == list(map(sum, rewards))
    assert summary.largest_return_to_go == max(abs(sum(r[t:])) for r in rewards for t in range(30))
    np.testing.assert_allclose(summary.moments.mean, columns["obs"].mean(0))
    np.testing.assert_allclose(summary.moments.variance, columns["obs"].var(0))
    assert summary.sha256 == whole.sha256
