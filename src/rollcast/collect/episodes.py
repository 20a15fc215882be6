"""The totals of a rollout's episodes, from its [time, env] columns in NumPy or torch.

Nothing here loops over steps, envs or episodes.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from rollcast.arrays import namespace_of
from rollcast.envs.outcomes import EpisodeResult
from rollcast.preprocessing.spaces import Array

Combine = Callable[[Any, Any, int], Any]  # an earlier value, and that of the so many steps after it


def _add(earlier: Any, later: Any, steps: int) -> Any:
    return earlier + later


def running(
    values: Any, ended: Any, carried: Any, combine: Combine = _add, empty: float = 0
) -> tuple[Any, Any]:
    """Return each episode's total up to each step, and what the next rollout has to carry on from.

    `carried` has the totals of the episodes under way, and `empty` is the total of no steps. It
    takes log2(time) passes, each of which doubles the steps that a row covers.
    """
    xp = namespace_of(values)
    ended = ended.reshape(*ended.shape, *[1] * (values.ndim - 2))
    totals = xp.concatenate([combine(carried[None], values[:1], 1), values[1:]])
    is_whole, span = ended[:-1], 1  # for the rows from `span` on: whether they reach their start
    while span < len(totals):
        later = totals[span:]
        joined = xp.where(is_whole, later, combine(totals[:-span], later, span))
        totals = xp.concatenate([totals[:span], joined])
        is_whole, span = is_whole[span:] | is_whole[:-span], 2 * span
    return totals, xp.where(ended[-1], empty, totals[-1])


def running_returns(rewards: Any, ended: Any, carried: Any, gamma: Any) -> tuple[Any, Any]:
    """Compute R[t] = γ R[t-1] + r[t] within each episode. Also returns the next `carried`."""
    return running(rewards, ended, carried, lambda before, own, steps: gamma**steps * before + own)


def episode_results(
    times: Array,
    returns: Array,
    lengths: Array,
    tasks: Iterable[str | None] | None = None,
    infos: Iterable[dict[str, float]] | None = None,
) -> list[tuple[int, EpisodeResult]]:
    """Pair the step at which each episode ended with its result."""
    fields = zip(
        returns.tolist(),
        lengths.astype(int).tolist(),
        tasks or itertools.repeat(None),
        infos or itertools.repeat({}),
        itertools.repeat(()),
        strict=False,
    )
    results: Any = map(tuple.__new__, itertools.repeat(EpisodeResult), fields)  # runs no Python
    return list(zip(times.tolist(), results, strict=True))
