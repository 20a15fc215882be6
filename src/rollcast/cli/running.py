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
from rollcast.experiment import presets, resolve
from rollcast.experiment.spec import ExperimentSpec
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.formatting import parameters
from rollcast.report import summary
from rollcast.settings import overrides as overriding
from rollcast.storage.locations import is_url
from rollcast.storage.provenance import describe_launch
from rollcast.storage.runs import RunFolder
from rollcast.tracking.client import WandbLogger, uploader_environment

if TYPE_CHECKING:
    from rollcast.sweep.controller import SweepController

_SETTINGS_SHOWN = 20


def checked(
    experiment: str, overrides: list[str], out: str | None, is_here: bool = True
) -> tuple[ExperimentSpec, list[TrialSpec], RunFolder]:
    """Refuse whatever can be found wrong beforehand. A cluster's folder may not be one here."""
    file, given = presets.find_experiment(experiment), overriding.parse(overrides)
    study, plans = resolve.load(file, given, is_here)
    resolve.warn_of_replaced_choices(study, given, plans[0])
    run = RunFolder.at(_unused_folder(file.path.stem) if out is None else out)
    if is_here or is_url(run) or run.exists():
        run.check_free()

    from rollcast.experiment import preflight

    preflight.check_all(plans)
    if study.logs_videos:
        preflight.check_videos(plans[0].settings)
    return study, plans, run


def train(
    experiment: str,
    overrides: list[str],
    out: str | None,
    address: str | None,
    cpus: int | None,
    dry_run: bool,
) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # the user's code and Ray may print
        study, plans, place = checked(experiment, overrides, out)
    if dry_run:
        if study.wandb:
            uploader_environment(study.wandb)  # refuses a bad key file
        print(study.as_yaml(), end="")
        return 0
    place.check_writable()

    from rollcast.sweep import launcher
    from rollcast.sweep.controller import SweepController

    with (
        contextlib.redirect_stdout(sys.stderr),
        WandbLogger(study.wandb) as tracker,
        launcher.ray_for(plans, address, cpus, str(place)),
    ):
        run = RunFolder.create(place, study.as_yaml(), _this_launch())
        with run.lock():
            tracker.follow(run)
            controller = SweepController(study, run)
            status = _launch(controller, run)
    return _conclude(controller, run, place, status)


def resume(path: str, overrides: list[str], address: str | None, cpus: int | None) -> int:
    changes, status = overriding.parse(overrides), 0
    with contextlib.redirect_stdout(sys.stderr), RunFolder.taken_over(path) as run:
        from rollcast.experiment.resume import plan_resume
        from rollcast.sweep import launcher
        from rollcast.sweep.controller import SweepController

        study, plans = plan_resume(run, changes)
        controller = SweepController(study, run)
        has_work = controller.would_train()
        if not has_work and any(keys[0] != "wandb" for keys in changes):
            raise InputError(
                "The sweep has finished, and these overrides give it nothing to train. Raise "
                "`sweep.num_samples`, `sweep.time_budget_s` or a limit in `stop`."
            )
        with (
            WandbLogger(study.wandb) as tracker,
            launcher.ray_for(plans, address, cpus, path) if has_work else contextlib.nullcontext(),
        ):
            if has_work or changes:
                run.relaunch(study.as_yaml(), _this_launch())
            tracker.follow(run)
            if has_work:
                status = _launch(controller, run)
            else:
                controller.finish()  # a kill may have come just before it
                notices.warning("The run has finished. To extend it, raise a limit in `stop`.")
    return _conclude(controller, run, RunFolder.at(path), status)


def _launch(controller: "SweepController", run: RunFolder) -> int:
    from rollcast.cli.progress import ProgressDisplay
    from rollcast.cli.sweep_progress import SweepDisplay
    from rollcast.sweep import launcher

    study, folder = controller.study, shlex.quote(str(run))
    what = f"{controller.expected_trials} trials of " if study.is_sweep else ""
    env = f" on {study.experiment.env}" if study.experiment.env else ""
    print(f"Training {what}{study.experiment.run}{env} in {folder}")
    with SweepDisplay(controller) if study.is_sweep else ProgressDisplay(study) as display:
        outcome = launcher.launch(controller, run, display)
    if outcome.interrupted:
        return INTERRUPTED
    if not any(trial.error for trial in controller.trials.values()):
        return 0
    return BAD_INPUT if outcome.had_bad_input and not study.is_sweep else FAILED


def _conclude(
    controller: "SweepController", run: RunFolder, as_given: RunFolder, status: int
) -> int:
    study, folder = controller.study, shlex.quote(str(run))
    if study.is_sweep:
        printing.ranking(summary.describe_ranking(controller.ranking(), study), _SETTINGS_SHOWN)
    with contextlib.redirect_stdout(sys.stderr):
        for trial in controller.trials.values():
            if trial.error and study.is_sweep:
                cause = trial.error.splitlines()[-1]
                print(
                    f"error: trial {trial.id} ({parameters(trial.latest_params)}) failed: {cause}"
                )
            elif trial.error:
                print(f"error: {trial.error}")
                if latest := run.trial(trial.id).latest_checkpoint():
                    print(f"The last good checkpoint is {latest}")
        if status == INTERRUPTED:
            print(f"Interrupted. To continue: rollcast resume {folder}")
        elif study.is_sweep and controller.ranking().winner:
            print(f"The winner is in {folder}/best.yaml. For curves: rollcast report {folder}")
        elif study.is_sweep:
            print(f"No trial has a value of {study.sweep.metric}, so there is no winner.")
        elif not status and study.experiment.env and study.description.policy_class:
            print(f"Finished. To try the policy: rollcast evaluate {folder}")
        elif not status:
            print(f"Finished. For curves: rollcast report {folder}")
    print(as_given)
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
