"""Where Rollcast keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rollcast")
    return Path(os.environ.get("ROLLCAST_CACHE") or shared).expanduser().resolve() / name
