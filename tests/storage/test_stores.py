"""The same behaviour from a local folder, from S3 (moto) and from GCS (gcp-storage-emulator)."""

import dataclasses
import json
import os
import secrets
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from pyarrow import fs

from helpers import pays, rollcast, same_weights, write_experiment
from recordings import episodes_of, read, save_csv, table
from rollcast import Policy
from rollcast.errors import GaveUp, InputError
from rollcast.policy.documents import read_policy
from rollcast.settings.caches import cache_folder
from rollcast.storage import filesystems, leases, parts, retries
from rollcast.storage.buckets import Buckets
from rollcast.storage.locations import locate
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder, StopRequest, find_checkpoint
from servers import Relay
from sweep_helpers import direct

PAID = {"env_config": {"pay": 1}}
in_buckets = pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)


@pytest.fixture(scope="module", autouse=True)
def _gcs():
    """Every test here has it: without its variable, pyarrow would look for real credentials."""
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        yield


@dataclasses.dataclass
class KeyPath:
    """An unused name for a run, and access to it that goes around the store."""

    scheme: str
    filesystem: fs.FileSystem
    key: str

    @property
    def url(self):
        return self.key if self.scheme == "local" else f"{self.scheme}://{self.key}"

    def put(self, name, content):
        if self.scheme == "local":
            Path(self.key, name).parent.mkdir(parents=True, exist_ok=True)
        with self.filesystem.open_output_stream(f"{self.key}/{name}") as stream:
            stream.write(content)

    def files(self):
        found = self.filesystem.get_file_info(fs.FileSelector(self.key, recursive=True))
        return sorted(info.path.removeprefix(f"{self.key}/") for info in found if info.is_file)


@pytest.fixture(params=["local", "s3", "gs"])
def place(request, s3, tmp_path):
    if request.param == "local":
        return KeyPath("local", fs.LocalFileSystem(), str(tmp_path / "first"))
    key = f"bucket/{secrets.token_hex(4)}/first"
    return KeyPath(request.param, filesystems.connect(request.param, "bucket"), key)


@pytest.fixture
def new_machine(monkeypatch, tmp_path_factory):
    """Call it to lose all that this process has cached."""
    return lambda: monkeypatch.setenv("ROLLCAST_CACHE", str(tmp_path_factory.mktemp("cache")))


def latest_weights(run):
    return read_policy(find_checkpoint(run, "latest"))["weights"]


def test_every_command_reads_a_run(place, study_of, cli, new_machine, tmp_path):
    url = place.url
    direct(study_of(config=pays(1, 3)), url)
    new_machine()
    best, _ = json.loads(cli("inspect", url, "--json").out)["trials"]
    assert (best["status"], best["episode_return"]) == ("TERMINATED", 3)
    assert best["checkpoint"] == f"{url}/trials/00001/checkpoints/000004"
    kinds = {"/run.json": "run", "/trials/00001": "trial"}
    kinds["/trials/00001/checkpoints/000004"] = "checkpoint"
    kinds["/trials/00001/checkpoints/000004/policy"] = "policy"
    for part, kind in kinds.items():
        new_machine()
        assert json.loads(cli("inspect", url + part, "--json").out)["kind"] == kind
    played = json.loads(cli("evaluate", url, "--json").out)
    assert (played["policy"], played["return_mean"]) == (f"{best['best_checkpoint']}/policy", 3)
    report = f"{url}/report.html" if place.scheme == "local" else "first.html"
    assert cli("report", url).out == f"{report}\n"
    assert json.loads(cli("compare", f"mine={url}", "--json").out)["methods"]["mine"]["envs"]
    assert f"rollcast train {url}/experiment.yaml" in (tmp_path / report).read_text()
    assert "pay: 3" in cli("train", f"{url}/best.yaml", "--dry-run").out
    assert f"{url} is a folder" in cli("train", url).err
    assert "already holds a run" in cli("train", "cartpole", "--out", url).err


def test_python_takes_a_url_as_text_or_as_a_path(place, study_of, build, new_machine):
    direct(study_of(config=PAID), place.url)
    checkpoint = f"{place.url}/trials/00000/checkpoints/000004"
    weights = read_policy(checkpoint)["weights"]
    for given in (checkpoint, Path(checkpoint), Path(f"{checkpoint}/policy")):
        new_machine()
        assert same_weights(read_policy(given)["weights"], weights)
    new_machine()
    assert Policy.load(Path(place.url)).action_space.n == 2
    restored = build(Path(place.url))
    assert restored.iteration == 4
    restored.init_from(Path(checkpoint))


def test_another_machine_resumes_exactly(place, study_of, new_machine, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "FULL_BYTES", 3000)
    common = {"env": "Pendulum-v1", "config": {"seed": 0}, "checkpoint": {"interval": 1}}
    direct(study_of(**common, stop={"iterations": 9}), tmp_path / "whole")
    direct(study_of(**common, stop={"iterations": 4}), place.url)
    # What a kill in the middle of a save leaves: all of a checkpoint but its last file.
    torn = ".unfinished-0" if place.scheme == "local" else "000005"
    for name in ("state.safetensors", "policy/policy.json", "policy/weights.safetensors"):
        place.put(f"trials/00000/checkpoints/{torn}/{name}", b"torn")
    new_machine()
    assert find_checkpoint(place.url, "latest").name == "000004"
    direct(study_of(**common, stop={"iterations": 9}), place.url)
    new_machine()
    assert same_weights(latest_weights(place.url), latest_weights(tmp_path / "whole"))
    whole = KeyPath("local", fs.LocalFileSystem(), str(tmp_path / "whole"))
    assert [f for f in place.files() if "checkpoints/" in f] == [
        f for f in whole.files() if "checkpoints/" in f
    ]
    assert [f for f in place.files() if "metrics" in f] == ["trials/00000/metrics.jsonl"]
    rows = RunFolder.open(place.url).trial("00000").history
    assert [row["training_iteration"] for row in rows] == list(range(1, 10))


@pytest.mark.parametrize("place", [pytest.param("s3", marks=pytest.mark.slow), "gs"], indirect=True)
def test_pbt_passes_checkpoints_through_a_bucket(place, study_of, new_machine, tmp_path):
    sweep = {"scheduler": "pbt", "num_samples": 2, "seed": 0, "interval_steps": 32}
    sweep["mutations"] = {"lr": {"loguniform": [1e-4, 1e-1]}}
    config = {"seed": 0, "max_episode_steps": 8, "evaluation_interval": 1}
    study = study_of(env="Pendulum-v1", config=config, sweep=sweep, stop={"env_steps": 96})
    here, there = (direct(study, out) for out in (tmp_path / "run", place.url))
    assert any(trial.exploits for trial in there.trials.values())
    assert not [file for file in place.files() if "inherited" in file]
    new_machine()
    for name in here.trials:
        weights = [latest_weights(f"{run}/trials/{name}") for run in (tmp_path / "run", place.url)]
        assert same_weights(*weights)


@in_buckets
def test_the_marker_goes_up_last_and_is_deleted_first(place, study_of, monkeypatch, new_machine):
    calls = {"put": [], "delete": [], "get": []}
    calls["delete_folder"] = calls["delete"]
    for method, paths in calls.items():
        original = getattr(Buckets, method)

        def noting(store, file, *content, original=original, paths=paths, **options):
            paths.append(file)
            return original(store, file, *content, **options)

        monkeypatch.setattr(Buckets, method, noting)
    direct(study_of(config=PAID, checkpoint={"interval": 2, "keep_best": 0}), place.url)
    put, deleted = ([f.name for f in calls[m] if "000002" in f.parts] for m in ("put", "delete"))
    assert (len(put), put[-1]) == (5, "checkpoint.json")
    assert deleted == ["checkpoint.json", "000002"]
    new_machine()
    Policy.load(place.url)
    arrays = [file.name for file in calls["get"] if file.suffix == ".safetensors"]
    assert arrays == ["weights.safetensors"]


def test_a_second_machine_cannot_train_a_live_run(place, new_machine, monkeypatch):
    monkeypatch.setattr(leases, "_LAPSES_S", 1.0)
    first = RunFolder.create(place.url, "", {})
    new_machine()
    second = RunFolder.at(place.url, "driver")
    with first.lock(), pytest.raises(InputError, match=f"{place.url} is being trained by another"):
        second.lock().__enter__()
    with second.lock():
        assert first.is_locked()
    assert not first.is_locked()


def test_a_trial_on_another_machine_sees_the_stop_request(place, new_machine):
    request = StopRequest(RunFolder.create(place.url, "", {}))
    new_machine()
    seen_by_trial = RunFolder.at(place.url, "trial")
    assert not StopRequest(seen_by_trial).poll()
    request.set()
    assert StopRequest(seen_by_trial).poll()
    request.clear()
    assert not StopRequest(seen_by_trial).poll()


@in_buckets
def test_a_resume_reads_what_was_written_while_it_waited(place, new_machine, monkeypatch):
    RunFolder.create(place.url, "first", {})
    place.put(".lease", b"old")

    def last_write(seconds):
        place.put("experiment.yaml", b"second")

    monkeypatch.setattr(leases, "time", SimpleNamespace(sleep=last_write, monotonic=lambda: 0))
    new_machine()
    with RunFolder.taken_over(place.url) as taken:
        assert taken.experiment_file.read_bytes() == b"second"


@pytest.mark.parametrize(
    "name", ["run.json", "experiment.yaml", "trials/00000/trial.json", "trials/00000/metrics.jsonl"]
)
def test_a_damaged_file_is_named_by_its_url(place, cli, name):
    experiment = "{env: CartPole-v1, stop: {iterations: 1}, config: {seed: 0}}"
    RunFolder.create(place.url, experiment, {}).add_trial(TrialRecord("00000", 0))
    place.put(name, b"{[\n")
    assert f"{place.url}/{name}" in cli("inspect", place.url).err


def test_other_data_is_neither_replaced_nor_downloaded(place, new_machine, cli):
    new_machine()
    place.put("large", b"x")
    assert "not an empty" in cli("train", "cartpole", "--out", place.url).err
    assert "is not a Rollcast run" in cli("evaluate", place.url).err
    assert f"{place.url}/none does not exist" in cli("evaluate", f"{place.url}/none").err
    assert not cache_folder("runs").exists()


def test_a_deleted_runs_name_is_free(place):
    first = RunFolder.create(place.url, "first", {})
    (first.add_trial(TrialRecord("00000", 0)).path / "upload.json").touch()
    locate(place.url).remove()
    assert RunFolder.create(place.url, "second", {}).trials() == []


def test_a_folder_in_the_cache_is_an_ordinary_local_run(study_of, s3, cli, new_machine):
    new_machine()
    for run in (cache_folder("runs") / "mine", cache_folder("runs") / "driver/s3/bucket/mine"):
        direct(study_of(config=PAID), run)
        assert json.loads(cli("inspect", run, "--json").out)["path"] == str(run)
        assert json.loads(cli("evaluate", run, "--json").out)["policy"].startswith(str(run))
    assert "Contents" not in s3.list_objects_v2(Bucket="bucket", Prefix="mine")


def test_datasets(place, tmp_path):
    tables = [table(seed=seed) for seed in range(3)]
    for name, part in zip(("a.csv", "may/b.csv", "may/late/c.csv"), tables, strict=True):
        place.put(name, save_csv(tmp_path / "part.csv", part).read_bytes())
    first, second, third = map(episodes_of, tables)
    assert read(f"{place.url}/") == first + second + third
    assert read(f"{place.url}/?.csv") == first
    assert read(f"{place.url}/m*/*.csv") == second
    assert read(f"{place.url}/**/c.csv") == third
    with pytest.raises(InputError, match=f"{place.url}/none does not exist"):
        read(f"{place.url}/none")


@pytest.mark.parametrize(
    ("scheme", "variable"), [("s3", "AWS_ENDPOINT_URL"), ("gs", "STORAGE_EMULATOR_HOST")]
)
def test_storage_that_cannot_be_used_is_one_line(s3, cli, monkeypatch, scheme, variable):
    def refusal(out):
        done = cli("train", "cartpole", "--out", out)
        assert (done.status, done.err.count("\n")) == (2, 1), done.err
        return done.err

    monkeypatch.setattr(filesystems, "_GCS_PROBE_TIMEOUT_S", 4.0)
    assert f"{scheme}://no-such-bucket/run" in refusal(f"{scheme}://no-such-bucket/run")
    assert "give a folder or s3://" in refusal("ftp://bucket/run")
    assert "give a folder or s3://" in refusal(f"{scheme}://bucket/../run")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(variable, f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert f"Cannot use {scheme}://bucket/run" in refusal(f"{scheme}://bucket/run")
        closed.listen()  # now it accepts, and never answers
        assert "Timeout" in refusal(f"{scheme}://bucket/run")


@pytest.mark.slow  # pyarrow pauses for a second or two after each failure
def test_an_outage_of_gcs_is_waited_for_and_then_a_failure(monkeypatch):
    monkeypatch.setattr(retries, "_PAUSE_S", 0.01)
    with Relay(os.environ["STORAGE_EMULATOR_HOST"]) as relay:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", relay.url)
        run = RunFolder.create(f"gs://bucket/{secrets.token_hex(4)}", "first", {})
        faults = iter(["drop", "drop", (503, {}, b""), (429, {}, b"")])
        relay.fault = lambda request: next(faults, None)
        run.experiment_file.write_text("second")
        assert run.experiment_file.is_file()
        assert not list(faults)
        monkeypatch.setattr(retries, "PATIENCE_S", 0)
        relay.fault = lambda request: "drop"
        with pytest.raises(GaveUp, match="gs://bucket has been unavailable"):
            run.experiment_file.is_file()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_the_commands_train_and_resume_on_gcs(place, new_machine, tmp_path):
    file = write_experiment(tmp_path, PAID)
    assert rollcast("train", file, "--out", place.url).stdout == f"{place.url}\n"
    new_machine()
    rollcast("resume", place.url, "stop.env_steps=192")
    assert find_checkpoint(place.url, "latest").name == "000006"
    assert not [file for file in place.files() if "/." in f"/{file}"]
