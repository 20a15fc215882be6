"""Rollcast: reinforcement-learning experiments on Ray."""

from typing import TYPE_CHECKING

from rollcast import lazy
from rollcast.errors import InputError, NonFiniteError

if TYPE_CHECKING:
    from rollcast.algorithms.dynamics.prediction import DynamicsModel
    from rollcast.api.comparing import compare
    from rollcast.api.from_python import resume, train
    from rollcast.api.policies import evaluate
    from rollcast.api.runs import Run
    from rollcast.envs.tensor.env import TensorEnv
    from rollcast.policy.policy import Policy

__version__ = "0.1.0"  # not from the package's metadata, since a job runs a copy that has none
__all__ = [
    "DynamicsModel",
    "InputError",
    "NonFiniteError",
    "Policy",
    "Run",
    "TensorEnv",
    "compare",
    "evaluate",
    "resume",
    "train",
]
__getattr__ = lazy.exports(
    __name__,
    {
        "Policy": "rollcast.policy.policy",
        "DynamicsModel": "rollcast.algorithms.dynamics.prediction",
        "Run": "rollcast.api.runs",
        "TensorEnv": "rollcast.envs.tensor.env",
        "compare": "rollcast.api.comparing",
        "evaluate": "rollcast.api.policies",
        "resume": "rollcast.api.from_python",
        "train": "rollcast.api.from_python",
    },
)
