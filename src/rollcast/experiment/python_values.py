"""Turn an experiment that was written in Python into the plain data that a run stores."""

import dataclasses
import itertools
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollcast.errors import InputError
from rollcast.settings import arguments, references, search
from rollcast.settings.overrides import Overrides

Keys = tuple[str, ...]
_SETS_OF_POLICIES = (("policies",), ("policies_to_train",))


class PythonValues:
    """Converts the values of one call of `train` or `resume`."""

    def __init__(self) -> None:
        self.tune_objects: dict[str, list[Any]] = {}
        """Tune's searcher, scheduler, stopper and callbacks, by their key in `sweep`."""
        self._named: dict[str, Any] = {}

    def overrides(self, given: Mapping[str, Any] | None) -> Overrides:
        if not isinstance(given, Mapping | None):
            raise InputError('`overrides` should be a dict, such as {"config.lr": 1e-3}.')
        by_keys = {tuple(str(key).split(".")): value for key, value in (given or {}).items()}
        for key in list(self.tune_objects):  # an override replaces the experiment's objects
            if by_keys.keys() & {("sweep",), ("sweep", key)}:
                del self.tune_objects[key]
        return {keys: self.plain(value, keys) for keys, value in by_keys.items()}

    def plain(self, value: Any, keys: Keys = ()) -> Any:
        if keys[:1] in (("methods",), ("envs",)) and len(keys) > 2:
            return self._in_entry(value, keys)
        if "ray.tune" in sys.modules:  # or none of its objects exists, and Ray need not be imported
            value = self._without_tunes_objects(value, keys)
        if keys[-1:] == ("rl_module_spec",) and dataclasses.is_dataclass(value):
            stock = vars(type(value)())  # type: ignore[misc]
            value = {key: own for key, own in vars(value).items() if own != stock.get(key)}
        is_argument = bool(arguments.FREE_FORM.intersection(keys[:-1]))
        if is_argument and keys[-1] not in search.KINDS:
            value = arguments.written(value)
        if isinstance(value, Mapping):
            return {self.plain(k): self.plain(v, (*keys, str(k))) for k, v in value.items()}
        if isinstance(value, set | frozenset) and keys[-1:] in _SETS_OF_POLICIES:
            value = sorted(value)
        takes_any_sequence = not is_argument or keys[-1] in search.KINDS
        if isinstance(value, list) or (takes_any_sequence and isinstance(value, tuple | range)):
            places = ((*keys, str(index)) if is_argument else keys for index in itertools.count())
            return list(map(self.plain, value, places))
        if isinstance(value, np.generic) or (takes_any_sequence and isinstance(value, np.ndarray)):
            return self.plain(value.tolist(), keys)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if value is None or type(value) in (str, bool, int, float):
            return value
        if isinstance(value, numbers.Integral):  # such as an IntEnum
            return int(value)
        if callable(value) and not arguments.FREE_FORM.intersection(keys):
            return self._reference_to(value)
        raise InputError(
            f"`{'.'.join(keys)}` is a {type(value).__name__}, which a run cannot store. Give "
            "numbers, text, lists, tuples, arrays and dicts, or the path of a file that holds it."
        )

    def _in_entry(self, value: Any, keys: Keys) -> Any:
        """Convert a value of a study's method or env, as it would be at the top."""
        before = sum(map(len, self.tune_objects.values()))
        value = self.plain(value, tuple(".".join(keys[2:]).split(".")))
        if sum(map(len, self.tune_objects.values())) > before:
            raise InputError(
                f"`{'.'.join(keys)}`: give a class of Tune's by its `name` and `kwargs` here. Only "
                "the study's own `sweep` takes objects."
            )
        return value

    def _without_tunes_objects(self, value: Any, keys: Keys) -> Any:
        from ray import tune

        from rollcast.experiment import tune_objects, tune_spaces

        base = tune_objects.BASE_CLASSES.get(keys[-1]) if keys[:-1] == ("sweep",) else None
        if base and isinstance(value, base):
            self.tune_objects.setdefault(keys[1], []).append(value)
            return {"name": references.name_of(type(value)), "is_object": True}
        if isinstance(value, tune.Stopper):
            raise InputError(f"`{'.'.join(keys)}`: one of Tune's stoppers goes in `sweep.stopper`.")
        if isinstance(value, tune.search.sample.Domain):
            return tune_spaces.written(value, ".".join(keys))
        if isinstance(value, str) and keys[:1] == ("env",):
            return _registered_in_tune(value) or value
        return value

    def _reference_to(self, code: Any) -> str:
        reference = references.make_loadable(code, taken=self._named)
        self._named[reference] = code
        return reference


def _registered_in_tune(name: str) -> Callable[[Any], Any] | None:
    """Return the creator from `tune.register_env`, since a later Ray would not have its name."""
    from rollcast.distributed import ray_private

    if (create := ray_private.registered_env(name)) is None:
        return None

    def creator(env_config: Any) -> Any:
        return create(env_config)

    creator.__name__ = name
    return creator
