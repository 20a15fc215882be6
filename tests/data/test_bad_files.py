import base64
import contextlib
import gzip
import io
import json
import pathlib
import pickle
import zipfile

import h5py
import lz4.frame
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recordings import episodes_of, pick, read, save_csv, save_npz, save_parquet, table
from rollcast import InputError
from rollcast.data import rllib_arrays

COLUMNS = table()


def save_hdf5(path, columns):
    with h5py.File(path, "w") as file:
        file.update(columns)
    return path


def save_json(path, columns):
    path.write_text(json.dumps({k: np.asarray(v).tolist() for k, v in columns.items()}) + "\n")
    return path


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


SAVERS = [save_csv, save_parquet, save_npz, save_hdf5, save_json]


def with_cell(name, value):
    column = COLUMNS[name].astype(float)
    column[5] = value
    return COLUMNS | {name: column}


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (with_cell("obs", np.nan), "row {row}: `obs(_0)?` holds NaN"),
        (with_cell("reward", 1e300), "row {row}: `reward` holds 1e\\+300, but should be a finite"),
        (with_cell("done", 2), "row {row}: `done` holds 2, but should be true or false"),
        (with_cell("t", 0.5), "row {row}: `t` holds 0.5"),
        (pick(COLUMNS, without=["reward"]), "has no `reward` column. .* `data.columns.reward`"),
        (COLUMNS | {"rewards": COLUMNS["reward"]}, "could both be the `reward` column"),
        (pick(COLUMNS, without=["done", "t", "episode_id"]), "has no episode boundaries"),
        (pick(COLUMNS, slice(2), ["t", "episode_id"]), "has no episode boundaries"),
        (pick(COLUMNS, slice(0)), "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_file_and_the_row_are_named(tmp_path, save, columns, message):
    row = 7 if save is save_csv else 6  # counted from 1, and in CSV with the header
    with pytest.raises(InputError, match="data.npz.*" + message.format(row=row)):
        read(save(tmp_path / "data.npz", columns))


@pytest.mark.parametrize("save", [save_parquet, save_json])
@pytest.mark.parametrize(
    ("cell", "message"), [([1.0], "has shape \\(1,\\), but \\(2,\\)"), (None, "is empty")]
)
def test_ragged_rows(tmp_path, save, cell, message):
    rows = np.array([*COLUMNS["obs"].tolist()[:7], cell], object)
    with pytest.raises(InputError, match=f"row 8: `obs` {message}"):
        read(save(tmp_path / "a", COLUMNS | {"obs": rows}))


@pytest.mark.parametrize("save", [save_npz, save_hdf5, save_json])
def test_columns_of_different_lengths(tmp_path, save):
    with pytest.raises(InputError, match="row 8: `reward` has 7 rows, but `\\w+` has 8"):
        read(save(tmp_path / "a.npz", COLUMNS | {"reward": COLUMNS["reward"][:7]}))


def test_files_that_do_not_match_and_a_gap_in_the_numbers(tmp_path):
    save_csv(tmp_path / "a.csv", COLUMNS)
    wider = save_csv(tmp_path / "b.csv", table(features=3))
    with pytest.raises(InputError, match=r"b.csv, row 2 has observations of shape \(3,\).*a.csv"):
        read(tmp_path)
    wider.write_text(wider.read_text().replace("obs_1", "other"))
    with pytest.raises(
        InputError, match="has the column `obs_2`, but none like it with the number 1"
    ):
        read(wider)


@pytest.mark.parametrize("save", SAVERS)
@given(place=st.floats(0, 1), byte=st.one_of(st.none(), st.integers(0, 255)))
def test_damage_never_ends_in_another_kind_of_error(tmp_path_factory, save, place, byte):
    path = save(tmp_path_factory.mktemp("data") / "a.npz", COLUMNS)
    content = path.read_bytes()
    cut = int(place * (len(content) - 2))
    path.write_bytes(content[:cut] + (b"" if byte is None else bytes([byte]) + content[cut + 1 :]))
    must_notice = byte is None and save is not save_csv
    with (
        pytest.raises(InputError, match="a.npz") if must_notice else contextlib.suppress(InputError)
    ):
        read(path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_no_file_runs_code(tmp_path):
    trap = Touch(tmp_path / "ran")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(trap))
    minari = tmp_path / "minari"
    minari.mkdir()
    save_hdf5(minari / "main_data.hdf5", {})
    (minari / "metadata.json").write_text(json.dumps({"env_spec": '{"entry_point": "os:abort"}'}))
    with h5py.File(save_hdf5(tmp_path / "link.h5", COLUMNS), "a") as file:
        file["more"] = h5py.ExternalLink("elsewhere.h5", "/")
    for path, message in [
        (tmp_path / "a.pkl", "is a pickle"),
        (save_json(tmp_path / "a.json", COLUMNS | {"obs": packed(trap)}), "would run `pathlib"),
        (
            save_json(tmp_path / "b.json", COLUMNS | {"obs": packed(np.array([1], object))}),
            "other than numbers",
        ),
        (save_npz(tmp_path / "a.npz", COLUMNS | {"obs": np.array([trap] * 8)}), "pickled objects"),
        (minari, "does not state its spaces"),
        (tmp_path / "link.h5", "`more` points into another file"),
    ]:
        with pytest.raises(InputError, match=message):
            read(path)
    assert not trap.path.exists()
    unread = save_npz(tmp_path / "b.npz", COLUMNS | {"infos": np.array([trap] * 8)})
    assert read(unread) == episodes_of(COLUMNS)
    assert not trap.path.exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_packed_arrays_of_every_protocol(protocol):
    array = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    found = rllib_arrays.unpack(packed({"a": array, "b": (np.int64(3), 1.5)}, protocol), 10**6)
    np.testing.assert_equal(found, {"a": array, "b": (3, 1.5)})


def test_archives_that_expand_too_far(tmp_path, monkeypatch):
    monkeypatch.setattr("rollcast.data.files.ALWAYS_ALLOWED_BYTES", 10**5)
    zeros = {name: np.zeros((10**6, *c.shape[1:]), c.dtype) for name, c in COLUMNS.items()}
    np.savez_compressed(tmp_path / "a.npz", **zeros)
    (tmp_path / "b.gz").write_bytes(gzip.compress(b" " * 10**7))
    inner = io.BytesIO()
    for target, content in ((inner, b" " * 10**7), (tmp_path / "c.zip", None)):
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("member", content or inner.getvalue())
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for name in COLUMNS:
            file.create_dataset(name, (10**12,), "f4", chunks=True)
    save_parquet(tmp_path / "e.parquet", pick(zeros, without=["obs"]) | {"obs": zeros["t"]})
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f"{path.name}.* unpacks from .* `data.max_expansion`"):
            read(path)
    text = ",".join(pick(COLUMNS, without=["t"])) + "\n0,0,0,1,0\n" + "\n" * 10**6
    (tmp_path / "b.gz").write_bytes(gzip.compress(text.encode()))
    assert len(read(tmp_path / "b.gz", max_expansion=10_000)) == 1


def test_a_pickle_that_repeats_itself():
    nested = [0.0]
    for _ in range(60):
        nested = [nested, nested]
    with pytest.raises(rllib_arrays.PackingError, match="repeats itself"):
        rllib_arrays.unpack(packed(nested), 10**6)
