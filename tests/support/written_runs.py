"""Runs with chosen scores, written through the real storage, so that no test has to train them."""

import copy
import functools

from rollcast import metrics, registry
from rollcast.settings import overrides, yaml_io
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder

LAUNCH = {"command": ["rollcast", "train"], "started": "today", "git": None}
FAILED, UNFINISHED, MISSING = "failed", "unfinished", "missing"


@functools.cache
def _defaults(run):
    return registry.describe(run).settings_class.defaults()


def write_run(folder, scores, env="CartPole-v1", run="PPO", steps=1000, first_seed=0, **config):
    """A run with one seed for each score. Halfway, each trial is luckier than at its end."""
    seeds = list(range(first_seed, first_seed + len(scores)))
    values = {"env": env, "run": run, "stop": {"env_steps": steps}, "seeds": seeds}
    values["config"] = copy.deepcopy(_defaults(run)) | {"seed": first_seed}
    values = overrides.apply(values, {("config", key): value for key, value in config.items()})
    written = RunFolder.create(folder, yaml_io.dumps(values), LAUNCH)
    for index, (seed, score) in enumerate(zip(seeds, scores, strict=True)):
        if score == MISSING:
            continue
        record = TrialRecord(f"{index:05d}", seed, status="TERMINATED", ended_by="stop")
        returns = [0, 9999, score]
        if score in (FAILED, UNFINISHED):
            record.status, record.ended_by = "ERROR" if score == FAILED else "PAUSED", None
            record.error = "Traceback\nValueError: the env broke" if score == FAILED else None
            returns.pop()
        history = written.add_trial(record).history
        for iteration, value in enumerate(returns, start=1):
            row = {metrics.ITERATION: iteration, metrics.TIME: iteration / 2, metrics.UPDATES: 1}
            row |= {metrics.ENV_STEPS: steps * iteration // 3, metrics.TRAINING_RETURN: value}
            if config.get("evaluation_interval"):
                row[metrics.EVALUATION_RETURN] = value + 1
            history.append(row)
    return str(folder)
