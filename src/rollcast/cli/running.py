"""`train` and `resume`: check everything, then start Ray, then write."""

import contextlib
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rollcast.cli import printing
from rollcast.cli.options import BAD_INPUT, FAILED, INTERRUPTED
from rollcast.errors import InputError, notices
from rollcast.experiment import inspecting, presets, resolving
from rollcast.experiment.plan import Plan
from rollcast.experiment.study import Study
from rollcast.experiment.tracking.client import Tracker, uploader_environment
from rollcast.experiment.wording import parameters
from rollcast.settings import overrides as overriding
from rollcast.storage import locks, mirrors
from rollcast.storage.provenance import describe_launch
from rollcast.storage.runs import RunFolder

if TYPE_CHECKING:
    from rollcast.experiment.director import Director

_SETTINGS_SHOWN = 20


def checked(
    experiment: str, overrides: list[str], out: Path | None, is_here: bool = True
) -> tuple[Study, list[Plan], Path]:
    """Refuse whatever can be found wrong beforehand. A cluster's folder may not be one here."""
    file, given = presets.find_experiment(experiment), overriding.parse(overrides)
    study, plans = resolving.load(file, given, is_here)
    resolving.warn_of_replaced_choices(study, given, plans[0])
    out = out or _unused_folder(file.stem)
    if is_here or mirrors.is_url(out) or out.exists():
        RunFolder.check_free(out)

    from rollcast.experiment import preflight

    preflight.check_all(plans)
    if study.logs_videos:
        preflight.check_videos(plans[0].settings)
    return study, plans, out


def train(
    experiment: str,
    overrides: list[str],
    out: Path | None,
    address: str | None,
    cpus: int | None,
    dry_run: bool,
) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # the user's code and Ray may print
        study, plans, out = checked(experiment, overrides, out)
    if dry_run:
        if study.wandb:
            uploader_environment(study.wandb)  # refuses a bad key file
        print(study.as_yaml(), end="")
        return 0
    mirrors.check_writable(out)

    from rollcast.experiment import launching
    from rollcast.experiment.director import Director

    with (
        contextlib.redirect_stdout(sys.stderr),
        Tracker(study.wandb) as tracker,
        launching.ray_for(plans, address, cpus, out),
    ):
        run = RunFolder.create(out, study.as_yaml(), _this_launch())
        with locks.holding(run.path):
            tracker.follow(run)
            director = Director(study, run)
            status = _launch(director, run)
    return _conclude(director, run, out, status)


def resume(path: Path, overrides: list[str], address: str | None, cpus: int | None) -> int:
    changes, status = overriding.parse(overrides), 0
    with contextlib.redirect_stdout(sys.stderr), RunFolder.taken_over(path) as run:
        from rollcast.experiment import launching, resuming
        from rollcast.experiment.director import Director

        study, plans = resuming.plan_resume(run, changes)
        director = Director(study, run)
        has_work = director.would_train()
        if not has_work and any(keys[0] != "wandb" for keys in changes):
            raise InputError(
                "The sweep has finished, and these overrides give it nothing to train. Raise "
                "`sweep.num_samples`, `sweep.time_budget_s` or a limit in `stop`."
            )
        with (
            Tracker(study.wandb) as tracker,
            launching.ray_for(plans, address, cpus, path) if has_work else contextlib.nullcontext(),
        ):
            if has_work or changes:
                run.relaunch(study.as_yaml(), _this_launch())
            tracker.follow(run)
            if has_work:
                status = _launch(director, run)
            else:
                director.finish()  # a kill may have come just before it
                notices.warning("The run has finished. To extend it, raise a limit in `stop`.")
    return _conclude(director, run, path, status)


def _launch(director: "Director", run: RunFolder) -> int:
    from rollcast.cli.progress import ProgressDisplay
    from rollcast.cli.sweep_progress import SweepDisplay
    from rollcast.experiment import launching

    study, folder = director.study, shlex.quote(mirrors.shown(run.path))
    what = f"{director.expected_trials} trials of " if study.is_sweep else ""
    env = f" on {study.experiment.env}" if study.experiment.env else ""
    print(f"Training {what}{study.experiment.run}{env} in {folder}")
    with SweepDisplay(director) if study.is_sweep else ProgressDisplay(study) as display:
        outcome = launching.launch(director, run, display)
    if outcome.interrupted:
        return INTERRUPTED
    if not any(trial.error for trial in director.trials.values()):
        return 0
    return BAD_INPUT if outcome.had_bad_input and not study.is_sweep else FAILED


def _conclude(director: "Director", run: RunFolder, as_given: Path, status: int) -> int:
    study, folder = director.study, shlex.quote(mirrors.shown(run.path))
    if study.is_sweep:
        printing.ranking(inspecting.describe_ranking(director.ranking(), study), _SETTINGS_SHOWN)
    with contextlib.redirect_stdout(sys.stderr):
        for trial in director.trials.values():
            if trial.error and study.is_sweep:
                cause = trial.error.splitlines()[-1]
                print(
                    f"error: trial {trial.id} ({parameters(trial.latest_params)}) failed: {cause}"
                )
            elif trial.error:
                print(f"error: {trial.error}")
                if latest := run.trial(trial.id).latest_checkpoint():
                    print(f"The last good checkpoint is {mirrors.shown(latest)}")
        if status == INTERRUPTED:
            print(f"Interrupted. To continue: rollcast resume {folder}")
        elif study.is_sweep and director.ranking().winner:
            print(f"The winner is in {folder}/best.yaml. For curves: rollcast report {folder}")
        elif study.is_sweep:
            print(f"No trial has a value of {study.sweep.metric}, so there is no winner.")
        elif not status and study.experiment.env and not study.learns_dynamics:
            print(f"Finished. To try the policy: rollcast evaluate {folder}")
        elif not status:
            print(f"Finished. For curves: rollcast report {folder}")
    print(mirrors.shown(run.path) if mirrors.is_url(as_given) else as_given)
    return status


def _this_launch() -> dict[str, object]:
    return describe_launch(["rollcast", *sys.argv[1:]], Path.cwd())


def _unused_folder(name: str) -> Path:
    stem, number = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}", 1
    folder = Path("runs", stem)
    while folder.exists():
        number += 1
        folder = Path("runs", f"{stem}-{number}")
    return folder
