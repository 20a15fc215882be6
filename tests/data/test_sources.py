import shutil

import pytest

from recordings import episodes_of, opened, read, save_csv, save_npz, save_parquet, table
from rollcast import InputError
from rollcast.data import cache_builder

PARTS = [table(seed=seed) for seed in range(3)]
FIRST, SECOND, THIRD = map(episodes_of, PARTS)


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "logs [old]"
    (root / "more").mkdir(parents=True)
    save_csv(root / "day-2.csv", PARTS[0])
    save_parquet(root / "day-10.parquet", PARTS[1])
    save_npz(root / "more/a.npz", PARTS[2])
    (root / "README.md").write_text("Notes")
    (root / "_SUCCESS").touch()
    return root


def test_folders_globs_and_lists(folder, caplog):
    assert read(folder) == FIRST + SECOND + THIRD
    assert "README.md is left out" in caplog.text
    assert read(f"{folder}/day-*") == FIRST + SECOND
    assert read(f"{folder}/**/*.npz") == THIRD
    assert read(folder / "more", folder / "day-2.csv", f"{folder}/*.csv") == THIRD + FIRST
    assert "day-2.csv is named twice" in caplog.text


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("day-3.csv", {}, "does not exist. Did you mean `day-2.csv`"),
        ("*.h5", {}, "matches no file"),
        ("day-2.csv", {"format": "json"}, "is csv, but `format` says json"),
        (
            "day-2.csv",
            {"columns": {"reward": "rewrd"}},
            "no column `rewrd`.* Did you mean `reward`",
        ),
    ],
)
def test_wrong_names(folder, path, options, message):
    with pytest.raises(InputError, match=message):
        read(folder / path, **options)


def test_s3(folder, s3):
    for path in folder.rglob("*.*"):
        s3.upload_file(str(path), "bucket", f"logs/{path.relative_to(folder)}")
    assert read("s3://bucket/logs/") == FIRST + SECOND + THIRD
    assert read("s3://bucket/logs/day-?.csv") == FIRST
    with pytest.raises(InputError, match="s3://bucket/none does not exist"):
        read("s3://bucket/none")


def test_the_cache_is_reused_until_it_or_the_data_changes(tmp_path, monkeypatch):
    cache, passes, index = tmp_path / "cache", [], cache_builder.index
    monkeypatch.setenv("ROLLCAST_CACHE", str(cache))
    monkeypatch.setattr(cache_builder, "index", lambda *args: passes.append(1) or index(*args))
    path = save_csv(tmp_path / "a.csv", PARTS[0])
    assert (read(path), read(path), len(passes)) == (FIRST, FIRST, 1)
    next(cache.rglob("rewards")).write_bytes(b"cut")
    assert (read(path), len(passes)) == (FIRST, 2)
    save_csv(path, PARTS[1])
    assert (read(path), len(passes), len(list(cache.rglob("rewards")))) == (SECOND, 3, 1)
    in_use = opened(path).policies["default_policy"]
    shutil.rmtree(cache)
    assert in_use[0].rewards.tolist() == SECOND[0][2]
