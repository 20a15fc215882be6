"""The v5 locomotion envs on `mujoco.batch`, which steps many simulations in C threads."""

from types import SimpleNamespace
from typing import Any, ClassVar

import mujoco
import numpy as np
from mujoco.batch import Batch

from rollcast.envs.batched.simulations import Simulations
from rollcast.preprocessing.spaces import Array
from rollcast.random_streams import Random


class _Locomotion(Simulations):
    """The reward is the forward speed, plus a bonus for staying up, less the costs."""

    resets_many = True
    hidden_positions: ClassVar[int] = 1  # the first of `qpos` say where the body is, not its pose
    speed_weight: ClassVar[float] = 1.0
    control_weight: ClassVar[float]
    healthy_reward: ClassVar[float] = 0.0
    start_noise: ClassVar[float]
    has_normal_speeds: ClassVar[bool] = False  # at the start, and otherwise uniform ones
    outputs: ClassVar[tuple[str, ...]] = ()  # the fields that are read and are no part of the state

    def __init__(self, env: Any, count: int, threads: int) -> None:
        self.env, self.name = env, type(self).__name__
        self._batch = Batch(env.model, count, min(threads, count), persistent=bool(self.outputs))
        fields = ("qpos", "qvel", "ctrl", *self.outputs)
        self._data = SimpleNamespace(**{name: self._batch.bind(name) for name in fields})
        self._qpos, self._qvel = self._data.qpos, self._data.qvel
        self._x = np.zeros(count)
        self.state = {"physics": self._batch.state, "x": self._x}

    def copy_from_env(self, index: int) -> None:
        row, whole = self._batch.state[index], mujoco.mjtState.mjSTATE_INTEGRATION
        mujoco.mj_getState(self.env.model, self.env.data, row, whole)
        self._x[index] = self._position(self.env.data)

    def reset(self, indices: Array, random: Random) -> Array:
        env, (positions, speeds) = self.env, (self._qpos.shape[1], self._qvel.shape[1])
        offsets = 2 * random.uniform(positions) - 1
        pushes = random.normal(speeds) if self.has_normal_speeds else 2 * random.uniform(speeds) - 1
        self._batch.reset(indices, stage=mujoco.mjtStage.mjSTAGE_NONE.value)
        self._qpos[indices] = env.init_qpos + self.start_noise * offsets
        self._qvel[indices] = env.init_qvel + self.start_noise * pushes
        self._batch.forward(indices)
        self._x[indices] = self._position(self._data)[indices]
        no_forces = np.zeros((len(self._x), env.model.nbody, 6))
        return self._observed_and_costs(self._data.ctrl, no_forces)[0][indices]

    def step(self, actions: Array) -> tuple[Array, Array, Array]:
        self._data.ctrl[:] = actions
        self._batch.step(nstep=self.env.frame_skip)
        x = self._position(self._data)
        speed = (x - self._x) / self.env.dt
        self._x[:] = x
        observations, costs = self._observed_and_costs(actions, self._contact_forces())
        is_healthy = self._is_healthy()
        rewards = self.speed_weight * speed + self.healthy_reward * is_healthy - costs
        return observations, rewards, ~is_healthy

    def _contact_forces(self) -> Any:
        return None

    def _after_pose(self, *parts: Array) -> Array:
        return np.concatenate([self._qpos[:, self.hidden_positions :], *parts], axis=1)

    def _position(self, data: Any) -> Any:
        """Return how far forward the body is, in one `MjData` or in each of a batch."""
        return data.qpos[..., 0]

    def _observed_and_costs(self, actions: Array, forces: Any) -> tuple[Array, Array]:
        return self._after_pose(self._qvel), self._control_cost(actions)

    def _control_cost(self, actions: Array) -> Array:
        return np.asarray(self.control_weight * np.square(actions).sum(1))

    def _is_healthy(self) -> Array:
        return np.ones(len(self._x), bool)


class HalfCheetah(_Locomotion):
    control_weight, start_noise, has_normal_speeds = 0.1, 0.1, True


class Swimmer(_Locomotion):
    hidden_positions, control_weight, start_noise = 2, 1e-4, 0.1


class Walker2d(_Locomotion):
    control_weight, healthy_reward, start_noise = 1e-3, 1.0, 5e-3

    def _observed_and_costs(self, actions: Array, forces: Any) -> tuple[Array, Array]:
        speeds = np.minimum(np.maximum(self._qvel, -10), 10)
        return self._after_pose(speeds), self._control_cost(actions)

    def _is_healthy(self) -> Array:
        height, tilt = self._qpos[:, 1], self._qpos[:, 2]
        return np.asarray((height > 0.8) & (height < 2) & (abs(tilt) < 1))


class Hopper(Walker2d):
    def _is_healthy(self) -> Array:
        height, tilt = self._qpos[:, 1], self._qpos[:, 2]
        largest = abs(np.concatenate([self._qpos[:, 2:], self._qvel], axis=1)).max(1)
        return np.asarray((height > 0.7) & (abs(tilt) < 0.2) & (largest < 100))


class _WithContactForces(_Locomotion):
    hidden_positions = 2

    def __init__(self, env: Any, count: int, threads: int) -> None:
        super().__init__(env, count, threads)
        self._scratch = mujoco.MjData(env.model)

    def _contact_forces(self) -> Array:
        """A step does not compute these, and the batch has no call that does."""
        forces = np.empty((len(self._x), *self._scratch.cfrc_ext.shape))
        for index, own in enumerate(forces):
            self._batch.get_data(index, self._scratch)
            mujoco.mj_rnePostConstraint(self.env.model, self._scratch)
            own[:] = self._scratch.cfrc_ext
        return forces


class Ant(_WithContactForces):
    control_weight, healthy_reward, outputs = 0.5, 1.0, ("xpos",)
    start_noise, has_normal_speeds = 0.1, True

    def _position(self, data: Any) -> Any:
        return data.xpos[..., 1, 0]  # of the torso

    def _observed_and_costs(self, actions: Array, forces: Any) -> tuple[Array, Array]:
        forces = forces.clip(-1, 1)
        costs = self._control_cost(actions) + 5e-4 * np.square(forces).sum((1, 2))
        return self._after_pose(self._qvel, _by_body(forces)), costs

    def _is_healthy(self) -> Array:
        height = self._qpos[:, 2]
        is_finite = np.isfinite(self._qpos).all(1) & np.isfinite(self._qvel).all(1)
        return np.asarray(is_finite & (height >= 0.2) & (height <= 1))


class Humanoid(_WithContactForces):
    speed_weight, control_weight, healthy_reward, start_noise = 1.25, 0.1, 5.0, 1e-2
    outputs = ("xipos", "cinert", "cvel", "qfrc_actuator")

    def _position(self, data: Any) -> Any:
        masses = self.env.model.body_mass
        return np.einsum("b,...bj->...j", masses, data.xipos)[..., 0] / masses.sum()

    def _observed_and_costs(self, actions: Array, forces: Any) -> tuple[Array, Array]:
        data = self._data
        impact = np.minimum(5e-7 * np.square(forces).sum((1, 2)), 10)
        bodies = [_by_body(data.cinert), _by_body(data.cvel)]
        observed = [self._qvel, *bodies, data.qfrc_actuator[:, 6:], _by_body(forces)]
        return self._after_pose(*observed), self._control_cost(data.ctrl) + impact

    def _is_healthy(self) -> Array:
        return np.asarray((self._qpos[:, 2] > 1) & (self._qpos[:, 2] < 2))


def _by_body(values: Array) -> Array:
    """Flatten [simulation, body, ...], without the first body, which is the world."""
    return values[:, 1:].reshape(len(values), -1)
