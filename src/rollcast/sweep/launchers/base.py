"""What the launchers share. It imports no Ray, which a single trial does without."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence

from rollcast.distributed.placement import Placement, local_resources
from rollcast.experiment.trial_spec import TrialSpec


@dataclasses.dataclass(frozen=True)
class LaunchResult:
    has_trained: bool = False
    interrupted: bool = False
    had_bad_input: bool = False


def check_fits_this_machine(trial_specs: Sequence[TrialSpec], cpus: int | None = None) -> None:
    supply = local_resources(cpus)
    for placement in placements(trial_specs):
        placement.check_fits([supply], cpu_advice=", or oversubscribe with --cpus")


def placements(trial_specs: Sequence[TrialSpec]) -> list[Placement]:
    each_trial = (Placement.of(trial_spec.settings) for trial_spec in trial_specs)
    return list({repr(placement): placement for placement in each_trial}.values())


@contextlib.contextmanager
def quiet_tune_log() -> Iterator[None]:
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
