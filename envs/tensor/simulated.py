"""Steps a batched simulator for the tensor collector."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rollcast.envs.simulators import pool
from rollcast.envs.simulators.orders import Order
from rollcast.envs.simulators.reset_check import ResetCheck
from rollcast.envs.simulators.steps import Stepped
from rollcast.envs.tensor.base import TensorEnvs, TensorStep, saved_copy
from rollcast.envs.tensor.reader import TensorReader
from rollcast.errors import InputError, notices
from rollcast.preprocessing.features import Features
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.spec import PolicySpec
from rollcast.seeding import draw_seed


class SimulatedEnvs(TensorEnvs):
    """What the simulator gives is moved to `device`, if it is not there already."""

    kind = "simulator"

    def __init__(self, order: Order, recipe: Any, spec: PolicySpec, device: torch.device) -> None:
        self._copy = pool.for_training(order, self._interrupt)
        try:
            check_size(self._copy, order)
        except InputError:
            self.close()
            raise
        self._simulator, self._order = self._copy.simulator, order
        self.env, self.num_envs, self.device = self._simulator.env, order.num_envs, device
        self.info_names = list(
            dict.fromkeys([*recipe.info_columns, *recipe.settings.info_reductions])
        )
        self.read = TensorReader(spec, device, f" from `{order.name}`")
        self._mask_source = spec.action_mask_source
        self._reset_check: ResetCheck | None = None
        self._is_checked = self._has_told = False

    def start(self, rng: np.random.Generator) -> Features:
        self._simulator.reset(draw_seed(rng))
        self._reset_check = None if self._is_checked else ResetCheck(self._simulator)
        self._valid = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        self._observations = self._read(self._simulator.observations, self._mask())
        return self._observations

    def step(self, actions: Any) -> TensorStep:
        step, valid, before = self._simulator.step(actions), self._valid, self._observations
        if self._reset_check:
            self._reset_check.add(step.ended, step.rewards)
        rewards, terminated, truncated, ended = self._here(
            (step.rewards, step.terminated, step.truncated, step.ended)
        )
        # Nothing is chosen on an episode's last observation, so it need not have a mask.
        mask = self._mask()
        if self._simulator.resets_in_next_step:
            self._valid = ~(ended & valid)
            if isinstance(mask, Tensor) and mask.ndim == 2:
                mask = (mask != 0) | ended[:, None]
            final = self._observations = self._read(step.observations, mask)
        else:
            self._observations = self._read(step.observations, mask)
            final = before  # as in rsl_rl, the value of a time-out is then that of the step before
            if (given := step.final_observations()) is not None:
                final = self._read(given, None if mask is None else torch.ones_like(mask))
        ending = (rewards, terminated, truncated, valid)
        return TensorStep(self._observations, final, *ending, *self._info(step))

    def _read(self, observations: Any, mask: Any) -> Features:
        return self.read(self._here(observations), self.num_envs, mask)

    def _mask(self) -> Any:
        if self._mask_source not in ("info", "method"):
            return None
        if (mask := self._simulator.mask(self._mask_source)) is None:
            raise InputError(f"`{self._order.name}` took a step without `info[{MASK_KEY!r}]`.")
        return self._here(mask)

    def _info(self, step: Stepped) -> tuple[Tensor, Tensor]:
        if not self.info_names:
            return self._valid[:, None][:, :0].float(), self._valid[:, None][:, :0]
        values, is_given = zip(*map(step.info_values, self.info_names), strict=True)
        return self._here((torch.stack(values, 1), torch.stack(is_given, 1)))  # type: ignore[no-any-return]

    def _here(self, tensors: Any) -> Any:
        if self._simulator.device == self.device:
            return tensors
        return tree_map(lambda tensor: tensor.to(self.device), tensors)

    def check(self) -> None:
        if self._reset_check and self._reset_check.is_passed():
            self._reset_check, self._is_checked = None, True

    def _interrupt(self) -> None:
        self.was_interrupted = True
        if not self._has_told:
            self._has_told = True
            notices.warning(
                "Each evaluation restarts the training episodes, as both use one copy of `%s`. To "
                "keep them, give it `state_dict` and `load_state_dict`, or set "
                "`evaluation_num_env_runners: 1`.",
                self._order.name,
            )

    def snapshot(self) -> Any:
        if not self._simulator.can_save:
            return None
        own = saved_copy({"valid": self._valid, "observations": self._observations})
        return {"settings": self._order.settings, "simulator": self._simulator.state(), **own}

    def restore(self, snapshot: Any) -> bool:
        simulator, saved = self._simulator, snapshot["simulator"]
        is_same = snapshot["settings"] == self._order.settings
        if not (is_same and simulator.can_save and saved["device"] == simulator.device.type):
            return False
        simulator.restore(saved)
        self._valid, self._observations = tree_map(
            lambda array: torch.tensor(array, device=self.device),
            (snapshot["valid"], snapshot["observations"]),
        )
        self._reset_check = None  # it needs episodes from their start
        return True

    def close(self) -> None:
        self._copy.interrupt = None


def check_size(copy: pool.Copy, order: Order) -> None:
    """Refuse a simulator that was asked for the order's number of envs, and has another."""
    count = copy.simulator.num_envs
    if order.is_for_training and copy.order.num_envs == order.num_envs != count:
        raise InputError(
            f"`{order.name}` has {count} envs, but `num_envs_per_env_runner` is {order.num_envs}. "
            f"Set that to {count}, or have the env use its argument `num_envs`."
        )
