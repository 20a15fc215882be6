"""What `train` and `resume` print after training, and their exit status."""

import contextlib
import shlex
import sys

from rollcast.api.training import TrainResult
from rollcast.cli import printing
from rollcast.cli.options import BAD_INPUT, FAILED, INTERRUPTED
from rollcast.errors import notices
from rollcast.experiment import no_update
from rollcast.report.summary import describe_rankings

_SETTINGS_SHOWN = 20


def conclude(result: TrainResult) -> int:
    """Print the ranking, the errors and the run's location, and return the exit status."""
    controller, spec = result.controller, result.controller.spec
    failed = [trial for trial in controller.trials.values() if trial.error]
    idle = no_update.messages(spec, controller.run, controller.trials.values())
    rankings = controller.rankings()
    if spec.is_sweep:
        printing.ranking(describe_rankings(rankings, spec, controller.run), _SETTINGS_SHOWN)
    with contextlib.redirect_stdout(sys.stderr):
        for trial in failed:
            if spec.is_sweep:
                cause = str(trial.error).splitlines()[-1]
                params = trial.describe(trial.latest_params)
                print(f"error: trial {trial.id} ({params}) failed: {cause}")
                continue
            print(f"error: {trial.error}")
            if latest := controller.run.trial(trial.id).latest_checkpoint():
                print(f"The last good checkpoint is {latest}")
        for message in idle:
            notices.warning("%s", message)
        folder = shlex.quote(str(controller.run))
        if result.launch.interrupted:
            print(f"Interrupted. To continue: rollcast resume {folder}")
        elif len(rankings) > 1:
            print(f"To compare: rollcast compare {folder}")
            print(f"There is no one winner. To try a trial: rollcast evaluate {folder}/trials/ID")
        elif spec.is_sweep and controller.ranking().winner:
            print(f"The winner is in {folder}/best.yaml. For curves: rollcast report {folder}")
        elif spec.is_sweep and any(trial.why_no_estimate for trial in controller.trials.values()):
            print("No trial has a sound estimate of its return, so there is no winner.")
            print(f"To use one all the same, name it: {folder}/trials/ID")
        elif spec.is_sweep:
            print(f"No trial has a value of {spec.sweep.metric}, so there is no winner.")
        elif idle:
            print(f"Ended untrained. To go on, raise a limit in `stop`: rollcast resume {folder}")
        elif not failed and spec.experiment.env and spec.description.has_policy:
            is_pickle = spec.trial_spec({}).settings.runs_on_rllib
            flag = " --allow-code" if is_pickle else ""
            print(f"Finished. To try the policy: rollcast evaluate {folder}{flag}")
        elif not failed:
            print(f"Finished. For curves: rollcast report {folder}")
    print(result.location)
    if result.launch.interrupted:
        return INTERRUPTED
    if not (failed and result.launch.has_trained):
        return 0
    return BAD_INPUT if result.launch.had_bad_input and not spec.is_sweep else FAILED
