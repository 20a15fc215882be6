"""Bring what earlier releases stored into today's layouts."""

from typing import Any

_ONLY_POLICY = "default_policy"


def checkpoint_state(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had a layout for each algorithm. Version 2 has one, which goes by policy id."""
    if not state.keys() & {"learner", "feeds"}:
        return state
    state = dict(state)
    if "learner" in state:
        buffers = [{_ONLY_POLICY: own} for own in state.pop("memories", [])] or [{}]
        trainers = {_ONLY_POLICY: state.pop("learner")}
        counters = {}
    else:
        feeds = state.pop("feeds")
        buffers = [{name: {"stream": own} for name, own in feed.items()} for feed in feeds]
        trainers = {name: {"optimizer": own} for name, own in state.pop("optimizers").items()}
        counters = {"num_segments_trained_lifetime": state.pop("segments")}
    return state | {"trainers": trainers, "buffers": buffers, "counters": counters}
