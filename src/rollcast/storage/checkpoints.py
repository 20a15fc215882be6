"""A checkpoint on disk: everything needed to go on training, with a policy folder inside."""

import dataclasses
from pathlib import Path
from typing import Any

from rollcast.errors import InputError
from rollcast.storage import atomic
from rollcast.storage.formats import CHECKPOINT, POLICY

POLICY_FOLDER = "policy"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    algorithm: str
    progress: dict[str, Any]
    settings: dict[str, Any]
    state: dict[str, Any]
    policy: dict[str, Any]

    def write(self, folder: Path) -> None:
        own = {CHECKPOINT.file, CHECKPOINT.arrays_file, POLICY_FOLDER}
        if folder.exists():
            entries = {entry.name for entry in folder.iterdir()} if folder.is_dir() else None
            if entries not in (set(), own):
                raise InputError(
                    f"{folder} holds something other than a checkpoint, which saving would "
                    "replace. Choose a new or empty folder."
                )
        with atomic.new_folder(folder, CHECKPOINT.file) as draft:
            (draft / POLICY_FOLDER).mkdir()
            POLICY.write(draft / POLICY_FOLDER, self.policy)
            CHECKPOINT.write(draft, {key: getattr(self, key) for key in CHECKPOINT.required})

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        document = CHECKPOINT.read(folder)
        content = {key: document[key] for key in CHECKPOINT.required}
        return cls(**content, policy=POLICY.read(folder / POLICY_FOLDER))


def read_progress(folder: Path) -> dict[str, Any]:
    """The counters and the score of a checkpoint, without reading its arrays."""
    return dict(CHECKPOINT.read(folder, "progress")["progress"])
