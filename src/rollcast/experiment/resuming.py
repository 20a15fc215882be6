"""Work out what a resumed run does, and refuse what it could not honour."""

from rollcast.errors import InputError, notices
from rollcast.experiment import plan as planning
from rollcast.experiment import preflight
from rollcast.experiment.plan import Plan
from rollcast.settings import overrides as overriding
from rollcast.settings import yaml_io
from rollcast.settings.experiment import Stop
from rollcast.settings.overrides import Overrides
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.runs import RunFolder

_ONLY_AT_THE_START = (
    ("run",),
    ("init_from",),
    ("config", "seed"),
    ("config", "normalizer_warmup_steps"),
    ("config", "model", "log_std_init"),
)


def plan_resume(run: RunFolder, overrides: Overrides) -> Plan | None:
    """Return the plan to go on with, or None if the run has finished and stays so."""
    plan = planning.load(run.experiment_file, overrides)
    latest = next((trial.latest_checkpoint() for trial in run.trials()), None)
    if latest is None:
        preflight.check(plan.settings, plan.initial_weights)
        return plan

    try:
        progress = Checkpoint.read(latest).progress
    except InputError as error:
        if len(run.trials()[0].checkpoints()) == 1:
            raise
        raise InputError(f"{error} To resume from an earlier one, move {latest} away.") from None
    _refuse_changes_to_the_start(run, plan, overrides)

    stop = plan.experiment.stop
    if reached := stop.reached(progress):
        if not overrides:
            return None
        plan = Plan(
            plan.experiment.replace(stop=_extended(stop, reached, overrides)), plan.settings
        )
    preflight.check(plan.settings, latest)
    return plan


def _refuse_changes_to_the_start(run: RunFolder, plan: Plan, overrides: Overrides) -> None:
    if not overrides:
        return
    before, after = yaml_io.load(run.experiment_file), plan.as_dict()
    for keys in _ONLY_AT_THE_START:
        if overriding.get(before, keys) != overriding.get(after, keys):
            raise InputError(
                f"`{'.'.join(keys)}` only acts when a run starts, so a resume cannot change it. "
                "Start a new run with `init_from`."
            )


def _extended(stop: Stop, reached: list[str], overrides: Overrides) -> dict[str, float]:
    """Raising one limit asks for more training, so the others that are already met give way."""
    raised = [name for name in stop.limits() if {("stop", name), ("stop",)} & overrides.keys()]
    if not raised or set(raised) & set(reached):
        name = next((name for name in reached if name in raised), reached[0])
        raise InputError(
            f"The run has already reached `stop.{name}` ({stop.limits()[name]:g}). Raise it to "
            "train on."
        )
    for name in reached:
        notices.warning("`stop.%s` has been reached, and no longer applies.", name)
    return {name: limit for name, limit in stop.limits().items() if name not in reached}
