"""Every request to a bucket, through `pyarrow.fs`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pyarrow import fs

from rollcast.errors import GaveUp, InputError
from rollcast.storage import filesystems
from rollcast.storage.retries import Retries

R = TypeVar("R")


class Buckets:
    """The objects of one service. Each is named by its path in a working copy: `root/BUCKET/KEY`.

    A refusal is bad input until something has been written, and after that a failure. An outage
    is waited for, unless the service has never answered and `is_known_to_work` is false.
    """

    def __init__(self, scheme: str, root: Path, is_known_to_work: bool) -> None:
        self._scheme, self._root, self._is_known_to_work = scheme, root, is_known_to_work
        self._has_written = False
        self.retries = Retries()

    def url(self, path: Path) -> str:
        return f"{self._scheme}://{path.relative_to(self._root)}"

    def info(self, path: Path) -> fs.FileInfo:
        return self._request(path, lambda filesystem, key: filesystem.get_file_info(key))

    def files(self, folder: Path, recursive: bool) -> dict[Path, fs.FileInfo]:
        def request(filesystem: fs.FileSystem, key: str) -> dict[Path, fs.FileInfo]:
            selector = fs.FileSelector(key, allow_not_found=True, recursive=recursive)
            found = filesystem.get_file_info(selector)
            names = {info.path.removeprefix(f"{key}/"): info for info in found if info.is_file}
            return {folder / name: info for name, info in names.items() if not name.startswith("/")}

        return self._request(folder, request)

    def get(self, file: Path, may_be_replaced: bool = True) -> bytes | None:
        """It takes one request less if the object never changes, or is only appended to."""

        def request(filesystem: fs.FileSystem, key: str) -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                if self._scheme == "gs":  # where a stream is one request
                    with filesystem.open_input_stream(key, compression=None) as stream:
                        return bytes(stream.read())
                while True:
                    # On S3 a stream takes a request for each 256 KiB, and a file only one. Both
                    # stop at the size that the object had when it was opened, even if it has grown.
                    with filesystem.open_input_file(key) as source:
                        content = bytes(source.read())
                    if not may_be_replaced or filesystem.get_file_info(key).size == len(content):
                        return content
            return None

        return self._request(file, request)

    def get_end(self, file: Path, size: int) -> bytes:
        """Return an object's last bytes, and none if it does not exist."""

        def request(filesystem: fs.FileSystem, key: str) -> bytes:
            with contextlib.suppress(FileNotFoundError), filesystem.open_input_file(key) as source:
                start = max(source.size() - size, 0)
                return bytes(source.read_at(source.size() - start, start))
            return b""

        return self._request(file, request)

    def put(self, file: Path, content: bytes) -> None:
        def request(filesystem: fs.FileSystem, key: str) -> None:
            with filesystem.open_output_stream(key, compression=None) as stream:
                stream.write(content)

        self._request(file, request)
        self._has_written = True

    def delete(self, file: Path) -> None:
        def request(filesystem: fs.FileSystem, key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                filesystem.delete_file(key)

        self._request(file, request)

    def delete_folder(self, folder: Path) -> None:
        """With the directory markers that pyarrow writes on S3 when it deletes a file."""

        def request(filesystem: fs.FileSystem, key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                filesystem.delete_dir(key)

        self._request(folder, request)

    def _request(self, path: Path, request: Callable[[fs.FileSystem, str], R]) -> R:
        key = path.relative_to(self._root)

        def connect() -> fs.FileSystem:
            return filesystems.connect(self._scheme, key.parts[0], retries=False)

        try:
            if not self._is_known_to_work:
                connect()
            bucket = f"{self._scheme}://{key.parts[0]}"
            return self.retries.call(lambda: request(connect(), str(key)), bucket)
        except (OSError, ValueError) as error:
            kind = GaveUp if self._has_written else InputError
            raise kind(f"Cannot use {self.url(path)}: {filesystems.cause_of(error)}") from None
