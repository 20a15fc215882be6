"""A checkpoint: everything needed to go on training, with a policy folder inside."""

import dataclasses
from typing import Any

from rollcast.errors import InputError
from rollcast.storage import atomic, migrations
from rollcast.storage.formats import CHECKPOINT, POLICY
from rollcast.storage.locations import PathOrUrl, locate

POLICY_FOLDER = "policy"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    algorithm: str
    progress: dict[str, Any]
    settings: dict[str, Any]
    state: dict[str, Any]
    policy: dict[str, Any]

    def __post_init__(self) -> None:
        # Here and not in `read`, since users may also have kept what `get_state` returned.
        object.__setattr__(self, "state", migrations.checkpoint_state(self.state))

    def write(self, location: PathOrUrl) -> None:
        """Write it to a new or empty folder, or over an earlier checkpoint."""
        folder = locate(location)
        own = {CHECKPOINT.file, CHECKPOINT.arrays_file, POLICY_FOLDER}
        if folder.path.exists():
            entries = {e.name for e in folder.path.iterdir()} if folder.path.is_dir() else None
            if entries not in (set(), own):
                raise InputError(
                    f"{folder} holds something other than a checkpoint, which saving would "
                    "replace. Choose a new or empty folder."
                )
        with atomic.new_folder(folder.path, CHECKPOINT.file) as draft:
            (draft / POLICY_FOLDER).mkdir()
            POLICY.write(draft / POLICY_FOLDER, self.policy)
            CHECKPOINT.write(draft, {key: getattr(self, key) for key in CHECKPOINT.required})
        folder.store.upload(folder.path)

    @classmethod
    def read(cls, folder: PathOrUrl) -> "Checkpoint":
        document = CHECKPOINT.read(folder)
        content = {key: document[key] for key in CHECKPOINT.required}
        return cls(**content, policy=POLICY.read(locate(folder) / POLICY_FOLDER))


def read_progress(folder: PathOrUrl) -> dict[str, Any]:
    """The counters and the score of a checkpoint, without reading its arrays."""
    return dict(CHECKPOINT.read(folder, "progress")["progress"])
