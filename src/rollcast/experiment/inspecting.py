"""What a run, a trial, a checkpoint or a policy holds, as plain data."""

from pathlib import Path
from typing import Any

from rollcast.settings import yaml_io
from rollcast.storage import locks
from rollcast.storage.checkpoints import POLICY_FOLDER, Checkpoint
from rollcast.storage.formats import POLICY, RUN, TRIAL
from rollcast.storage.runs import RunFolder, TrialFolder, find_checkpoint

TRAINING_RETURN = "env_runners/episode_return_mean"
EVALUATION_RETURN = "evaluation/env_runners/episode_return_mean"


def inspect(path: Path) -> dict[str, Any]:
    if RUN.is_in(path):
        return inspect_run(RunFolder.open(path))
    if TRIAL.is_in(path):
        return {"kind": "trial", **_trial(TrialFolder(path.resolve()), locks.is_held(path))}
    if POLICY.is_in(path):
        return {"kind": "policy", **_policy(path, POLICY.read(path))}
    checkpoint = Checkpoint.read(find_checkpoint(path, "latest"))
    policy = _policy(path / POLICY_FOLDER, checkpoint.policy)
    return {"kind": "checkpoint", **checkpoint.progress, **policy}


def inspect_run(run: RunFolder) -> dict[str, Any]:
    is_live = locks.is_held(run.path)
    return {
        "kind": "run",
        "path": str(run.path),
        "experiment": yaml_io.load(run.experiment_file),
        "launches": run.launches(),
        "trials": [_trial(trial, is_live) for trial in run.ranked_trials()],
    }


def _trial(trial: TrialFolder, is_live: bool) -> dict[str, Any]:
    record, latest = trial.record(), {}
    for row in trial.history:
        latest.update(row)
    if record["status"] in ("PENDING", "RUNNING") and not is_live:
        record["status"] = "PAUSED"  # killed before it could say so
    checkpoint, best = trial.latest_checkpoint(), trial.best_checkpoint()
    return {
        **record,
        "iterations": latest.get("training_iteration", 0),
        "env_steps": latest.get("num_env_steps_sampled_lifetime", 0),
        "time_s": latest.get("time_total_s", 0.0),
        "episode_return": latest.get(EVALUATION_RETURN, latest.get(TRAINING_RETURN)),
        "checkpoint": checkpoint and str(checkpoint),
        "best_checkpoint": best and str(best),
        "best_episode_return": max(trial.scores().values(), default=None),
    }


def _policy(folder: Path, document: dict[str, Any]) -> dict[str, Any]:
    return {
        "policy": str(folder.resolve()),
        "algorithm": document["trained_with"]["algorithm"],
        "env": document["trained_with"]["settings"]["env"],
        "parameters": sum(weight.size for weight in document["weights"].values()),
        **document["spec"],
        "config": document["trained_with"]["settings"],
    }
