"""`rollcast train`, with logging and checkpoints, beside `algo.train()` in a loop."""

import contextlib
import json
import multiprocessing.util
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import turns
import workloads

TURN_S = 2


def command(workload):
    """It and its trial's process are suspended between turns, to leave the cores to the other."""
    from rollcast.settings import yaml_io

    folder = tempfile.TemporaryDirectory()
    config = workloads.rollcast_config(workload).settings().as_dict()
    file, history = Path(folder.name, "e.yaml"), Path(folder.name, "run/trials/00000/metrics.jsonl")
    stop = {"env_steps": 10**12}
    file.write_text(yaml_io.dumps({"env": config.pop("env"), "stop": stop, "config": config}))
    arguments = [sys.executable, "-m", "rollcast", "train", file, "--out", history.parents[2]]
    process = psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def signal_all(method):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(each, method)()

    def end():
        signal_all("resume")
        process.terminate()
        process.wait()
        folder.cleanup()

    def steps_at_the_next_row():
        """A whole number of iterations is timed, so that a turn's edges do not count."""
        size = history.stat().st_size if history.exists() else 0
        while not history.exists() or history.stat().st_size == size:
            if process.poll() is not None:
                raise RuntimeError("`rollcast train` has ended.")
            time.sleep(0.002)
        return time.perf_counter(), last_steps(history)

    def turn():
        signal_all("resume")
        began, before = steps_at_the_next_row()
        time.sleep(TURN_S)
        ended, after = steps_at_the_next_row()
        signal_all("suspend")
        return after - before, ended - began

    multiprocessing.util.Finalize(None, end, exitpriority=0)
    return turn


def last_steps(history):
    *_, last, _ = history.read_bytes().split(b"\n")
    return json.loads(last)["num_env_steps_sampled_lifetime"]


def report(seconds):
    print("| Env steps/s | `algo.train()` | `rollcast train` | Kept |\n|---|---|---|---|")
    for workload in workloads.WORKLOADS.values():
        builds = (workloads.rollcast, command)
        contenders = {build: (None, build, workload) for build in builds}
        alone, whole = turns.rates(contenders, TURN_S, rounds=7).values()
        print(f"| {workload.env} | {alone:,.0f} | {whole:,.0f} | {whole / alone:.0%} |", flush=True)
