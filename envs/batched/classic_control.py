"""CartPole, Pendulum, Acrobot and MountainCar, with their equations applied to arrays."""

from typing import Any, ClassVar

import numpy as np

from rollcast.envs.batched.simulations import Simulations
from rollcast.preprocessing.spaces import Array


class _ClassicControl(Simulations):
    size: ClassVar[int] = 2  # of the state

    def __init__(self, env: Any, count: int, threads: int) -> None:
        super().__init__(env, count, threads)
        self._rows = np.zeros((count, self.size))
        self.state = {"rows": self._rows}

    def copy_from_env(self, index: int) -> None:
        self._rows[index] = self.env.state


class CartPole(_ClassicControl):
    """A pole hinged on a cart (Barto et al. 1983), with the equations of Florian (2007)."""

    size = 4

    def __init__(self, env: Any, count: int, threads: int) -> None:
        super().__init__(env, count, threads)
        self._pushes = np.array([-env.force_mag, env.force_mag]) / env.total_mass
        self._rewards = np.ones(count)

    def step(self, actions: Array) -> tuple[Array, Array, Array]:
        env, rows, share = self.env, self._rows, self.env.masspole / self.env.total_mass
        position, speed, angle, spin = rows.T
        cos, sin = np.cos(angle), np.sin(angle)
        drive = self._pushes[actions] + share * env.length * spin * spin * sin
        recoil = share * env.length * cos
        turning = (env.gravity * sin - cos * drive) / (4 / 3 * env.length - recoil * cos)
        rows += env.tau * np.array([speed, drive - recoil * turning, spin, turning]).T
        has_failed = (abs(position) > env.x_threshold) | (abs(angle) > env.theta_threshold_radians)
        return rows, self._rewards, has_failed


class Pendulum(_ClassicControl):
    def step(self, actions: Array) -> tuple[Array, Array, Array]:
        env, (angle, speed) = self.env, self._rows.T
        torque = _within(actions[:, 0], env.max_torque)
        costs = _wrapped(angle) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        gravity, inertia = 1.5 * env.g / env.l * np.sin(angle), env.m * env.l**2 / 3
        speed[:] = _within(speed + (gravity + torque / inertia) * env.dt, env.max_speed)
        angle += speed * env.dt
        return np.array([np.cos(angle), np.sin(angle), speed]).T, -costs, np.zeros(len(angle), bool)


class Acrobot(_ClassicControl):
    """Two links with a motor between them (Sutton 1996). The state is two angles and two speeds."""

    size = 4
    _GRAVITY = 9.8

    def step(self, actions: Array) -> tuple[Array, Array, Array]:
        env, start, torque = self.env, self._rows.T, actions - 1.0
        slopes = [self._derivative(start, torque)]
        for share in (0.5, 0.5, 1.0):  # Runge and Kutta's method of order 4
            slopes.append(self._derivative(start + share * env.dt * slopes[-1], torque))
        end = start + env.dt / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        start[:2] = _wrapped(end[:2])
        start[2:] = _within(end[2:], np.array([[env.MAX_VEL_1], [env.MAX_VEL_2]]))
        cos, sin = np.cos(start[:2]), np.sin(start[:2])
        is_up = cos[0] + np.cos(start[0] + start[1]) < -1
        return np.array([cos[0], sin[0], cos[1], sin[1], *start[2:]]).T, is_up - 1.0, is_up

    def _derivative(self, state: Array, torque: Array) -> Array:
        """Solve M(q) q'' = forces, where M = [[whole, mixed], [mixed, outer]]."""
        env, (shoulder, elbow, shoulder_speed, elbow_speed) = self.env, state
        length, inner_arm, outer_arm = env.LINK_LENGTH_1, env.LINK_COM_POS_1, env.LINK_COM_POS_2
        inner_mass, outer_mass = env.LINK_MASS_1, env.LINK_MASS_2
        inner = env.LINK_MOI + inner_mass * inner_arm**2 + outer_mass * length**2
        outer = env.LINK_MOI + outer_mass * outer_arm**2
        coupling = outer_mass * length * outer_arm
        along, across = coupling * np.cos(elbow), coupling * np.sin(elbow)
        whole, mixed = inner + outer + 2 * along, outer + along

        inner_weight = self._GRAVITY * (inner_mass * inner_arm + outer_mass * length)
        sag = self._GRAVITY * outer_mass * outer_arm * np.sin(shoulder + elbow)
        coriolis = across * elbow_speed * (elbow_speed + 2 * shoulder_speed)
        first = coriolis - inner_weight * np.sin(shoulder) - sag
        second = torque - across * shoulder_speed**2 - sag
        determinant = whole * outer - mixed**2
        accelerations = np.array([outer * first - mixed * second, whole * second - mixed * first])
        return np.concatenate([state[2:], accelerations / determinant])


class MountainCar(_ClassicControl):
    _GRAVITY = 0.0025

    def step(self, actions: Array) -> tuple[Array, Array, Array]:
        has_arrived = self._drive((actions - 1) * self.env.force)
        return self._rows, np.full(len(actions), -1.0), has_arrived

    def _drive(self, push: Array) -> Array:
        env, (position, speed) = self.env, self._rows.T
        speed[:] = _within(speed + (push - self._GRAVITY * np.cos(3 * position)), env.max_speed)
        position[:] = np.minimum(np.maximum(position + speed, env.min_position), env.max_position)
        speed[(position == env.min_position) & (speed < 0)] = 0
        return np.asarray((position >= env.goal_position) & (speed >= env.goal_velocity))


class MountainCarContinuous(MountainCar):
    def step(self, actions: Array) -> tuple[Array, Array, Array]:
        force = actions[:, 0].astype(np.float64)
        has_arrived = self._drive(_within(force, self.env.max_action) * self.env.power)
        return self._rows, 100.0 * has_arrived - 0.1 * force**2, has_arrived


def _within(values: Array, limit: Array | float) -> Array:
    return np.minimum(np.maximum(values, -limit), limit)  # several times as fast as `np.clip`


def _wrapped(angles: Array) -> Array:
    return (angles + np.pi) % (2 * np.pi) - np.pi
