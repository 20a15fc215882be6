"""Rollcast's RLlib algorithms, and the base classes for your own."""

import importlib.util
from typing import TYPE_CHECKING

from rollcast import lazy, registry

if importlib.util.find_spec("dm_control"):
    from rollcast.envs.families import choose_renderer

    choose_renderer()  # before RLlib imports it

if TYPE_CHECKING:
    from rollcast.algorithms.dt.algorithm import DT, DTConfig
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

_MODULES = {
    "SegmentationBuffer": "rollcast.algorithms.dt.segmentation_buffer",
    "MultiAgentSegmentationBuffer": "rollcast.algorithms.dt.segmentation_buffer",
    "OnPolicyAlgorithm": "rollcast.algorithms.on_policy.algorithm",
    "Objective": "rollcast.algorithms.on_policy.objective",
    "OnPolicySettings": "rollcast.algorithms.on_policy.settings",
    "Schedule": "rollcast.settings.schedules",
}
for _name, _package in registry.BUILT_IN.items():
    _MODULES |= dict.fromkeys([_name, f"{_name}Config"], f"{_package}.algorithm")
__getattr__ = lazy.exports(__name__, _MODULES)
