"""Detects a dataset file's format from its content, and unpacks zip and gzip archives."""

import contextlib
import dataclasses
import gzip
import json
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from rollcast.data.categories import Categories
from rollcast.data.sources import in_name_order, is_data
from rollcast.errors import InputError
from rollcast.settings.data import DataSettings
from rollcast.storage.formats import SERVED_LOG

ALWAYS_ALLOWED_BYTES = 256 << 20
_SIGNATURES = {b"PAR1": "parquet", b"\x89HDF": "hdf5", b"PK": "zip", b"\x1f\x8b": "gzip"}
_REFUSED = {
    b"\x80": "a pickle, which could run code when it is read. Save the arrays as NPZ",
    b"\x93NUMPY": "a single NumPy array. Save all columns together with `numpy.savez`",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
}
_PARSER_ERRORS = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)
_HEAD_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class File:
    path: Path
    name: str
    """The name in messages. `path` may be that of a temporary copy."""
    settings: DataSettings
    packed_size: int
    """The size of the outermost archive, so that nested archives do not multiply the limit."""
    notify: Callable[[str, str], None]
    """Called with a topic and a notice for the user. Each topic's first notice is shown."""
    found: set[str] = dataclasses.field(default_factory=set)
    """The optional columns that the dataset's files have had so far, by role."""
    categories: Categories = dataclasses.field(default_factory=lambda: Categories(DataSettings()))

    @property
    def max_unpacked_bytes(self) -> int:
        return max(int(self.packed_size * self.settings.max_expansion), ALWAYS_ALLOWED_BYTES)

    def reads_action_probs(self) -> bool:
        """For a format with fixed columns to call where it finds them."""
        self.found.add("action_prob")
        return self.settings.columns.action_prob is not False

    def head(self) -> bytes:
        with self.parsing(), self.path.open("rb") as stream:
            return stream.read(_HEAD_BYTES)

    def check_expansion(self, unpacked_size: int) -> None:
        if unpacked_size > (limit := self.max_unpacked_bytes):
            raise InputError(
                f"{self.name} unpacks from {self.packed_size:,} bytes to over {limit:,}. If "
                f"you trust it, raise `data.max_expansion` ({self.settings.max_expansion:g})."
            )

    @contextlib.contextmanager
    def parsing(self, *errors: type[Exception]) -> Iterator[None]:
        """Turn a parser's errors into one that names the file."""
        errors += _PARSER_ERRORS
        try:
            yield
        except InputError:
            raise
        except errors as error:
            raise InputError(f"{self.name} is damaged or cannot be read: {error}") from None


def detect_format(file: File) -> str:
    if file.path.is_dir():
        return "served_log" if SERVED_LOG.is_in(file.path) else "minari"
    head = file.head()
    # Despite its module, this tells UTF-8, UTF-16 and UTF-32 apart in any text.
    text = head.decode(json.detect_encoding(head), errors="replace").lstrip()
    if not text and len(head) < _HEAD_BYTES:
        raise InputError(f"{file.name} is empty.")
    for signature, what in _REFUSED.items():
        if head.startswith(signature):
            raise InputError(f"{file.name} is {what}.")
    is_text = "\0" not in text
    kind = next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None)
    if kind == "zip" and not is_text:
        return _kind_of_zip(file)
    if kind and kind != "zip":
        return kind
    if not is_text:
        raise InputError(
            f"{file.name} is damaged, or in no format that Rollcast reads: Minari, HDF5, NPZ, "
            "JSON lines, Parquet or CSV."
        )
    return "json" if text.startswith(("{", "[{", "[\n", "[\r")) else "csv"


def _kind_of_zip(file: File) -> str:
    with file.parsing(NotImplementedError), zipfile.ZipFile(file.path) as archive:
        # zipfile gives no more of a member than its header declares.
        file.check_expansion(sum(member.file_size for member in archive.infolist()))
        names = archive.namelist()
    if "[Content_Types].xml" in names or "content.xml" in names:
        raise InputError(f"{file.name} is a spreadsheet. Save it as CSV.")
    return "npz" if names and all(name.endswith(".npy") for name in names) else "zip"


def members(file: File, kind: str, scratch: Path) -> Iterator[File]:
    """Unpack each member in turn to one temporary file, as its own path could lead anywhere."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        target = Path(folder, "member")
        for name, stream in _streams(file, kind):
            with target.open("wb") as copy:
                while block := _read_block(file, stream):
                    file.check_expansion(copy.tell() + len(block))
                    copy.write(block)
            yield dataclasses.replace(file, path=target, name=name)
        if not target.exists():
            raise InputError(f"{file.name} holds no data files.")


def _read_block(file: File, stream: IO[bytes] | gzip.GzipFile) -> bytes:
    with file.parsing():
        return stream.read(1 << 20)


def _streams(file: File, kind: str) -> Iterator[tuple[str, IO[bytes] | gzip.GzipFile]]:
    if kind == "gzip":
        with gzip.open(file.path) as unpacked:
            yield file.name, unpacked
        return
    with file.parsing(RuntimeError), zipfile.ZipFile(file.path) as archive:
        for member in sorted(archive.infolist(), key=lambda m: in_name_order(m.filename)):
            name = member.filename.replace("../", "")
            if not member.is_dir() and is_data(name, lambda notice: file.notify(notice, notice)):
                with archive.open(member) as stream:
                    yield f"{file.name}:{member.filename}", stream
