"""The experiments that ship with Rollcast."""

from pathlib import Path

from rollcast import tune_configs
from rollcast.errors import InputError, suggestion
from rollcast.storage.locations import Location, locate

_FOLDER = Path(tune_configs.__file__).parent


def summaries() -> dict[str, str]:
    """Map each preset's name to the comment on its first line."""
    texts = {f.stem: f.read_text(encoding="utf-8-sig") for f in sorted(_FOLDER.glob("*.yaml"))}
    return {name: text.partition("\n")[0].lstrip("# ") for name, text in texts.items()}


def path_of(name: str) -> Path:
    names = summaries()
    if name not in names:
        hint = suggestion(name, names) or " `rollcast presets` lists them."
        raise InputError(f"There is no preset `{name}`.{hint}")
    return _FOLDER / f"{name}.yaml"


def find_experiment(name: str) -> Location:
    """Return the file of that name if there is one, and otherwise the preset."""
    file = locate(name)
    if file.is_file() or file.path.is_fifo() or file.path.is_char_device():
        file.refresh()
        return file
    if file.exists() and name not in summaries():
        raise InputError(f"{file} is a folder. To continue a run, use `rollcast resume`.")
    if file.path.suffix or len(file.path.parts) > 1:
        raise InputError(f"There is no file {file}.")
    return locate(path_of(name))
