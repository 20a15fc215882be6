"""The process that follows a run folder and gives each trial a W&B run.

It reads two lines of JSON, its settings and then the run's path, and finishes when its input ends.
"""

import json
import os
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import wandb

from rollcast import metrics
from rollcast.formatting import parameters
from rollcast.settings.experiment import Wandb
from rollcast.storage import locks
from rollcast.storage.checkpoints import POLICY_FOLDER
from rollcast.storage.formats import POLICY, TRIAL, UPLOAD
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder, TrialFolder
from rollcast.tracking.client import FINISH_TIMEOUT_S, kill_with_children

_POLL_S = 0.5
_INIT_TIMEOUT_S = 15.0
_ENDED = ("TERMINATED", "ERROR")


class WandbSession:
    """Opens the trials' W&B runs, and holds the state that their upload threads share."""

    def __init__(self, settings: Wandb, run: RunFolder, mode: str) -> None:
        self.settings, self.mode, self.run_id = settings, mode, run.id
        self.is_offline = mode != "online"
        self.run, self.folder = run, run.path / "wandb"
        self.folder.mkdir(exist_ok=True)
        self.training_is_over = threading.Event()
        self.has_failed = False
        self._opening = threading.Lock()

    def open(self, trial: TrialRecord) -> wandb.Run:
        settings, name = self.settings, self.run.name
        with self._opening:
            return wandb.init(
                id=f"{self.run_id}-{trial.id}",
                resume=None if self.is_offline else "allow",
                project=settings.project,
                entity=settings.entity,
                group=settings.group or f"{name[:100]}-{self.run_id}",
                job_type=trial.phase,
                name=f"{trial.id} {parameters(trial.params) or name}"[:128],
                tags=settings.tags,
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

    def report(self, error: Exception) -> None:
        if not self.has_failed:
            message = str(error).replace(os.environ.get("WANDB_API_KEY") or "\0", "<key>")
            print(f"notice: W&B failed, and training goes on: {message}", file=sys.stderr)
        self.has_failed = True


class TrialUpload:
    def __init__(self, session: WandbSession, folder: TrialFolder) -> None:
        self._session, self._folder = session, folder
        settings = {k: v for k, v in session.settings if k not in ("mode", "api_key_file")}
        self._destination: dict[str, Any] = {"mode": session.mode, "settings": settings}
        self._sent_steps = 0
        self._position: tuple[int, int] = (0, 0)

    def run(self) -> None:
        """Follow the trial until it ends, or until training does. A failure is tried again."""
        over = self._session.training_is_over
        while True:
            try:
                return self._upload()
            except Exception as error:
                self._session.report(error)
                if over.wait(60):
                    return None

    def _upload(self) -> None:
        folder, over = self._folder, self._session.training_is_over
        trial = folder.record()
        sent = UPLOAD.read(folder.path) if UPLOAD.is_in(folder.path) else {}
        steps = folder.history.latest().get(metrics.ENV_STEPS, 0)
        is_current = sent == {"env_steps": steps, "status": trial.status, **self._destination}
        has_started = steps or trial.status in ("RUNNING", "ERROR")
        if is_current or not has_started:
            return

        run = self._session.open(trial)
        # Online, W&B says which steps it has. Offline, each resume starts a new file.
        if self._session.is_offline:
            self._sent_steps = sent["env_steps"] if self._is_same_run(sent) else 0
        else:
            self._sent_steps = max(run.step - 1, 0)
        self._position = (0, 0)
        run.define_metric("*", step_metric=metrics.ENV_STEPS)
        config: dict[str, Any] = {}
        while True:
            is_last = over.is_set()
            trial = folder.record()  # before the rows, so that an ended trial's are all there
            if trial.config != config:
                config = trial.config
                run.config.update(config, allow_val_change=True)  # type: ignore[no-untyped-call]
            self._send_new_rows(run)
            if is_last or trial.status in _ENDED:
                break
            over.wait(_POLL_S)
        self._finish(run, trial)
        state = {"env_steps": self._sent_steps, "status": trial.status, **self._destination}
        UPLOAD.write(folder.path, state)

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

    def _finish(self, run: wandb.Run, trial: TrialRecord) -> None:
        folder = self._folder
        summary = {
            "status": trial.status,
            "ended_by": trial.ended_by,
            "error": trial.error,
            "score": trial.score,
            "best_episode_return": folder.best_episode_return(),
        }
        run.summary.update(summary)
        best = folder.best_checkpoint()
        if self._session.settings.log_policy and trial.status == "TERMINATED" and best:
            artifact = wandb.Artifact(
                f"policy-{run.id}", type="policy", metadata={"score": trial.score}
            )
            with tempfile.TemporaryDirectory() as copy:  # a bucket's weights are not on this disk
                POLICY.write(copy, POLICY.read(best / POLICY_FOLDER))
                artifact.add_dir(copy)
            run.log_artifact(artifact)
        if trial.status not in _ENDED:
            run.mark_preempting()
        run.finish(exit_code={"TERMINATED": 0, "ERROR": 1}.get(trial.status, 130))


def main() -> int:
    os.nice(10)
    settings = Wandb.parse(json.loads(sys.stdin.readline()))
    mode = wandb.setup().settings.mode
    is_offline = mode != "online"
    problem = None if is_offline else _key_problem()
    print(json.dumps({"problem": problem, "offline": is_offline}), flush=True)
    os.dup2(2, 1)
    if not (line := sys.stdin.readline()):
        return 0

    run = RunFolder(Path(json.loads(line)))
    session = WandbSession(settings, run, mode)
    threading.Thread(target=_wait_for_end_of_input, args=(session,), daemon=True).start()
    with locks.acquire(session.folder, patience_s=FINISH_TIMEOUT_S + 5):  # an old one may linger
        _follow(run, session)
    return int(session.has_failed)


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


def _wait_for_end_of_input(session: WandbSession) -> None:
    while os.read(0, 1024):
        pass
    session.training_is_over.set()
    if not session.is_offline:
        timer = threading.Timer(FINISH_TIMEOUT_S, kill_with_children, [os.getpid()])
        timer.daemon = True
        timer.start()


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
