"""`make gpu-check` on a stand-in GPU: it passes what is right, and fails what is wrong."""

import functools
import os
import re
import subprocess
import sys
import time
import tomllib
from importlib.metadata import packages_distributions

import pytest

from fake_gpu import FakeGpu
from fake_streams import Graph
from helpers import ROOT, needs_compiler
from rollcast.optim import cuda_graphs
from rollcast.optim.adam import FlatAdam

BENCHMARKS = ROOT / "benchmarks"
with pytest.MonkeyPatch.context() as patch:  # for a moment, as its modules have common names
    patch.syspath_prepend(BENCHMARKS)
    import gpu_bench
    import gpu_check

RESUMED = "resumed exactly"
CAPTURED = ["float32", "defaults", RESUMED]


@pytest.fixture(autouse=True)
def _set_up(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(cuda_graphs.gc, "collect", lambda: None)  # it takes most of the time


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def failures(case, **options):
    with FakeGpu(rounds=True, **options):
        rows = list(gpu_check.rows(case, "cuda"))
    assert rows
    return {label: (errors, result) for label, errors, _, result in rows if result != "ok"}


@pytest.mark.parametrize("case", ["tensor", slow("capturing")])
def test_it_passes(case):
    assert failures(case) == {}


@pytest.mark.slow
@pytest.mark.parametrize("case", gpu_check.CASES)
def test_every_case_passes_with_its_traced_graphs(case):
    assert failures(case, traces=True) == {}


@pytest.mark.parametrize(
    ("owner", "name", "fault", "failing"),
    [
        slow(FlatAdam, "load_state", lambda *_: None, ["plain", *CAPTURED]),
        slow(Graph, "replay", lambda _: None, CAPTURED),
        slow(cuda_graphs, "tensors_only", lambda: cuda_graphs.torch.ones(-1), CAPTURED),
        (cuda_graphs, "_WARM_UP_CALLS", 1000, CAPTURED),
    ],
    ids=["Adam is not restored", "replays do nothing", "captures fail", "nothing is captured"],
)
def test_it_finds_a_fault(monkeypatch, owner, name, fault, failing):
    monkeypatch.setattr(owner, name, fault)
    assert list(failures("mlp")) == failing


def test_what_the_time_limit_cuts_off_fails(capsys):
    status = gpu_check.main(["--device", "cpu", "--limit", "0.05", "--jobs", "1", "mlp", "bc"])
    assert (status, capsys.readouterr().out.count("FAILED: not run in the time")) == (1, 8)


@pytest.mark.slow
def test_a_library_that_fails_in_the_benchmark_stops_no_other():
    contenders = {
        "raises": (int, "x"),
        "dies": (os._exit, 1),
        "works": (functools.partial, int, "3"),
    }
    group = [gpu_bench.Comparison("", contenders, "works")]
    group.append(gpu_bench.Comparison("", contenders, "works", needs="no_such_package"))
    found, lacking = gpu_bench.measure(group, gpu_bench.turns.Plan(0.01, 1), time.monotonic() + 120)
    assert found["raises"].startswith("FAILED: ValueError")
    assert (found["dies"], found["works"] > 0) == ("FAILED: its process died", True)
    assert set(lacking.values()) == {"not run: it needs no_such_package"}


@pytest.fixture
def make(tmp_path):
    """Run a target where Rollcast's other dependencies, and a GPU, are missing."""
    listed = re.search(r"^numpy .*", (ROOT / "CONTRIBUTING.md").read_text(), re.M)[0].split()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    absent = {re.match(r"[\w.-]+", line)[0].lower() for line in declared}
    absent -= {*listed, "torch", "cloudpickle", "jinja2"}  # which Gymnasium and torch bring
    modules = [m for m, (owner, *_) in packages_distributions().items() if owner.lower() in absent]
    assert "ray" in modules
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    )
    return lambda target, only="": subprocess.run(
        ["make", "-C", ROOT, target, f"GPU_PYTHON={sys.executable}", f"ONLY={only}"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("target", ["gpu-check", slow("gpu-bench")])
def test_it_fails_without_a_gpu(make, target):
    result = make(target)
    assert result.returncode
    assert "finds no GPU, so nothing was" in result.stderr


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "only", "line"),
    [
        ("gpu-check", "bc", "4 of 4 checks passed"),
        ("gpu-bench", "--seconds 0.01 --rounds 1 dt", "| DT updates | Rollcast | "),
    ],
)
def test_it_runs_on_a_cpu_with_only_the_listed_packages(make, target, only, line):
    result = make(target, f"--device cpu {only}")
    assert (result.returncode, line in result.stdout) == (0, True), result.stdout + result.stderr
