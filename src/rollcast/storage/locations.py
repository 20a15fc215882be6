"""From a path or a URL, as a user wrote it, to a file or a folder in the store that it names."""

import dataclasses
import os
import re
from pathlib import Path

from rollcast.errors import InputError
from rollcast.settings.caches import cache_folder
from rollcast.storage import atomic
from rollcast.storage.store import Role, Store

SCHEMES = ("s3", "gs")
PathOrUrl = str | os.PathLike[str]

_URL = re.compile(r"([a-z][a-z0-9]+):/+(.*)")  # `Path` turns "//" into "/"


@dataclasses.dataclass(frozen=True)
class Location:
    """A file or a folder in a store. `str` and `os.fspath` give the name that a user would type."""

    path: Path
    """Where this process reads and writes it."""
    store: Store = dataclasses.field(default_factory=Store, compare=False)

    def __str__(self) -> str:
        return self.store.name_of(self.path)

    def __fspath__(self) -> str:
        return str(self)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.path / name, self.store)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "Location":
        return Location(self.path.parent, self.store)

    def resolve(self) -> "Location":
        return Location(self.path.resolve(), self.store)

    def is_file(self) -> bool:
        return self.store.is_file(self.path)

    def exists(self) -> bool:
        return self.store.exists(self.path)

    def is_locked(self) -> bool:
        """Whether a process is training this run or trial."""
        return self.store.is_locked(self.path)

    def refresh(self) -> None:
        """Make `path` show what processes on other machines have written."""
        self.store.download(self.path)

    def read_bytes(self) -> bytes:
        try:
            return self.store.read_bytes(self.path)
        except OSError as error:
            raise InputError(f"Cannot read {self}: {error.strerror}.") from None

    def write_text(self, text: str) -> None:
        atomic.replace_file(self.path, text)
        self.store.upload(self.path)

    def remove(self) -> None:
        self.store.remove(self.path)


def is_url(location: PathOrUrl) -> bool:
    return bool(_URL.fullmatch(os.fspath(location)))


def locate(location: PathOrUrl, role: Role = "reader") -> Location:
    """Choose the store that a path or a URL is in. This reads and writes nothing."""
    if isinstance(location, Location) and role == "reader":  # any working copy can be read
        return location
    if not (url := _URL.fullmatch(os.fspath(location))):
        return Location(Path(location).expanduser())
    scheme, key = url.groups()
    if scheme not in SCHEMES or not Path(key).parts or ".." in Path(key).parts:
        raise InputError(
            f"Cannot use {scheme}://{key}: give a folder or s3://BUCKET/NAME or gs://BUCKET/NAME."
        )

    from rollcast.storage.object_store import ObjectStore  # pyarrow is slow to import

    root = (cache_folder("runs") / role / scheme).resolve()
    return Location(root / key, ObjectStore(scheme, root, role))
