"""Versioned JSON documents. One that holds arrays keeps them in a safetensors file beside it."""

import dataclasses
import hashlib
import json
from typing import Any

import safetensors.numpy

from rollcast.errors import InputError
from rollcast.storage import atomic, trees
from rollcast.storage.locations import Location, PathOrUrl, locate


class NewerFormat(InputError):
    """A later release wrote the file. Unlike a damaged one, it is never skipped."""


@dataclasses.dataclass(frozen=True)
class Format:
    kind: str
    version: int
    required: tuple[str, ...]
    arrays_file: str | None = None

    @property
    def file(self) -> str:
        return f"{self.kind}.json"

    def is_in(self, folder: PathOrUrl) -> bool:
        return (locate(folder) / self.file).is_file()

    def write(self, folder: PathOrUrl, content: dict[str, Any]) -> None:
        folder = locate(folder)
        tree, arrays = trees.split(content)
        document = {"format": f"rollcast.{self.kind}", "format_version": self.version, **tree}
        if self.arrays_file:
            packed = safetensors.numpy.save(arrays)
            atomic.write_synced(folder.path / self.arrays_file, packed)
            folder.store.upload(folder.path / self.arrays_file)
            document["arrays_sha256"] = hashlib.sha256(packed).hexdigest()
        (folder / self.file).write_text(json.dumps(document, indent=1) + "\n")

    def read(self, folder: PathOrUrl, *keys: str) -> dict[str, Any]:
        """Read the whole document, or only those of `keys` that it has, which hold no arrays."""
        folder = locate(folder)
        document = self._read_json(folder / self.file)
        arrays = {}
        if keys:
            document = {key: document[key] for key in keys if key in document}
        elif self.arrays_file:
            path = folder / self.arrays_file
            packed = path.read_bytes()
            if hashlib.sha256(packed).hexdigest() != document.pop("arrays_sha256", None):
                raise InputError(f"{path} is truncated or damaged: its checksum does not match.")
            arrays = safetensors.numpy.load(packed)
        try:
            return dict(trees.join(document, arrays))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{folder / self.file} is damaged: {error!r}.") from None

    def _read_json(self, path: Location) -> dict[str, Any]:
        raw = path.read_bytes()
        try:
            document = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is truncated or damaged: {error}.") from None
        if not isinstance(document, dict) or document.pop("format", "") != f"rollcast.{self.kind}":
            raise InputError(f"{path} is not a Rollcast {self.kind}.")
        version = document.pop("format_version", None)
        if not isinstance(version, int) or version < 1:
            raise InputError(f"{path} is damaged: it has no valid format version.")
        if version > self.version:
            raise NewerFormat(
                f"{path} has format version {version}, which is newer than this Rollcast reads "
                f"({self.version}). Upgrade Rollcast."
            )
        if missing := [key for key in self.required if key not in document]:
            raise InputError(f"{path} is damaged: it has no `{missing[0]}`.")
        return document


RUN = Format("run", 2, ("id", "launches"))
SWEEP = Format("sweep", 1, ("ranking", "search_time_s"))
STUDY = Format("study", 1, ("cells",))
PACKS = Format("packs", 1, ("packs",))
TRIAL = Format("trial", 2, ("id", "status", "seed", "params", "config"))
SERVED_LOG = Format("served_log", 1, ("id", "policies"))
UPLOAD = Format("upload", 1, ("env_steps", "status", "mode", "settings"))
CHECKPOINT = Format(
    "checkpoint", 3, ("algorithm", "progress", "settings", "state"), "state.safetensors"
)
POLICY = Format("policy", 3, ("spec", "weights", "trained_with"), "weights.safetensors")
DATA_CACHE = Format("index", 3, ("policies", "formats", "notices"), "index.safetensors")
