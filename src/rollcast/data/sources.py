"""From the paths that a user gives to the files that they stand for, local or in a bucket."""

import contextlib
import dataclasses
import fnmatch
import functools
import glob
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from pyarrow import fs

from rollcast.data import served_log
from rollcast.errors import InputError, suggestion
from rollcast.settings import shipped
from rollcast.settings.data import DataSettings, is_url
from rollcast.storage import filesystems
from rollcast.storage.formats import SERVED_LOG
from rollcast.storage.locations import SCHEMES
from rollcast.storage.retries import Retries

Tell = Callable[[str], None]  # takes a notice
Positions = Mapping[str, served_log.Position]  # by the id of a served log

_DOWNLOAD_BYTES = 32 << 20
_MINARI_FILES = ("metadata.json", "main_data.hdf5")
_NOT_DATA = {".md", ".rst", ".yaml", ".yml", ".toml", ".py", ".log", ".png", ".mp4", ".html"}
_NOT_DATA_STEMS = {"readme", "license", "licence", "namespace_metadata"}


@dataclasses.dataclass(frozen=True)
class Source:
    """One file, or the `data` folder of a Minari dataset."""

    name: str
    """A local path or a URL."""
    size: int
    modified: tuple[int, ...]

    @property
    def identity(self) -> object:
        """Plain values that change when the content does."""
        return vars(self)

    @contextlib.contextmanager
    def local(self, scratch: Path) -> Iterator[Path]:
        if not is_url(self.name):
            yield Path(self.name)
            return
        with tempfile.TemporaryDirectory(dir=scratch) as folder, _reading(self.name):
            copy = Path(folder, "content")
            Retries().call(lambda: self._download(copy), self.name)
            yield copy

    def _download(self, copy: Path) -> None:
        filesystem, path, _ = _filesystem(self.name)
        for info in _files_under(filesystem, path):
            target = copy / PurePosixPath(info.path).relative_to(path)
            if ".." not in target.parts:
                target.parent.mkdir(parents=True, exist_ok=True)
                # On S3 each chunk is a request, and the size is the one from before the first.
                fs.copy_files(info.path, str(target), filesystem, chunk_size=_DOWNLOAD_BYTES)
                if target.stat().st_size != filesystem.get_file_info(info.path).size:
                    raise InputError(f"{self.name} changed while it was being read.")


@dataclasses.dataclass(frozen=True)
class LogSource(Source):
    """The folder of `serve --log`, as far as `position`. `modified` counts its segments."""

    log_id: str
    position: served_log.Position

    @classmethod
    def at(cls, name: str, positions: Positions) -> "LogSource":
        filesystem, path, _ = _filesystem(name)
        log_id = served_log.id_of(filesystem, path)
        position = positions.get(log_id)
        if position is None:
            position = served_log.current_position(filesystem, path)
        parts = served_log.parts_up_to(filesystem, path, position)
        segments = sum(min(part.last, position[part.series]) - part.first + 1 for part in parts)
        return cls(name, sum(part.size for part in parts), (segments,), log_id, position)

    @property
    def identity(self) -> object:
        return [self.name, self.modified, self.log_id, sorted(self.position.items())]

    @contextlib.contextmanager
    def local(self, scratch: Path) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            with _reading(self.name):
                filesystem, path, _ = _filesystem(self.name)
                copy = functools.partial(
                    served_log.copy, filesystem, path, self.position, Path(folder)
                )
                Retries().call(copy, self.name) if is_url(self.name) else copy()
            yield Path(folder)


def of(settings: DataSettings, tell: Tell) -> list[Source]:
    found = find(settings.paths, tell, settings.log_positions)
    if settings.missing_reward is not None and not any(isinstance(s, LogSource) for s in found):
        tell("`data.missing_reward` has no effect, since the data is no log of `rollcast serve`.")
    return found


def log_positions(paths: Sequence[str]) -> dict[str, served_log.Position]:
    """Return where each served log among `paths` ends now."""
    found = list[Source]()
    for path in paths:
        with contextlib.suppress(InputError):  # opening the dataset reports it
            found += find([path], lambda _: None)
    return {each.log_id: each.position for each in found if isinstance(each, LogSource)}


def pinned(settings: DataSettings) -> DataSettings:
    """Return settings that give the same data each time, even if it is a log that grows."""
    return settings.replace(log_positions=log_positions(settings.paths) | settings.log_positions)


def find(paths: Sequence[str], tell: Tell, positions: Positions | None = None) -> list[Source]:
    """In the order of `paths`, and by name within a folder or a glob."""
    if not paths:
        raise InputError("There is no dataset. Give `data: {paths: [...]}`, or `data.paths=...`.")
    found: dict[str, Source] = {}
    for path in paths:
        # The command has listed the dataset before any Ray worker does, so a failure is an outage.
        waits = is_url(path) and "RAY_JOB_ID" in os.environ
        expand = functools.partial(_expand, path, tell, positions or {})
        with _reading(path):
            sources = Retries().call(expand, path) if waits else expand()
        for source in sources:
            if found.setdefault(source.name, source) is not source:
                tell(f"{source.name} is named twice, and is read once.")
    return list(found.values())


def in_name_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `part-2` before `part-10`."""
    parts = re.split("([0-9]+)", name)
    return [(int(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


def is_data(name: str, tell: Tell) -> bool:
    """Whether a file in a folder or an archive is to be read. Leaving one out is told."""
    path = PurePosixPath(name)
    if any(part.startswith((".", "__")) for part in path.parts) or path.name.startswith("_"):
        if path.suffix.lower() in (".csv", ".json", ".parquet", ".h5", ".hdf5", ".npz"):
            tell(f"{name} is left out, as it is hidden.")
        return False
    if path.suffix.lower() in _NOT_DATA or path.stem.lower() in _NOT_DATA_STEMS:
        tell(f"{name} is left out, as it is not data.")
        return False
    return True


def _expand(given: str, tell: Tell, positions: Positions) -> list[Source]:
    filesystem, path, scheme = _filesystem(given)
    tops = [path] if _exists(filesystem, path) else _matches(filesystem, path)
    # A glob such as `log/*` means the log, and not its files one by one.
    logs = {top.rpartition("/")[0] for top in tops if top.endswith(f"/{SERVED_LOG.file}")}
    tops = [*logs, *(top for top in tops if top.rpartition("/")[0] not in logs)]
    if not tops:
        parent = Path(path).parent
        near = [entry.name for entry in parent.iterdir()] if parent.is_dir() else []
        cause = "matches no file" if "*" in path else "does not exist"
        raise InputError(f"The dataset {given} {cause}.{suggestion(Path(path).name, near)}")
    sources = [
        Source(scheme + name, sum(f.size for f in files), tuple(f.mtime_ns or 0 for f in files))
        if files
        else LogSource.at(scheme + name, positions)
        for top in sorted(tops, key=in_name_order)
        for name, files in _grouped(filesystem, top, top == path, tell).items()
    ]
    if not sources:
        raise InputError(f"The dataset {given} holds no data files.")
    return sources


def _grouped(
    filesystem: fs.FileSystem, top: str, was_named: bool, tell: Tell
) -> dict[str, list[fs.FileInfo]]:
    """Return the files of each source. A served log lists its own, and has none here."""
    parent, _, name = top.rpartition("/")
    if name in _MINARI_FILES and _is_minari(filesystem, parent):
        top = parent
    files = sorted(_files_under(filesystem, top), key=lambda info: in_name_order(info.path))
    folders = [f.path.rpartition("/")[0] for f in files if f.base_name == _MINARI_FILES[0]]
    minari = [folder for folder in folders if _is_minari(filesystem, folder)]
    logs = [f.path.rpartition("/")[0] for f in files if f.base_name == SERVED_LOG.file]
    groups: dict[str, list[fs.FileInfo]] = {}
    for info in files:
        if log := next((log for log in logs if info.path.startswith(f"{log}/")), None):
            groups[log] = []
            continue
        folder = next((folder for folder in minari if info.path.startswith(f"{folder}/")), None)
        below = info.path.removeprefix(top).lstrip("/")
        if folder or (was_named and not below) or is_data(below or name, tell):
            groups.setdefault(folder or info.path, []).append(info)
    return groups


def _is_minari(filesystem: fs.FileSystem, folder: str) -> bool:
    """Minari keeps episodes in one HDF5 file, or in numbered folders of Arrow files."""
    has_episodes = any(_exists(filesystem, f"{folder}/{name}") for name in (_MINARI_FILES[1], "0"))
    return has_episodes and _exists(filesystem, f"{folder}/{_MINARI_FILES[0]}")


def _filesystem(given: str) -> tuple[fs.FileSystem, str, str]:
    """Also returns the path on it, and what to put before such a path to get a source's name."""
    if not is_url(given):
        return fs.LocalFileSystem(), shipped.local_path(str(Path(given).expanduser().resolve())), ""
    scheme, _, path = given.partition("://")
    if scheme not in SCHEMES:
        raise InputError(
            f"Cannot read {given}: a dataset is a local path or an s3:// or gs:// URL."
        )
    return filesystems.connect(scheme, path.partition("/")[0]), path.rstrip("/"), f"{scheme}://"


def _exists(filesystem: fs.FileSystem, path: str) -> bool:
    return bool(filesystem.get_file_info(path).type != fs.FileType.NotFound)


def _files_under(filesystem: fs.FileSystem, path: str) -> list[fs.FileInfo]:
    info = filesystem.get_file_info(path)
    if info.is_file:
        return [info]
    listing = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return [info for info in listing if info.is_file]


def _matches(filesystem: fs.FileSystem, pattern: str) -> list[str]:
    """Expand a glob one part at a time. A part that exists as it is written is no pattern."""
    if not glob.has_magic(pattern):
        return []
    first, *parts = pattern.split("/")
    found = [first]
    for part in parts:
        folders, found = found, []
        for folder in folders:
            if _exists(filesystem, f"{folder}/{part}"):
                found.append(f"{folder}/{part}")
            elif filesystem.get_file_info(folder or "/").type == fs.FileType.Directory:
                is_deep = part == "**"
                listing = filesystems.list_folder(filesystem, folder or "/", recursive=is_deep)
                if is_deep:
                    found += [folder, *(info.path for info in listing if not info.is_file)]
                else:
                    found += [i.path for i in listing if fnmatch.fnmatchcase(i.base_name, part)]
    return [path for path in found if path.rpartition("/")[0] not in found]


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {name}: {filesystems.cause_of(error)}") from None
