"""The folders of a run and its trials. Nothing in them records where they are."""

import contextlib
import dataclasses
import math
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from rollcast.errors import InputError
from rollcast.storage import atomic, locks, mirrors
from rollcast.storage.checkpoints import POLICY_FOLDER, Checkpoint, read_progress
from rollcast.storage.formats import CHECKPOINT, POLICY, RUN, SWEEP, TRIAL
from rollcast.storage.history import History
from rollcast.storage.records import TrialRecord

EXPERIMENT_FILE = "experiment.yaml"


@dataclasses.dataclass(frozen=True)
class TrialFolder:
    path: Path

    @property
    def history(self) -> History:
        return History(self.path / "metrics.jsonl")

    @property
    def inheritance(self) -> Path:
        """Under PBT, a copy of the checkpoint that this trial last took over."""
        return self.path / "inherited"

    def record(self) -> TrialRecord:
        document = TRIAL.read(self.path)
        names = {field.name for field in dataclasses.fields(TrialRecord)}
        return TrialRecord(**{key: value for key, value in document.items() if key in names})

    def write(self, record: TrialRecord) -> None:
        TRIAL.write(self.path, vars(record))
        mirrors.upload(self.path / TRIAL.file)

    def progress(self) -> dict[str, Any] | None:
        """The counters of the latest checkpoint, from which a resume goes on."""
        latest = self.latest_checkpoint()
        return read_progress(latest) if latest else None

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        folders = (self.path / "checkpoints").glob("[0-9]*")
        return sorted((f for f in folders if f.name.isdecimal()), key=lambda f: int(f.name))

    def latest_checkpoint(self) -> Path | None:
        return next(reversed(self.checkpoints()), None)

    def best_checkpoint(self) -> Path | None:
        """The one with the best return, or the latest if none has a return."""
        return next(iter(self.scores()), None) or self.latest_checkpoint()

    def scores(self) -> dict[Path, float]:
        """The checkpoints that have a return, best first. Of two equals, the later is better.

        Those from before a resume changed the env or the evaluation are left out.
        """
        found = {}
        for folder in reversed(self.checkpoints()):
            try:
                found[folder] = read_progress(folder)
            except InputError:
                if folder.exists():  # otherwise a live trial has just pruned it
                    raise
        basis = next((progress["scored_on"] for progress in found.values()), None)
        scored = [
            (folder, progress["episode_return"])
            for folder, progress in found.items()
            if progress["episode_return"] is not None and progress["scored_on"] == basis
        ]
        return dict(sorted(scored, key=lambda item: -item[1]))

    def add_checkpoint(self, checkpoint: Checkpoint, keep_best: int) -> None:
        folder = self.path / "checkpoints" / f"{checkpoint.progress['iterations']:06d}"
        self.history.sync()
        checkpoint.write(folder)
        for written in (self.history.path, *self.path.glob("events.*"), folder):
            mirrors.upload(written)
        keep = {folder, *list(self.scores())[:keep_best]}
        for old in set(self.checkpoints()) - keep:
            mirrors.delete(old)
            atomic.remove_folder(old)

    def video(self, iteration: int) -> Path:
        return self.path / "videos" / f"{iteration:06d}.mp4"

    def rewind(self, iteration: int) -> bool:
        """Clear away what a crash left after a checkpoint. Returns whether rows were dropped."""
        atomic.remove_unfinished(self.path / "checkpoints")
        return self.history.rewind(iteration)


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def check_free(path: Path) -> None:
        if mirrors.is_url(path):
            path = mirrors.local(path, "reader")
            is_run, is_taken = mirrors.modified_at(path / RUN.file), mirrors.holds_anything(path)
        else:
            is_run = RUN.is_in(path)
            is_taken = path.exists() and (not path.is_dir() or any(path.iterdir()))
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if nearest != path and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"Cannot create {path}: {nearest} is not a writable folder.")
        if is_run:
            raise InputError(
                f"{path} already holds a run. Continue it with `rollcast resume`, or choose "
                "another --out."
            )
        if is_taken:
            raise InputError(f"{path} exists and is not an empty folder. Choose another --out.")

    @classmethod
    def create(cls, path: Path, experiment_yaml: str, launch: dict[str, Any]) -> "RunFolder":
        cls.check_free(path)
        path = mirrors.local(path, "driver")
        if mirrors.is_mirror(path):
            shutil.rmtree(path, ignore_errors=True)  # an earlier run of that name
        try:
            path.mkdir(parents=True, exist_ok=True)
            (path / "trials").mkdir()  # of two commands that race for one folder, one fails here
            atomic.replace_file(path / EXPERIMENT_FILE, experiment_yaml)
            RUN.write(path, {"id": secrets.token_hex(4), "launches": [launch]})
        except OSError as error:
            raise InputError(f"Cannot create the run in {path}: {error.strerror}.") from None
        run = cls(path.resolve())
        run._upload_manifest()
        return run

    def _upload_manifest(self) -> None:
        mirrors.upload(self.experiment_file)
        mirrors.upload(self.path / RUN.file)

    @classmethod
    def open(cls, path: Path, role: mirrors.Role = "reader") -> "RunFolder":
        path = _opened(path, role)
        if not RUN.is_in(path):
            cause = f"it has no {RUN.file}" if path.exists() else "it does not exist"
            raise InputError(f"{path} is not a run: {cause}.")
        RUN.read(path)
        return cls(path.resolve())

    @classmethod
    @contextlib.contextmanager
    def taken_over(cls, path: Path) -> Iterator["RunFolder"]:
        """Locked first and read then, as its last driver may write until the lock is free."""
        own = cls.open(path).path
        if mirrors.is_url(path):
            (own := mirrors.local(path, "driver")).mkdir(parents=True, exist_ok=True)
        with locks.holding(own):
            yield cls.open(path, "driver")

    @property
    def experiment_file(self) -> Path:
        return self.path / EXPERIMENT_FILE

    @property
    def stop_request(self) -> Path:
        """While this file exists, trials save and stop."""
        return self.path / ".stop"

    @property
    def id(self) -> str:
        """Stays the same when the folder is moved or renamed."""
        return str(RUN.read(self.path)["id"])

    def trial(self, trial_id: str) -> TrialFolder:
        return TrialFolder(self.path / "trials" / trial_id)

    def launches(self) -> list[dict[str, Any]]:
        return list(RUN.read(self.path)["launches"])

    def relaunch(self, experiment_yaml: str, launch: dict[str, Any]) -> None:
        """Record a resume. The launch before it keeps the experiment that it ran with."""
        *earlier, last = self.launches()
        last.setdefault("experiment", self.experiment_file.read_text(errors="replace"))
        RUN.write(self.path, {"id": self.id, "launches": [*earlier, last, launch]})
        atomic.replace_file(self.experiment_file, experiment_yaml)
        self._upload_manifest()

    def trials(self) -> list[TrialFolder]:
        folders = sorted((self.path / "trials").glob("[!.]*"))
        return [TrialFolder(folder) for folder in folders if folder.is_dir()]

    def ranked_trials(self) -> list[TrialFolder]:
        """Best first, as the sweep last ranked them. Newer trials follow."""
        ranking = SWEEP.read(self.path)["ranking"] if SWEEP.is_in(self.path) else []
        places = {trial_id: place for place, trial_id in enumerate(ranking)}
        return sorted(self.trials(), key=lambda trial: places.get(trial.path.name, math.inf))

    def add_trial(self, record: TrialRecord) -> TrialFolder:
        trial = self.trial(record.id)
        with atomic.new_folder(trial.path, TRIAL.file) as draft:
            TRIAL.write(draft, vars(record))
        mirrors.upload(trial.path)
        return trial


def is_saved_at(mirror: Path) -> bool:
    """Whether S3 holds a run or a part of one there."""
    return any(mirrors.modified_at(mirror / kind.file) for kind in (RUN, TRIAL, CHECKPOINT, POLICY))


def _opened(path: Path, role: mirrors.Role = "reader") -> Path:
    """As `mirrors.opened`, but what is not Rollcast's, such as a whole bucket, is not fetched."""
    own = mirrors.local(path, role)
    if mirrors.is_url(path):
        if not is_saved_at(own):
            name = mirrors.shown(own)
            if mirrors.holds_anything(own):
                raise InputError(f"{name} is not a Rollcast run, trial or checkpoint.")
            raise InputError(f"{name} does not exist.")
        mirrors.download(own)
    return own


def find_checkpoint(path: Path, which: Literal["best", "latest"]) -> Path:
    """The checkpoint that a run, a trial or a checkpoint's own path stands for."""
    path = _opened(path)
    name = mirrors.shown(path)
    if CHECKPOINT.is_in(path):
        return path
    if TRIAL.is_in(path):
        trials = [TrialFolder(path)]
        trials[0].record()  # refuses a newer format
    elif RUN.is_in(path):
        trials = RunFolder.open(path).ranked_trials()
    elif path.exists():
        raise InputError(
            f"{name} is not a Rollcast run, trial or checkpoint: it has no {RUN.file}, "
            f"{TRIAL.file} or {CHECKPOINT.file}."
        )
    else:
        raise InputError(f"{name} does not exist.")
    for trial in trials:
        if found := trial.best_checkpoint() if which == "best" else trial.latest_checkpoint():
            return found
    raise InputError(f"{name} has no checkpoint yet.")


def find_policy(path: Path) -> Path:
    path = _opened(path)
    return path if POLICY.is_in(path) else find_checkpoint(path, "best") / POLICY_FOLDER
