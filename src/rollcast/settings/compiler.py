"""Checks for the C++ compiler that compiling the optimiser step needs on a CPU."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from rollcast.errors import InputError


def _compiler() -> str:
    return os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")


def native_target() -> bytes:
    """Return the compiler's macros for this CPU, which identify its instruction sets."""
    command = [_compiler(), "-march=native", "-E", "-dM", "-x", "c++", os.devnull]
    macros = subprocess.run(command, capture_output=True, check=False).stdout
    return b"\n".join(sorted(macros.splitlines()))


def missing_requirement() -> str | None:
    compiler = _compiler()
    if not shutil.which(compiler):
        return f"a C++ compiler, and `{compiler}` is not on the PATH"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers, which a package like python3-dev has"
    return None


def require_compiler() -> None:
    if missing := missing_requirement():
        raise InputError(f"`compile: true` needs {missing}. Or set `compile: false`.")
