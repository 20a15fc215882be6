"""The statistics of a rollout of tensors: computed on its device, and read in one copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.collect.episodes import episode_results, running, running_returns
from rollcast.collect.stats import PolicyStats, RolloutStats
from rollcast.envs.info_metrics import warn_of_missing_key
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.settings.info_metrics import key_of
from rollcast.settings.sampling import SamplingSettings

Tensors = dict[str, Tensor]
_EXTREMES = {"min": (torch.minimum, math.inf), "max": (torch.maximum, -math.inf)}


class TensorStats:
    """All shapes are fixed, so only the latest episodes that the driver reports are kept."""

    def __init__(self, settings: SamplingSettings, info_names: Sequence[str], name: str) -> None:
        self._reductions, self._name = settings.info_reductions, name
        self._info_names = list(info_names)
        self._window = settings.metrics_num_episodes_for_smoothing
        self._normalizes = (settings.normalize_observations, settings.normalize_rewards)

    def at_start(self, count: int, device: torch.device) -> Tensors:
        """Return the totals of episodes that have just begun."""
        empty = dict.fromkeys(("return", "length", "discounted_return"), 0.0)
        for name, how in self._reductions.items():
            if how != "last":
                empty[f"total/{name}"] = _EXTREMES[how][1] if how in _EXTREMES else 0.0
                empty[f"count/{name}"] = 0.0
        return {
            key: torch.full((count,), value, dtype=torch.float64, device=device)
            for key, value in empty.items()
        }

    def summarize(
        self, so_far: Tensors, grid: Tensors, vectors: Tensor, gamma: Tensor
    ) -> tuple[Tensors, Tensors]:
        """Return the next `so_far`, and the numbers that `read` needs.

        `grid` has the [time, env] columns `ended`, `valid`, `rewards` (the env's), `shaped` (those
        to learn from), `info` and `has_info`. `vectors` are the observations before normalising.
        """
        ended, valid, so_far = grid["ended"], grid["valid"], dict(so_far)
        by_step: Tensors = {}  # each episode's values so far

        def add_up(key: str, values: Tensor, *how: Any) -> None:
            by_step[key], so_far[key] = running(values.double(), ended, so_far[key], *how)

        add_up("return", grid["rewards"])
        add_up("length", valid)
        for name, how in self._reductions.items():
            index = self._info_names.index(name)
            values, is_given = grid["info"][..., index], grid["has_info"][..., index] & valid
            if how == "last":
                by_step[f"total/{name}"], by_step[f"count/{name}"] = values, is_given
                continue
            add_up(f"count/{name}", is_given)
            pick, empty = _EXTREMES.get(how, (torch.add, 0.0))
            own = values.where(is_given, empty)
            add_up(f"total/{name}", own, lambda a, b, _, pick=pick: pick(a, b), empty)

        counts = ended.flatten().cumsum(0)
        wanted = counts[-1] + torch.arange(1 - self._window, 1, device=counts.device)
        places = torch.searchsorted(counts, wanted)
        numbers = {key: each.flatten().index_select(0, places) for key, each in by_step.items()}
        numbers |= {"times": places // ended.shape[1], "episodes": counts[-1], "steps": valid.sum()}
        if self._normalizes[0]:
            numbers["observations"] = _moments(vectors, valid[..., None], numbers["steps"])
        if self._normalizes[1]:
            returns, so_far["discounted_return"] = running_returns(
                grid["shaped"].double(), ended, so_far["discounted_return"], gamma
            )
            numbers["returns"] = _moments(returns, valid, numbers["steps"])
        return so_far, numbers

    def read(self, numbers: dict[str, Array], num_envs: int) -> RolloutStats:
        steps, count = int(numbers["steps"]), int(numbers["episodes"])
        latest = slice(max(self._window - count, 0), None)
        times, returns, lengths = (numbers[key][latest] for key in ("times", "return", "length"))
        infos = self._infos(numbers, latest) if self._reductions else None
        episodes = episode_results(times.astype(int), returns, lengths, infos=infos)
        observations, discounted = (
            RunningMeanStd(steps, *map(np.asarray, numbers[key]))
            if key in numbers
            else RunningMeanStd.empty()
            for key in ("observations", "returns")
        )
        policies = {DEFAULT_POLICY: PolicyStats(num_envs, observations, discounted)}
        return RolloutStats(steps, episodes, policies, earlier_episodes=count - len(episodes))

    def _infos(self, numbers: dict[str, Array], latest: slice) -> list[dict[str, float]]:
        infos: list[dict[str, float]] = [{} for _ in numbers["times"][latest]]
        for name, how in self._reductions.items():
            totals, counts = (numbers[f"{kind}/{name}"][latest] for kind in ("total", "count"))
            if not counts.all():
                warn_of_missing_key(self._name, name)
            values, key = totals / counts.clip(1) if how == "mean" else totals, key_of(name, how)
            for info, value, count in zip(infos, values.tolist(), counts.tolist(), strict=True):
                if count or how == "sum":
                    info[key] = value
        return infos


def _moments(values: Tensor, valid: Tensor, count: Tensor) -> Tensor:
    """Return the mean and the variance over the valid steps of all envs."""
    count = count.clamp(min=1)
    mean = values.where(valid, 0).sum((0, 1), dtype=torch.float64) / count
    squares = (values - mean).where(valid, 0).square()
    return torch.stack([mean, squares.sum((0, 1)) / count])
