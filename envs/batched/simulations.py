"""What a batched env has to provide, and which of Gymnasium's envs have one."""

import abc
import importlib.util
import pkgutil
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rollcast.preprocessing.spaces import Array
from rollcast.random_streams import Random

MANY_ENVS = 128  # from here on, a reset for each episode would cost more than the steps
# By the end of Gymnasium's entry point.
_CLASSIC_CONTROL = (
    *("acrobot:AcrobotEnv", "cartpole:CartPoleEnv", "pendulum:PendulumEnv"),
    *("mountain_car:MountainCarEnv", "continuous_mountain_car:Continuous_MountainCarEnv"),
)
_CLASSES = {
    **{f"classic_control.{name}": "classic_control:InNumPy" for name in _CLASSIC_CONTROL},
    "mujoco.ant_v5:AntEnv": "locomotion:Ant",
    "mujoco.half_cheetah_v5:HalfCheetahEnv": "locomotion:HalfCheetah",
    "mujoco.hopper_v5:HopperEnv": "locomotion:Hopper",
    "mujoco.humanoid_v5:HumanoidEnv": "locomotion:Humanoid",
    "mujoco.swimmer_v5:SwimmerEnv": "locomotion:Swimmer",
    "mujoco.walker2d_v5:Walker2dEnv": "locomotion:Walker2d",
}


class Simulations(abc.ABC):
    """Many copies of one env, without its time limit. Every array has a row for each copy.

    `env` is one real Gymnasium env. It supplies the constants, and the starts of single episodes.
    """

    env: Any
    name: str  # by which a snapshot is recognised
    resets_many = False  # whether it has `reset`
    state: dict[str, Array]
    """All that the next step depends on. To restore it, write into these arrays."""

    @abc.abstractmethod
    def __init__(self, env: Any, count: int, threads: int) -> None: ...

    @abc.abstractmethod
    def copy_from_env(self, index: int) -> None:
        """Put one copy into the state that `env` is in."""

    def reset(self, indices: Array, random: Random) -> Array:
        """Begin episodes in these copies with one call, and return their observations."""
        raise NotImplementedError()

    @abc.abstractmethod
    def step(self, actions: Array) -> tuple[Array, Array, Array]:
        """Return the observations, the rewards, and which episodes have terminated."""


def simulations_class(spec: EnvSpec) -> type[Simulations] | None:
    """Return the batched form of a registered env, if it has one and is built with no options."""
    name = _CLASSES.get(str(spec.entry_point).removeprefix("gymnasium.envs."))
    if name is None or spec.kwargs or spec.additional_wrappers:
        return None
    if name.startswith("locomotion") and not importlib.util.find_spec("mujoco.batch"):
        return None  # before MuJoCo 4.2
    found: type[Simulations] = pkgutil.resolve_name(f"{__package__}.{name}")
    return found
