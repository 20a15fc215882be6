"""The process that follows a run folder and gives each trial a W&B run.

It reads two lines of JSON, its settings and then the run's path, and finishes when its input ends.
"""

import json
import os
import sys
import threading
from pathlib import Path

import wandb

from rollcast.settings.experiment import Wandb
from rollcast.storage import locks
from rollcast.storage.formats import TRIAL
from rollcast.storage.runs import RunFolder
from rollcast.tracking.client import PATIENCE_S, kill_with_children
from rollcast.tracking.upload import POLL_S, Service, TrialUpload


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
    service = Service(settings, run, mode)
    threading.Thread(target=_wait_for_the_end, args=(service,), daemon=True).start()
    with locks.acquire(service.folder, patience_s=PATIENCE_S + 5):  # a killed run's may linger
        _follow(run, service)
    return int(service.has_failed)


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


def _wait_for_the_end(service: Service) -> None:
    while os.read(0, 1024):
        pass
    service.training_is_over.set()
    if not service.is_offline:
        timer = threading.Timer(PATIENCE_S, kill_with_children, [os.getpid()])
        timer.daemon = True
        timer.start()


def _follow(run: RunFolder, service: Service) -> None:
    threads: dict[str, threading.Thread] = {}
    seen: dict[str, int] = {}  # when each trial's record had last changed
    while True:
        is_last_look = service.training_is_over.is_set()
        if is_last_look:
            _join(threads)
        for folder in run.trials():
            name, changed = folder.name, (folder.path / TRIAL.file).stat().st_mtime_ns
            if seen.get(name) == changed or (name in threads and threads[name].is_alive()):
                continue
            seen[name] = changed
            threads[name] = threading.Thread(target=TrialUpload(service, folder).run, daemon=True)
            threads[name].start()
        if is_last_look:
            return _join(threads)
        service.training_is_over.wait(POLL_S)


def _join(threads: dict[str, threading.Thread]) -> None:
    for thread in threads.values():
        thread.join()


if __name__ == "__main__":
    sys.exit(main())
