"""CartPole, Pendulum, Acrobot and MountainCar, as equations for NumPy arrays and for tensors."""

import math
from typing import Any, ClassVar

import numpy as np

from rollcast.arrays import namespace_of
from rollcast.envs.tensor.env import TensorEnv
from rollcast.random_streams import Random


class ClassicControl(TensorEnv):
    """A state has a row for each copy, which is the `state` of Gymnasium's env."""

    starts: ClassVar[list[tuple[float, float]]]
    """The range in which each entry of the state begins."""

    def __init__(self, env: Any) -> None:
        """`env` is Gymnasium's, and supplies the constants."""
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, random: Random) -> Any:
        pairs = zip(random.uniform(len(self.starts)).T, self.starts, strict=True)
        return _rows(*(low + (high - low) * share for share, (low, high) in pairs))


class CartPole(ClassicControl):
    """A pole hinged on a cart (Barto et al. 1983), with the equations of Florian (2007)."""

    starts: ClassVar = [(-0.05, 0.05)] * 4

    def step(self, state: Any, actions: Any, random: Any) -> tuple[Any, Any, Any]:
        env, xp = self.env, namespace_of(state)
        share, push = env.masspole / env.total_mass, env.force_mag / env.total_mass
        _, speed, angle, spin = state.T
        cos, sin = xp.cos(angle), xp.sin(angle)
        drive = actions * (2 * push) - push + share * env.length * spin * spin * sin
        recoil = share * env.length * cos
        turning = (env.gravity * sin - cos * drive) / (4 / 3 * env.length - recoil * cos)
        state = state + env.tau * _rows(speed, drive - recoil * turning, spin, turning)
        size = abs(state)
        has_failed = (size[:, 0] > env.x_threshold) | (size[:, 2] > env.theta_threshold_radians)
        return state, xp.ones_like(cos), has_failed


class Pendulum(ClassicControl):
    starts: ClassVar = [(-math.pi, math.pi), (-1.0, 1.0)]

    def step(self, state: Any, actions: Any, random: Any) -> tuple[Any, Any, Any]:
        env, xp, (angle, speed) = self.env, namespace_of(state), state.T
        torque = _within(actions[:, 0], env.max_torque)
        costs = _wrapped(angle) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        gravity, inertia = 1.5 * env.g / env.l * xp.sin(angle), env.m * env.l**2 / 3
        speed = _within(speed + (gravity + torque / inertia) * env.dt, env.max_speed)
        return _rows(angle + speed * env.dt, speed), -costs, xp.zeros_like(costs, dtype=xp.bool)

    def observe(self, state: Any) -> Any:
        xp, (angle, speed) = namespace_of(state), state.T
        return _rows(xp.cos(angle), xp.sin(angle), speed)


class Acrobot(ClassicControl):
    """Two links with a motor between them (Sutton 1996). The state is two angles and two speeds."""

    starts: ClassVar = [(-0.1, 0.1)] * 4
    _GRAVITY = 9.8

    def step(self, state: Any, actions: Any, random: Any) -> tuple[Any, Any, Any]:
        env, xp, torque = self.env, namespace_of(state), actions - 1.0
        slopes = [self._derivative(state, torque)]
        for share in (0.5, 0.5, 1.0):  # Runge and Kutta's method of order 4
            slopes.append(self._derivative(state + share * env.dt * slopes[-1], torque))
        end = state + env.dt / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        shoulder, elbow = _wrapped(end[:, :2]).T
        speeds = _within(end[:, 2], env.MAX_VEL_1), _within(end[:, 3], env.MAX_VEL_2)
        is_up = xp.cos(shoulder) + xp.cos(shoulder + elbow) < -1
        return _rows(shoulder, elbow, *speeds), is_up * 1.0 - 1, is_up

    def observe(self, state: Any) -> Any:
        xp, angles = namespace_of(state), state.T[:2]
        cos, sin = xp.cos(angles), xp.sin(angles)
        return _rows(cos[0], sin[0], cos[1], sin[1], *state.T[2:])

    def _derivative(self, state: Any, torque: Any) -> Any:
        """Solve M(q) q'' = forces, where M = [[whole, mixed], [mixed, outer]]."""
        env, xp = self.env, namespace_of(state)
        shoulder, elbow, shoulder_speed, elbow_speed = state.T
        length, inner_arm, outer_arm = env.LINK_LENGTH_1, env.LINK_COM_POS_1, env.LINK_COM_POS_2
        inner_mass, outer_mass = env.LINK_MASS_1, env.LINK_MASS_2
        inner = env.LINK_MOI + inner_mass * inner_arm**2 + outer_mass * length**2
        outer = env.LINK_MOI + outer_mass * outer_arm**2
        coupling = outer_mass * length * outer_arm
        along, across = coupling * xp.cos(elbow), coupling * xp.sin(elbow)
        whole, mixed = inner + outer + 2 * along, outer + along

        inner_weight = self._GRAVITY * (inner_mass * inner_arm + outer_mass * length)
        sag = self._GRAVITY * outer_mass * outer_arm * xp.sin(shoulder + elbow)
        coriolis = across * elbow_speed * (elbow_speed + 2 * shoulder_speed)
        first = coriolis - inner_weight * xp.sin(shoulder) - sag
        second = torque - across * shoulder_speed**2 - sag
        determinant = whole * outer - mixed**2
        forces = (outer * first - mixed * second, whole * second - mixed * first)
        return _rows(shoulder_speed, elbow_speed, *(force / determinant for force in forces))


class MountainCar(ClassicControl):
    starts: ClassVar = [(-0.6, -0.4), (0.0, 0.0)]
    _GRAVITY = 0.0025

    def step(self, state: Any, actions: Any, random: Any) -> tuple[Any, Any, Any]:
        state, has_arrived = self._drive(state, (actions - 1) * self.env.force)
        return state, -namespace_of(state).ones_like(state[:, 0]), has_arrived

    def _drive(self, state: Any, push: Any) -> tuple[Any, Any]:
        env, xp, (position, speed) = self.env, namespace_of(state), state.T
        speed = _within(speed + (push - self._GRAVITY * xp.cos(3 * position)), env.max_speed)
        position = _between(position + speed, env.min_position, env.max_position)
        speed = xp.where((position <= env.min_position) & (speed < 0), 0, speed)
        has_arrived = (position >= env.goal_position) & (speed >= env.goal_velocity)
        return _rows(position, speed), has_arrived


class MountainCarContinuous(MountainCar):
    def step(self, state: Any, actions: Any, random: Any) -> tuple[Any, Any, Any]:
        force = namespace_of(state).asarray(actions[:, 0], dtype=state.dtype)
        push = _within(force, self.env.max_action) * self.env.power
        state, has_arrived = self._drive(state, push)
        return state, 100.0 * has_arrived - 0.1 * force**2, has_arrived


def equations_of(env: Any) -> ClassicControl:
    classes: dict[str, type[ClassicControl]] = {
        "AcrobotEnv": Acrobot,
        "CartPoleEnv": CartPole,
        "Continuous_MountainCarEnv": MountainCarContinuous,
        "MountainCarEnv": MountainCar,
        "PendulumEnv": Pendulum,
    }
    return classes[type(env).__name__](env)


def _rows(*columns: Any) -> Any:
    xp = namespace_of(columns[0])
    return np.array(columns).T if xp is np else xp.stack(columns, 1)


def _within(values: Any, limit: float) -> Any:
    return _between(values, -limit, limit)


def _between(values: Any, low: float, high: float) -> Any:
    if namespace_of(values) is np:
        return np.minimum(np.maximum(values, low), high)  # several times as fast as `clip`
    return values.clip(low, high)


def _wrapped(angles: Any) -> Any:
    return (angles + math.pi) % (2 * math.pi) - math.pi
