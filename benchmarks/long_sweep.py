"""Time per trial and the memory of a reused actor, early and late in a sweep of 200 trials."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EXPERIMENT = """
env: CartPole-v1
stop: {iterations: 3}
config:
  lr: {loguniform: [1e-4, 1e-2]}
sweep: {num_samples: 200, seed: 0}
"""
WINDOWS = ((20, 60), (155, 195))


def actor_megabytes(root):
    sizes = {}
    for process in root.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith("ray::HostedTri"):
                sizes[process.pid] = process.memory_info().rss / 1e6
    return sizes


def report(seconds):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "sweep.yaml")
        file.write_text(EXPERIMENT)
        command = [sys.executable, "-m", "rollcast", "train", file, "--out", Path(folder, "run")]
        process = psutil.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        marks, ended = {}, 0
        for line in process.stderr:
            ended += " finished at " in line
            if ended not in marks and any(ended in window for window in WINDOWS):
                marks[ended] = (time.perf_counter(), actor_megabytes(process))
        if process.wait():
            raise RuntimeError(f"The sweep ended with status {process.returncode}.")

    throughout = set.intersection(*(set(sizes) for _, sizes in marks.values()))
    print("| Trials | Seconds per trial | Largest actor, MB | Actors that ran throughout |")
    print("|---|---|---|---|")
    for first, last in WINDOWS:
        (started, _), (now, sizes) = marks[first], marks[last]
        per_trial, largest = (now - started) / (last - first), max(sizes.values())
        kept = f"{len(throughout)} of {len(sizes)}"
        print(f"| {first + 1} to {last} | {per_trial:.3f} | {largest:.0f} | {kept} |")
