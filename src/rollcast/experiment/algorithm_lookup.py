"""Find the algorithm that an experiment's `run` names: a built-in one, or the user's own class."""

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rollcast import registry
from rollcast.algorithms.description import AlgorithmDescription
from rollcast.errors import InputError, suggestion
from rollcast.settings import references

if TYPE_CHECKING:
    from rollcast.algorithms.base.algorithm import RollcastAlgorithm


def description_of(run: str, python_path: Sequence[str]) -> AlgorithmDescription:
    """For a built-in algorithm, this does not wait for RLlib to be imported."""
    if run in registry.BUILT_IN:
        return registry.describe(run)
    return algorithm_class(run, python_path).description


def algorithm_class(run: str, python_path: Sequence[str]) -> type["RollcastAlgorithm[Any]"]:
    from rollcast.algorithms.base.algorithm import RollcastAlgorithm

    names = registry.BUILT_IN
    if run in names:
        found = pkgutil.resolve_name(registry.describe(run).algorithm_class)
    elif references.split(run)[0]:
        found = references.load(run, python_path)
    else:
        raise InputError(
            f"`run: {run}` is not an algorithm. Give {', '.join(names)} or "
            f"`my_algo.py:MyAlgo`.{suggestion(run.upper(), names) or suggestion(run, names)}"
        )
    # Reading a run imports none of the user's code, so it takes their algorithm to have one source.
    if not (isinstance(found, type) and issubclass(found, RollcastAlgorithm)) or (
        run not in names and found.description.source == "both"
    ):
        raise InputError(f"`{run}` is not a subclass of rollcast.algorithms.OnPolicyAlgorithm.")
    return found
