"""Match the `sweep.metric` that a user wrote with a key in the trials' history."""

from collections.abc import Iterable

from rollcast import metrics, registry
from rollcast.errors import InputError, suggestion
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.settings.rllib_keys import STOP_METRICS

SHORT_NAMES = {
    **metrics.CLOCKS,
    "iterations": metrics.ITERATION,
    "time_s": metrics.TIME,
    "training_return": metrics.TRAINING_RETURN,
}


def own_name(metric: str) -> str:
    """Return the key of `stop` for one of RLlib's metrics, and any other name as it is."""
    name = STOP_METRICS.get(metric.rpartition("/")[2], metric)
    is_evaluated = name == "training_return" and metric.startswith("evaluation/")
    return "episode_return" if is_evaluated else name


def rankable(trial: TrialSpec) -> list[str]:
    """Return the metrics that this trial is known to report."""
    settings = trial.settings
    plays = settings.evaluates and not settings.estimates_return
    evaluated = metrics.episode_keys(settings.evaluation_env()) if plays else []
    return [
        *(f"evaluation/{key}" for key in evaluated),
        *trial.description.metric_keys(settings),
        *metrics.CLOCKS.values(),
        metrics.ITERATION,
        metrics.TIME,
        f"{metrics.LEARNER}total_loss",
        f"{metrics.LEARNER}gradients_default_optimizer_global_norm",
    ]


def not_reported(metric: str, reported: Iterable[str]) -> str:
    """Return the message for a metric that is none of those that a trial has reported."""
    name = metric.rpartition("/")[2]
    alike = next((key for key in reported if key.rpartition("/")[2] == name), None)
    hint = f" Did you mean `{alike}`?" if alike else suggestion(metric, reported)
    return f"`sweep.metric`: trials report no `{metric}`.{hint}"


def key_of(metric: str, trial: TrialSpec) -> str:
    """Return the full key of `metric`. Its last part is enough, and evaluation's goes first."""
    keys = rankable(trial)
    names = {key.rpartition("/")[2]: key for key in reversed(keys)} | {key: key for key in keys}
    names |= {name: key for name, key in SHORT_NAMES.items() if key in keys}
    if "episode_return_mean" in names:
        names["episode_return"] = names["episode_return_mean"]
    if metric in names:
        return names[metric]
    is_older_name = metric.rpartition("/")[2] not in names and own_name(metric) in names
    if is_older_name and (trial.settings.evaluates or not metric.startswith("evaluation/")):
        return names[own_name(metric)]
    is_users_loss = metric.startswith("learners/") and trial.experiment.run not in registry.BUILT_IN
    # What callbacks log is known only once they run, so `Trial` checks it then.
    may_be_logged = bool(trial.settings.callbacks) and (
        trial.settings.evaluates or not metric.startswith("evaluation/")
    )
    if is_users_loss or may_be_logged or trial.description.may_report(metric):
        return metric
    hint = suggestion(metric, names)
    if metric.removeprefix("evaluation/") in names or trial.settings.callbacks:
        hint = " It needs `config.evaluation_interval`."
    if trial.settings.estimates_return and own_name(metric).endswith("_return"):
        hint = f" With no `env`, the return is estimated, as `{metrics.ESTIMATE}`."
    elif metric in (metrics.ESTIMATE, metrics.ESTIMATED_RETURN):
        hint = " It stands in for the return where a policy learns from a dataset with no `env`."
    needs = {
        other.name: known.needs
        for other in registry.descriptions()
        for known in other.error_metrics
        if known.key == metric and known.needs
    }
    if needs:
        hint = f" It needs {' or '.join(needs)}, with {next(iter(needs.values()))}."
    raise InputError(f"`sweep.metric`: trials report no `{metric}`.{hint}")
