"""Collect the code that an experiment runs, and tell of what has changed since a launch."""

import contextlib
import inspect
import sys
from pathlib import Path
from typing import Any

from rollcast.errors import InputError, notices
from rollcast.experiment.spec import ExperimentSpec
from rollcast.settings import references
from rollcast.settings.experiment import LABELS
from rollcast.storage import saved_code
from rollcast.storage.runs import RunFolder


def texts_of(values: dict[str, Any]) -> dict[str, bytes]:
    """Return the source of what an experiment names. Nothing is imported."""
    cells = [own.values for own in ExperimentSpec(values).cells.values()]
    cells = [{k: v for k, v in each.items() if k not in ("data", *LABELS)} for each in cells]
    envs = [each.get("env") for each in cells]
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    ids = [name for name in references.texts_in(envs) if name in registry]
    creators = [registry[name].entry_point for name in ids]
    named = [cells, *(references.name_of(each) if callable(each) else each for each in creators)]
    python_path = (values.get("config") or {}).get("python_path") or []
    texts = saved_code.read(named, [*python_path, str(Path.cwd())])
    for reference in filter(references.in_main, references.texts_in(named)):
        with contextlib.suppress(InputError):  # only the process that defined it has it
            if source := _source_of(references.load(reference)):
                texts[reference] = source.encode()
    return texts


def tell_of_changes(run: RunFolder, values: dict[str, Any], since_first_launch: bool) -> None:
    launches = run.launches()[0 if since_first_launch else -1 :]
    for change in saved_code.changes(run, texts_of(values), launches):
        notices.warning("%s", change)


def _source_of(code: Any) -> str:
    """A notebook keeps the source of functions and methods, but not that of a whole class."""
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        members = vars(code).values() if isinstance(code, type) else ()
        return "\n".join(filter(None, map(_source_of, filter(inspect.isfunction, members))))
