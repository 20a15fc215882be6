"""Get proposals from one of Tune's searchers, and tell it of the trials before a resume."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from ray.tune.search import ConcurrencyLimiter, Repeater, Searcher
from ray.tune.search.hyperopt import HyperOptSearch
from ray.tune.utils.util import flatten_dict, unflatten_dict  # type: ignore[attr-defined]

from rollcast.errors import InputError, notices
from rollcast.experiment import tune_private, tune_spaces
from rollcast.experiment.spec import ExperimentSpec, Params
from rollcast.settings import search
from rollcast.storage.records import TrialRecord
from rollcast.sweep.tune.trial import TuneTrial, key_of


class TuneSearcher:
    def __init__(
        self, spec: ExperimentSpec, searcher: Any, metric: str, earlier: list[TrialRecord]
    ) -> None:
        """`earlier` are the search's trials so far."""
        self.searcher, self.name, self._spaces = searcher, type(searcher).__name__, spec.spaces
        inner, self._repeats = searcher, 1
        while isinstance(inner, ConcurrencyLimiter | Repeater):
            self._repeats *= inner.repeat if isinstance(inner, Repeater) else 1
            inner = inner.searcher
        self._inner, self.metric = inner, inner.metric or metric
        spaces = [each for space in spec.spaces for each in space.with_nested()]
        self._by_key = {key_of(space.name, spec): space for space in spaces}
        self._earlier = earlier
        if self._repeats == 1:  # a searcher may propose nothing until it has results
            self._earlier = sorted(earlier, key=lambda record: record.status != "TERMINATED")
        own = [space.name for space in spec.spaces]  # which `env` is not, even if it is searched
        proposed = [{k: r.params[k] for k in own} for r in self._earlier[:: self._repeats]]
        points = [self._point(params) for params in proposed]
        self._repeats_earlier = bool(points) and tune_private.propose_first(inner, points)
        self._not_again = proposed * self._repeats
        self._asked = 0
        self._is_finished = False
        self._ids: dict[str, str] = {}  # under which the searcher knows each trial
        domains = {key: _domain(space) for key, space in self._by_key.items()}
        if not isinstance(inner, HyperOptSearch):  # it fails on given points in a nested space
            domains = unflatten_dict(domains)
        try:
            took_spaces = searcher.set_search_properties(
                self.metric, inner.mode or spec.sweep.mode, domains
            )
        except ValueError as error:
            raise InputError(f"`sweep.searcher`: {error}") from None
        if not took_spaces:
            notices.warning(
                "%s keeps a search space of its own, so the experiment's spaces only say which "
                "settings it proposes.",
                self.name,
            )

    def suggest(self, trial_id: str) -> Params | None:
        """Return None if the searcher waits for results, or has finished."""
        asked_as = self._ids.setdefault(trial_id, trial_id)
        is_repeat = self._asked % self._repeats != 0
        # After a resume, a seeded searcher makes its first random draws again.
        while (params := self._ask(asked_as)) in self._not_again and not is_repeat:
            self._not_again.remove(params)
            self.searcher.on_trial_complete(asked_as, error=True)
            asked_as = self._ids[trial_id] = f"{trial_id}-{len(self._not_again)}"
        return params

    def _ask(self, trial_id: str) -> Params | None:
        point = None if self._is_finished else self.searcher.suggest(trial_id)
        self._is_finished |= point == Searcher.FINISHED
        if point is None or self._is_finished:
            return None
        self._asked += 1
        values = flatten_dict(point)
        values.pop("__trial_index__", None)  # from Tune's Repeater
        if values.keys() != self._by_key.keys():
            raise InputError(
                f"`sweep.searcher`: {self.name} proposes {sorted(values)}, but the experiment has "
                f"search spaces for {sorted(self._by_key)}."
            )
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
        proposed = {space.name: plain[key] for key, space in self._by_key.items()}
        return {space.name: _value(space, proposed) for space in self._spaces}

    def on_result(self, trial: TuneTrial) -> None:
        if trial.has_value(self.metric):
            self.searcher.on_trial_result(self._id_of(trial), trial.flat_result)

    def on_end(self, trial: TuneTrial) -> None:
        failed = trial.record.status == "ERROR" or not trial.has_value(self.metric)
        result = None if failed else trial.flat_result
        self.searcher.on_trial_complete(self._id_of(trial), result=result, error=failed)

    def _id_of(self, trial: TuneTrial) -> str:
        return self._ids.get(trial.trial_id, trial.trial_id)

    def replay(self, by_id: Mapping[str, TuneTrial]) -> set[str]:
        """Tell the searcher of earlier trials. Returns the ids that it cannot be told more of."""
        unknown, told, trials = set(), 0, [by_id[record.id] for record in self._earlier]
        for trial in trials:
            if self._repeats_earlier and self._ask(trial.trial_id) == trial.record.params:
                told += 1
                if trial.is_finished():
                    self.on_end(trial)
            else:
                unknown.add(trial.trial_id)
                told += trial.is_finished() and self._add_evaluated(trial)
        if trials:
            notices.warning(
                "%s starts anew, and has been told of %d of the %d earlier trials. Its random "
                "state is not restored.",
                *(self.name, told, len(trials)),
            )
        return unknown

    def _add_evaluated(self, trial: TuneTrial) -> bool:
        metric = self.metric
        if not (isinstance(metric, str) and trial.has_value(metric)):
            return False
        try:
            self._inner.add_evaluated_point(self._point(trial.record.params), trial.latest[metric])
        except NotImplementedError:
            return False
        return True

    def _point(self, params: Params) -> dict[str, Any]:
        """Each space needs a value, also one in an option that these params do not take."""
        numbers: dict[str, Any] = {}
        for space in self._spaces:
            numbers |= space.coordinates(params[space.name])
        point = {}
        for key, space in self._by_key.items():
            is_listed = space.kind in search.LISTED
            number = numbers.get(space.name, 0 if is_listed else space.extremes()[0])
            by_value = is_listed and not _goes_by_index(space)
            point[key] = space.arguments[number] if by_value else number
        return point


def _goes_by_index(space: search.Space) -> bool:
    """Searchers do not take lists and mappings as choices, or hand them back changed."""
    return space.kind in search.LISTED and any(isinstance(v, list | dict) for v in space.arguments)


def _domain(space: search.Space) -> Any:
    if _goes_by_index(space):
        space = dataclasses.replace(space, arguments=list(range(len(space.arguments))))
    return tune_spaces.domain_of(space)


def _value(space: search.Space, proposed: Mapping[str, Any]) -> Any:
    own = proposed[space.name]
    if not _goes_by_index(space):
        return own
    return space.option(own, {s.name: _value(s, proposed) for s in space.nested.get(own, ())})
