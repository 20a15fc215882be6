"""From files of 11 observations and 3 actions to the end of DT's first iteration, with an empty
cache. Memory is the peak above that of a process that has trained on a tiny file."""

import concurrent.futures
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np

SIZES = (1_000_000, 3_000_000, 10_000_000)
EPISODE, CAPACITY = 1000, 100
ROW_BYTES = 4 * (11 + 3 + 1) + 1


def write(path, steps):
    import h5py
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    columns = {
        "observations": rng.random((steps, 11), np.float32),
        "actions": rng.random((steps, 3), np.float32),
        "rewards": rng.random(steps, np.float32),
        "terminals": np.arange(steps) % EPISODE == EPISODE - 1,
    }
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(columns)
        return
    for name in ("observations", "actions"):
        columns[name] = pa.FixedSizeListArray.from_arrays(
            columns[name].ravel(), columns[name].shape[1]
        )
    pq.write_table(pa.table(columns), path)


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def measure(tiny, path, capacity):
    from rollcast.algorithms import DTConfig

    def train(data):
        config = DTConfig().offline_data(input_=data, held_out_fraction=0)
        config.training(replay_buffer_config={"capacity": capacity}, horizon=EPISODE)
        config.evaluation(target_return=0).reporting(min_train_timesteps_per_iteration=0)
        config.build_algo().train()

    with tempfile.TemporaryDirectory() as cache:
        os.environ["ROLLCAST_CACHE"] = cache
        train(tiny)
        idle, started = _megabytes("VmRSS"), time.perf_counter()
        train(path)
        return time.perf_counter() - started, _megabytes("VmHWM") - idle


def apart(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(seconds):
    print(
        "| Format | Steps | Arrays, MB | s per million steps | Peak, MB | Peak over arrays ", end=""
    )
    print(f"| Peak with capacity {CAPACITY}, MB |\n|---|---|---|---|---|---|---|")
    for name, suffix in (("HDF5", ".h5"), ("Parquet", ".parquet")):
        for steps in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                tiny, path = (Path(folder, stem + suffix) for stem in ("tiny", "data"))
                apart(write, tiny, 2 * EPISODE)
                apart(write, path, steps)
                elapsed, peak = apart(measure, tiny, path, None)
                _, streaming = apart(measure, tiny, path, CAPACITY)
            arrays = steps * ROW_BYTES / 1e6
            cells = (f"{steps:,}", f"{arrays:.0f}", f"{elapsed / steps * 1e6:.2f}", f"{peak:.0f}")
            print(
                f"| {name} | {' | '.join(cells)} | {peak / arrays:.2f}× | {streaming:.0f} |",
                flush=True,
            )
