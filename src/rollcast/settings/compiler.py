"""Checks for what compiling needs: a C++ compiler for a CPU, and Triton for a GPU."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from rollcast.errors import InputError
from rollcast.settings.caches import cache_folder


def _compiler() -> str:
    return os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")


def compile_cache() -> Path:
    chosen = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or "")
    # Where the user has not set the variable, importing Inductor sets it to a temporary folder.
    is_torchs = chosen.match(f"{tempfile.gettempdir()}/torchinductor_*")
    return chosen / "rollcast" if chosen.parts and not is_torchs else cache_folder("compiled")


def native_target() -> bytes:
    """Return the compiler's macros for this CPU, which identify its instruction sets."""
    command = [_compiler(), "-march=native", "-E", "-dM", "-x", "c++", os.devnull]
    macros = subprocess.run(command, capture_output=True, check=False).stdout
    return b"\n".join(sorted(macros.splitlines()))


def missing_requirement() -> str | None:
    compiler = _compiler()
    if not shutil.which(compiler):
        return f"a C++ compiler, and `{compiler}` is not on the PATH"
    return _missing_for_any_device()


def missing_for_gpu() -> str | None:
    if not importlib.util.find_spec("triton"):
        return "the `triton` package, which comes with torch's builds for CUDA on Linux"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "a C compiler, such as `gcc`, with which Triton builds its launchers"
    return _missing_for_any_device()


def _missing_for_any_device() -> str | None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers, which a package like python3-dev has"
    cache = compile_cache()
    existing = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return f"to write to {cache}, which `ROLLCAST_CACHE` moves"
    return None


def require_compiler() -> None:
    if missing := missing_requirement():
        raise InputError(f"`compile: true` needs {missing}. Or set `compile: false`.")
