"""The folders of a run and its trials. They do not record their location, so they can be moved."""

import contextlib
import dataclasses
import functools
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from rollcast.errors import InputError, notices
from rollcast.metrics import ESTIMATED_RETURN
from rollcast.storage import atomic, locks, saved_code, segments
from rollcast.storage.checkpoints import (
    POLICY_FOLDER,
    Checkpoint,
    read_progress,
    read_segment_names,
)
from rollcast.storage.formats import CHECKPOINT, POLICY, RUN, SWEEP, TRIAL, NewerFormat
from rollcast.storage.history import History
from rollcast.storage.locations import Location, PathOrUrl, locate
from rollcast.storage.records import TrialRecord
from rollcast.storage.saved_code import Texts
from rollcast.storage.store import Role

_EVENT_FILES = "events.out.tfevents.*"  # TensorBoard's
_NOT_YET = "Its return has not been estimated yet."
_Key = TypeVar("_Key")


def score_in(progress: dict[str, Any]) -> float | None:
    """What a checkpoint with these counters is ranked by. Higher is better."""
    score: float | None = progress["score" if progress.get("score_metric") else "episode_return"]
    return score


def _rankings(latest_first: Mapping[_Key, dict[str, Any]]) -> list[dict[_Key, float]]:
    """Checkpoints' scores, best first, for each way in which they were taken, the latest first."""
    found: dict[object, dict[_Key, float]] = {}
    for key, progress in latest_first.items():
        scores = found.setdefault((progress.get("score_metric"), progress["scored_on"]), {})
        if (score := score_in(progress)) is not None:
            scores[key] = score
    return [dict(sorted(each.items(), key=lambda item: -item[1])) for each in found.values()]


def outdated(
    latest_first: Mapping[_Key, dict[str, Any]], keep_best: int, keep_latest: int
) -> set[_Key]:
    """Given checkpoints' counters, return those that are among neither the best nor the latest."""
    best = {key for ranking in _rankings(latest_first) for key in list(ranking)[:keep_best]}
    return set(list(latest_first)[keep_latest:]) - best


class TrialFolder(Location):
    @classmethod
    def open(cls, folder: Location) -> "TrialFolder":
        trial = cls(folder.path, folder.store)
        trial.refresh()
        trial.record()  # refuses a newer format
        return trial

    @property
    def history(self) -> History:
        return History(self / "metrics.jsonl")

    @property
    def inheritance(self) -> Location:
        """Under PBT, a copy of the checkpoint that this trial last took over."""
        return self / "inherited"

    @contextlib.contextmanager
    def lock(self, holder: locks.Holder | None = None) -> Iterator[None]:
        """Become the only process on this machine that trains it, and see what the last wrote."""
        self.path.mkdir(parents=True, exist_ok=True)
        # After a `kill -9` of the driver, its trial can live on for a moment.
        acquire = holder.acquire if holder else locks.acquire
        with acquire(self.path, patience_s=30, name=str(self)):
            self.refresh()
            yield

    def catch_up(self, with_videos: bool) -> None:
        """Like `refresh` but cheaper, for a trial that has only trained on since the last one."""
        (self / "checkpoints").refresh()
        if with_videos:
            (self / "videos").refresh()
        self.store.download_appended(self.history.path)

    def record(self) -> TrialRecord:
        document = TRIAL.read(self)
        names = {field.name for field in dataclasses.fields(TrialRecord)}
        return TrialRecord(**{key: value for key, value in document.items() if key in names})

    def write(self, record: TrialRecord) -> None:
        TRIAL.write(self, vars(record))

    def progress(self) -> dict[str, Any] | None:
        """The counters of the latest checkpoint, from which a resume goes on."""
        return next((progress for _, progress in self._readable_checkpoints()), None)

    def checkpoints(self) -> list[Location]:
        """Oldest first, without the damaged ones."""
        return [folder for folder, _ in self._readable_checkpoints()][::-1]

    def latest_checkpoint(self) -> Location | None:
        return next((folder for folder, _ in self._readable_checkpoints()), None)

    def has_only_damaged_checkpoints(self) -> bool:
        return bool(self._checkpoint_folders()) and not self.latest_checkpoint()

    def _checkpoint_folders(self) -> list[Location]:
        """Latest first."""
        names = [folder.name for folder in self.path.glob("checkpoints/[0-9]*")]
        ordered = sorted(filter(str.isdecimal, names), key=int, reverse=True)
        return [self / "checkpoints" / name for name in ordered]

    def _readable_checkpoints(self) -> Iterator[tuple[Location, dict[str, Any]]]:
        """Each with its counters, latest first. A damaged one is skipped with a notice."""
        for folder in self._checkpoint_folders():
            try:
                yield folder, read_progress(folder)
            except NewerFormat:
                raise
            except InputError as error:
                if folder.path.exists():  # otherwise a live trial has just pruned it
                    notices.warning("A checkpoint is skipped. %s", error)

    def best_checkpoint(self) -> Location | None:
        """The one with the best score, or the latest if none has a score."""
        return next(iter(self.scores()), None) or self.latest_checkpoint()

    def best_episode_return(self) -> float | None:
        """The return of the best checkpoint."""
        best = next(iter(self.scores()), None)
        return read_progress(best)["episode_return"] if best else None

    def why_no_estimate(self) -> str | None:
        """Say why it has no score, if that is to be an estimate of its return."""
        with contextlib.suppress(InputError):  # its checkpoints open without its record
            if (record := self.record()).is_estimated:
                record.take_score(self.history.last_row(ESTIMATED_RETURN))  # which may be newer
                return record.why_no_estimate if record.estimate else _NOT_YET
        return None

    def scores(self) -> dict[Location, float]:
        """The checkpoints that have a score, best first. Of two equals, the later is better.

        The score is the run's metric, which by default is the return, and higher is always better.
        Checkpoints from before a resume changed the task or the evaluation are left out.
        """
        return next(iter(_rankings(dict(self._readable_checkpoints()))), {})

    def add_checkpoint(self, checkpoint: Checkpoint, keep_best: int, keep_latest: int = 1) -> None:
        """Save it after the metrics that lead up to it, and remove the checkpoints it outdates."""
        folder = self / "checkpoints" / f"{checkpoint.progress['iterations']:06d}"
        self.history.sync()
        self.store.upload_appended([self.history.last_part, *self.path.glob(_EVENT_FILES)])
        if folder.path.exists() and folder not in self.checkpoints():
            folder.path.rename(folder.path.with_suffix(f".damaged-{secrets.token_hex(2)}"))
        stored = self._segments_in_use() if checkpoint.segments else set()
        segments.add(checkpoint.segments, self, stored)
        checkpoint.write(folder, shares_segments=True)
        surplus = outdated(dict(self._readable_checkpoints()), keep_best, keep_latest) - {folder}
        has_buffer = (self.path / segments.FOLDER).exists()
        released = {name for old in surplus if has_buffer for name in read_segment_names(old)}
        for old in surplus:
            old.remove()
        if released:
            segments.remove(released - self._segments_in_use(), self)
        if self.inheritance.path.exists():
            self.inheritance.remove()

    def _segments_in_use(self) -> set[str]:
        return {name for folder in self.checkpoints() for name in read_segment_names(folder)}

    def inherit(self, checkpoint: Location) -> None:
        """Copy another trial's checkpoint, which that trial may prune, to `inheritance`."""
        self.inheritance.remove()
        # A trial keeps its own replay buffer.
        dataclasses.replace(Checkpoint.read(checkpoint), segments={}).write(self.inheritance)

    def video(self, iteration: int) -> Path:
        return self.path / "videos" / f"{iteration:06d}.mp4"

    def add_video(self, iteration: int, record: Callable[[Path], object]) -> None:
        """Have `record` write the video of an iteration to the file that it is given."""
        file = self.video(iteration)
        file.unlink(missing_ok=True)  # of an iteration that is repeated after a kill
        record(file)
        self.store.upload(file)

    def remove_event_files(self) -> None:
        for file in self.path.glob(_EVENT_FILES):
            self.store.remove(file)

    def rewind(self, iteration: int) -> bool:
        """Clear away what a crash left after a checkpoint. Returns whether rows were dropped."""
        for name in ("checkpoints", segments.FOLDER):
            atomic.remove_unfinished(self.path / name)
        written = segments.files_in(self)
        if written and len(self.checkpoints()) == len(self._checkpoint_folders()):  # none damaged
            segments.remove(written - self._segments_in_use(), self)
        return self.history.rewind(iteration)


class StopRequest:
    """A file by which the driver asks all trials of a run to save and stop."""

    def __init__(self, run: Location) -> None:
        self._file = run / ".stop"
        self._polled_at = -math.inf

    def set(self, in_signal_handler: bool = False) -> None:
        """A signal handler must not wait for the network, so it needs a second call to follow."""
        self._file.path.touch()
        if not in_signal_handler:
            self._file.store.upload(self._file.path)

    def clear(self) -> None:
        self._file.remove()

    def poll(self) -> bool:
        """Whether it is set. Between two requests to an object store, the answer is False."""
        if time.monotonic() - self._polled_at < self._file.store.poll_interval_s:
            return False
        self._polled_at = time.monotonic()
        return self._file.is_file()


class RunFolder(Location):
    @classmethod
    def at(cls, location: PathOrUrl, role: Role = "reader") -> "RunFolder":
        """The folder of a run that may not exist. This reads and writes nothing."""
        folder = locate(location, role)
        return cls(folder.path, folder.store)

    @classmethod
    def create(
        cls, location: PathOrUrl, experiment: str, launch: dict[str, Any], code: Texts | None = None
    ) -> "RunFolder":
        run = cls.at(location, "driver")
        run.check_free()
        run.store.prepare(run.path)
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            (run.path / "trials").mkdir()  # of two commands that race for a folder, one fails here
            run.experiment_file.write_text(experiment)
            launch = launch | {"code": saved_code.save(run, code or {}, [])}
            RUN.write(run, {"id": secrets.token_hex(4), "launches": [launch]})
        except OSError as error:
            raise InputError(f"Cannot create the run in {run}: {error.strerror}.") from None
        return cls.at(run.resolve())

    @classmethod
    def open(cls, location: PathOrUrl, role: Role = "reader") -> "RunFolder":
        folder = locate(location, role)
        if not RUN.is_in(folder):
            cause = f"it has no {RUN.file}" if folder.exists() else "it does not exist"
            raise InputError(f"{folder} is not a run: {cause}.")
        folder.refresh()
        RUN.read(folder)
        return cls.at(folder.resolve())

    @classmethod
    @contextlib.contextmanager
    def taken_over(cls, location: PathOrUrl) -> Iterator["RunFolder"]:
        """Lock a run and only then read it, as its last driver may write until the lock is free."""
        run = cls.at(cls.open(location), "driver")
        with run.lock():
            yield cls.open(run)

    @classmethod
    def around(cls, inner: Location) -> "RunFolder | None":
        """The run that holds a file, a checkpoint or a policy, if it is at hand on this machine."""
        nearby = inner.path.resolve().parents[:5]  # as in RUN/trials/ID/checkpoints/000120/policy
        found = (cls(folder, inner.store) for folder in nearby if (folder / RUN.file).is_file())
        return next(found, None)

    def check_free(self) -> None:
        """Refuse a place where no new run can be created."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if nearest != self.path and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"Cannot create {self}: {nearest} is not a writable folder.")
        if RUN.is_in(self):
            raise InputError(
                f"{self} already holds a run. Continue it with `rollcast resume`, or choose "
                "another --out."
            )
        if self.store.holds_anything(self.path):
            raise InputError(f"{self} exists and is not an empty folder. Choose another --out.")

    def check_writable(self) -> None:
        self.store.check_writable(self.path)

    def lock(self) -> contextlib.AbstractContextManager[object]:
        return self.store.lock(self.path)

    @property
    def experiment_file(self) -> Location:
        return self / "experiment.yaml"

    @property
    def id(self) -> str:
        """A random id, which stays the same when the folder is moved or renamed."""
        return str(RUN.read(self)["id"])

    def launches(self) -> list[dict[str, Any]]:
        return list(RUN.read(self)["launches"])

    def relaunch(self, experiment: str, launch: dict[str, Any], code: Texts | None) -> None:
        """Record a resume. The launch before it keeps the experiment that it ran with.

        `code` is None for a resume that trains nothing.
        """
        *earlier, last = self.launches()
        kept = (
            last.get("code", []) if code is None else saved_code.save(self, code, [*earlier, last])
        )
        launch = launch | {"code": kept}
        last.setdefault("experiment", self.experiment_file.read_bytes().decode(errors="replace"))
        RUN.write(self, {"id": self.id, "launches": [*earlier, last, launch]})
        self.experiment_file.write_text(experiment)

    def trial(self, trial_id: str) -> TrialFolder:
        return TrialFolder(self.path / "trials" / trial_id, self.store)

    def trials(self) -> list[TrialFolder]:
        folders = sorted((self.path / "trials").glob("[!.]*"))
        return [self.trial(folder.name) for folder in folders if folder.is_dir()]

    def ranked_trials(self) -> list[TrialFolder]:
        """Best first, as the sweep last ranked them. Newer trials follow."""
        places = {trial_id: place for place, trial_id in enumerate(self.sweep()["ranking"])}
        return sorted(self.trials(), key=lambda trial: places.get(trial.name, math.inf))

    def sweep(self) -> dict[str, Any]:
        """The ranking and the search time that the sweep last saved."""
        is_saved = (self.path / SWEEP.file).is_file()
        return SWEEP.read(self) if is_saved else {"ranking": [], "search_time_s": 0.0}

    def add_trial(self, record: TrialRecord) -> TrialFolder:
        trial = self.trial(record.id)
        with atomic.new_folder(trial.path, TRIAL.file) as draft:
            TRIAL.write(draft, vars(record))
        self.store.upload(trial.path)
        return trial


def find_checkpoint(location: PathOrUrl, which: Literal["best", "latest"]) -> Location:
    """The checkpoint at `location`, or the best or latest one of the run or the trial there."""
    folder = locate(location)
    if CHECKPOINT.is_in(folder):
        folder.refresh()
        return folder
    if TRIAL.is_in(folder):
        trials = [TrialFolder.open(folder)]
    elif RUN.is_in(folder):
        trials = RunFolder.open(folder).ranked_trials()
        _check_has_one_winner(folder, trials)
    elif folder.exists():
        raise InputError(
            f"{folder} is not a Rollcast run, trial or checkpoint: it has no {RUN.file}, "
            f"{TRIAL.file} or {CHECKPOINT.file}."
        )
    else:
        raise InputError(f"{folder} does not exist.")
    for trial in trials:
        if found := trial.best_checkpoint() if which == "best" else trial.latest_checkpoint():
            if which == "best" and not trial.scores() and (why := trial.why_no_estimate()):
                _tell_has_no_score(str(trial), why)
            return found
    raise InputError(f"{folder} has no checkpoint yet.")


@functools.lru_cache(64)  # a server looks for the best checkpoint again and again
def _tell_has_no_score(trial: str, why: str) -> None:
    notices.warning("No checkpoint of %s has a score, so this is its latest. %s", trial, why)


def _check_has_one_winner(run: Location, ranked: list[TrialFolder]) -> None:
    best: dict[str, str] = {}
    for trial in ranked if len(ranked) > 1 else ():
        with contextlib.suppress(InputError):  # its checkpoints open without its record
            best.setdefault(trial.record().cell.label, trial.name)
    if len(best) > 1:
        lines = (f"\n  {run / 'trials' / name}  {label}" for label, name in best.items())
        raise InputError(
            f"{run} has several methods or envs, and so no one best trial. Name a trial. These "
            f"are the best of each:{''.join(lines)}"
        )
    if len(ranked) > 1 and (why := ranked[0].why_no_estimate()):
        raise InputError(
            f"{run} has no winner, since no trial has a sound estimate of its return. Name a "
            f"trial, such as {ranked[0]}. {why}"
        )


def find_policy(location: PathOrUrl) -> Location:
    """The policy at `location`, or that of the best checkpoint there."""
    folder = locate(location)
    if not POLICY.is_in(folder):
        return find_checkpoint(folder, "best") / POLICY_FOLDER
    folder.refresh()
    return folder
