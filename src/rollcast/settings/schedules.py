"""Schedules of a setting over env steps: constant, linear, cosine or piecewise linear."""

import itertools
import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainValidator, TypeAdapter

from rollcast.errors import InputError
from rollcast.settings.base import Count, NonNegative, PositiveInt, Settings


class Ramp(Settings):
    """A schedule that goes from `start` to `end`, and then stays at `end`."""

    schedule: Literal["linear", "cosine"]
    start: NonNegative
    end: NonNegative = 0.0
    env_steps: PositiveInt | None = None
    """The env steps until the value is `end`. In an experiment, `stop.env_steps` by default."""


Points = list[list[float]]
_NUMBER: TypeAdapter[float] = TypeAdapter(NonNegative, config=Settings.model_config)
_STEP: TypeAdapter[int] = TypeAdapter(Count, config=Settings.model_config)


def _parse(value: Any) -> float | Ramp | Points:
    # Choosing the form here gives one error about that form, not one for each of the three.
    if isinstance(value, dict | Ramp):
        return Ramp.model_validate(value)
    if not isinstance(value, list | tuple):
        return _NUMBER.validate_python(value)
    return parse_points(value, "env_steps")


def parse_points(value: Any, unit: str) -> Points:
    is_list = isinstance(value, list | tuple) and value
    if not (is_list and all(isinstance(p, list | tuple) and len(p) == 2 for p in value)):
        raise ValueError(f"a piecewise schedule is a list of [{unit}, value] pairs.")
    points = [[_STEP.validate_python(step), _NUMBER.validate_python(v)] for step, v in value]
    if points[0][0] != 0 or any(a[0] >= b[0] for a, b in itertools.pairwise(points)):
        raise ValueError("the steps of a piecewise schedule must start at 0 and increase.")
    return points


SCHEDULED = PlainValidator(_parse, json_schema_input_type=float | Ramp | Points)
Schedule = Annotated[float | Ramp | Points, SCHEDULED]
SCHEDULED_OR_OFF = PlainValidator(
    lambda value: None if value is None else _parse(value),
    json_schema_input_type=float | Ramp | Points | None,
)
ScheduleOrOff = Annotated[float | Ramp | Points | None, SCHEDULED_OR_OFF]
_VALIDATORS = (SCHEDULED, SCHEDULED_OR_OFF)


def schedules_in(settings: Settings) -> dict[str, Schedule]:
    fields = type(settings).model_fields
    return {
        name: value
        for name, field in fields.items()
        if any(each in field.metadata for each in _VALIDATORS)
        if (value := getattr(settings, name)) is not None
    }


def with_lengths(settings: Settings, run_length: int | None, prefix: str = "") -> dict[str, Any]:
    """Return the schedules that lack `env_steps`, by setting, with `run_length` filled in."""
    changes = {}
    for name, schedule in schedules_in(settings).items():
        if isinstance(schedule, Ramp) and schedule.env_steps is None:
            if run_length is None:
                raise InputError(
                    f"The schedule of `{prefix}{name}` has no length. Give it `env_steps`, or set "
                    "`stop.env_steps` in the experiment."
                )
            changes[name] = schedule.replace(env_steps=run_length)
    return changes


def end_of(schedule: Schedule) -> int:
    """Return the env step from which the value stays constant."""
    if isinstance(schedule, list):
        return int(schedule[-1][0])
    return (schedule.env_steps or 0) if isinstance(schedule, Ramp) else 0


def value_at(schedule: Schedule, env_steps: int) -> float:
    if isinstance(schedule, list):
        steps, values = zip(*schedule, strict=True)
        return float(np.interp(env_steps, steps, values))
    if not isinstance(schedule, Ramp):
        return schedule
    assert schedule.env_steps is not None, "settings are resolved before they are used"
    done = min(env_steps / schedule.env_steps, 1.0)
    if schedule.schedule == "cosine":
        done = (1 - math.cos(math.pi * done)) / 2
    return (1 - done) * schedule.start + done * schedule.end
