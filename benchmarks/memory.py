"""Growth of memory between iterations 50 and 500 of a run that saves after every iteration."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EXPERIMENT = """
env: CartPole-v1
stop: {iterations: 520}
checkpoint: {interval: 1}
config: {seed: 0, normalize_observations: true, evaluation_interval: 10}
"""
LAYOUTS = {
    "One process": [],
    "2 runners, 2 learners": [
        "config.num_env_runners=2",
        "config.num_learners=2",
        "config.train_batch_size_per_learner=1024",
        "--cpus=4",
    ],
}


def megabytes(root):
    """Proportional set size of the command and all it started, and of its largest actor."""
    total, actors = 0, [0]
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            size = process.memory_full_info().pss / 1e6
            total += size
            if process.name().startswith("ray::HostedTri"):
                actors.append(size)
    return total, max(actors)


def measure(arguments):
    with tempfile.TemporaryDirectory() as folder:
        file, run = Path(folder, "experiment.yaml"), Path(folder, "run")
        log = Path(folder, "log")
        file.write_text(EXPERIMENT)
        command = [sys.executable, "-m", "rollcast", "train", file, "--out", run, *arguments]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log.open("w"))
        history, sizes = run / "trials/00000/metrics.jsonl", []
        for iteration in (50, 500):
            while not history.exists() or history.read_bytes().count(b"\n") < iteration:
                if process.poll() is not None:
                    raise RuntimeError(f"The run ended early:\n{log.read_text()}")
                time.sleep(0.1)
            sizes.append(megabytes(process))
        process.wait()
    return sizes


def report(seconds):
    print("| Layout | Measured | MB at 50 | MB at 500 | Growth |\n|---|---|---|---|---|")
    for layout, arguments in LAYOUTS.items():
        parts = zip(("all processes", "the trial's own"), *measure(arguments), strict=True)
        for part, early, late in parts:
            print(f"| {layout} | {part} | {early:,.0f} | {late:,.0f} | {late / early - 1:+.1%} |")
