"""The experiments that ship with Rollcast."""

from pathlib import Path

from rollcast import tune_configs
from rollcast.errors import InputError, suggestion
from rollcast.storage.locations import Location, locate

_FOLDER = Path(tune_configs.__file__).parent


def summaries() -> dict[str, str]:
    """Each preset's name, and the comment on its first line."""
    files = sorted(_FOLDER.glob("*.yaml"))
    return {file.stem: file.read_text().partition("\n")[0].lstrip("# ") for file in files}


def path_of(name: str) -> Path:
    names = summaries()
    if name not in names:
        hint = suggestion(name, names) or " `rollcast presets` lists them."
        raise InputError(f"There is no preset `{name}`.{hint}")
    return _FOLDER / f"{name}.yaml"


def find_experiment(name: str) -> Location:
    """A file of that name if there is one, and otherwise a preset."""
    file = locate(name)
    if file.is_file() or file.path.is_fifo() or file.path.is_char_device():
        file.refresh()
        return file
    if file.exists() and name not in summaries():
        raise InputError(f"{file} is a folder. To continue a run, use `rollcast resume`.")
    if file.path.suffix or len(file.path.parts) > 1:
        raise InputError(f"There is no file {file}.")
    return locate(path_of(name))
