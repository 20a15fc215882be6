"""Get proposals from one of Tune's searchers, and tell it of the trials before a resume."""

import dataclasses
from typing import Any

import numpy as np
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.search.hyperopt import HyperOptSearch
from ray.tune.utils.util import flatten_dict, unflatten_dict  # type: ignore[attr-defined]

from rollcast.errors import InputError, notices
from rollcast.experiment import tune_private, tune_spaces
from rollcast.experiment.spec import ExperimentSpec, Params
from rollcast.settings import search
from rollcast.sweep.tune_trial import TuneTrial, keys_of


class TuneSearcher:
    def __init__(
        self, spec: ExperimentSpec, searcher: Any, metric: str, earlier: list[Params]
    ) -> None:
        """`earlier` has the params of the trials that `replay` will get, in the same order."""
        self.searcher, self.name = searcher, type(searcher).__name__
        self._spaces = {"/".join(keys_of(space.name)): space for space in spec.spaces}
        inner = searcher.searcher if isinstance(searcher, ConcurrencyLimiter) else searcher
        points = [self._point(params) for params in earlier]
        self._repeats_earlier = bool(points) and tune_private.propose_first(inner, points)
        self._is_finished = False
        self._earlier = list(earlier)
        self._ids: dict[str, str] = {}  # under which the searcher knows each trial
        domains = {key: _domain(space) for key, space in self._spaces.items()}
        if not isinstance(inner, HyperOptSearch):  # it fails on given points in a nested space
            domains = unflatten_dict(domains)
        try:
            took_spaces = searcher.set_search_properties(
                searcher.metric or metric, searcher.mode or spec.sweep.mode, domains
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
        # After a resume, a seeded searcher makes its first random draws again.
        while (params := self._ask(asked_as)) is not None and params in self._earlier:
            self._earlier.remove(params)
            self.searcher.on_trial_complete(asked_as, error=True)
            asked_as = self._ids[trial_id] = f"{trial_id}-{len(self._earlier)}"
        return params

    def _ask(self, trial_id: str) -> Params | None:
        point = None if self._is_finished else self.searcher.suggest(trial_id)
        self._is_finished |= point == Searcher.FINISHED
        if point is None or self._is_finished:
            return None
        values = flatten_dict(point)
        values.pop("__trial_index__", None)  # from Tune's Repeater
        if values.keys() != self._spaces.keys():
            raise InputError(
                f"`sweep.searcher`: {self.name} proposes {sorted(values)}, but the experiment has "
                f"search spaces for {sorted(self._spaces)}."
            )
        return {space.name: _value(space, values[key]) for key, space in self._spaces.items()}

    def on_result(self, trial: TuneTrial) -> None:
        if trial.has_value(self.searcher.metric):
            self.searcher.on_trial_result(self._id_of(trial), trial.latest)

    def on_end(self, trial: TuneTrial) -> None:
        failed = trial.record.status == "ERROR" or not trial.has_value(self.searcher.metric)
        self.searcher.on_trial_complete(
            self._id_of(trial), None if failed else trial.latest, failed
        )

    def _id_of(self, trial: TuneTrial) -> str:
        return self._ids.get(trial.trial_id, trial.trial_id)

    def replay(self, trials: list[TuneTrial]) -> set[str]:
        """Tell the searcher of earlier trials. Returns the ids that it cannot be told more of."""
        unknown, told = set(), 0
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
        metric = self.searcher.metric
        if not (isinstance(metric, str) and trial.has_value(metric)):
            return False
        try:
            self.searcher.add_evaluated_point(
                self._point(trial.record.params), trial.latest[metric]
            )
        except NotImplementedError:
            return False
        return True

    def _point(self, params: Params) -> dict[str, Any]:
        point = {}
        for key, space in self._spaces.items():
            value = params[space.name]
            point[key] = space.arguments.index(value) if _goes_by_index(space) else value
        return point


def _goes_by_index(space: search.Space) -> bool:
    """Searchers do not take lists and mappings as choices, or hand them back changed."""
    return space.kind in search.LISTED and any(isinstance(v, list | dict) for v in space.arguments)


def _domain(space: search.Space) -> Any:
    if _goes_by_index(space):
        space = dataclasses.replace(space, arguments=list(range(len(space.arguments))))
    return tune_spaces.domain_of(space)


def _value(space: search.Space, proposed: Any) -> Any:
    value = proposed.item() if isinstance(proposed, np.generic) else proposed
    return space.arguments[value] if _goes_by_index(space) else value
