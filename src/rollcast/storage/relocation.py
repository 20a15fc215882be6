"""Finds the user's code beside a run that was copied or moved together with its project.

Settings name code by absolute paths. Each launch records where the run was then, and so where the
code was in relation to it.
"""

import functools
import os
from pathlib import Path
from typing import Any

from rollcast.errors import notices
from rollcast.settings import references, shipped
from rollcast.storage.formats import RUN

_DEPTH_OF_A_POLICY = 5  # RUN/trials/ID/checkpoints/ITERATION/policy


class Relocation:
    def __init__(self, inside_run: Path) -> None:
        """`inside_run` is a run's folder, or anything in it. Outside a run, nothing is changed."""
        path = inside_run.resolve()
        nearby = (path, *path.parents[:_DEPTH_OF_A_POLICY])
        self._run = next((folder for folder in nearby if (folder / RUN.file).is_file()), None)

    @functools.cached_property
    def _earlier_places(self) -> list[Path]:
        """Where the run was at each launch. The first release did not record that."""
        launches = RUN.read(self._run).get("launches", []) if self._run else []
        return [Path(launch["folder"]) for launch in launches if launch.get("folder")]

    def settings(self, values: Any, key: object = None) -> Any:
        """Return saved settings with new paths in `/file.py:Name` references and `python_path`."""
        if isinstance(values, dict):
            return {name: self.settings(value, name) for name, value in values.items()}
        if isinstance(values, list):
            return [self.settings(item, key) for item in values]
        if not (isinstance(values, str) and values.startswith("/")):
            return values
        if key == "python_path":
            return str(self._choose(Path(values)))
        source, name = references.split(values)
        return f"{self._choose(Path(source))}:{name}" if source.endswith(".py") else values

    def _choose(self, saved: Path) -> Path:
        if self._run is None:
            return saved
        if not (places := self._earlier_places):
            if guess := _guess(saved, self._run):
                _tell("%s is used, and not %s. To use that one, name it again.", saved, guess)
            return saved
        # The code belongs to the launch that was closest to it.
        steps = min((Path(os.path.relpath(saved, place)) for place in places), key=_levels_up)
        beside = Path(os.path.normpath(self._run / steps))
        if beside == saved or shipped.local_path(str(saved)) != str(saved):
            return saved
        if _is_copy_of(saved, beside):
            _tell("The run has moved, so %s is used in place of %s.", beside, saved)
            return beside
        if saved.exists():
            _tell("The run has moved, but its code is still imported from %s.", saved)
        return saved


def _levels_up(steps: Path) -> int:
    return steps.parts.count(os.pardir)


def _is_copy_of(saved: Path, other: Path) -> bool:
    if saved.suffix == ".py":
        return other.is_file()
    modules = {file.relative_to(other) for glob in ("*.py", "*/*.py") for file in other.glob(glob)}
    return any((saved / module).exists() or not saved.exists() for module in modules)


def _guess(saved: Path, run: Path) -> Path | None:
    """Return what may be a copy of `saved`, if one is nearer to the run than `saved` itself."""
    for folder in run.parents:
        if saved.is_relative_to(folder):
            break
        tails = (saved.parts[start:] for start in range(1, len(saved.parts) + saved.is_dir()))
        for other in (folder.joinpath(*tail) for tail in tails):
            if saved.exists() and _is_copy_of(saved, other):
                return other
    return None


@functools.cache
def _tell(message: str, *paths: Path) -> None:
    notices.warning(message, *paths)
