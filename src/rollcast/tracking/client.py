"""Start and stop the uploader. The key goes into its environment and nowhere else."""

import contextlib
import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import Self

import psutil

from rollcast.errors import InputError, notices
from rollcast.settings.experiment import WANDB_VARIABLES, Wandb
from rollcast.storage.runs import RunFolder

FINISH_TIMEOUT_S = 20.0  # once training has ended, how long to wait for an upload that is stuck
_QUIET_WAIT_S = 10.0
_START_TIMEOUT_S = 60.0


class WandbLogger:
    """Runs the uploader, if there is a `wandb` section. Entering it raises if there is no key."""

    def __init__(self, settings: Wandb | None) -> None:
        self._settings = settings
        self._process: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        if self._settings is None:
            return self
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.uploader"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=uploader_environment(self._settings),
            text=True,
            start_new_session=True,  # Ctrl-C must stop only the training
        )
        assert process.stdout
        try:
            self._send(self._settings.as_dict())
            has_answered, _, _ = select.select([process.stdout], [], [], _START_TIMEOUT_S)
            line = process.stdout.readline() if has_answered else ""
            answer = json.loads(line or '{"problem": "its client did not start"}')
            if answer["problem"]:
                raise InputError(f"Cannot log to W&B: {answer['problem']}")
        except BaseException:
            kill_with_children(process.pid)
            process.communicate()
            raise
        return self

    def follow(self, run: RunFolder) -> None:
        self._send(str(run.path))

    def __exit__(self, *_: object) -> None:
        if self._process is None:
            return
        try:
            # The uploader finishes when its stdin closes, which a `kill -9` here also causes.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=_QUIET_WAIT_S)
            if self._process.returncode is None:
                notices.warning("Waiting for W&B. Ctrl-C skips the rest of the upload.")
                self._process.wait()
        except KeyboardInterrupt:
            kill_with_children(self._process.pid)
            self._process.wait()
        if self._process.returncode:
            notices.warning(
                "W&B did not get everything. The run folder has all metrics, and `rollcast "
                "resume` on it sends the rest."
            )

    def _send(self, message: object) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):  # reported when it is waited for
                print(json.dumps(message), file=self._process.stdin, flush=True)


def kill_with_children(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (*parent.children(recursive=True), parent):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def uploader_environment(settings: Wandb) -> dict[str, str]:
    # Left on, wandb reports its own errors to a third party, even offline.
    environment = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", **os.environ}
    for key, variable in WANDB_VARIABLES.items():
        if getattr(settings, key) is not None:  # wandb would check even a value that is not used
            environment.pop(variable, None)
    if settings.mode:
        environment["WANDB_MODE"] = settings.mode
    if settings.api_key_file and settings.mode != "offline":
        try:
            key = Path(settings.api_key_file).read_text(encoding="utf-8-sig").strip()
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise InputError(f"Cannot read `wandb.api_key_file`: {cause}.") from None
        if not key.isprintable() or not key:
            raise InputError("`wandb.api_key_file` should hold one line, the key.")
        environment["WANDB_API_KEY"] = key
    return environment
