"""Seconds from the shell for `rollcast runs` on 1,000 runs, beside `rollcast --help`."""

import json
import os
import re
import shutil
import statistics
import tempfile
from pathlib import Path

import turns

RUNS = 1000
TRAIN = ["-m", "rollcast", "train", "cartpole", "--local", "config.compile=false"]
KINDS = {
    "1,000 single runs": ["stop.iterations=100", "config.num_epochs=1"],
    "1,000 runs of five seeds": ["stop.iterations=1", "seeds=[0,1,2,3,4]"],
}


def copy(run, target, number):
    """Each copy has a budget and tags of its own, and every tenth was killed."""
    ignored = shutil.ignore_patterns("checkpoints", ".lock")
    shutil.copytree(run, target, copy_function=os.link, ignore=ignored)
    experiment = target / "experiment.yaml"
    text = re.sub(r"env_steps: \d+", f"env_steps: {100_000 + number}", experiment.read_text())
    experiment.unlink()
    experiment.write_text(f"{text}tags: [baseline, batch-{number}]\n")
    if number % 10 == 0:
        record = target / "trials/00000/trial.json"
        values = json.loads(record.read_text()) | {"status": "RUNNING", "ended_by": None}
        record.unlink()
        record.write_text(json.dumps(values, indent=1))


def table(plan):
    def seconds(*arguments):
        times = [turns.seconds_of("-m", "rollcast", *arguments) for _ in range(plan.rounds)]
        return f"{statistics.median(times):.2f}"

    yield "Command", "Seconds"
    for name, overrides in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            turns.seconds_of(*TRAIN, *overrides, "--out", run := Path(folder, "run"))
            for number in range(RUNS):
                copy(run, Path(folder, "runs", f"group-{number % 10}", f"run-{number}"), number)
            yield f"`rollcast runs` on {name}", seconds("runs", Path(folder, "runs"))
    yield "`rollcast --help`", seconds("--help")
