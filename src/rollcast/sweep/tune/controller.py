"""The controller of a sweep that has a searcher, scheduler, stopper or callbacks of Tune's."""

import copy
import dataclasses
import itertools
from typing import Any

from ray.tune.callback import CallbackList
from ray.tune.stopper import NoopStopper

from rollcast.errors import InputError, notices, suggestion
from rollcast.experiment import given_names, sweep_metric, tune_objects
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.experiment.spec import ExperimentSpec, Params
from rollcast.metrics import ITERATION
from rollcast.settings.study import Cell
from rollcast.storage.history import Row
from rollcast.storage.records import EndedBy, Status, TrialRecord
from rollcast.storage.runs import RunFolder
from rollcast.sweep import searchers
from rollcast.sweep.controller import SweepController
from rollcast.sweep.needed_trials import source_of
from rollcast.sweep.tune.scheduler import TuneScheduler
from rollcast.sweep.tune.searcher import TuneSearcher
from rollcast.sweep.tune.trial import LOG_FOLDER, TuneTrial

_MAX_PENDING = 200  # HyperBand fills its brackets, and PBT its population, from waiting trials
_ASKS = 100  # BayesOpt returns None in place of a duplicate, and is then to be asked again


@dataclasses.dataclass(frozen=True)
class TuneParts:
    """Those of one method on one env, whose results are the only ones that they see."""

    searcher: TuneSearcher | None
    scheduler: TuneScheduler | None
    stopper: Any
    callbacks: CallbackList
    """Only the first cell's are used, and they hear of every trial."""

    @classmethod
    def by_cell(
        cls, spec: ExperimentSpec, given: tune_objects.Given, run: RunFolder | None = None
    ) -> dict[Cell, "TuneParts"]:
        """Build and check what `sweep` names. `run` is the run to resume."""
        records = [folder.record() for folder in run.trials()] if run else []
        searched = [record for record in records if record.phase == "search"]
        found: dict[Cell, TuneParts] = {}
        for cell, own in spec.cells.items():
            objects = dict(given)
            if len(spec.cells) > 1:
                objects |= copy.deepcopy({k: v for k, v in given.items() if k != "callbacks"})
            earlier = [record for record in searched if spec.spec_of(record) is own]
            with cell.named_in_errors():
                found[cell] = cls._of(own, objects, earlier, has_callbacks=not found)
        return found

    @classmethod
    def _of(
        cls,
        spec: ExperimentSpec,
        given: tune_objects.Given,
        earlier: list[TrialRecord],
        has_callbacks: bool,
    ) -> "TuneParts":
        folders = spec.values["config"].get("python_path", [])
        built = {
            key: tune_objects.build(spec.sweep, key, given, folders)
            for key in tune_objects.BASE_CLASSES
            if has_callbacks or key != "callbacks"
        }
        metric = sweep_metric.key_of(spec.sweep.metric, spec.trial_spec(next(spec.extremes())))
        names = given_names.metric_names(spec) | {spec.sweep.metric: metric}
        for part in built["searcher"] + built["scheduler"]:
            if names.get(str(part.metric), part.metric) not in (None, metric):
                notices.warning(
                    "%s goes by `%s`, and the ranking by `sweep.metric`, which is `%s`.",
                    *(type(part).__name__, part.metric, metric),
                )
        searcher, scheduler = (next(iter(built[key]), None) for key in ("searcher", "scheduler"))
        return cls(
            TuneSearcher(spec, searcher, metric, earlier) if searcher and spec.spaces else None,
            scheduler and TuneScheduler(spec, scheduler, metric, searcher),
            next(iter(built["stopper"]), NoopStopper()),
            CallbackList(built.get("callbacks", [])),
        )


class TuneSweepController(SweepController):
    def __init__(self, spec: ExperimentSpec, run: RunFolder, parts: dict[Cell, TuneParts]) -> None:
        super().__init__(spec, run)
        self._parts, self._first = parts, next(iter(parts.values()))
        self._callbacks = self._first.callbacks
        self._schedulers = {cell: own.scheduler for cell, own in parts.items() if own.scheduler}
        self._tune_trials: dict[str, TuneTrial] = {}
        self._has_started = False
        self._steps = 0
        self._unknown_to_searcher: set[str] = set()
        self._checkpoints: dict[str, str] = {}  # the last that callbacks were told of
        self._copied: dict[str, object] = {}  # the last checkpoint that a scheduler gave a trial

    @property
    def is_out_of_time(self) -> bool:
        ended = (self._parts[cell].stopper.stop_all() for cell in self.spec.searches)
        return super().is_out_of_time or (not self._search_is_over and all(ended))

    def start(self) -> None:
        super().start()
        self._has_started = True
        if self._callbacks or any(s.sweep.mutations is not None for s in self.spec.cells.values()):
            (self.run.path / LOG_FOLDER).mkdir(exist_ok=True)
        self._callbacks.setup(
            stop=self._first.stopper,
            num_samples=self.spec.sweep.num_samples,
            total_num_samples=self.expected_trials,
        )
        self._tune_trials = {record.id: self._new_trial(record) for record in self.trials.values()}
        for cell, parts in self._parts.items():
            self._replay(
                parts, {k: t for k, t in self._tune_trials.items() if t.record.cell == cell}
            )

    def _new_trial(self, record: TrialRecord) -> TuneTrial:
        return TuneTrial(self.spec.spec_of(record), self.run, record)

    def _replay(self, parts: TuneParts, trials: dict[str, TuneTrial]) -> None:
        """Bring the searcher, the scheduler and the stopper up to date with the earlier trials."""
        histories = {trial: self._saved_rows(trial) for trial in trials.values()}
        finished = {key for key, trial in trials.items() if not self._can_continue(trial.record)}
        if parts.scheduler:
            searched = {t: rows for t, rows in histories.items() if t.record.phase == "search"}
            parts.scheduler.replay(searched, finished)
        for trial, rows in histories.items():
            trial.latest = {}
            for row in rows:
                trial.report(row, is_last=False)
                self._asks_to_stop(trial)
            if trial.trial_id in finished:
                trial.set_status("TERMINATED")
        if parts.searcher:
            self._unknown_to_searcher |= parts.searcher.replay(trials) | finished

    def _saved_rows(self, trial: TuneTrial) -> list[Row]:
        folder = self.run.trial(trial.trial_id)
        last = (folder.progress() or {"iterations": 0})["iterations"]
        return [row for row in folder.history if row[ITERATION] <= last]

    def on_start(self, trial_id: str) -> None:
        super().on_start(trial_id)
        trial = self._tune_trials[trial_id]
        if trial.status == "PENDING" or not self._scheduler_of(trial):
            trial.set_status("RUNNING")
        if self._callbacks:
            trial.init_local_path()
        self._tell("on_trial_start", trial=trial)
        if self._callbacks and self.run.trial(trial_id).latest_checkpoint():
            self._tell("on_trial_restore", trial=trial)

    def on_result(self, trial_id: str, result: TrialResult) -> None:
        trial = self._tune_trials[trial_id]
        self._steps += 1
        self._tell("on_step_begin")
        if result.latest and result.latest[ITERATION] != trial.latest.get(ITERATION):
            self._report(trial, result)
        super().on_result(trial_id, result)
        self._carry_out_decisions()
        self._tell("on_step_end")

    def _report(self, trial: TuneTrial, result: TrialResult) -> None:
        trial.report(result.latest, is_last=result.state == "finished")
        scheduler, searcher = self._scheduler_of(trial), self._searcher_of(trial)
        is_stopped = self._asks_to_stop(trial)
        if result.state == "finished":
            self._check_was_reported(trial)
        elif is_stopped:
            trial.record.ended_by_stopper = True
            if scheduler:
                scheduler.stop_trial(trial)
            trial.set_status("TERMINATED")
        elif scheduler:
            self._propose_ahead()
            scheduler.on_result(trial)
        if searcher and not trial.is_finished():
            searcher.on_result(trial)
        trial.last_result["done"] |= trial.is_finished()
        self._tell("on_trial_result", trial=trial, result=trial.last_result)
        self._tell_of_checkpoint(trial)

    def _asks_to_stop(self, trial: TuneTrial) -> bool:
        """A stopper may look a metric up by its flat key, or in the nested result."""
        stopper = self._parts[trial.record.cell].stopper
        if trial.record.phase != "search" and stopper.stop_all():
            return False  # that has ended the search, which these trials follow
        if len(self.spec.searches) > 1 and stopper.stop_all():
            return True  # the other cells go on, so the whole search is not ended
        has_score = trial.has_value(trial.record.metric)
        result = trial.last_result | trial.flat_result
        try:
            return bool(stopper(trial.trial_id, result))
        except KeyError as error:
            if not has_score:  # as with a scheduler, a trial with no score yet goes on
                return False
            hint = suggestion(error.args[0], trial.latest)
            raise InputError(f"`sweep.stopper`: trials report no {error}.{hint}") from None

    def _check_was_reported(self, trial: TuneTrial) -> None:
        own = self._parts[trial.record.cell]
        parts = {"searcher": own.searcher, "scheduler": own.scheduler and own.scheduler.scheduler}
        for key, part in parts.items():
            metric = part and part.metric
            is_own = isinstance(metric, str) and metric != trial.record.metric
            if is_own and metric not in trial.latest and trial.has_value(trial.record.metric):
                hint = suggestion(metric, trial.latest)
                raise InputError(f"`sweep.{key}`: trials report no `{metric}`.{hint}")

    def _carry_out_decisions(self) -> None:
        """A live trial is asked to save and pause. All else happens once it has."""
        for trial in list(self._tune_trials.values()):
            record = trial.record
            if record.id in self.live:
                if trial.must_save or trial.status in ("PAUSED", "TERMINATED"):
                    self.pausing.add(record.id)
            elif trial.status == "TERMINATED" and record.status not in ("TERMINATED", "ERROR"):
                self._set_status(
                    record, "TERMINATED", "stop" if record.ended_by_stopper else "scheduler"
                )

    def _set_status(
        self,
        trial: TrialRecord,
        status: Status,
        ended_by: EndedBy | None = None,
        error: str | None = None,
    ) -> None:
        super()._set_status(trial, status, ended_by, error)
        seen = self._tune_trials[trial.id]
        scheduler, searcher = self._scheduler_of(seen), self._searcher_of(seen)
        if status == "PAUSED":
            seen.must_save = False
            if seen.status == "RUNNING":
                seen.set_status("PENDING")
            self._tell_of_checkpoint(seen)
        elif status in ("TERMINATED", "ERROR"):
            if error:
                seen.record_error(error)
            if scheduler:
                (scheduler.on_error if error else scheduler.stop_trial)(seen)
            seen.set_status(status)
            if searcher:
                searcher.on_end(seen)
            self._tell_of_checkpoint(seen)
            self._tell("on_trial_error" if error else "on_trial_complete", trial=seen)

    def on_failure(self, trial_id: str, cause: str, is_loss: bool = False) -> None:
        super().on_failure(trial_id, cause, is_loss)
        if self.trials[trial_id].status == "PAUSED" and not self.is_interrupted:
            self._tune_trials[trial_id].record_error(cause)
            self._tell("on_trial_recover", trial=self._tune_trials[trial_id])
            self._carry_out_decisions()

    def finish(self) -> None:
        super().finish()
        if self._has_started:
            self._tell("on_experiment_end", trials=list(self._tune_trials.values()))
            if any((self.run.path / LOG_FOLDER).glob("*")):
                self.run.store.upload(self.run.path / LOG_FOLDER)

    def _tell(self, hook: str, **arguments: Any) -> None:
        if self._callbacks:
            if hook != "on_experiment_end":
                arguments |= {"iteration": self._steps, "trials": list(self._tune_trials.values())}
            getattr(self._callbacks, hook)(**arguments)

    def _tell_of_checkpoint(self, trial: TuneTrial) -> None:
        if not (self._callbacks and (checkpoint := trial.checkpoint)):
            return
        if checkpoint.path not in (trial.path, self._checkpoints.get(trial.trial_id)):
            self._checkpoints[trial.trial_id] = checkpoint.path
            self._tell("on_checkpoint", trial=trial, checkpoint=checkpoint)
            self._tell("on_trial_save", trial=trial)

    def _scheduler_of(self, trial: TuneTrial) -> TuneScheduler | None:
        return self._schedulers.get(trial.record.cell) if trial.record.phase == "search" else None

    def _searcher_of(self, trial: TuneTrial) -> TuneSearcher | None:
        is_known = (
            trial.record.phase == "search" and trial.trial_id not in self._unknown_to_searcher
        )
        return self._parts[trial.record.cell].searcher if is_known else None

    def _propose(self, cell: Cell, number: int) -> Params | None:
        searcher = self._parts[cell].searcher
        if self._parts[cell].stopper.stop_all():
            return None
        if not (searcher and self._has_started):  # `would_train` must use no proposal up
            return super()._propose(cell, number)
        trials = self._trials_in("search", cell)
        has_results_to_come = any(t.status not in ("TERMINATED", "ERROR") for t in trials)
        for _ in range(1 if has_results_to_come else _ASKS):
            if params := searcher.suggest(f"{len(self.trials):05d}"):
                return searchers.env_of(source_of(self.spec, cell), number) | params
        if not has_results_to_come:
            notices.warning("%s proposes no more than %d trials.", searcher.name, len(trials))
        return None

    def _add(self, seed: int, **fields: Any) -> TrialRecord:
        record = super()._add(seed, **fields)
        trial = self._tune_trials[record.id] = self._new_trial(record)
        if scheduler := self._scheduler_of(trial):
            scheduler.add(trial)
        return record

    def _propose_ahead(self) -> None:
        """A searcher that learns from results proposes as late as it can."""
        wanted = len(self.spec.searches) * (1 if self._goes_by_results else _MAX_PENDING)
        waiting = sum(record.status == "PENDING" for record in self.trials.values())
        for record in itertools.islice(self._unproposed, max(wanted - waiting, 0)):
            if record is None:
                break
            if record.cell not in self._schedulers:
                self._queue.append(record)

    def _look_ahead(self) -> TrialRecord | None:
        if (record := super()._look_ahead()) and record.cell in self._schedulers:
            self._update(self._tune_trials[record.id])
        return record

    def _fill_queue(self) -> None:
        if self._schedulers:
            self._carry_out_decisions()  # first, as the searcher may wait for the trials that end
            self._propose_ahead()
            busy = {self.trials[trial_id].cell for trial_id in self.live}
            others = [record for record in self._queue if record.cell not in self._schedulers]
            self._queue.clear()
            for cell, scheduler in self._schedulers.items():
                ready = (
                    t for t in scheduler.ready(cell not in busy) if t.trial_id not in self.live
                )
                self._queue.extend(trial.record for trial in ready if self._update(trial))
            self._queue.extend(others)
        if len(self._schedulers) < len(self.spec.searches):
            super()._fill_queue()

    def _update(self, trial: TuneTrial) -> bool:
        """Give a waiting trial the config and the weights that the scheduler chose for it.

        Returns False if that must wait until the trial that it copies has saved.
        """
        record, source = trial.record, trial.latest_checkpoint_result
        is_new = source is not None and source is not self._copied.get(record.id)
        if not is_new and not trial.has_new_config:
            return True
        donor = self.trials[source.checkpoint.trial_id] if source and is_new else record
        if donor is not record and (donor.id in self.pausing or not self._inherit(record, donor)):
            return False
        self._copied[record.id] = source
        trial.record_new_config(donor)
        return True

    def _inherit(self, record: TrialRecord, donor: TrialRecord) -> bool:
        self._refresh(donor.id)
        source = self.run.trial(donor.id).latest_checkpoint()
        try:
            if source is None:
                raise InputError(f"Trial {donor.id} has no checkpoint for trial {record.id}.")
            self.run.trial(record.id).inherit(source)
        except (InputError, FileNotFoundError):
            if donor.id in self.live:  # it has just replaced that checkpoint with a newer one
                return False
            raise
        return True

    def _request_for(self, trial: TrialRecord) -> TrialRequest:
        return dataclasses.replace(super()._request_for(trial), reports_each_iteration=True)
