"""What a job takes along: Rollcast itself, the user's code, and small datasets."""

import collections
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import rollcast
from rollcast.data import sources
from rollcast.errors import InputError, notices
from rollcast.experiment.plan import Plan
from rollcast.settings import references, shipped, user_code
from rollcast.settings.data import is_url
from rollcast.settings.offline import DTSettings
from rollcast.storage import mirrors
from rollcast.storage.formats import RUN, TRIAL
from rollcast.storage.runs import find_policy

UPLOAD_LIMIT = 100 << 20  # that of Ray's dashboard
SMALL_DATASET = 50 << 20
_NEVER = ("__pycache__", "node_modules", "wandb", "runs")


def needed_by(plans: Sequence[Plan]) -> list[str]:
    """The local folders and files that trials of these plans would read."""
    paths: dict[str, None] = {}
    for plan in plans:
        for name in (plan.experiment.run, *user_code.named_in(plan.settings)):
            if (source := references.split(name)[0]).endswith(".py"):
                paths[str(Path(source).parent)] = None
        paths |= dict.fromkeys(plan.settings.python_path)
        if isinstance(plan.settings, DTSettings):
            paths |= dict.fromkeys(_small_data(plan.settings.input_config.paths))
        if plan.initial_weights and not mirrors.is_url(plan.initial_weights):
            paths[str(plan.initial_weights)] = None
    return list(paths)


def _small_data(paths: list[str]) -> list[str]:
    local = [path for path in paths if not is_url(path)]
    found = sources.find(local, lambda _: None) if local else []
    if sum(source.size for source in found) <= SMALL_DATASET:
        return [source.name for source in found]
    notices.warning(
        "The dataset is over %d MB and is not shipped. Every node must see it at %s.",
        *(SMALL_DATASET >> 20, local[0]),
    )
    return []


def assemble(folder: Path, paths: Sequence[str], secret: str | None) -> None:
    """Fill `folder`, to be a job's working directory. The file `secret` is left behind."""
    package = Path(rollcast.__file__).parent
    copies = {Path("rollcast", file.relative_to(package)): file for file in _files_in(package)}
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"The job needs {path}, which is not on this machine.")
        root = path
        if RUN.is_in(path) or TRIAL.is_in(path):
            root = find_policy(path)  # `init_from` takes no more than this
        for file in _files_in(root):
            if secret is None or file.resolve() != Path(secret).resolve():
                copies[Path(shipped.FOLDER, *path.parts[1:], file.relative_to(root))] = file
    _check_size(list(copies.values()))
    for target, file in copies.items():
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copy(file, folder / target)
        except OSError as error:
            raise InputError(f"Cannot ship {file}: {error.strerror}.") from None


def _files_in(top: Path) -> Iterator[Path]:
    """Without what is hidden, such as .git and .env, and without virtual envs and runs."""
    if top.is_file():
        yield top
    seen = set()
    for parent, folders, names in os.walk(top, followlinks=True):
        here = Path(parent)
        is_env = "pyvenv.cfg" in names or "conda-meta" in folders
        if here.resolve() in seen or (here != top and (is_env or RUN.is_in(here))):
            folders.clear()
            continue
        seen.add(here.resolve())
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NEVER]
        yield from (here / name for name in names if name[0] != "." and (here / name).is_file())


def _check_size(files: list[Path]) -> None:
    sizes = collections.Counter[Path]()
    for file in files:
        sizes[file.parent] += file.stat().st_size
    if sizes.total() > UPLOAD_LIMIT:
        biggest = ", ".join(
            f"{path} ({size / 2**20:.0f} MB)" for path, size in sizes.most_common(3)
        )
        raise InputError(
            f"The upload is {sizes.total() / 2**20:.0f} MB, and Ray's limit is "
            f"{UPLOAD_LIMIT >> 20} MB. The biggest folders are {biggest}."
        )
