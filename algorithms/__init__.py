"""Rollcast's RLlib algorithms, and the base classes for your own."""

import importlib.util
from typing import TYPE_CHECKING

from rollcast.envs.families import choose_renderer

if importlib.util.find_spec("dm_control"):
    choose_renderer()  # RLlib is about to import it

if TYPE_CHECKING:
    from rollcast.algorithms.dt.algorithm import DT
    from rollcast.algorithms.dt.config import DTConfig
    from rollcast.algorithms.dt.segmentation_buffer import (
        MultiAgentSegmentationBuffer,
        SegmentationBuffer,
    )
    from rollcast.algorithms.dynamics.algorithm import ForwardDynamics, ForwardDynamicsConfig
    from rollcast.algorithms.on_policy.algorithm import OnPolicyAlgorithm
    from rollcast.algorithms.on_policy.objective import Objective
    from rollcast.algorithms.on_policy.settings import OnPolicySettings
    from rollcast.algorithms.ppo.algorithm import PPO, PPOConfig
    from rollcast.settings.schedules import Schedule

__all__ = [
    "DT",
    "PPO",
    "DTConfig",
    "ForwardDynamics",
    "ForwardDynamicsConfig",
    "MultiAgentSegmentationBuffer",
    "Objective",
    "OnPolicyAlgorithm",
    "OnPolicySettings",
    "PPOConfig",
    "Schedule",
    "SegmentationBuffer",
]

_HOMES = {
    "DT": "rollcast.algorithms.dt",
    "DTConfig": "rollcast.algorithms.dt",
    "ForwardDynamics": "rollcast.algorithms.dynamics",
    "ForwardDynamicsConfig": "rollcast.algorithms.dynamics",
    "SegmentationBuffer": "rollcast.algorithms.dt.segmentation_buffer",
    "MultiAgentSegmentationBuffer": "rollcast.algorithms.dt.segmentation_buffer",
    "PPO": "rollcast.algorithms.ppo",
    "PPOConfig": "rollcast.algorithms.ppo",
    "OnPolicyAlgorithm": "rollcast.algorithms.on_policy.algorithm",
    "Objective": "rollcast.algorithms.on_policy.objective",
    "OnPolicySettings": "rollcast.algorithms.on_policy.settings",
    "Schedule": "rollcast.settings.schedules",
}


def __getattr__(name: str) -> object:
    # RLlib takes seconds to import, and the process that only drives Tune has no use for it.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
