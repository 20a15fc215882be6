"""Finds the user's files inside a submitted Ray job.

The job has a copy of `/a/b.py` at `_shipped/a/b.py`. Settings keep the submitter's own paths.
"""

from pathlib import Path

FOLDER = "_shipped"
_ROOT = Path(__file__).absolute().parents[2] / FOLDER


def local_path(path: str) -> str:
    """Return the path of the job's copy of a file, folder or glob, or `path` if it has none."""
    if not (path.startswith("/") and _ROOT.is_dir()):
        return path
    copy = f"{_ROOT}{path}"
    return copy if Path(copy).exists() or any(_ROOT.glob(path.lstrip("/"))) else path


def submitter_path(path: str) -> str:
    """Return the submitter's path for the path of a copy. This is the reverse of `local_path`."""
    for root in (_ROOT, _ROOT.resolve()):
        if Path(path).is_relative_to(root):
            return str("/" / Path(path).relative_to(root))
    return path
