"""Seconds from the shell: `rollcast train cartpole` beside a script for Stable-Baselines3, and a
run of one iteration beside importing torch and RLlib."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turns import ROUNDS

TRAIN = ["-m", "rollcast", "train", "cartpole", "--out", "run"]
SB3 = [Path(__file__).with_name("sb3_cartpole.py").absolute(), "run"]


def seconds_of(arguments, cache):
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
    with tempfile.TemporaryDirectory() as folder:
        started, command = time.perf_counter(), [sys.executable, *arguments]
        subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=True)
        return time.perf_counter() - started


def report(_):
    threads = sorted({1, os.cpu_count()})
    commands = {
        "whole": TRAIN,
        "one iteration": [*TRAIN, "stop.iterations=1"],
        "imports": ["-c", "import torch, ray.rllib"],
        **{count: [*SB3, str(count)] for count in threads},
    }
    with tempfile.TemporaryDirectory() as cache:
        first = seconds_of(TRAIN, cache)
        rounds = [{k: seconds_of(v, cache) for k, v in commands.items()} for _ in range(ROUNDS)]
    median = {name: statistics.median(each[name] for each in rounds) for name in commands}
    sb3 = min(median[count] for count in threads)
    print("| Seconds | Rollcast | The peer | Ratio |\n|---|---|---|---|")
    for name, own, peer in (
        ("`rollcast train cartpole`", median["whole"], sb3),
        ("The same, the first time on a machine", first, sb3),
        ("One iteration", median["one iteration"], median["imports"]),
    ):
        print(f"| {name} | {own:.1f} | {peer:.1f} | {own / peer:.2f}× |")
