"""Reads the checkpoint to serve, and for `serve --watch` looks for a run's next best one."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.errors import InputError, notices
from rollcast.policy.documents import locate_policy, with_code
from rollcast.policy.policy import policy_from
from rollcast.preprocessing.spec import layout
from rollcast.serving.handlers import CHECKPOINT, read_servable
from rollcast.storage.checkpoints import POLICY_FOLDER
from rollcast.storage.formats import POLICY, RUN, TRIAL
from rollcast.storage.locations import Location

_INTERVAL_S = 1.0


def read_checkpoint(path: str, allow_code: bool) -> dict[str, Any]:
    """Read the policy that `Policy.load` would, together with its checkpoint's name."""
    return _read(locate_policy(path), allow_code)


def _read(folder: Location, allow_code: bool) -> dict[str, Any]:
    return read_servable(str(folder), allow_code) | {CHECKPOINT: _name_of(folder)}


def _name_of(folder: Location) -> str:
    """Name it from its run down, since `/healthz` needs no token."""
    path = folder.path.resolve()
    path = path.parent if path.name == POLICY_FOLDER else path
    return Path(*path.parts[-4:]).as_posix() if path.parts[-4:-3] == ("trials",) else path.name


class Watcher:
    def __init__(self, path: str, allow_code: bool) -> None:
        self._path, self._allow_code = path, allow_code
        folder = locate_policy(path)
        if not (RUN.is_in(path) or TRIAL.is_in(path)):
            raise InputError(f"--watch needs a run or a trial, and {path} is one checkpoint.")
        self._served = _identity(folder)
        self.document = _read(folder, allow_code)
        self._spaces = _spaces_of(self.document)
        self._problem = ""
        self.interval_s = max(_INTERVAL_S, folder.store.poll_interval_s)

    def start(self, switch_to: Callable[[dict[str, Any]], None]) -> None:
        """Call `poll` from a thread of its own, for as long as the process lives."""

        def watch() -> None:
            while True:
                time.sleep(self.interval_s)
                self.poll(switch_to)

        threading.Thread(target=watch, name="rollcast-watch", daemon=True).start()

    def poll(self, switch_to: Callable[[dict[str, Any]], None]) -> None:
        """Pass on the best checkpoint if it is a new one. Whatever fails, the old one stays."""
        try:
            folder = locate_policy(self._path)
            if (identity := _identity(folder)) == self._served:
                return
            document = _read(folder, self._allow_code)
            if (spaces := _spaces_of(document)) != self._spaces:
                raise InputError(f"{folder} has the spaces {spaces}, and not {self._spaces}.")
            switch_to(document)
        except Exception as error:  # of the files, of a bucket, or of an encoder's code
            if str(error) != self._problem:
                notices.warning("Still serving %s. %s", self.document[CHECKPOINT], error)
            self._problem = str(error)
        else:
            self._served, self.document, self._problem = identity, document, ""
            notices.warning("Now serving %s.", document[CHECKPOINT])


def _identity(folder: Location) -> tuple[str, bytes]:
    """A resume can write a checkpoint's folder again. The file holds the weights' checksum."""
    return str(folder), (folder / POLICY.file).read_bytes()


def _spaces_of(document: dict[str, Any]) -> dict[str, tuple[object, ...]]:
    """What clients rely on: each policy's id, the layout of its spaces, and its columns."""
    policy = policy_from(with_code(document, None, True), np.random.default_rng())
    each = {name: policy.only(name) for name in policy.policy_ids}
    return {
        name: (layout(p.observation_space), layout(p.action_space), *p.columns.describe().values())
        for name, p in each.items()
    }
