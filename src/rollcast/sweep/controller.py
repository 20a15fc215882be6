"""The sweep controller decides which trial runs next and keeps the records, without Tune.

Each method and env has a search of its own, and all go through the phases together: the search,
its confirmation, and a study's scoring.
"""

import collections
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollcast.distributed.placement import Placement
from rollcast.errors import InputError, notices
from rollcast.experiment import sweep_metric
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.experiment.spec import ExperimentSpec, Params
from rollcast.settings import redaction, study, yaml_io
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.study import Cell
from rollcast.storage.formats import SWEEP
from rollcast.storage.records import EndedBy, Phase, Status, TrialRecord
from rollcast.storage.runs import RunFolder
from rollcast.sweep import needed_trials, pbt, ranking, searchers
from rollcast.sweep.early_stopping import EarlyStoppings
from rollcast.sweep.packs.plan import PackPlan
from rollcast.sweep.ranking import Ranking

BEST_FILE = "best.yaml"
_REFRESH_INTERVAL_S = 10.0  # how often a running trial's folder is downloaded, for W&B
_SAVE_INTERVAL_S = 2.0  # ranking takes longer with every trial, so it is not done after each
_PACKS_AHEAD = 4  # trials are proposed this far ahead, to find those that fit a pack's free slots


class SweepController:
    def __init__(self, spec: ExperimentSpec, run: RunFolder) -> None:
        self.spec, self.run, self._sweep = spec, run, spec.sweep
        self.trials = {folder.name: folder.record() for folder in run.trials()}
        self._renamed = [t for t in self.trials.values() if t.cell not in spec.cells]
        for trial in self._renamed:
            trial.method, trial.env_name = study.cell_in(spec.values, trial.cell)
        self.live: set[str] = set()
        """The trials that have been handed out, and have not paused or ended."""
        self.held: set[str] = set()
        """The trials that keep their actor while the scheduler has them wait."""
        self.pausing: set[str] = set()
        """The live trials that are to save and pause before their next iteration."""
        self.is_interrupted = False
        self.place: Callable[[AlgorithmSettings], Placement] = Placement.of
        """Says what a trial reserves. A launcher that has GPUs to share out replaces it."""
        self.plan = PackPlan(spec)
        """It has no packs, until `follow` replaces it."""
        self._working_folder = Path.cwd()
        self._restarts = collections.Counter[str]()
        self._refreshed_at: dict[str, float] = {}
        self._earlier_s = run.sweep()["search_time_s"]
        self._started_at: float | None = None
        self._search_is_over = False
        self._saved_at = 0.0
        self._later_phases = [needed_trials.confirmations, needed_trials.scorings]
        self._stoppings = EarlyStoppings(spec, run, self.trials)
        self._reads_live_folders = bool(spec.wandb) or spec.uses_tune_parts
        self._goes_by_results = any(s.sweep.searcher != "random" for s in spec.searches.values())
        self._queue = collections.deque[TrialRecord]()
        for cell, own in spec.searches.items():
            unfinished = list(filter(self._can_continue, self._trials_in("search", cell)))
            is_pbt = own.sweep.scheduler == "pbt"
            self._queue.extend(pbt.still_to_train(own, run, unfinished) if is_pbt else unfinished)
        self._unproposed = (self._add(**fields) if fields else None for fields in self._proposals())

    @property
    def search_time_s(self) -> float:
        running = 0.0 if self._started_at is None else time.monotonic() - self._started_at
        return float(self._earlier_s + running)

    @property
    def is_out_of_time(self) -> bool:
        budget = self._sweep.time_budget_s
        return not self._search_is_over and budget is not None and self.search_time_s >= budget

    @property
    def expected_trials(self) -> int:
        """How many trials the run will have at its end."""
        return max(self.spec.num_trials if self._later_phases else 0, len(self.trials))

    def follow(self, plan: PackPlan) -> None:
        self.plan = plan
        plan.start(self.run, self.trials.values())

    def start(self) -> None:
        self._started_at = time.monotonic()
        for trial in self._renamed:
            self.run.trial(trial.id).write(trial)
        self._save_ranking()

    def keep_a_working_folder(self) -> None:
        """Move up from a working folder that has been deleted, as Python and Tune both need one."""
        try:
            Path.cwd()
        except FileNotFoundError:
            os.chdir(next(filter(Path.is_dir, self._working_folder.parents)))

    def would_train(self) -> bool:
        """Whether a launch has anything to do. Unlike `has_work`, this writes nothing."""
        can_continue = any(map(self._can_continue, self._trials_in("search")))
        if (can_continue or any(self._proposals())) and not self.is_out_of_time:
            return True
        return any(
            not trial or trial.phase == "superseded" or self._can_continue(trial)
            for phase in (needed_trials.confirmations, needed_trials.scorings)
            for _, trial in phase(self.spec, self.trials.values())
        )

    def has_work(self) -> bool:
        """Whether a trial is ready to run. If none is and none is live, the run is over."""
        self.keep_a_working_folder()
        if self.is_interrupted:
            return False
        if self.is_out_of_time:
            self._queue.clear()
        elif not self._search_is_over:
            self._fill_queue()
        while not (self._queue or self.live) and self._later_phases:
            self._end_search()
            self._queue.extend(
                self._to_train([*self._later_phases[0](self.spec, self.trials.values())])
            )
            del self._later_phases[0]
        return bool(self._queue)

    def _fill_queue(self) -> None:
        if not self._queue:
            self._queue.extend(filter(None, itertools.islice(self._unproposed, 1)))
        if not self._queue and not self.live:
            for cell, own in self.spec.searches.items():
                self._queue.extend(self._next_generation(cell, own))

    @property
    def _most_at_once(self) -> float:
        if self._search_is_over:
            return self._sweep.max_concurrent_trials or math.inf
        return self.plan.most_at_once

    def next_request(self, held: str | None = None) -> TrialRequest | None:
        """Return the next trial that needs an actor to itself or, given `held`, that trial if it
        is ready."""
        while len(self.live) < self._most_at_once and self.has_work():
            alone = (trial for trial in self._queue if not self.plan.pack_of(trial))
            ready = (t for t in alone if (t.id == held if held else t.id not in self.held))
            if (trial := next(ready, None)) is None:
                break
            if request := self.hand_out(trial):
                return request
        return None

    def waiting(self, looks_ahead: bool) -> Iterator[TrialRecord]:
        """Yield the trials that are ready to run while there is room for one, and then new ones."""
        if len(self.live) < self._most_at_once and self.has_work():
            limit, new = self._most_at_once, iter(self._look_ahead, None) if looks_ahead else ()
            for trial in itertools.chain(list(self._queue), new):
                yield trial
                if len(self.live) >= limit:
                    return

    def _look_ahead(self) -> TrialRecord | None:
        """Queue one more trial. A searcher that learns from results proposes as late as it can."""
        most: float = _PACKS_AHEAD * self.plan.total_size
        if self._goes_by_results:
            most = min(self.plan.total_size, self._most_at_once - len(self.live))
        if self._search_is_over or len(self._queue) >= most:
            return None
        if trial := next(self._unproposed, None):
            self._queue.append(trial)
        return trial

    def hand_out(self, trial: TrialRecord) -> TrialRequest | None:
        """Make a waiting trial live, unless it turns out to have ended."""
        self._queue.remove(trial)
        if self._stoppings.stops_at_its_checkpoint(trial):
            self._set_status(trial, "TERMINATED", "scheduler")
            return None
        try:
            request = self._request_for(trial)
        except InputError as error:  # settings that are each valid may not fit together
            self._set_status(trial, "ERROR", error=str(error))
            notices.warning("Trial %s cannot run: %s", trial.id, error)
            return None
        self._set_status(trial, "PENDING")
        self.live.add(trial.id)
        return request

    def on_start(self, trial_id: str) -> None:
        self._set_status(self.trials[trial_id], "RUNNING")

    def on_results(self, results: Mapping[str, TrialResult]) -> None:
        """Members of a pack reach a milestone together, so each is compared with all of them."""
        for trial_id, result in results.items():
            self._stoppings.record(self.trials[trial_id], result.milestones, result.score)
        for trial_id, result in results.items():
            self.on_result(trial_id, result)

    def on_result(self, trial_id: str, result: TrialResult) -> None:
        self.run.store.check_usable()
        trial = self.trials[trial_id]
        trial.take_score(result.latest)
        is_due = time.monotonic() - self._refreshed_at.get(trial_id, 0) > _REFRESH_INTERVAL_S
        is_due &= self._reads_live_folders or trial.pack is None
        if is_due or result.milestones or result.state != "training":
            self._refresh(trial_id)
        stopped_early = self._stoppings.should_stop(trial, result.milestones)
        if result.state == "finished":
            self._set_status(trial, "TERMINATED", "stop")
        elif stopped_early:
            self._set_status(trial, "TERMINATED", "scheduler")
        elif result.state == "paused":
            self._set_status(trial, "PAUSED")
        elif result.milestones:
            self.run.trial(trial_id).write(trial)
        interval_s = max(_SAVE_INTERVAL_S, self.run.store.poll_interval_s)
        if time.monotonic() - self._saved_at >= interval_s:
            self._save_ranking()

    def on_failure(self, trial_id: str, cause: str, is_loss: bool = False) -> None:
        """`is_loss` means that a process died, so the trial may restart from its checkpoint."""
        trial, limit = self.trials[trial_id], self._max_failures(trial_id)
        cause = redaction.redacted_text(cause, trial.config)  # a traceback may quote a password
        self._refresh(trial_id)
        del self._refreshed_at[trial_id]
        # A signal that reaches Ray's own processes kills trials, which is not their fault.
        if self.is_interrupted:
            self._set_status(trial, "PAUSED")
        elif is_loss and self.may_restart(trial_id):
            self._restarts[trial_id] += 1
            count = f"{self._restarts[trial_id]} of {limit}"
            who = "A pack" if self.plan.pack_of(trial) else f"Trial {trial_id}"
            notices.warning("%s restarts (%s). %s", who, count, cause.splitlines()[0])
            self._queue_again(trial)
        else:
            note = f" It has restarted {limit} times (`max_failures`)." if is_loss and limit else ""
            self._set_status(trial, "ERROR", error=cause + note)

    def may_restart(self, trial_id: str) -> bool:
        return self._restarts[trial_id] < self._max_failures(trial_id)

    def _max_failures(self, trial_id: str) -> int:
        return self.spec.spec_of(self.trials[trial_id]).experiment.max_failures

    def take_out_of_pack(self, trial_id: str, reason: str) -> None:
        """Have a live trial go on alone, from its latest checkpoint."""
        trial = self.trials[trial_id]
        reason = redaction.redacted_text(reason, trial.config)
        notices.warning(
            "A trial leaves its pack and trains alone. %s.", reason[:1].upper() + reason[1:]
        )
        trial.left_pack = True
        self._refresh(trial_id)
        del self._refreshed_at[trial_id]
        self._queue_again(trial)

    def _queue_again(self, trial: TrialRecord) -> None:
        self._set_status(trial, "PAUSED")
        self._queue.appendleft(trial)
        self._stoppings.forget(trial)

    def _refresh(self, trial_id: str) -> None:
        folder = self.run.trial(trial_id)
        if trial_id in self._refreshed_at:
            folder.catch_up(self.spec.logs_videos)
        else:  # a trial that starts, or restarts, may cut its history back
            folder.refresh()
        self._refreshed_at[trial_id] = time.monotonic()

    def finish(self) -> None:
        """Save the trials' statuses and the ranking, whether the run ended or was interrupted."""
        self.keep_a_working_folder()
        for trial_id in sorted(self.live):
            self._refresh(trial_id)
            self._set_status(self.trials[trial_id], "PAUSED")
        self._save_ranking()
        for cell, ranked in self.rankings().items() if not self._later_phases else ():
            if self.spec.is_study and not (ranked.scored or ranked.chosen):
                notices.warning("`%s` is not scored: none of its tuning has a score.", cell.label)
        self._tell_of_missing_estimates()
        if len(self.spec.cells) == 1 and self.spec.is_sweep and (winner := self.ranking().winner):
            best = self.spec.trial_spec_of(winner.trials[0]).as_dict()
            (self.run / BEST_FILE).write_text(yaml_io.dumps(best))
        elif self.spec.is_sweep:
            (self.run / BEST_FILE).remove()  # it may have had one winner before a resume
        for folder in self.run.trials():
            folder.history.join_parts()

    def _tell_of_missing_estimates(self) -> None:
        if lacking := [trial for trial in self.trials.values() if trial.why_no_estimate]:
            first, what = lacking[0], "The last weights have no sound estimate of their return."
            if self.spec.is_sweep:
                count = f"{len(lacking):,} of {len(self.trials):,} trials"
                what = f"There is no sound estimate of the return for {count}. Trial {first.id}:"
            notices.warning("%s %s", what, first.why_no_estimate)

    def conclude(self) -> None:
        """Like `finish`, for a run that is known to have nothing left to train."""
        self._later_phases.clear()
        self.finish()

    def ranking(self) -> Ranking:
        """Return the ranking of a run that has one method and one env."""
        return Ranking.of(self.trials.values(), self.spec)

    def rankings(self) -> dict[Cell, Ranking]:
        return ranking.rankings(self.trials.values(), self.spec)

    def _set_status(
        self,
        trial: TrialRecord,
        status: Status,
        ended_by: EndedBy | None = None,
        error: str | None = None,
    ) -> None:
        trial.status, trial.ended_by, trial.error = status, ended_by, error
        if status not in ("PENDING", "RUNNING"):
            self.live.discard(trial.id)
            self.pausing.discard(trial.id)
        if status in ("TERMINATED", "ERROR"):
            self.held.discard(trial.id)
        if status != "PENDING" or not self.plan.pack_of(trial):  # a member starts at once
            self.run.trial(trial.id).write(trial)

    def _save_ranking(self) -> None:
        self._saved_at = time.monotonic()
        if self.spec.is_sweep:
            saved = {"search_time_s": self.search_time_s, "expected_trials": self.expected_trials}
            SWEEP.write(self.run, {"ranking": ranking.trial_ids(self.rankings()), **saved})

    def _trials_in(self, phase: Phase, cell: Cell | None = None) -> list[TrialRecord]:
        found = [trial for trial in self.trials.values() if trial.phase == phase]
        return found if cell is None else [trial for trial in found if trial.cell == cell]

    def _can_continue(self, trial: TrialRecord) -> bool:
        if trial.status != "TERMINATED":
            return True
        folder = self.run.trial(trial.id)
        if folder.has_only_damaged_checkpoints():  # it keeps its score
            return False
        progress = folder.progress()
        is_done = progress is not None and self.spec.spec_of(trial).stop.reached(progress)
        return not (trial.ended_by == "scheduler" or trial.ended_by_stopper or is_done)

    def _add(self, seed: int, **fields: Any) -> TrialRecord:
        trial = TrialRecord(f"{len(self.trials):05d}", seed, scheduled_until=0, **fields)
        self.plan.assign(trial)
        self.run.add_trial(trial)
        self.trials[trial.id] = trial
        return trial

    def _proposals(self) -> needed_trials.Proposals:
        return needed_trials.proposals(self.spec, self.trials.values(), self._propose)

    def _propose(self, cell: Cell, number: int) -> Params | None:
        earlier = self._trials_in("search", cell) if self._goes_by_results else []
        return searchers.propose(needed_trials.source_of(self.spec, cell), number, earlier)

    def _next_generation(self, cell: Cell, own: ExperimentSpec) -> list[TrialRecord]:
        trials = self._trials_in("search", cell) if own.sweep.scheduler == "pbt" else []
        members = [trial for trial in trials if trial.status == "PAUSED"]
        behind: list[TrialRecord] = []
        while members and not (behind := pbt.still_to_train(own, self.run, members)):
            pbt.select(own, self.run, members)
        return behind

    def _end_search(self) -> None:
        for trial in self._trials_in("search"):
            if trial.status not in ("TERMINATED", "ERROR"):
                self._set_status(trial, "TERMINATED", "time_budget")
        self._earlier_s, self._started_at, self._search_is_over = self.search_time_s, None, True

    def _to_train(self, phase: list[needed_trials.Wanted]) -> Iterator[TrialRecord]:
        """Add the trials that a later phase lacks, and yield those that have training to do."""
        chosen = {wanted.cell: wanted.setting for wanted, _ in phase if wanted.phase == "score"}
        for trial in self._trials_in("score") + self._trials_in("superseded"):
            if trial.cell in chosen:
                now: Phase = "score" if trial.setting == chosen[trial.cell] else "superseded"
                if trial.phase != now:
                    trial.phase = now
                    if trial.status not in ("TERMINATED", "ERROR"):  # or the run would never end
                        trial.status = "TERMINATED"
                    self.run.trial(trial.id).write(trial)
        self.plan.add_later([wanted for wanted, trial in phase if not trial])
        for wanted, earlier in phase:
            if earlier is None:
                names = ("phase", "params", "changes", "proposal", "method", "env_name")
                yield self._add(wanted.seed, **{name: getattr(wanted, name) for name in names})
            elif self._can_continue(earlier):
                yield earlier

    def _request_for(self, trial: TrialRecord) -> TrialRequest:
        own, trial_spec = self.spec.spec_of(trial), self.spec.trial_spec_of(trial)
        trial.config = trial_spec.phases[-1][1].as_dict()
        trial.metric = sweep_metric.key_of(own.sweep.metric, trial_spec)
        is_member = trial.phase == "search" and own.sweep.scheduler == "pbt"
        return TrialRequest(
            location=str(self.run),
            trial_id=trial.id,
            working_folder=Path.cwd(),
            experiment=trial_spec.as_dict(),
            bundles=self.place(trial_spec.settings).bundles,
            metric=trial.metric,
            mode=own.sweep.mode if self.spec.is_sweep or trial.is_estimated else None,
            records_videos=self.spec.logs_videos,
            milestones=own.milestones if trial.phase == "search" else [],
            pause_at=pbt.pause_at(own, trial) if is_member else None,
            inherit_at=trial.exploits[-1]["iteration"] if trial.exploits else None,
        )
