"""Chooses the size of each shape's packs, and each trial's slot.

A member's bits depend on both, so they are saved: sizes in `packs.json`, and slots in `trial.json`.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

from rollcast import seeding
from rollcast.distributed.gpu_shares import Machines
from rollcast.distributed.placement import Placement, Resources
from rollcast.engine.gpu_choice import GpuGain
from rollcast.engine.memory import bytes_to_train
from rollcast.engine.pack_size import choose_pack
from rollcast.engine.state import DriverState
from rollcast.errors import InputError, notices
from rollcast.experiment.spec import ExperimentSpec
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.settings.study import Cell
from rollcast.storage.formats import PACKS
from rollcast.storage.records import Phase, TrialRecord
from rollcast.storage.runs import RunFolder
from rollcast.sweep import searchers
from rollcast.sweep.packs.shapes import Group, Shapes, Survey

_MOST_EXAMPLES = 256  # of a larger search, shapes are counted in a sample
_FEWEST_OF_A_SHAPE = 4
_ROUNDS = 8  # a search that goes by results runs at most one in this many of its trials at once
_MEMORY_MARGIN = 2


@dataclasses.dataclass(frozen=True)
class PackSpec:
    """What all packs of one shape have in common."""

    phase: Phase
    params: dict[str, Any]
    """These and `changes` are those of one trial of that shape."""
    changes: list[dict[str, Any]]
    literals: list[str]
    size: int
    is_fused: bool
    device_memory: int | None
    """The bytes of the GPU that the size was chosen for, or None for a CPU."""
    method: str | None = None
    env_name: str | None = None

    @functools.cached_property
    def example(self) -> TrialRecord:
        own = {name: getattr(self, name) for name in ("changes", "method", "env_name")}
        return TrialRecord("", 0, self.params, self.phase, **own)


@dataclasses.dataclass(frozen=True)
class PlacedPack:
    """A `PackSpec` on the machines of this launch."""

    size: int
    is_fused: bool
    bundles: list[Resources]


class PackPlan:
    """Call `check`, then `fit` once the machines are known, and then `start`."""

    def __init__(self, spec: ExperimentSpec, resumed: RunFolder | None = None) -> None:
        self._spec, self._sweep, self._shapes = spec, spec.sweep, Shapes(spec)
        self._is_saved = bool(resumed and (resumed.path / PACKS.file).is_file())
        # Trials that began with no plan, as in earlier releases, go on as they began.
        phases = (spec.num_search_trials, spec.num_confirm_trials, spec.num_score_trials)
        may_pack = spec.may_pack(max(phases))
        self._is_on = self._is_saved or (may_pack and not (resumed and resumed.trials()))
        saved = PACKS.read(resumed)["packs"] if resumed and self._is_saved else []
        self._specs = [PackSpec(**each) for each in saved]
        self._members = collections.Counter[int | None]()
        self._lines: list[str] = []
        self._surveyed: set[tuple[Phase, str]] = set()
        self._run: RunFolder | None = None
        self.packs: list[PlacedPack] = []
        """A trial's `pack` is an index into this. A size of 1 means that it trains alone."""
        self.packs_all = True
        """Whether every trial of the search is expected to be packed."""

    def check(self) -> None:
        """Refuse a `sweep.pack` that can have no effect."""
        if self._sweep.pack in ("auto", 1) or self._survey.groups:
            return
        later, spec = list(self._untuned), self._spec
        for example in {each.cell: each for each in reversed(self._examples)}.values():
            confirm = spec.spec_of(example).sweep.confirm
            seeds = max(len(spec.scoring_seeds(example.cell)), confirm.seeds if confirm else 0)
            later += [example] * seeds
        if (survey := self._shapes.survey(later, 2)).groups:
            return
        raise InputError(
            f"`sweep.pack: {self._sweep.pack}` has no effect: each trial trains alone, as "
            f"{_either(self._survey.reasons or survey.reasons)}."
        )

    def fit(self, machines: Machines) -> None:
        self._machines, self.packs = machines, []
        if self._is_saved:
            self.packs = list(map(self._placed, self._specs))
        elif self._is_on:
            self._specs, self._lines, searched = [], [], self._spec.num_search_trials
            if searched and self._spec.may_pack(searched):
                weight = searched / len(self._examples)
                self._add(self._survey, "search", weight, searched, self._at_once)
            self._surveyed.clear()
            self._add_known(self._untuned)

    def start(self, run: RunFolder, trials: Iterable[TrialRecord]) -> None:
        self._run = run
        self._members.update(trial.pack for trial in trials)
        if self._is_on and not self._is_saved:
            self._save()

    def add_later(self, trials: list[TrialRecord]) -> None:
        """Plan for the trials that confirm or score, whose shapes are known only now."""
        if self._run and self._is_on and self._add_known(trials):
            self._save()

    def _add_known(self, trials: list[TrialRecord]) -> bool:
        """Returns whether any of them had not been planned for."""
        if not self._spec.may_pack(len(trials)):
            return False
        new = (trial for trial in trials if (trial.phase, trial.setting) not in self._surveyed)
        if unplanned := [trial for trial in new if self._number_of(trial) is None]:
            self._surveyed.update((trial.phase, trial.setting) for trial in unplanned)
            at_once = self._sweep.max_concurrent_trials or math.inf
            survey = self._shapes.survey(unplanned, self._fewest)
            self._add(survey, trials[0].phase, 1, len(trials), at_once)
        return bool(unplanned)

    def assign(self, trial: TrialRecord) -> None:
        """Give a new trial its pack and, unless it is to take any that is free, its slot."""
        if (number := self._number_of(trial)) is None:
            return
        trial.pack, sweep = number, self._spec.spec_of(trial).sweep
        if trial.phase != "search" or not sweep.goes_by_results:
            trial.slot = self._members[number] % self._specs[number].size
        self._members[number] += 1

    def pack_of(self, trial: TrialRecord) -> PlacedPack | None:
        if trial.pack is None or trial.left_pack or trial.pack >= len(self.packs):
            return None
        return self.packs[trial.pack] if self.packs[trial.pack].size > 1 else None

    def still_fits(self, trial: TrialRecord) -> bool:
        """PBT, or a resume's overrides, may have changed a trial's shape."""
        return self._number_of(trial) == trial.pack

    @property
    def total_size(self) -> int:
        """The slots in one pack of each shape."""
        return sum(pack.size for pack in self.packs if pack.size > 1)

    @property
    def uses_gpus(self) -> bool:
        return any(pack.bundles[0]["GPU"] for pack in self.packs)

    @property
    def most_at_once(self) -> float:
        """How many trials of the search may run at once."""
        if self._sweep.max_concurrent_trials or not self.total_size:
            return self._sweep.max_concurrent_trials or math.inf
        return max(self._at_once, *(pack.size for pack in self.packs))

    @functools.cached_property
    def _at_once(self) -> float:
        sweep = self._sweep
        goes_by_results = any(own.sweep.goes_by_results for own in self._spec.searches.values())
        is_held_back = sweep.pack == "auto" and goes_by_results
        own = self._spec.num_search_trials // _ROUNDS if is_held_back else math.inf
        return sweep.max_concurrent_trials or own

    @property
    def _fewest(self) -> int:
        return _FEWEST_OF_A_SHAPE if self._sweep.pack == "auto" else 2

    @functools.cached_property
    def _examples(self) -> list[TrialRecord]:
        """The search's proposals, or a sample that has the same share of each cell's."""
        searches = self._spec.searches if self._spec.is_study else {Cell(): self._spec}
        is_random = all(spec.sweep.searcher == "random" for spec in searches.values())
        total = sum(spec.num_proposals for spec in searches.values())
        found = []
        for cell, spec in searches.items():
            count = spec.num_proposals
            size = max(min(count if is_random else 4 * count, _MOST_EXAMPLES * count // total), 1)
            rng = seeding.generator(spec.sweep_seed, seeding.Stream.SEARCH)
            if spec.sweep.searcher == "random":
                numbers = sorted(rng.choice(count, size, replace=size > count).tolist())
                proposals = [searchers.draw(spec, number) for number in numbers]
            else:
                proposals = [{s.name: s.sample(rng) for s in spec.spaces} for _ in range(size)]
            found += [TrialRecord("", spec.seeds[0], each, **cell._asdict()) for each in proposals]
        return found

    @functools.cached_property
    def _untuned(self) -> list[TrialRecord]:
        """A study's trials that wait for no search."""
        return [
            TrialRecord("", seed, {}, "score", **cell._asdict())
            for cell in self._spec.cells
            if cell not in self._spec.searches
            for seed in self._spec.scoring_seeds(cell)
        ]

    @functools.cached_property
    def _survey(self) -> Survey:
        share = len(self._examples) / max(self._spec.num_search_trials, 1)
        return self._shapes.survey(self._examples, self._fewest * share)

    def _number_of(self, trial: TrialRecord) -> int | None:
        for number, each in enumerate(self._specs):
            is_alike = functools.partial(self._shapes.are_equal, trial, each.example)
            if each.phase == trial.phase and is_alike(each.literals):
                return number
        return None

    def _add(self, survey: Survey, phase: Phase, weight: float, total: int, at_once: float) -> None:
        """`weight` is the number of trials that each of the survey's examples stands for."""
        reasons, packed, sizes, causes = list(survey.reasons), 0, list[int](), list[str]()
        for group in survey.groups:
            count = round(weight * len(group.examples))
            pack, reason = self._choose(group, count, total, at_once)
            if pack.size == 1:
                reasons.append(reason)
                continue
            self._specs.append(pack)
            self.packs.append(self._placed(pack))
            packed, sizes, causes = packed + count, [*sizes, pack.size], [*causes, reason]
        self.packs_all &= not reasons
        kind = f"`{phase}` " if self._spec.is_study and self._spec.searches else ""
        line = f"Each {kind}trial trains alone, as {_either(reasons)}." if reasons else ""
        if sizes:
            shapes = f" of {len(sizes)} shapes" if len(sizes) > 1 else ""
            share = f"About {packed} of the" if reasons else "The"
            line = (
                f"{share} {total} {kind}trials{shapes} train in packs of "
                f"{_either(map(str, sorted(sizes)))}, as {_either(causes)}. "
                + line.replace(f"Each {kind}trial", "Each other one", 1)
            )
        self._lines.append(line.strip())

    def _choose(self, group: Group, count: int, total: int, at_once: float) -> tuple[PackSpec, str]:
        example, machines = group.examples[0], self._machines
        trial_spec = self._shapes.trial_spec(example)
        state = self._shapes.state_of(trial_spec)
        is_on_gpu = machines.given_to(trial_spec.settings, GpuGain.of(state)).gpus.learner
        memory = (machines.gpu_memory() or None) if is_on_gpu else None
        devices = max(machines.gpus if is_on_gpu else machines.cores, 1)
        in_all = math.ceil(count / max(round(devices * count / total), 1))  # on one device
        together = max(int(min(in_all, at_once / devices)), 1)
        if self._sweep.pack != "auto":
            together = int(min(self._sweep.pack, count, at_once))
        updates = _updates_of(trial_spec)
        size, is_fused, reason = choose_pack(
            state, together, updates and updates * in_all // together, memory, 1
        )
        if self._sweep.pack != "auto":
            size, reason = together, "`sweep.pack` allows"
        elif together < in_all and choose_pack(state, in_all, updates, memory, 1).size > size:
            reason = "the search is to learn from its results as it goes"
            if self._sweep.max_concurrent_trials:
                reason = "`sweep.max_concurrent_trials` allows no more"
        if not is_on_gpu and (room := self._room_for(state)) < size:
            size, reason = room, "more would not fit in memory"
        shape = (example.phase, example.params, example.changes, group.literals)
        return PackSpec(*shape, size, is_fused, memory, *example.cell), reason

    def _room_for(self, state: DriverState) -> int:
        """Return how many members fit in each core's share of the memory."""
        needed = _MEMORY_MARGIN * bytes_to_train(state) * max(self._machines.cores, 1)
        return max(int(min(self._machines.memory / needed, 2**31)), 1)

    def _placed(self, pack: PackSpec) -> PlacedPack:
        """Keep to the pack's device and size, unless these machines cannot."""
        trial_spec, was_on_gpu = self._shapes.trial_spec(pack.example), bool(pack.device_memory)
        state, size, is_fused = self._shapes.state_of(trial_spec), pack.size, pack.is_fused
        gain = GpuGain.of(state)
        if self._is_saved:
            gain = dataclasses.replace(gain, speedup=math.inf if was_on_gpu else 0.0)
        settings = self._machines.given_to(trial_spec.settings, gain)
        memory = (self._machines.gpu_memory() or None) if settings.gpus.learner else None
        if (memory or 0) < (pack.device_memory or 0):
            cores = 1 if memory else max(self._machines.cores, 1)
            size, is_fused, _ = choose_pack(state, size, _updates_of(trial_spec), memory, cores)
        if not memory and self._is_saved:
            size = min(size, self._room_for(state))
        if size != pack.size:
            notices.warning(
                "Packs of %d do not suit this machine, so the trials go on %s, which rounds "
                "differently.",
                *(pack.size, f"in packs of {size}" if size > 1 else "alone"),
            )
        if isinstance(settings.compile, bool):
            is_fused = settings.compile
        return PlacedPack(size, is_fused, Placement.of(settings).bundles)

    def _save(self) -> None:
        assert self._run
        PACKS.write(self._run, {"packs": list(map(dataclasses.asdict, self._specs))})
        for line in filter(None, self._lines):
            notices.warning("%s", line)
        self._lines = []


def _either(reasons: Iterable[str]) -> str:
    return " or ".join(list(dict.fromkeys(reasons))[:3])


def _updates_of(trial_spec: TrialSpec) -> int | None:
    """Return roughly how many updates a trial makes, if `stop` says."""
    settings, stop = trial_spec.settings, trial_spec.experiment.stop
    steps = settings.run_length(stop.limits()) or (stop.iterations or 0) * settings.iteration_length
    if stop.updates or not steps:
        return stop.updates
    if settings.clock == "updates" and not stop.env_steps:
        return steps
    if hasattr(settings, "updates_between"):
        return int(settings.updates_between(0, steps))
    return steps * int(getattr(settings, "num_epochs", 1)) // settings.rows_per_update
