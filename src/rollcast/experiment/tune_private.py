"""The private names of Tune's searchers and schedulers that Rollcast uses, each with its reason.

`test_tune_parts.py` tests them.
"""

from typing import Any


def hyperparam_mutations(scheduler: Any) -> dict[str, Any]:
    """PBT and PB2 keep this argument to themselves."""
    return dict(scheduler._hyperparam_mutations)


def time_attr(scheduler: Any) -> str | None:
    """Most schedulers silently do nothing if results lack this key."""
    return getattr(scheduler, "_time_attr", None)


def has_mode(scheduler: Any) -> bool:
    """A scheduler that has a mode refuses a metric that comes with another mode."""
    return bool(getattr(scheduler, "_mode", None))


def propose_first(searcher: Any, points: list[dict[str, Any]]) -> bool:
    """Have a searcher with no space yet begin with these points, and return whether it can.

    HyperOpt, BayesOpt and most others lack `add_evaluated_point`, and take `points_to_evaluate`
    only in their constructor. The earlier trials have used up that many of the searcher's own.
    """
    own = getattr(searcher, "_points_to_evaluate", 0)
    if not isinstance(own, list | None):
        return False
    searcher._points_to_evaluate = [*points, *(own or [])[len(points) :]]
    return True
