"""Whether this machine can compile the optimiser step."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from rollcast.errors import InputError


def what_is_missing() -> str | None:
    compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(compiler):
        return f"a C++ compiler, and `{compiler}` is not on the PATH"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers, which a package like python3-dev has"
    return None


def require_compiler() -> None:
    if missing := what_is_missing():
        raise InputError(f"`compile: true` needs {missing}. Or set `compile: false`.")
