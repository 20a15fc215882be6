"""One trial's W&B run."""

import os
import sys
import threading
from typing import Any

import wandb

from rollcast import metrics
from rollcast.formatting import parameters
from rollcast.settings.experiment import Wandb
from rollcast.storage.checkpoints import POLICY_FOLDER
from rollcast.storage.formats import UPLOAD
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder, TrialFolder

POLL_S = 0.5
_INIT_TIMEOUT_S = 15.0
_ENDED = ("TERMINATED", "ERROR")


class Service:
    """What all of a run's uploads share."""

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
    def __init__(self, service: Service, folder: TrialFolder) -> None:
        self._service, self._folder = service, folder
        settings = {k: v for k, v in service.settings if k not in ("mode", "api_key_file")}
        self._destination: dict[str, Any] = {"mode": service.mode, "settings": settings}
        self._sent_steps = 0
        self._position: tuple[int, int] = (0, 0)

    def run(self) -> None:
        """Follow the trial until it ends, or until training does. A failure is tried again."""
        over = self._service.training_is_over
        while True:
            try:
                return self._upload()
            except Exception as error:
                self._service.report(error)
                if over.wait(60):
                    return None

    def _upload(self) -> None:
        folder, over = self._folder, self._service.training_is_over
        trial = folder.record()
        sent = UPLOAD.read(folder.path) if UPLOAD.is_in(folder.path) else {}
        steps = folder.history.latest().get(metrics.ENV_STEPS, 0)
        is_current = sent == {"env_steps": steps, "status": trial.status, **self._destination}
        has_started = steps or trial.status in ("RUNNING", "ERROR")
        if is_current or not has_started:
            return

        run = self._service.open(trial)
        # Online, the service knows best what it has. Offline, each resume starts a new file.
        if self._service.is_offline:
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
            over.wait(POLL_S)
        self._conclude(run, trial)
        state = {"env_steps": self._sent_steps, "status": trial.status, **self._destination}
        UPLOAD.write(folder.path, state)

    def _is_same_run(self, sent: dict[str, Any]) -> bool:
        own = self._destination["settings"]
        return sent.get("mode") == self._service.mode and all(
            sent["settings"][key] == own[key] for key in ("entity", "project")
        )

    def _send_new_rows(self, run: wandb.Run) -> None:
        rows, self._position = self._folder.history.read_from(self._position)
        for row in rows:
            # After a kill, a trial repeats the iterations since its checkpoint.
            if row[metrics.ENV_STEPS] > self._sent_steps:
                self._sent_steps = row[metrics.ENV_STEPS]
                known = {key: value for key, value in row.items() if value is not None}
                film = self._folder.video(row[metrics.ITERATION])
                if self._service.settings.log_videos and film.exists():
                    known["evaluation/video"] = wandb.Video(str(film), format="mp4")
                run.log(known, step=self._sent_steps, commit=True)

    def _conclude(self, run: wandb.Run, trial: TrialRecord) -> None:
        folder = self._folder
        summary = {
            "status": trial.status,
            "ended_by": trial.ended_by,
            "error": trial.error,
            "score": trial.score,
            "best_episode_return": max(folder.scores().values(), default=None),
        }
        run.summary.update(summary)
        latest = folder.latest_checkpoint()
        if self._service.settings.log_policy and trial.status == "TERMINATED" and latest:
            artifact = wandb.Artifact(
                f"policy-{run.id}", type="policy", metadata={"score": trial.score}
            )
            artifact.add_dir(str(latest / POLICY_FOLDER))
            run.log_artifact(artifact)
        if trial.status not in _ENDED:
            run.mark_preempting()
        run.finish(exit_code={"TERMINATED": 0, "ERROR": 1}.get(trial.status, 130))
