"""Finds a simulator that resets at another time than it says, from its first episodes."""

import numpy as np
import torch
from torch import Tensor

from rollcast.envs.simulators.conventions import declared_reset_mode
from rollcast.envs.simulators.simulator import Simulator
from rollcast.errors import InputError, notices

_EPISODES_TO_TELL = 16  # after each env's first
_MOST_STEPS = 5_000


class ResetCheck:
    """An env's first episode begins with `reset`, and its later ones by themselves. So under the
    wrong mode, the later ones are a step off: in their lengths, or in their first rewards."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._steps, self._time = simulator, list[Tensor](), 0
        self._age, self._first_length = np.zeros((2, simulator.num_envs), int)
        self._lengths: list[tuple[int, int]] = []  # of an env's first episode and of a later one
        self._starts_pay = self._pays_after_an_end = False

    def add(self, ended: Tensor, rewards: Tensor) -> None:
        self._steps.append(torch.stack([ended, rewards != 0]))

    def is_passed(self) -> bool:
        """Read the steps so far. Raise if the mode is wrong, and return False if it is too soon."""
        steps, self._steps = self._steps, []
        for ended, pays in torch.stack(steps).numpy(force=True) if steps else ():
            has_ended = self._first_length > 0
            self._starts_pay |= not self._time and bool(pays.all())
            self._pays_after_an_end |= bool((pays & has_ended & (self._age == 0)).any())
            self._time, self._age = self._time + 1, self._age + 1
            later = np.flatnonzero(ended & has_ended)[:_EPISODES_TO_TELL]
            self._lengths += zip(self._first_length[later], self._age[later], strict=True)
            self._first_length = np.where(ended & ~has_ended, self._age, self._first_length)
            self._age[ended] = 0
        if len(self._lengths) < _EPISODES_TO_TELL:
            return self._time > _MOST_STEPS
        self._judge(*np.array(self._lengths).T)
        return True

    def _judge(self, first: np.ndarray, later: np.ndarray) -> None:
        simulator, name = self._simulator, self._simulator.name
        fix = 'Set its `metadata["autoreset_mode"]` to `AutoresetMode.{}_STEP`.'
        if (later == 1).all() and (first > 1).all():
            raise InputError(
                f"`{name}` does not reset an env whose episode has ended. ManiSkill's envs, for "
                "one, need its `ManiSkillVectorEnv` around them."
            )
        if simulator.resets_in_next_step:
            if (later == first).all():
                cause = "it resets in the step that ends one"
                raise InputError(
                    f"`{name}` spends no step between episodes: {cause}. {fix.format('SAME')}"
                )
            if self._pays_after_an_end and not simulator.is_functional:
                notices.warning(
                    "`%s` gives rewards in the step after an episode's end, which by its "
                    "`autoreset_mode` only resets. They are left out. If they belong to the next "
                    "episode, its returns are wrong: declare `AutoresetMode.SAME_STEP`.",
                    name,
                )
            return
        is_idle, is_longer = not self._pays_after_an_end, (later == first + 1).all()
        is_declared = declared_reset_mode(simulator.env) is not None
        if (is_longer and (is_idle or is_declared)) or (is_idle and self._starts_pay):
            raise InputError(
                f"`{name}` spends the step after an episode's end on a reset. {fix.format('NEXT')}"
            )
