"""Sorts trials by shape. Those of one shape differ only in seeds and numbers, and can be packed."""

import collections
import contextlib
import dataclasses
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rollcast import registry
from rollcast.engine.driver import Driver
from rollcast.engine.state import DriverState
from rollcast.engine.workers import Workers
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.tensor_forms import steps_as_tensors
from rollcast.errors import CannotPack, InputError
from rollcast.experiment import member
from rollcast.experiment.spec import ExperimentSpec
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.nn import runtime
from rollcast.nn.layers import without_orthogonal_weights
from rollcast.settings import user_code
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.schedules import schedules_in, value_at
from rollcast.settings.sections import keys_that_can_change
from rollcast.storage.records import TrialRecord

_TOO_FEW = "too few other trials have its shape"
_MOST_KEPT = 2048  # resolved trials
_ON_A_CPU = {
    "num_gpus_per_learner": 0.0,
    "num_gpus_per_env_runner": 0.0,
    "deterministic_cuda": "auto",
    "compile": False,
}


@dataclasses.dataclass
class Group:
    """Trials that can share a pack."""

    examples: list[TrialRecord]
    literals: list[str]
    """The float settings that the loss reads as Python numbers, in which they are all equal."""


@dataclasses.dataclass
class Survey:
    groups: list[Group]
    reasons: list[str]
    """Why the other trials cannot be packed, each as in "it has remote workers"."""


class Shapes:
    def __init__(self, spec: ExperimentSpec) -> None:
        self._spec = spec
        self._resolved: dict[str, TrialSpec] = {}
        self._outlines: dict[tuple[str, str], str] = {}
        self._envs: dict[tuple[str, str], str] = {}
        self._built: tuple[TrialSpec, DriverState] | None = None

    def survey(self, examples: Sequence[TrialRecord], fewest: float) -> Survey:
        """Find the groups that have at least `fewest` of these trials."""
        found, by_outline = Survey([], []), collections.defaultdict(list)
        for example in examples:
            with _noting(found.reasons):
                by_outline[self._outline(example)].append(example)
        for alike in by_outline.values():
            with _noting(found.reasons):
                if len(alike) < fewest:
                    raise CannotPack(_TOO_FEW)
                self._split(alike, fewest, found)
        return found

    def _split(self, alike: list[TrialRecord], fewest: float, found: Survey) -> None:
        literals, by_details = self._try_out(alike), collections.defaultdict(list)
        for example in alike:
            with _noting(found.reasons):
                by_details[self._details(example, literals)].append(example)
        for same in by_details.values():
            if len(same) >= fewest:
                found.groups.append(Group(same, literals))
            elif literals:
                found.reasons.append(f"its loss reads `{literals[0]}` as a Python number")
            else:
                found.reasons.append(_TOO_FEW)

    def are_equal(self, trial: TrialRecord, example: TrialRecord, literals: list[str]) -> bool:
        with _noting([]):
            is_alike = self._outline(trial) == self._outline(example)
            return is_alike and self._details(trial, literals) == self._details(example, literals)
        return False

    def trial_spec(self, trial: TrialRecord) -> TrialSpec:
        """Return the trial's settings, with any seed."""
        if (setting := trial.setting) not in self._resolved:
            if len(self._resolved) == _MOST_KEPT:
                self._resolved.clear()
            self._resolved[setting] = self._spec.trial_spec_of(trial)
        return self._resolved[setting]

    def state_of(self, trial_spec: TrialSpec) -> DriverState:
        """Build the trial's networks. The last are kept, as reading a dataset can take long."""
        if not (self._built and self._built[0] is trial_spec):
            with without_orthogonal_weights():
                state = trial_spec.description.build_state(trial_spec.settings, EnvRecipe)
            self._built = trial_spec, state
        return self._built[1]

    def _can_be_built(self, trial_spec: TrialSpec) -> bool:
        with _noting([]):
            return bool(self.state_of(trial_spec))
        return False

    def _phases(self, trial: TrialRecord) -> list[AlgorithmSettings]:
        """A PBT member has already trained through all of its changes but the last."""
        phases = [settings for _, settings in self.trial_spec(trial).phases]
        is_member = trial.phase == "search" and self._spec.spec_of(trial).sweep.is_population
        return phases[-1:] if is_member else phases

    def _outline(self, trial: TrialRecord) -> str:
        """Return the part of the shape that needs no env to be built."""
        if (key := (trial.phase, trial.setting)) not in self._outlines:
            trial_spec = self.trial_spec(trial)
            if reason := why_not(trial_spec):
                raise CannotPack(reason)
            outlines = [_outline_of(trial_spec, each) for each in self._phases(trial)]
            self._outlines[key] = sys.intern(_only(outlines))
        return self._outlines[key]

    def _details(self, trial: TrialRecord, literals: list[str]) -> str:
        phases = self._phases(trial)
        numbers = [repr([getattr(each, name) for name in literals]) for each in phases]
        return _only(numbers) + self._env_shape(self.trial_spec(trial))

    def _env_shape(self, trial_spec: TrialSpec) -> str:
        """Ordinary envs need only equal spaces. Tensor envs all step by one function."""
        settings = trial_spec.settings
        if not settings.env_config or trial_spec.description.source == "dataset":
            return ""
        key = sys.intern(_outline_of(trial_spec, settings)), (config := repr(settings.env_config))
        if key not in self._envs:
            sampling = self.state_of(trial_spec).sampling
            is_ordinary = sampling and not steps_as_tensors(sampling.recipe, sampling.settings)
            self._envs[key] = repr(sampling.spec) if sampling and is_ordinary else config
        return self._envs[key]

    def _try_out(self, alike: list[TrialRecord]) -> list[str]:
        """Raise `CannotPack`, or return the floats that the loss reads as Python numbers.

        A running pack would find those too, but then its first member would decide who can stay.
        """
        trial_spec = next(filter(self._can_be_built, map(self.trial_spec, alike[:8])), None)
        if trial_spec is None:
            raise CannotPack("its env or its network cannot be built here")
        pack_class, first = _pack_class(trial_spec), trial_spec.phases[-1][1]
        with without_orthogonal_weights(), _started(trial_spec, first) as driver:
            if reason := pack_class.why_not(driver):
                raise CannotPack(reason)
        if trial_spec.experiment.run in registry.BUILT_IN:
            return []
        changes = [{}, *self._extremes(alike, _numbers(trial_spec, first))]
        shortest = getattr(pack_class, "shortest_iteration", {})
        first = first.model_copy(update={k: v for k, v in shortest.items() if hasattr(first, k)})
        changes = [change for change in changes if not change.keys() & shortest.keys()]
        pack = pack_class(len(changes), runtime.CPU, False)
        with contextlib.ExitStack() as opened:
            each_settings = (first.model_copy(update=change) for change in changes)
            drivers = [opened.enter_context(_started(trial_spec, each)) for each in each_settings]
            for slot, driver in enumerate(drivers):
                pack.join(slot, driver)
            failures: dict[int, Exception] = {}
            while not (failures or drivers[0].progress.updates):  # a buffer may have to fill first
                failures = pack.train().failures
        misfits = [slot for slot, error in failures.items() if isinstance(error, CannotPack)]
        if 0 in misfits:
            raise failures[0]
        return sorted({name for slot in misfits for name in changes[slot]})

    def _extremes(self, alike: list[TrialRecord], own: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield each number's lowest and highest value in these trials, if it is not `own`."""
        phases = [settings for each in alike for _, settings in self.trial_spec(each).phases]
        for first in {each.cell: each for each in reversed(alike)}.values():
            spec = self._spec.spec_of(first)
            ends = ({space.name: end} for space in spec.mutations for end in space.extremes())
            phases += [spec.trial_spec(first.params | end).settings for end in ends]
        for name, usual in own.items():
            values = [value for each in phases if (value := getattr(each, name)) and value != usual]
            values.sort(key=lambda value: value_at(value, 0))
            yield from ({name: value} for value in values[:1] + values[1:][-1:])


def why_not(trial_spec: TrialSpec) -> str | None:
    """Return why a trial cannot be packed, as far as its settings show."""
    settings = trial_spec.settings
    if reason := member.why_not(trial_spec):
        return reason
    if settings.needs_ray:
        return "it has remote workers"
    if max(settings.num_cpus_per_learner, settings.num_cpus_for_main_process or 0) > 1:
        return "it reserves several CPUs"
    return None


def _pack_class(trial_spec: TrialSpec) -> Any:
    return pkgutil.resolve_name(str(trial_spec.description.pack_class))


def _numbers(trial_spec: TrialSpec, settings: AlgorithmSettings) -> dict[str, Any]:
    """Return the settings that may differ in a pack. A zero may switch a term of the loss off."""
    schema, pack_class = type(settings), _pack_class(trial_spec)
    names = dict(zip(schema.names(), schema.model_fields, strict=True))
    free = {names[key] for key in keys_that_can_change(schema) if key in names}
    floats = {name for name, value in settings if isinstance(value, float)}
    free &= floats | schedules_in(settings).keys()
    free -= {"clip_rewards", *getattr(pack_class, "same_for_all", ())}  # no tensor holds those
    free |= {*getattr(pack_class, "may_differ", ())}
    return {name: value for name, value in settings if name in free and value}


def _outline_of(trial_spec: TrialSpec, settings: AlgorithmSettings) -> str:
    free = {"seed", "env_config", *_numbers(trial_spec, settings)}
    return repr([trial_spec.experiment.run, *(pair for pair in settings if pair[0] not in free)])


def _only(shapes: list[str]) -> str:
    if len(set(shapes)) > 1:
        raise CannotPack("its `changes` change its shape")
    return shapes[0]


@contextlib.contextmanager
def _started(trial_spec: TrialSpec, settings: AlgorithmSettings) -> Iterator[Driver]:
    own = {key: value for key, value in _ON_A_CPU.items() if hasattr(settings, key)}
    driver = Driver(
        trial_spec.description, user_code.with_main_code(settings.model_copy(update=own))
    )
    if driver.state.sampling and driver.state.sampling.recipe.is_simulator():  # costly to start
        raise CannotPack("its env is a simulator of its own")
    driver.start(Workers())
    try:
        yield driver
    finally:
        driver.stop()


@contextlib.contextmanager
def _noting(reasons: list[str]) -> Iterator[None]:
    """A trial that fails here trains alone, where it will work or show its own error."""
    try:
        yield
    except CannotPack as reason:
        reasons.append(str(reason))
    except InputError:
        reasons.append("its settings do not fit together")
    except Exception as error:
        reasons.append(f"trying it raised {type(error).__name__}")
