"""Take code that only the calling process has, such as a notebook's env class, to the trials.

Settings name it `__main__:Name`. It travels as a pickle through Ray, and is never stored.
"""

import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gymnasium as gym

from rollcast.envs import families
from rollcast.errors import InputError
from rollcast.experiment.spec import ExperimentSpec
from rollcast.settings import references, yaml_io


def pack(spec: ExperimentSpec) -> bytes:
    """Pickle the experiment's `__main__` code, and the registrations of its Gymnasium ids."""
    named = _texts(spec.values | {"sweep": None})  # Tune's classes stay in this process
    code = {name: references.load(name) for name in named if references.in_main(name)}
    ids = (name for name in _texts(spec.values.get("env")) if name in gym.registry)
    registrations = {name: gym.registry[name] for name in ids if not families.is_known(name)}
    try:
        return bytes(cloudpickle.dumps((code, registrations)))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"`{'` or `'.join([*code, *registrations])}` cannot be sent to a trial's process: "
            f"{error}. Create that object inside the class, or train with `local=True`."
        ) from None


def unpack(packed: bytes) -> None:
    code, registrations = cloudpickle.loads(packed)
    for reference, value in code.items():
        references.provide(reference, value)
    gym.registry.update(registrations)


def _texts(values: Any) -> Iterator[str]:
    if isinstance(values, dict):
        values = [value for key, value in values.items() if key not in yaml_io.FREE_FORM]
    if isinstance(values, list):
        for item in values:
            yield from _texts(item)
    elif isinstance(values, str):
        yield values
