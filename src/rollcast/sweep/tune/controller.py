"""The controller of a sweep that has a searcher, scheduler, stopper or callbacks of Tune's."""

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
from rollcast.storage.history import Row
from rollcast.storage.records import EndedBy, Status, TrialRecord
from rollcast.storage.runs import RunFolder
from rollcast.sweep.controller import SweepController
from rollcast.sweep.tune.scheduler import TuneScheduler
from rollcast.sweep.tune.searcher import TuneSearcher
from rollcast.sweep.tune.trial import LOG_FOLDER, TuneTrial

_MAX_PENDING = 200  # HyperBand fills its brackets, and PBT its population, from waiting trials
_ASKS = 100  # BayesOpt returns None in place of a duplicate, and is then to be asked again


@dataclasses.dataclass(frozen=True)
class TuneParts:
    searcher: TuneSearcher | None
    scheduler: TuneScheduler | None
    stopper: Any
    callbacks: CallbackList

    @classmethod
    def of(
        cls, spec: ExperimentSpec, given: tune_objects.Given, run: RunFolder | None = None
    ) -> "TuneParts":
        """Build and check what `sweep` names. `run` is the run to resume."""
        folders = spec.values["config"].get("python_path", [])
        built = {
            key: tune_objects.build(spec.sweep, key, given, folders)
            for key in tune_objects.BASE_CLASSES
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
        records = [folder.record() for folder in run.trials()] if run else []
        earlier = [record for record in records if record.phase == "search"]
        return cls(
            searcher and TuneSearcher(spec, searcher, metric, earlier),
            scheduler and TuneScheduler(spec, scheduler, metric, searcher),
            next(iter(built["stopper"]), NoopStopper()),
            CallbackList(built["callbacks"]),
        )


class TuneSweepController(SweepController):
    def __init__(self, spec: ExperimentSpec, run: RunFolder, parts: TuneParts) -> None:
        super().__init__(spec, run)
        self._searcher, self._scheduler = parts.searcher, parts.scheduler
        self._stopper, self._callbacks = parts.stopper, parts.callbacks
        self._tune_trials: dict[str, TuneTrial] = {}
        self._has_started = False
        self._steps = 0
        self._unknown_to_searcher: set[str] = set()
        self._checkpoints: dict[str, str] = {}  # the last that callbacks were told of
        self._copied: dict[str, object] = {}  # the last checkpoint that a scheduler gave a trial

    @property
    def is_out_of_time(self) -> bool:
        return super().is_out_of_time or (not self._search_is_over and self._stopper.stop_all())

    def start(self) -> None:
        super().start()
        self._has_started = True
        if self._callbacks or self.spec.sweep.mutations is not None:
            (self.run.path / LOG_FOLDER).mkdir(exist_ok=True)
        self._callbacks.setup(
            stop=self._stopper,
            num_samples=self.spec.sweep.num_samples,
            total_num_samples=self.expected_trials,
        )
        self._tune_trials = {r.id: TuneTrial(self.spec, self.run, r) for r in self.trials.values()}
        self._replay()

    def _replay(self) -> None:
        """Bring the searcher, the scheduler and the stopper up to date with the earlier trials."""
        histories = {trial: self._saved_rows(trial) for trial in self._tune_trials.values()}
        finished = {record.id for record in self.trials.values() if not self._can_continue(record)}
        if self._scheduler:
            searched = {t: rows for t, rows in histories.items() if t.record.phase == "search"}
            self._scheduler.replay(searched, finished)
        for trial, rows in histories.items():
            trial.latest = {}
            for row in rows:
                trial.report(row, is_last=False)
                self._asks_to_stop(trial)
            if trial.trial_id in finished:
                trial.set_status("TERMINATED")
        if self._searcher:
            self._unknown_to_searcher = self._searcher.replay(self._tune_trials) | finished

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
        if trial.record.phase == "confirm" and self._stopper.stop_all():
            return False  # that has ended the search, which these trials follow
        has_score = trial.has_value(trial.record.metric)
        result = trial.last_result | trial.flat_result
        try:
            return bool(self._stopper(trial.trial_id, result))
        except KeyError as error:
            if not has_score:  # as with a scheduler, a trial with no score yet goes on
                return False
            hint = suggestion(error.args[0], trial.latest)
            raise InputError(f"`sweep.stopper`: trials report no {error}.{hint}") from None

    def _check_was_reported(self, trial: TuneTrial) -> None:
        parts = {
            "searcher": self._searcher,
            "scheduler": self._scheduler and self._scheduler.scheduler,
        }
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
        return self._scheduler if trial.record.phase == "search" else None

    def _searcher_of(self, trial: TuneTrial) -> TuneSearcher | None:
        is_known = (
            trial.record.phase == "search" and trial.trial_id not in self._unknown_to_searcher
        )
        return self._searcher if is_known else None

    def _propose(self, number: int) -> Params | None:
        if not (self._searcher and self._has_started):  # `would_train` must use no proposal up
            return super()._propose(number)
        has_results_to_come = any(
            t.status not in ("TERMINATED", "ERROR") for t in self.trials.values()
        )
        for _ in range(1 if has_results_to_come else _ASKS):
            if params := self._searcher.suggest(f"{len(self.trials):05d}"):
                return params
        if not has_results_to_come:
            notices.warning("%s proposes no more than %d trials.", self._searcher.name, number)
        return None

    def _add(self, seed: int, **fields: Any) -> TrialRecord:
        record = super()._add(seed, **fields)
        trial = self._tune_trials[record.id] = TuneTrial(self.spec, self.run, record)
        if scheduler := self._scheduler_of(trial):
            scheduler.add(trial)
        return record

    def _propose_ahead(self) -> None:
        """A searcher that learns from results proposes as late as it can."""
        wanted = _MAX_PENDING if self.spec.sweep.searcher == "random" else 1
        waiting = sum(record.status == "PENDING" for record in self.trials.values())
        for record in itertools.islice(self._unproposed, max(wanted - waiting, 0)):
            if record is None:
                break

    def _look_ahead(self) -> TrialRecord | None:
        if (record := super()._look_ahead()) and self._scheduler:
            self._update(self._tune_trials[record.id])
        return record

    def _fill_queue(self) -> None:
        if not self._scheduler:
            super()._fill_queue()
            return
        self._carry_out_decisions()  # first, as the searcher may wait for the trials that end
        self._propose_ahead()
        ready = self._scheduler.ready(is_idle=not self.live)
        self._queue.clear()
        self._queue.extend(
            t.record for t in ready if t.trial_id not in self.live and self._update(t)
        )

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
