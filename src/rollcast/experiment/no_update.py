"""Runs that end before they have learned: refused if that is known, and otherwise told of."""

import math
from collections.abc import Iterable

from rollcast.errors import InputError, notices
from rollcast.experiment.spec import ExperimentSpec
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.settings.model import ModelSettings
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder


def check(trial: TrialSpec) -> None:
    stop, settings = trial.experiment.stop, trial.settings
    has_fixed_iterations = not (
        settings.runs_on_rllib or getattr(settings, "samples_whole_episodes", False)
    )
    if not (has_fixed_iterations and (stop.env_steps or stop.iterations)):
        return
    length = max(phase.steps_per_iteration for _, phase in trial.phases)
    by_steps = math.ceil(stop.env_steps / length) if stop.env_steps else math.inf
    end = int(min(by_steps, stop.iterations or math.inf)) * length
    reached = [phase for start, phase in trial.phases if start < end]
    causes = [trial.description.why_no_update(phase, end) for phase in reached]
    if not all(causes):
        return
    message = (
        f"`stop` ends the run after {end:,} env steps, before its first update. {causes[0]} "
        "Change that, or train for longer."
    )
    model = getattr(settings, "model", None)
    if not (isinstance(model, ModelSettings) and model.has_rllibs_defaults):
        raise InputError(message)
    notices.warning("%s", message)  # as RLlib runs such files, which are its smoke tests


def messages(spec: ExperimentSpec, run: RunFolder, trials: Iterable[TrialRecord]) -> list[str]:
    """Return one for each trial that has ended with the weights that it started with."""
    found = []
    for trial in trials:
        progress = run.trial(trial.id).progress() if trial.status == "TERMINATED" else None
        if progress and not progress["updates"]:
            steps, own = progress["env_steps"], spec.trial_spec_of(trial)
            if own.settings.runs_on_rllib:  # which does not count its updates
                continue
            who = f"Trial {trial.id}" if spec.is_sweep else "The run"
            message = f"{who} made no update in {steps:,} env steps, so it has learned nothing."
            cause = own.description.why_no_update(own.settings_at(steps), steps)
            found.append(f"{message} {cause}" if cause else message)
    return found
