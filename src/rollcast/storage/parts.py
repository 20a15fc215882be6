"""Objects cannot be appended to, so a bucket holds a growing file in parts.

The first part has the file's own name. Each later one adds the byte at which it starts.
"""

from pathlib import Path

FULL_BYTES = 256 * 1024
"""A part is uploaded again as it grows, until it has reached this size."""

_INFIX = ".part-"


def start_of(part: Path) -> int:
    return int(part.name.partition(_INFIX)[2] or 0)


def first_of(part: Path) -> Path:
    return part.with_name(part.name.partition(_INFIX)[0])


def after(part: Path, size: int) -> Path:
    """The part that starts `size` bytes after the start of `part`."""
    if not size:
        return part
    return part.with_name(f"{first_of(part).name}{_INFIX}{start_of(part) + size:012d}")


def of(file: Path) -> list[Path]:
    """In order, and beginning with `file` itself even if that does not exist yet."""
    return [file, *sorted(file.parent.glob(f"{file.name}{_INFIX}{'[0-9]' * 12}"))]
