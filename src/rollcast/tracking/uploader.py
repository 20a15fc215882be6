"""The process that follows a run folder and gives each trial a W&B run.

It is sent its settings and then the run's path, and finishes when the connection ends.
"""

import hashlib
import itertools
import math
import os
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import wandb

from rollcast import metrics
from rollcast.child import connect_to_parent, kill_with_children
from rollcast.settings import redaction, yaml_io
from rollcast.settings.experiment import Wandb
from rollcast.storage import locks
from rollcast.storage.checkpoints import POLICY_FOLDER, write_policy
from rollcast.storage.formats import POLICY, TRIAL, UPLOAD
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder, TrialFolder
from rollcast.tracking.client import FINISH_TIMEOUT_S

_POLL_S = 0.5
_RETRY_S = 60.0
_INIT_TIMEOUT_S = 15.0
_LONGEST_GROUP = 128
_ENDED = ("TERMINATED", "ERROR")


class WandbSession:
    """Opens the trials' W&B runs, and holds the state that their upload threads share."""

    def __init__(self, settings: Wandb, run: RunFolder, mode: str) -> None:
        self.settings, self.mode, self.run_id = settings, mode, run.id
        self._tags = yaml_io.load(run.experiment_file.path, run.name).get("tags", [])
        self.is_offline = mode != "online"
        self.run, self.folder = run, run.path / "wandb"
        self.folder.mkdir(exist_ok=True)
        self.training_is_over = threading.Event()
        self.failed_trials: set[str] = set()
        self.deadline = 0.0  # once training is over, the uploader gives up at this time
        self._opening = threading.Lock()

    def open(self, trial: TrialRecord, resume: bool) -> wandb.Run:
        """Open the trial's W&B run. The id of a deleted one stays taken, so the next is tried."""
        run_id = first_id = f"{self.run_id}-{trial.id}"
        numbers = itertools.count(2)
        with self._opening:
            while True:
                try:
                    return self._init(run_id, trial, resume)
                except wandb.Error as error:
                    # After a failed `init`, wandb would refuse this id as "in use".
                    wandb.setup().assert_service().inform_finish(run_id)
                    if "previously created and deleted" not in str(error):
                        raise
                self.note_progress()
                run_id = f"{first_id}-{next(numbers)}"

    def _init(self, run_id: str, trial: TrialRecord, resume: bool) -> wandb.Run:
        settings, name = self.settings, self.run.name
        return wandb.init(
            id=run_id,
            resume="allow" if resume else None,
            project=settings.project,
            entity=settings.entity,
            group=self._group_of(trial),
            job_type=trial.phase,
            name=f"{trial.id} {trial.describe(trial.params) or name}"[:128],
            tags=list(dict.fromkeys([*self._tags, *settings.tags])),
            notes=settings.notes,
            dir=self.run.path,
            reinit="create_new",
            # What wandb would record by itself describes the uploader, not the training.
            settings=wandb.Settings(
                console="off",
                disable_git=True,
                disable_code=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
                symlink=False,
                init_timeout=_INIT_TIMEOUT_S,
            ),
        )

    def _group_of(self, trial: TrialRecord) -> str:
        """W&B averages over a group, so each method and env has its own."""
        group = self.settings.group or f"{self.run.name[:100]}-{self.run_id}"
        if not (label := trial.cell.label):
            return group
        if len(group := f"{group} {label}") > _LONGEST_GROUP:
            digest = hashlib.sha256(group.encode()).hexdigest()[:8]
            return f"{digest} {group[len(digest) + 1 - _LONGEST_GROUP :]}"
        return group

    def set_aside_unfinished(self, trial: TrialRecord) -> None:
        """Move the trial's last offline folder out of the way of `wandb sync`.

        Its file may end in half a record, and `wandb sync` would then skip all that follow it.
        """
        if files := sorted(self.folder.glob(f"offline-run-*/run-{self.run_id}-{trial.id}.wandb")):
            (aside := self.folder / "unfinished").mkdir(exist_ok=True)
            files[-1].parent.rename(aside / files[-1].parent.name)

    def note_progress(self) -> None:
        self.deadline = time.monotonic() + FINISH_TIMEOUT_S

    def report(self, trial_id: str, error: Exception) -> None:
        if not self.failed_trials:
            message = str(error).replace(os.environ.get("WANDB_API_KEY") or "\0", "<key>")
            print(f"notice: W&B failed, and training goes on: {message}", file=sys.stderr)
        self.failed_trials.add(trial_id)


class TrialUpload:
    def __init__(self, session: WandbSession, folder: TrialFolder) -> None:
        self._session, self._folder = session, folder
        settings = {k: v for k, v in session.settings if k not in ("mode", "api_key_file")}
        self._destination: dict[str, Any] = {"mode": session.mode, "settings": settings}
        self._sent_steps = 0
        self._position: tuple[int, int] = (0, 0)

    def run(self) -> None:
        """Follow the trial until it ends, or until training does. A failure is tried again."""
        session, over = self._session, self._session.training_is_over
        for retry in itertools.count():
            is_last = retry > 0 and over.is_set()
            try:
                self._upload()
            except Exception as error:
                session.report(self._folder.name, error)
                if is_last:
                    return
                over.wait(_RETRY_S)
            else:
                session.failed_trials.discard(self._folder.name)
                session.note_progress()
                return

    def _upload(self) -> None:
        session, folder = self._session, self._folder
        trial = folder.record()
        sent = UPLOAD.read(folder.path) if UPLOAD.is_in(folder.path) else {}
        steps = folder.history.latest().get(metrics.ENV_STEPS, 0)
        is_current = sent == {"env_steps": steps, "status": trial.status, **self._destination}
        has_started = steps or trial.status in ("RUNNING", "ERROR")
        if is_current or not has_started:
            return

        if session.is_offline:
            if not sent:
                session.set_aside_unfinished(trial)
            # Each resume starts a new file. `wandb sync` appends it if it was opened with `resume`,
            # and otherwise writes it over the earlier rows.
            self._sent_steps = sent["env_steps"] if self._is_same_run(sent) else 0
            (folder.path / UPLOAD.file).unlink(missing_ok=True)  # after a kill, start from row one
            run = session.open(trial, resume=self._sent_steps > 0)
        else:
            run = session.open(trial, resume=True)
            self._sent_steps = max(run.step - 1, 0)  # W&B says which steps it has
        session.note_progress()
        try:
            trial = self._follow(run)
            self._send_results(run, trial)
        finally:  # a run that stayed open could not be opened again
            if trial.status not in _ENDED:
                run.mark_preempting()
            run.finish(exit_code={"TERMINATED": 0, "ERROR": 1}.get(trial.status, 130))
        state = {"env_steps": self._sent_steps, "status": trial.status, **self._destination}
        UPLOAD.write(folder.path, state)

    def _follow(self, run: wandb.Run) -> TrialRecord:
        """Send rows until the trial or all training ends, and return the trial's last record."""
        folder, over = self._folder, self._session.training_is_over
        self._position = (0, 0)
        run.define_metric("*", step_metric=metrics.ENV_STEPS)
        config: dict[str, Any] = {}
        while True:
            is_last = over.is_set()
            trial = folder.record()  # before the rows, so that an ended trial's are all there
            if trial.config != config:
                config, shared = trial.config, redaction.redacted(trial.config)
                if trial.cell.label:
                    shared = shared | {"study": trial.cell._asdict()}
                run.config.update(shared, allow_val_change=True)  # type: ignore[no-untyped-call]
            self._send_new_rows(run)
            if is_last or trial.status in _ENDED:
                return trial
            over.wait(_POLL_S)

    def _is_same_run(self, sent: dict[str, Any]) -> bool:
        own = self._destination["settings"]
        return sent.get("mode") == self._session.mode and all(
            sent["settings"][key] == own[key] for key in ("entity", "project")
        )

    def _send_new_rows(self, run: wandb.Run) -> None:
        rows, self._position = self._folder.history.read_from(self._position)
        for row in rows:
            # After a kill, a trial repeats the iterations since its checkpoint.
            if row[metrics.ENV_STEPS] > self._sent_steps:
                self._sent_steps = row[metrics.ENV_STEPS]
                known = {key: value for key, value in row.items() if value is not None}
                video = self._folder.video(row[metrics.ITERATION])
                if self._session.settings.log_videos and video.exists():
                    known["evaluation/video"] = wandb.Video(str(video), format="mp4")
                run.log(known, step=self._sent_steps, commit=True)
                self._session.note_progress()

    def _send_results(self, run: wandb.Run, trial: TrialRecord) -> None:
        folder = self._folder
        summary = {
            "status": trial.status,
            "ended_by": trial.ended_by,
            "error": trial.error and redaction.redacted_text(trial.error, trial.config),
            "score": trial.score,
            "best_episode_return": folder.best_episode_return(),
            # Rows are sent without their blanks, so an older estimate might stand as the last.
            **{f"evaluation/{key}": value for key, value in trial.estimate.items()},
        }
        run.summary.update(summary)
        best = folder.best_checkpoint()
        if self._session.settings.log_policy and trial.status == "TERMINATED" and best:
            artifact = wandb.Artifact(
                f"policy-{run.id}", type="policy", metadata={"score": trial.score}
            )
            with tempfile.TemporaryDirectory() as copy:  # a bucket's weights are not on this disk
                write_policy(copy, POLICY.read(best / POLICY_FOLDER))
                artifact.add_dir(copy)
            run.log_artifact(artifact)


def main() -> int:
    parent = connect_to_parent()
    os.nice(10)
    os.dup2(2, 1)  # the command's stdout is for its result
    settings = Wandb.parse(parent.recv())
    mode = wandb.setup().settings.mode
    parent.send(_key_problem() if mode == "online" else None)
    try:
        run = RunFolder(parent.recv())
    except EOFError:
        return 0

    session = WandbSession(settings, run, mode)
    threading.Thread(target=_wait_for_end_of_input, args=(parent, session), daemon=True).start()
    with locks.acquire(session.folder, patience_s=math.inf):  # an old uploader may be finishing
        _follow(run, session)
    return int(bool(session.failed_trials))


def _key_problem() -> str | None:
    try:
        if wandb.login(verify=False, prompt=False):
            return None
    except (wandb.errors.AuthenticationError, ValueError):  # its message might quote the key
        return "the API key does not have the form of one."
    return (
        "there is no API key. Run `wandb login`, set WANDB_API_KEY or `wandb.api_key_file`, or use "
        "`wandb.mode: offline`."
    )


def _wait_for_end_of_input(parent: Connection, session: WandbSession) -> None:
    parent.poll(None)
    session.training_is_over.set()
    if not session.is_offline:
        session.note_progress()
        while (left_s := session.deadline - time.monotonic()) > 0:
            time.sleep(left_s)
        kill_with_children(os.getpid())


def _follow(run: RunFolder, session: WandbSession) -> None:
    threads: dict[str, threading.Thread] = {}
    seen: dict[str, int] = {}  # when each trial's record had last changed
    while True:
        is_last_pass = session.training_is_over.is_set()
        if is_last_pass:
            _join(threads)
        for folder in run.trials():
            name, changed = folder.name, (folder.path / TRIAL.file).stat().st_mtime_ns
            if seen.get(name) == changed or (name in threads and threads[name].is_alive()):
                continue
            seen[name] = changed
            threads[name] = threading.Thread(target=TrialUpload(session, folder).run, daemon=True)
            threads[name].start()
        if is_last_pass:
            return _join(threads)
        session.training_is_over.wait(_POLL_S)


def _join(threads: dict[str, threading.Thread]) -> None:
    for thread in threads.values():
        thread.join()


if __name__ == "__main__":
    sys.exit(main())
