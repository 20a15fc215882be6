"""Find the `Algorithm` class that an experiment's `run` names."""

import inspect
import pkgutil
from collections.abc import Sequence
from typing import Any

from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.registry import ALGORITHMS

from rollcast import registry
from rollcast.errors import InputError, suggestion
from rollcast.rllib.algorithm import RollcastAlgorithm
from rollcast.settings import references


def algorithm_class(run: str, python_path: Sequence[str]) -> Any:
    """Return one of Rollcast's algorithms, one of RLlib's, or a user's subclass of either."""
    names = list(dict.fromkeys([*registry.BUILT_IN, *ALGORITHMS]))
    if run in registry.BUILT_IN:
        found = pkgutil.resolve_name(registry.describe(run).algorithm_class)
    elif run in ALGORITHMS:
        found = ALGORITHMS[run]()[0]
    elif all(references.split(run)):
        found = references.load(run, python_path)
    else:
        raise InputError(
            f"`run: {run}` is not an algorithm. Give {', '.join(names)} or "
            f"`my_algo.py:MyAlgo`.{suggestion(run.upper(), names) or suggestion(run, names)}"
        )
    is_algorithm = isinstance(found, type) and issubclass(found, Algorithm)
    is_rollcasts = is_algorithm and issubclass(found, RollcastAlgorithm)
    # A saved run is read without the user's code, which assumes that it learns a policy.
    if not is_algorithm or (is_rollcasts and run not in names and not found.description.has_policy):
        raise InputError(
            f"`{run}` is not a subclass of rollcast.algorithms.OnPolicyAlgorithm or "
            "OffPolicyAlgorithm, or of one of RLlib's algorithms."
        )
    if is_rollcasts:
        found.description.check_complete()
    return found


def users_methods(algorithm: type) -> list[str]:
    """Return the methods that a user's subclass overrides or adds, which no plain driver calls."""
    own = (each for each in algorithm.__mro__ if each not in _bases_of_ours(algorithm))
    members = (item for each in own for item in vars(each).items())
    return [name for name, value in members if inspect.isroutine(value) or type(value) is property]


def _bases_of_ours(algorithm: type) -> tuple[type, ...]:
    ours = (each for each in algorithm.__mro__ if each.__module__.startswith("rollcast."))
    return next(ours).__mro__
