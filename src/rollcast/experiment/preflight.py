"""Find what would stop a trial, before a cluster starts or a file is written."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rollcast import registry
from rollcast.engine import memory, unused_settings
from rollcast.engine.gpu_choice import GpuGain
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError
from rollcast.evaluation import video
from rollcast.experiment import no_update
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.nn.layers import without_orthogonal_weights
from rollcast.policy.documents import read_policy
from rollcast.settings import references
from rollcast.settings.sections import keys_by_section
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.locations import Location
from rollcast.storage.runs import RunFolder

_MOST_ENVS_BUILT = 32


def check_all(
    trial_specs: Sequence[TrialSpec], is_here: bool = False, earlier: dict[str, Any] | None = None
) -> None:
    """Check each distinct env and network of these trials once, for each cell of a study.

    `is_here` says that they will run on this machine, so that its memory is what counts. `earlier`
    is the `config` that a run which is resumed was started with.
    """
    for cell, own in itertools.groupby(trial_specs, key=lambda each: each.cell):
        with cell.named_in_errors():
            _check_distinct(own, is_here, earlier)


def _check_distinct(
    trial_specs: Iterable[TrialSpec], is_here: bool, earlier: dict[str, Any] | None
) -> None:
    distinct: dict[str, TrialSpec] = {}
    for trial_spec in trial_specs:
        no_update.check(trial_spec)
        settings = trial_spec.settings
        ignored = set(keys_by_section(type(settings))["training"]) - set(settings.checked_on_build)
        others = {key: value for key, value in settings.as_dict().items() if key not in ignored}
        distinct.setdefault(repr(others), trial_spec)
    crashes = []
    checked = list(distinct.values())[:_MOST_ENVS_BUILT]
    for trial_spec in checked:
        try:
            check(trial_spec, is_here=is_here, earlier=earlier)
        except InputError:
            raise
        except Exception as crash:  # this only fails the sweep if every trial crashes
            crashes.append(crash)
    if len(crashes) == len(checked):
        raise crashes[0]


def gpu_gain(trial_specs: Sequence[TrialSpec], run: RunFolder) -> GpuGain:
    """Return the largest gain of these trials. A run that has begun keeps to its devices."""
    gains = [GpuGain()]
    for trial in trial_specs[:_MOST_ENVS_BUILT]:
        # A trial that cannot be built fails by itself, and the sweep goes on.
        with contextlib.suppress(Exception), without_orthogonal_weights():
            gains.append(GpuGain.of(trial.description.build_state(trial.settings, EnvRecipe)))
    gain = max(gains, key=lambda each: each.speedup)
    saved = filter(None, (trial.latest_checkpoint() for trial in run.trials()))
    kept = [gain.kept(Checkpoint.read(each), trial_specs[0].settings) for each in saved]
    return max(kept, key=lambda each: each.speedup, default=gain)


def check_videos(trial_specs: Sequence[TrialSpec]) -> None:
    """Check the first trial of each cell."""
    for cell, own in itertools.groupby(trial_specs, key=lambda each: each.cell):
        with cell.named_in_errors():
            if not (settings := next(own).settings).evaluates or settings.estimates_return:
                raise InputError(
                    "`wandb.log_videos` needs an `env` and `config.evaluation_interval`."
                )
            video.check(EnvRecipe(settings.evaluation_env()))


def check(
    trial: TrialSpec,
    checkpoint: Location | None = None,
    is_here: bool = False,
    earlier: dict[str, Any] | None = None,
) -> None:
    """Build the trial's model, and load into it the `checkpoint` to resume from, or `init_from`."""
    settings = trial.settings
    saved = Checkpoint.read(checkpoint) if checkpoint else None
    if saved and ("files" in saved.state) != settings.runs_on_rllib:
        raise InputError(
            "A resume cannot move a run between Rollcast's env runners and learners and RLlib's, "
            "as these settings would. Start a new run."
        )
    if settings.runs_on_rllib:
        registry.describe_stock().check_trial([each for _, each in trial.phases], saved)
        return
    for name in settings.callbacks:
        from rollcast.rllib import callbacks

        callbacks.check(references.load(name, settings.python_path))
    settings.check_can_compile()
    build = functools.partial(trial.description.build_state, settings, EnvRecipe)
    with without_orthogonal_weights():
        learners = max(settings.num_learners, 1) if is_here else 0
        model = memory.build_if_it_fits(build, settings, learners)
    model.check_envs()
    if saved:
        unused_settings.check(model, saved.settings)
        model.check_can_resume(saved.state)
        model.load(saved.policy, resumes=True)
        return
    model.check_can_start()
    if trial.initial_weights:
        model.load(policy := read_policy(trial.initial_weights), resumes=False)
        earlier = earlier or policy["trained_with"]["settings"]  # which `carry` may have copied
    unused_settings.check(model, earlier)
