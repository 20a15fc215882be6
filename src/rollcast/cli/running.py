"""`train` and `resume`: check everything, then start Ray, then write."""

import contextlib
import shlex
import sys
import time
from pathlib import Path

from rollcast.cli.main import BAD_INPUT, FAILED, INTERRUPTED
from rollcast.errors import notices
from rollcast.experiment import plan as planning
from rollcast.experiment import presets
from rollcast.experiment.plan import Plan
from rollcast.settings import overrides as overriding
from rollcast.storage import locks
from rollcast.storage.provenance import describe_launch
from rollcast.storage.runs import RunFolder


def train(
    experiment: str,
    overrides: list[str],
    out: Path | None,
    address: str | None,
    cpus: int | None,
    dry_run: bool,
) -> int:
    file = presets.find_experiment(experiment)
    with contextlib.redirect_stdout(sys.stderr):  # the user's code and Ray may print
        plan = planning.load(file, overriding.parse(overrides))
        out = out or _unused_folder(file.stem)
        RunFolder.check_free(out)

        from rollcast.experiment import preflight

        preflight.check(plan.settings, plan.initial_weights)
    if dry_run:
        print(plan.as_yaml(), end="")
        return 0

    from rollcast.experiment import launching

    with contextlib.redirect_stdout(sys.stderr), launching.ray_for(plan, address, cpus):
        run = RunFolder.create(out, plan.as_yaml(), _this_launch())
        with locks.acquire(run.path, patience_s=1):
            status = _launch(plan, run)
    print(out)
    return status


def resume(path: Path, overrides: list[str], address: str | None, cpus: int | None) -> int:
    run, changes, status = RunFolder.open(path), overriding.parse(overrides), 0
    with contextlib.redirect_stdout(sys.stderr), locks.acquire(run.path, patience_s=1):
        from rollcast.experiment import launching, resuming

        if plan := resuming.plan_resume(run, changes):
            with launching.ray_for(plan, address, cpus):
                run.relaunch(plan.as_yaml(), _this_launch())
                status = _launch(plan, run)
        else:
            run.trials()[0].update("TERMINATED")
            notices.warning("The run has finished. To extend it, raise a limit: stop.env_steps=...")
    print(path)
    return status


def _launch(plan: Plan, run: RunFolder) -> int:
    from rollcast.cli.progress import ProgressDisplay
    from rollcast.experiment import launching

    folder = shlex.quote(str(run.path))
    print(f"Training {plan.experiment.run} on {plan.settings.env} in {folder}")
    with ProgressDisplay(plan.experiment.stop) as display:
        outcome = launching.launch(plan, run, display)
    if outcome.interrupted:
        print(f"Interrupted. To continue: rollcast resume {folder}")
        return INTERRUPTED
    if outcome.failure:
        print(f"error: {outcome.failure.description}")
        if latest := run.trials()[0].latest_checkpoint():
            print(f"The last good checkpoint is {latest}")
        return BAD_INPUT if outcome.failure.is_bad_input else FAILED
    print(f"Finished. To try the policy: rollcast evaluate {folder}")
    return 0


def _this_launch() -> dict[str, object]:
    return describe_launch(["rollcast", *sys.argv[1:]], Path.cwd())


def _unused_folder(name: str) -> Path:
    stem, number = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}", 1
    folder = Path("runs", stem)
    while folder.exists():
        number += 1
        folder = Path("runs", f"{stem}-{number}")
    return folder
