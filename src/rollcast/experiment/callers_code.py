"""Take code that only the calling process has, such as a notebook's env class, to the trials.

Settings name it `__main__:Name`. It travels as a pickle through Ray, and is never stored.
"""

import pickle

import cloudpickle
import gymnasium as gym

from rollcast.envs import changed_classes, families
from rollcast.errors import InputError
from rollcast.experiment.spec import ExperimentSpec
from rollcast.settings import references


def pack(spec: ExperimentSpec) -> bytes:
    """Pickle the experiment's `__main__` code, and the registrations of its Gymnasium ids."""
    cells = [own.values | {"sweep": None} for own in spec.cells.values()]  # Tune's classes stay
    named, envs = references.texts_in(cells), [each.get("env") for each in cells]
    code = {name: references.load(name) for name in named if references.in_main(name)}
    ids = (name for name in references.texts_in(envs) if name in gym.registry)
    registrations = {name: gym.registry[name] for name in ids if not families.is_known(name)}
    changes = {name: changed_classes.changes_to(spec) for name, spec in registrations.items()}
    try:
        return bytes(cloudpickle.dumps((code, registrations, changes)))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"`{'` or `'.join([*code, *registrations])}` cannot be sent to a trial's process: "
            f"{error}. Create that object inside the class, or train with `local=True`."
        ) from None


def unpack(packed: bytes) -> None:
    code, registrations, changes = cloudpickle.loads(packed)
    for reference, value in code.items():
        references.provide(reference, value)
    gym.registry.update(registrations)
    changed_classes.EXPECTED.update(changes)
