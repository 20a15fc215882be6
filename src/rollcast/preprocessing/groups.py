"""Gives the actor and the critics each their own keys of a Dict observation.

Rollouts, normalisers and replay buffers hold the keys of both, once. A network picks its own.
"""

import dataclasses
from typing import Any, Literal

from gymnasium import spaces

from rollcast.arrays import namespace_of
from rollcast.errors import InputError, notices, suggestion
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.observations import flattener, leaves
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.observation_groups import ObservationGroups

_CRITICS_KEYS = ("critic", "privileged", "privileged_state")  # as simulators name them


def with_groups(
    spec: PolicySpec, asked: ObservationGroups | None, simulator: str = ""
) -> PolicySpec:
    """Return the spec with the groups that were `asked` for, or those that a simulator implies."""
    space = spec.observation_space
    keys = list(space.spaces) if isinstance(space, spaces.Dict) else []
    keys = [key for key in keys if key != MASK_KEY or spec.action_mask_source != "observation"]
    if asked:
        groups = {"actor": asked.actor, "critic": asked.critic or asked.actor}
        _check_keys(groups, keys, space)
    elif simulator and set() < (hidden := {*keys} & {*_CRITICS_KEYS}) < {*keys}:
        groups = {"actor": [key for key in keys if key not in hidden], "critic": keys}
        message = "The actor does not see `%s` of `%s`. `observation_groups` chooses otherwise."
        notices.warning(message, "` or `".join(sorted(hidden)), simulator)
    else:
        return spec
    in_order = {role: [key for key in keys if key in own] for role, own in groups.items()}
    return dataclasses.replace(spec, observation_groups=in_order)


def refuse_for_several_agents(asked: ObservationGroups | None) -> None:
    if asked:
        raise InputError(
            "`observation_groups` is for envs with one agent. With several, `central_critic` "
            "gives the critic the env's state."
        )


def _check_keys(groups: dict[str, list[str]], keys: list[Any], space: Any) -> None:
    if not keys or any(isinstance(leaf, spaces.Graph) for leaf in leaves(space).values()):
        raise InputError(f"`observation_groups` needs a Dict without graphs, not {space}.")
    for role, own in groups.items():
        if unknown := [key for key in own if key not in keys]:
            raise InputError(
                f"`observation_groups.{role}` has `{unknown[0]}`, but the observation's keys are "
                f"{', '.join(map(str, keys))}.{suggestion(unknown[0], map(str, keys))}"
            )


class Group:
    """The features that the actor or the critics read. Without groups, that is all of them."""

    def __init__(
        self, spec: PolicySpec, reader: ObservationReader, role: Literal["actor", "critic"]
    ) -> None:
        self.images, self.size = reader.images, reader.flatten.size
        """`size` is the width of one frame of its vector."""
        self._spans: list[slice] = []  # empty if it reads the whole vector
        if not spec.observation_groups:
            return
        keys, width = spec.observation_groups[role], reader.flatten.size
        self.images = {k: v for k, v in reader.images.items() if reader.places[k][0] in keys}
        spans, stop = list[slice](), 0
        for place, leaf in leaves(spec.observation_space).items():
            if not reader.unflattened & {place, place[:1]}:
                span = slice(stop, stop := stop + flattener(leaf).size)
                if place[0] in keys:
                    start = spans.pop().start if spans and spans[-1].stop == span.start else None
                    spans.append(slice(span.start if start is None else start, stop))
        self.size = sum(span.stop - span.start for span in spans)
        if self.size < width:
            frames = range(0, width * spec.frame_stack, width)
            stacked = [slice(at + span.start, at + span.stop) for at in frames for span in spans]
            self._spans = stacked or [slice(0)]

    def vector_in(self, vector: Any) -> Any:
        """Return its columns of a batch of stacked vectors, in NumPy or torch."""
        if not self._spans:
            return vector
        parts = [vector[:, span] for span in self._spans]
        return parts[0] if len(parts) == 1 else namespace_of(vector).concatenate(parts, 1)
