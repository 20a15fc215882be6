"""The cache folder, for files that Rollcast can build or download again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rollcast")
    return Path(os.environ.get("ROLLCAST_CACHE") or shared).expanduser().resolve() / name
