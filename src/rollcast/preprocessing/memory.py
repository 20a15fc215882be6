"""What a policy carries from step to step: earlier frames, its last action and its hidden state."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.features import PREVIOUS, STATE, VECTOR, Features
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.observations import flattener
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec

State = dict[str, Any]  # one row for each episode, all zeros before its first step
STARTED, ACTION, HIDDEN = "started", "action", "hidden"


class Memory:
    """`recalled` and `after` work on NumPy or, as `xp`, on torch, for export."""

    def __init__(self, spec: PolicySpec, reader: ObservationReader, hidden_size: int) -> None:
        self._spec, self._earlier = spec, spec.frame_stack - 1
        shapes: dict[str, tuple[int, ...]] = (
            {VECTOR: (reader.flatten.size,)} if reader.flatten.size else {}
        )
        shapes |= {key: image.shape for key, image in reader.images.items()}
        self._widths = {key: shape[-1] for key, shape in shapes.items() if self._earlier}
        self.layout: dict[str, tuple[tuple[int, ...], Any]] = {}
        """Each part's shape and type. It is empty for a policy with no memory."""
        for key, width in self._widths.items():
            kind = np.float32 if key == VECTOR else np.uint8
            self.layout[key] = ((*shapes[key][:-1], width * self._earlier), kind)
        if spec.model.lstm_use_prev_action:
            self._flatten_action = flattener(spec.action_space, "previous action")
            is_box = isinstance(spec.action_space, spaces.Box)
            self.action_scaling = (
                ActionCoding(spec.action_space, True).scaling if is_box else (0, 1)
            )
            self.layout[ACTION] = ((self._flatten_action.size,), np.float32)
        if hidden_size:
            self.layout[HIDDEN] = ((hidden_size,), np.float32)
        if self.layout:
            self.layout[STARTED] = ((1,), np.float32)

    def blank(self, count: int) -> State:
        return {key: np.zeros((count, *shape), kind) for key, (shape, kind) in self.layout.items()}

    def recalled(self, seen: Features, state: State, rewards: Any, xp: Any = np) -> Features:
        """`seen` with what is remembered. An episode's first frame stands in for those before."""
        if not self.layout:
            return seen
        inputs, started = dict(seen), state[STARTED]
        for key in self._widths:
            newest = seen[key]
            is_under_way = started.reshape(-1, *[1] * (newest.ndim - 1)) > 0
            copies = xp.concatenate([newest] * self._earlier, axis=-1)
            earlier = xp.where(is_under_way, state[key], copies)
            inputs[key] = xp.concatenate([earlier, newest], axis=-1)
        previous = [state[ACTION]] if ACTION in state else []
        if self._spec.model.lstm_use_prev_reward:
            previous.append(xp.asarray(rewards, dtype=xp.float32)[:, None] * started)
        if previous:
            inputs[PREVIOUS] = xp.concatenate(previous, axis=-1)
        if HIDDEN in state:
            inputs[STATE] = state[HIDDEN]
        return inputs

    def after(self, inputs: Features, hidden: Any, coded_actions: Any, started: Any) -> State:
        """The state after a step on what `recalled` gave. `started` is a column of ones."""
        parts = {key: inputs[key][..., width:] for key, width in self._widths.items()}
        parts |= {ACTION: coded_actions, HIDDEN: hidden, STARTED: started}
        return {key: parts[key] for key in self.layout}

    def coded(self, actions: Any, batch: tuple[int, ...]) -> Array | None:
        """The env's actions as an input: categories one-hot, and a Box's bounds at -1 and 1."""
        if ACTION not in self.layout:
            return None
        center, radius = self.action_scaling
        return np.asarray((self._flatten_action(actions, batch) - center) / radius, np.float32)


def forgetting(state: State, is_over: Array) -> State:
    kept = ~is_over
    return {k: part * kept.reshape(-1, *[1] * (part.ndim - 1)) for k, part in state.items()}
