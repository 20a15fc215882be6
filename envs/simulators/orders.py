"""Says which simulator is wanted, and with which arguments it is built. It imports no torch."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from rollcast import seeding
from rollcast.errors import InputError
from rollcast.settings import redaction, references
from rollcast.settings.sections import EnvironmentSettings
from rollcast.storage import trees

MOST_ENVS_TO_EVALUATE = 1024
_AROUND_ONE_ENV = ("noop_max", "render_observations")
found_sources: list[Any] = []
"""The classes and functions that made a simulator, although their signatures did not tell."""


class Batch(NamedTuple):
    """What a simulator is built for, if the env turns out to be one."""

    num_envs: int = 1
    run_seed: int = 0
    prefers_gpu: bool = True
    is_for_training: bool = False

    @classmethod
    def for_training(cls, settings: Any) -> "Batch":
        """Return the driver's. With remote runners, its copy only shows spaces and evaluates."""
        own, count = cls.for_evaluation(settings), settings.num_envs_per_env_runner
        return (
            own if settings.num_env_runners else own._replace(num_envs=count, is_for_training=True)
        )

    @classmethod
    def for_evaluation(cls, settings: Any) -> "Batch":
        most = getattr(settings, "num_envs_per_env_runner", MOST_ENVS_TO_EVALUATE)
        gpus = getattr(settings, "num_gpus_per_env_runner", "auto")
        gpus = settings.num_gpus_per_learner if gpus == "auto" else gpus
        return cls(min(settings.evaluation_duration, most), settings.run_seed, bool(gpus))


@dataclasses.dataclass(frozen=True)
class Order:
    """A request for a simulator. Copies with equal `source` and `settings` simulate the same."""

    name: str
    source: Any
    settings: str  # a hash of what it is built with, apart from the fields below
    num_envs: int
    device: str
    run_seed: int
    worker_index: int
    is_for_training: bool
    build: Callable[["Order"], Any] = dataclasses.field(compare=False)

    def is_same_env(self, other: "Order") -> bool:
        return (self.source, self.settings) == (other.source, other.settings)

    @property
    def seed(self) -> int:
        stream = (seeding.Stream.ENV_GLOBALS, self.worker_index)
        return seeding.draw_seed(seeding.generator(self.run_seed, *stream))


def hash_of(config: dict[str, Any], settings: EnvironmentSettings) -> str:
    """Checkpoints store this, so it must be the same in another process and folder."""
    names = (
        w.name if isinstance(w.name, str) else references.name_of(w.name) for w in settings.wrappers
    )
    wrappers = [
        {"name": references.split(name)[1], "kwargs": wrapper.kwargs}
        for name, wrapper in zip(names, settings.wrappers, strict=True)
    ]
    tree, arrays = trees.split(redaction.redacted({"env_config": config, "wrappers": wrappers}))
    text = json.dumps([tree, [each.tolist() for each in arrays.values()]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def check_settings(settings: EnvironmentSettings, name: str) -> None:
    used = [key for key in _AROUND_ONE_ENV if getattr(settings, key)]
    used += ["frame_skip"] * ((settings.frame_skip or 1) > 1)
    if used:
        raise needs_separate_envs(f"`{used[0]}`", name)


def needs_separate_envs(what: str, name: str) -> InputError:
    return InputError(f"{what} needs separate envs, and `{name}` is a batched simulator.")
