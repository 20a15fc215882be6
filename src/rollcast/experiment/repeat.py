"""Train one trial of a run again, alone: `rollcast train RUN/trials/ID`."""

import shlex
from typing import Any

from rollcast import metrics
from rollcast.errors import notices, prefixed
from rollcast.experiment import users_code
from rollcast.experiment.spec import ExperimentSpec
from rollcast.settings import study, yaml_io
from rollcast.settings.overrides import Overrides
from rollcast.storage.formats import CHECKPOINT
from rollcast.storage.locations import Location, PathOrUrl, locate
from rollcast.storage.records import TrialRecord
from rollcast.storage.relocation import Relocation
from rollcast.storage.runs import RunFolder, TrialFolder

_COUNTED = {"env_steps", "iterations", "updates"}


def command(trial: Location) -> str:
    """Return the line for a shell that repeats the trial in this folder."""
    return shlex.join(["rollcast", "train", str(trial.resolve())])


def difference(trial: TrialRecord) -> str | None:
    """Say how a repeat will differ from the trial, if it will."""
    if trial.exploits:
        return (
            f"Trial {trial.id} took over another's weights. A repeat follows its schedule from the "
            "start, and ends with other weights."
        )
    if trial.pack is not None:
        return f"Trial {trial.id} is part of a pack. A repeat rounds differently, which can add up."
    return None


def experiment_of(path: PathOrUrl, overrides: Overrides) -> tuple[dict[str, Any], str]:
    """Return the experiment that repeats the trial at `path`, and a name for its run."""
    folder = locate(path).resolve()
    with prefixed("A trial can be repeated only inside its run."):
        run = RunFolder.open(folder.parent.parent)
    trial, saved = run.trial(folder.name), ExperimentSpec.of(run)
    relocation = Relocation(run.path)
    spec = ExperimentSpec(relocation.settings(saved.values))
    record = TrialRecord(**relocation.settings(vars(trial.record())))
    trial_spec = spec.trial_spec_of(record)
    values = trial_spec.as_dict()
    if not any(keys[0] == "stop" for keys in overrides):
        values["stop"] = _stop_of(trial, record, values["stop"])
    if spec.is_sweep and not trial_spec.settings.runs_on_rllib and _threads_of(trial) == 1:
        values["config"]["use_free_cores"] = False  # more threads would sum in another order
    users_code.tell_of_changes(run, values, since_first_launch=True)
    if note := difference(record):
        notices.warning("%s", note)
    if not spec.is_sweep and _was_changed_by_a_resume(run, saved.values):
        notices.warning("A resume changed the settings. A repeat has the last ones from the start.")
    return values, f"{run.name}-{record.id}"


def _stop_of(trial: TrialFolder, record: TrialRecord, limits: dict[str, float]) -> dict[str, float]:
    """A trial that something other than a counter ended is repeated for as many iterations."""
    by_stop = record.ended_by == "stop" and not record.ended_by_stopper
    if record.status != "TERMINATED" or (by_stop and limits.keys() <= _COUNTED):
        return limits
    if not (iterations := trial.history.latest().get(metrics.ITERATION)):
        return limits
    counted = {name: limit for name, limit in limits.items() if name in _COUNTED}
    return counted | {"iterations": iterations}


def _threads_of(trial: TrialFolder) -> int | None:
    latest = trial.latest_checkpoint()
    return CHECKPOINT.read(latest)["state"].get("threads") if latest else None


def _was_changed_by_a_resume(run: RunFolder, last: dict[str, Any]) -> bool:
    """A setting that only one of two launches has was added by a later release."""
    for text in filter(None, (launch.get("experiment") for launch in run.launches())):
        earlier = yaml_io.loads(text, str(run))
        before, after = (each["config"] | {"env": each.get("env")} for each in (earlier, last))
        if study.merged(after, before) != after:
            return True
    return False
