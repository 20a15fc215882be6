"""Opens a dataset through a cache that is built the first time and shared by every process."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import rollcast
from rollcast.data.episodes import ColumnFiles, Episodes, Summary
from rollcast.errors import InputError, notices
from rollcast.settings.caches import cache_folder
from rollcast.settings.data import DataSettings
from rollcast.settings.sections import OfflineDataSettings
from rollcast.storage import atomic, locks
from rollcast.storage.formats import DATA_CACHE

if TYPE_CHECKING:
    from rollcast.data.sources import Source

_MAX_UNUSED_S = 30 * 24 * 3600
_WITHOUT = {
    "action_prob": "The actions' probabilities are not read.",
    "next_obs": "`next_obs` is not read, so the rows must be in the order of their steps.",
}
# Trials in one process share an open dataset, or each would hold its index and four files.
_open: "weakref.WeakValueDictionary[tuple[Path, int, int], Dataset]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Dataset:
    policies: dict[str, Episodes]
    formats: list[str]
    files: list[str]
    notices: Sequence[str] = ()  # about how the files were read

    @classmethod
    def open(cls, settings: DataSettings, quietly: bool = False) -> "Dataset":
        """`quietly` leaves out the notices about how the files were read."""
        from rollcast.data import sources  # only here, so that trainers import without pyarrow

        notify: Callable[[str], None] = (lambda _: None) if quietly else notices.warning
        found = sources.of(settings, notify)
        request = _digest([settings.replace(paths=[]).as_dict(), [source.name for source in found]])
        # A reader may have been corrected since, so each release builds its own.
        release = rollcast.__version__
        content = _digest([release, DATA_CACHE.version, [source.identity for source in found]])
        entry = cache_folder("datasets") / request / content
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with locks.acquire(entry.parent, patience_s=math.inf):
                if not (opened := _read(entry, found)):
                    _build(entry, found, settings)
                    opened = _read(entry, found)
                os.utime(entry.parent)
        except OSError as error:
            raise InputError(
                f"Cannot keep the dataset's cache in {cache_folder('datasets')}: {error.strerror}. "
                "ROLLCAST_CACHE sets where it goes."
            ) from None
        assert opened, "a cache that was just built is complete"
        for notice in opened.notices:
            notify(notice)
        return opened

    @property
    def sha256(self) -> dict[str, str]:
        """A checksum of each policy's steps, which does not depend on file names or formats."""
        return {name: episodes.summary.sha256 for name, episodes in self.policies.items()}

    @property
    def sha256_with_endings(self) -> dict[str, str]:
        summaries = {name: episodes.summary for name, episodes in self.policies.items()}
        return {name: _digest([own.sha256, own.endings_sha256]) for name, own in summaries.items()}

    @property
    def sha256_without_finals(self) -> dict[str, str]:
        """What `sha256_with_endings` was for a run that did not find the data's `next_obs`."""
        found = {}
        for name, episodes in self.policies.items():
            own = episodes.summary
            endings = hashlib.sha256(own.terminated.tobytes() + bytes(len(episodes)))
            found[name] = _digest([own.sha256, endings.hexdigest()])
        return found


def check_learner_data(
    drivers: object, own: object, settings: OfflineDataSettings, rank: int
) -> None:
    if own != drivers:
        raise InputError(
            f"Learner {rank} finds other data than the driver in {settings.input_config.paths[0]}. "
            "On a cluster, the data must be in a shared folder or a bucket."
        )


def check_same_data(saved: object, found: object, settings: OfflineDataSettings) -> None:
    if saved != found:
        raise InputError(
            f"The data in {', '.join(settings.input_config.paths)} is not what the checkpoint was "
            "trained on. To go on with other data, start a new run with `init_from`."
        )


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def _read(entry: Path, found: Sequence["Source"]) -> Dataset | None:
    """Return a cached dataset, or None if the entry has to be built again."""
    try:
        index = (entry / DATA_CACHE.file).stat()
        key = (entry, index.st_ino, index.st_mtime_ns)
        dataset = _open[key] = _open.get(key) or _from_index(entry, found)
    except (InputError, FileNotFoundError, TypeError):  # the last, if it has other fields
        return None
    policies = dataset.policies.values()
    is_whole = all(own.files.are_complete(own.summary) for own in policies)
    return dataset if is_whole else None


def _from_index(entry: Path, found: Sequence["Source"]) -> Dataset:
    document, policies = DATA_CACHE.read(entry), {}
    for number, (policy_id, values) in enumerate(document["policies"].items()):
        summary = Summary.from_dict(values)
        files = ColumnFiles(entry / str(number), summary.layout, summary.lengths)
        policies[policy_id] = Episodes(summary, files)
    return Dataset(policies, document["formats"], [s.name for s in found], document["notices"])


def _build(entry: Path, found: Sequence["Source"], settings: DataSettings) -> None:
    _remove_content(entry.parent)
    for other in cache_folder("datasets").iterdir():
        with contextlib.suppress(InputError, OSError):  # another process holds its lock
            if time.time() - other.stat().st_mtime > _MAX_UNUSED_S:
                with locks.acquire(other, patience_s=0):
                    _remove_content(other)
    _write(entry, found, settings)


def _write(entry: Path, found: Sequence["Source"], settings: DataSettings) -> None:
    """Columns that nobody asked for do not keep a dataset from being read: they are left out."""
    from rollcast.data import cache_builder

    roles = {"next_obs"}  # reading adds the others that it comes across
    errors: dict[frozenset[str], InputError] = {}
    for without in map(frozenset, ([], ["action_prob"], ["next_obs"], _WITHOUT)):
        if any(
            role not in roles or getattr(settings.columns, role) is not None for role in without
        ):
            continue
        columns = settings.columns.replace(**dict.fromkeys(without, False))
        try:
            with atomic.new_folder(entry, DATA_CACHE.file) as draft:
                index = cache_builder.index(found, settings.replace(columns=columns), draft, roles)
                causes = [
                    (r, errors.get(without - {r}, errors[frozenset()])) for r in sorted(without)
                ]
                notes = [f"{_WITHOUT[role]} {error}" for role, error in causes]
                DATA_CACHE.write(draft, index | {"notices": [*notes, *index["notices"]]})
            return
        except InputError as error:
            errors[without] = error
    raise errors.popitem()[1]


def _remove_content(folder: Path) -> None:
    for outdated in [path for path in folder.iterdir() if path.is_dir()]:
        atomic.remove_folder(outdated)
