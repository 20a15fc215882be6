"""On a busy machine torch's threads stop spinning, which changes no result."""

import os
import time
from pathlib import Path

import pytest
import torch

from helpers import same_weights, weights_of
from rollcast.nn import busy_cores, runtime
from rollcast.nn.busy_cores import Mode, ModeChooser

needs_openmp = pytest.mark.skipif(not busy_cores._openmp(), reason="needs Linux and GNU OpenMP")
# By mode: the share of starving, the cores that work, and the updates a second.
IDLE = {Mode.SPIN: (0.01, 2, 14), Mode.SLEEP: (0.02, 1.1, 7), Mode.ONE_CORE: (0.36, 1, 8)}
FULL = {Mode.SPIN: (0.5, 1, 0.2), Mode.SLEEP: (0.4, 0.6, 3), Mode.ONE_CORE: (0.5, 0.6, 6)}
NEARLY_FULL = FULL | {Mode.SLEEP: (0.3, 5, 10)}
HIDDEN = FULL | {Mode.SLEEP: (0.1, 1, 6)}  # there is room for threads only while they sleep


def modes_under(load, chooser, windows=200):
    modes = []
    for _ in range(windows):
        modes.append(chooser.mode)
        chooser.add(*load[chooser.mode])
    return modes


@pytest.mark.parametrize(
    ("load", "best", "least", "most_spinning"),
    [
        (FULL, Mode.ONE_CORE, 180, 1),
        (NEARLY_FULL, Mode.SLEEP, 199, 1),
        (HIDDEN, Mode.SLEEP, 188, 12),
    ],
)
def test_the_fastest_mode_follows_a_load_that_comes_and_goes(load, best, least, most_spinning):
    chooser = ModeChooser()
    assert modes_under(IDLE, chooser)[1:] == [Mode.SPIN] * 199
    busy = modes_under(load, chooser)
    assert busy.count(best) >= least
    assert busy.count(Mode.SPIN) <= most_spinning
    assert set(modes_under(IDLE, chooser)[33:]) == {Mode.SPIN}


@needs_openmp
def test_no_mode_changes_a_result_or_outlasts_the_iteration(build, monkeypatch):
    allowed, weights = os.sched_getaffinity(0), []
    monkeypatch.setattr(ModeChooser, "add", lambda *_: None)
    for mode in Mode:
        monkeypatch.setattr(busy_cores.BUSY_CORES.chooser, "mode", mode)
        algorithm, seen = build(num_cpus_per_learner=2, model={"fcnet_hiddens": [400, 400]}), []
        objective = algorithm._driver.learners.group[0].trainers["default_policy"].objective
        objective.after_update = lambda _, seen=seen: seen.append(len(os.sched_getaffinity(0)))
        algorithm.train()
        weights.append(weights_of(algorithm))
        assert seen == [1 if mode is Mode.ONE_CORE else len(allowed)]
        assert all(os.sched_getaffinity(each) == allowed for each in live_threads())
    assert same_weights(weights[0], weights[1])
    assert same_weights(weights[0], weights[2])


def live_threads():
    time.sleep(0.05)  # for the idle team to end
    return [int(each.name) for each in Path("/proc/self/task").iterdir()]


@needs_openmp
def test_spinning_stops_in_the_middle_of_an_update_that_starves(monkeypatch):
    monkeypatch.setattr(busy_cores.BUSY_CORES.chooser, "mode", Mode.SPIN)
    monkeypatch.setattr(busy_cores, "_waits_by_thread", lambda: {"1": time.perf_counter()})
    with runtime.reproducible(0, threads=2):
        torch.ones(1 << 20).sum()
        before, deadline = len(live_threads()), time.monotonic() + 10
        while len(live_threads()) < before + len(os.sched_getaffinity(0)):
            assert time.monotonic() < deadline, "no idle team has started"
    assert busy_cores.BUSY_CORES.chooser.mode is Mode.SLEEP
