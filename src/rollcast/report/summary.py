"""Summarise a run, a trial, a checkpoint, a policy or a dataset as plain data."""

from typing import Any

from rollcast import metrics, registry
from rollcast.errors import InputError
from rollcast.experiment import repeat
from rollcast.experiment.spec import ExperimentSpec
from rollcast.preprocessing.named_columns import describe_fields, saved_fields
from rollcast.settings.overrides import Overrides
from rollcast.settings.study import Cell
from rollcast.storage.checkpoints import POLICY_FOLDER, Checkpoint, read_progress
from rollcast.storage.formats import CHECKPOINT, POLICY, RUN, TRIAL
from rollcast.storage.locations import Location, locate
from rollcast.storage.runs import RunFolder, TrialFolder, find_checkpoint, find_policy
from rollcast.sweep.estimates import interquartile_mean
from rollcast.sweep.ranking import RankedSetting, Ranking, rankings, trial_ids


def inspect(given: str, overrides: Overrides) -> dict[str, Any]:
    path, own_files = locate(given), (RUN, TRIAL, CHECKPOINT, POLICY)
    if any(path.name == kind.file for kind in own_files) and path.is_file():
        path = path.parent
    kind = next((kind for kind in own_files if kind.is_in(path)), None)
    if kind is None:
        from rollcast.report import dataset_summary

        _check_may_be_dataset(path)
        return dataset_summary.describe(given, overrides)
    if overrides:
        raise InputError(f"Overrides say how to read a dataset, and {given} is none.")
    if kind is RUN:
        return inspect_run(RunFolder.open(path))
    if kind is TRIAL:
        return {"kind": "trial", **_trial(TrialFolder.open(path.resolve()), path.is_locked())}
    if kind is POLICY:
        return {"kind": "policy", **_policy(path, POLICY.read(find_policy(path)))}
    checkpoint = Checkpoint.read(find_checkpoint(path, "latest"))
    policy = _policy(path / POLICY_FOLDER, checkpoint.policy)
    estimate = {metrics.ESTIMATE: _estimate_of(checkpoint.progress)}
    return {"kind": "checkpoint", **checkpoint.progress, **estimate, **policy}


def _check_may_be_dataset(given: Location) -> None:
    if given.path.suffix.lower() in (".yaml", ".yml") and given.is_file():
        raise InputError(f"To see an experiment's settings: rollcast train {given} --dry-run")
    for kind in (RUN, TRIAL, CHECKPOINT):
        for inner in sorted(file.parent.name for file in given.path.glob(f"*/{kind.file}")):
            if kind.is_in(given / inner):
                raise InputError(
                    f"{given} holds what Rollcast saved. Name one, such as {given / inner}."
                )


def inspect_run(run: RunFolder) -> dict[str, Any]:
    spec, is_live = ExperimentSpec.of(run), run.is_locked()
    found = rankings([trial.record() for trial in run.trials()], spec)
    places = {trial_id: place for place, trial_id in enumerate(trial_ids(found))}
    trials = sorted(run.trials(), key=lambda trial: places.get(trial.name, len(places)))
    return {
        "kind": "run",
        "path": str(run),
        "experiment": spec.written,
        "launches": run.launches(),
        "ranking": describe_rankings(found, spec, run) if spec.is_sweep else None,
        "trials": [_trial(trial, is_live) for trial in trials],
    }


def describe_rankings(
    found: dict[Cell, Ranking], spec: ExperimentSpec, run: RunFolder
) -> dict[str, Any]:
    """A run that names its methods or envs has `cells`, with a ranking for each, and no other."""
    if Cell() in found and len(found) == 1:
        return describe_ranking(found[Cell()], spec, run)
    return {
        "cells": [
            cell._asdict() | describe_ranking(ranking, spec.cells[cell], run)
            for cell, ranking in found.items()
        ]
    }


def describe_ranking(
    ranking: Ranking, spec: ExperimentSpec, run: RunFolder | None = None
) -> dict[str, Any]:
    """With `run`, each setting also has the `info` that its trials' histories end with."""
    has_info = spec.values.get("config", {}).get("info_metrics")
    trials = list(map(run.trial, ranking.trial_ids())) if run and has_info else []
    info = {trial.name: metrics.info_in(trial.history.latest()) for trial in trials}
    scored = {"scored": describe_setting(ranking.scored[0], info)} if ranking.scored else {}
    return {
        "metric": spec.sweep.metric,
        **estimate_basis(ranking),
        "confirmed": ranking.is_confirmed,
        "settings": [describe_setting(ranked, info) for ranked in ranking.tuned],
        **scored,
    }


def estimate_basis(ranking: Ranking) -> dict[str, Any]:
    """Say whether the scores are estimates, and if so what return the best trial's logs have."""
    trials = (trial for ranked in ranking.final for trial in ranked.trials if trial.estimate)
    own = next((trial.estimate for trial in trials), {})
    return {"estimated": bool(own), "data_return_mean": own.get("data_return_mean")}


def describe_setting(ranked: RankedSetting, info: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Add the interquartile mean over seeds of each value in `info`, which is by trial id."""
    own = [info.get(trial.id, {}) for trial in ranked.trials if trial.status != "ERROR"]
    means = {}
    for name in dict.fromkeys(name for each in own for name in each):
        values = [each[name] for each in own if each.get(name) is not None]
        means[name] = float(interquartile_mean(values)) if values else None
    return ranked.as_dict() | {"info": means}


def error_labels() -> dict[str, str]:
    """Map the key of every algorithm's error metrics to its label."""
    return {m.key: m.label for each in registry.descriptions() for m in each.error_metrics}


def _trial(trial: TrialFolder, is_live: bool) -> dict[str, Any]:
    record, latest = trial.record(), trial.history.latest()
    if record.status in ("PENDING", "RUNNING") and not is_live:
        record.status = "PAUSED"  # killed before it could say so
    training_return = latest.get(metrics.TRAINING_RETURN)
    checkpoint, best = trial.latest_checkpoint(), trial.best_checkpoint()
    at_best = read_progress(best) if best and record.is_estimated else {}
    return {
        **vars(record),
        "iterations": latest.get(metrics.ITERATION, 0),
        "env_steps": latest.get(metrics.ENV_STEPS, 0),
        "updates": latest.get(metrics.UPDATES, 0),
        "held_out_loss": latest.get(metrics.HELD_OUT_LOSS),
        **{key: latest[key] for key in latest if key.removeprefix("baseline_") in error_labels()},
        "time_s": latest.get(metrics.TIME, 0.0),
        "episode_return": latest.get(metrics.EVALUATION_RETURN, training_return),
        **metrics.estimate_in(latest),
        "info": metrics.info_in(latest),
        "checkpoint": checkpoint and str(checkpoint),
        "best_checkpoint": best and str(best),
        "best_episode_return": trial.best_episode_return(),
        "best_estimated_return": _estimate_of(at_best),
        "repeat": repeat.command(trial),
        "repeat_differs": repeat.difference(record),
    }


def _estimate_of(progress: dict[str, Any]) -> float | None:
    """Return the estimated return of a checkpoint with these counters, if that is its score."""
    return progress["score"] if progress.get("score_metric") == metrics.ESTIMATED_RETURN else None


def _policy(folder: Location, document: dict[str, Any]) -> dict[str, Any]:
    return {
        "policy": str(folder.resolve()),
        "algorithm": document["trained_with"]["algorithm"],
        "env": document["trained_with"]["settings"]["env"],
        "parameters": _count_parameters(document["weights"]),
        "network": document["spec"]["kind"],
        **{key: value for key, value in document["spec"].items() if key != "kind"},
        **describe_fields(saved_fields(document, None)),
        "config": document["trained_with"]["settings"],
    }


def _count_parameters(weights: Any) -> int:
    if isinstance(weights, dict):
        return sum(map(_count_parameters, weights.values()))
    return int(weights.size)
