"""What an experiment's `run` can name."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from rollcast import algorithms
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.algorithms.on_policy.settings import PPOSettings
from rollcast.errors import InputError, suggestion
from rollcast.settings import references
from rollcast.settings.algorithm import AlgorithmSettings

if TYPE_CHECKING:
    from rollcast.algorithms.base.algorithm import RollcastAlgorithm

# With their schemas, so that an experiment can be checked without waiting for RLlib's import.
BUILT_IN: dict[str, type[AlgorithmSettings]] = {
    "PPO": PPOSettings,
    "DT": DTSettings,
    "ForwardDynamics": ForwardDynamicsSettings,
}


def settings_class(run: str, python_path: Sequence[str]) -> type[AlgorithmSettings]:
    return BUILT_IN.get(run) or algorithm_class(run, python_path).settings_class


def algorithm_class(run: str, python_path: Sequence[str]) -> type["RollcastAlgorithm[Any]"]:
    if run in BUILT_IN:
        found = getattr(algorithms, run)
    elif references.split(run)[0]:
        found = references.load(run, python_path)
    else:
        raise InputError(
            f"`run: {run}` is not an algorithm. Give {', '.join(BUILT_IN)} or "
            f"`my_algo.py:MyAlgo`.{suggestion(run.upper(), BUILT_IN) or suggestion(run, BUILT_IN)}"
        )
    from rollcast.algorithms.base.algorithm import RollcastAlgorithm
    from rollcast.algorithms.on_policy.algorithm import require_objective

    is_algorithm = isinstance(found, type) and issubclass(found, RollcastAlgorithm)
    # A run's reader imports no code, and so knows a dynamics model by the name alone.
    if not is_algorithm or (
        found.settings_class is ForwardDynamicsSettings and run not in BUILT_IN
    ):
        raise InputError(f"`{run}` is not a subclass of rollcast.algorithms.OnPolicyAlgorithm.")
    require_objective(found)
    return cast(type[RollcastAlgorithm[Any]], found)
