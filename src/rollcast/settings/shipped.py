"""Inside a submitted job, the user's files lie beside the package, under the paths they had.

So the settings keep the submitter's own paths, and mean the same on every node and back home.
"""

from pathlib import Path

FOLDER = "_shipped"
_ROOT = Path(__file__).absolute().parents[2] / FOLDER


def located(path: str) -> str:
    """Where this node has the file, folder or glob."""
    if not (path.startswith("/") and _ROOT.is_dir()):
        return path
    copy = f"{_ROOT}{path}"
    return copy if Path(copy).exists() or any(_ROOT.glob(path.lstrip("/"))) else path


def original(path: str) -> str:
    """The reverse of `located`. Nodes keep their copies in different places."""
    for root in (_ROOT, _ROOT.resolve()):
        if Path(path).is_relative_to(root):
            return str("/" / Path(path).relative_to(root))
    return path
