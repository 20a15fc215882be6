"""A policy's state between steps: stacked frames, the previous action and the RNN's state."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.preprocessing.action_spaces import is_nested, unflatten_action
from rollcast.preprocessing.actions import center_and_radius
from rollcast.preprocessing.features import PREVIOUS, STATE, VECTOR, Features
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.observations import flattener, leaves
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec

State = dict[str, Any]  # one row for each episode, all zeros before its first step
STARTED, ACTION, HIDDEN = "started", "action", "hidden"


class Memory:
    """Defines and updates a policy's state. The ONNX export passes torch for NumPy, as `xp`."""

    def __init__(self, spec: PolicySpec, reader: ObservationReader, hidden_size: int) -> None:
        self._spec = spec
        self._past_frames = spec.frame_stack - 1
        shapes: dict[str, tuple[int, ...]] = {}
        if reader.flatten.size:
            shapes[VECTOR] = (reader.flatten.size,)
        shapes |= {key: image.shape for key, image in reader.images.items()}
        self._widths = {key: shape[-1] for key, shape in shapes.items() if self._past_frames}
        self.layout: dict[str, tuple[tuple[int, ...], Any]] = {}
        """The shape and dtype of each part of the state. A stateless policy has no parts."""
        for key, width in self._widths.items():
            kind = np.float32 if key == VECTOR else np.uint8
            self.layout[key] = ((*shapes[key][:-1], width * self._past_frames), kind)
        if spec.model.lstm_use_prev_action:
            self._flatten_action = flattener(spec.action_space, "previous action")
            self._is_nested = is_nested(spec.action_space)
            scalings = [
                center_and_radius(leaf.low, leaf.high)
                if isinstance(leaf, spaces.Box)
                else np.tile([[0], [1]], flattener(leaf).size)
                for leaf in leaves(spec.action_space).values()
            ]
            self.action_scaling = np.concatenate(scalings, axis=1)  # the centres and the radii
            self.layout[ACTION] = ((self._flatten_action.size,), np.float32)
        if hidden_size:
            self.layout[HIDDEN] = ((hidden_size,), np.float32)
        if self.layout:
            self.layout[STARTED] = ((1,), np.float32)

    def initial_state(self, count: int) -> State:
        return {key: np.zeros((count, *shape), kind) for key, (shape, kind) in self.layout.items()}

    def add_to_inputs(self, seen: Features, state: State, rewards: Any, xp: Any = np) -> Features:
        """Add the state to an observation. An episode's first frame fills the whole frame stack."""
        if not self.layout:
            return seen
        inputs = dict(seen)
        started = state[STARTED]
        for key in self._widths:
            newest = seen[key]
            has_started = started.reshape(-1, *[1] * (newest.ndim - 1)) > 0
            copies = xp.concatenate([newest] * self._past_frames, axis=-1)
            earlier = xp.where(has_started, state[key], copies)
            inputs[key] = xp.concatenate([earlier, newest], axis=-1)
        previous = [state[ACTION]] if ACTION in state else []
        if self._spec.model.lstm_use_prev_reward:
            previous.append(xp.asarray(rewards, dtype=xp.float32)[:, None] * started)
        if previous:
            inputs[PREVIOUS] = xp.concatenate(previous, axis=-1)
        if HIDDEN in state:
            inputs[STATE] = state[HIDDEN]
        return inputs

    def next_state(self, inputs: Features, hidden: Any, coded_actions: Any, started: Any) -> State:
        """Return the next state. `inputs` come from `add_to_inputs`, and `started` is all ones."""
        parts = {key: inputs[key][..., width:] for key, width in self._widths.items()}
        parts |= {ACTION: coded_actions, HIDDEN: hidden, STARTED: started}
        return {key: parts[key] for key in self.layout}

    def encode_actions(self, actions: Any, batch: tuple[int, ...]) -> Array | None:
        """Encode the env's actions as network inputs: one-hot, or a Box scaled to [-1, 1].

        A batch of Dict or Tuple actions is flat, and a single one is as the env takes it.
        """
        if ACTION not in self.layout:
            return None
        if batch and self._is_nested:
            actions = unflatten_action(self._spec.action_space, actions)
        center, radius = self.action_scaling
        return np.asarray((self._flatten_action(actions, batch) - center) / radius, np.float32)


def reset_finished(state: State, is_over: Any) -> State:
    """Zero the state of the episodes that have ended."""
    kept = ~is_over
    return {k: part * kept.reshape(-1, *[1] * (part.ndim - 1)) for k, part in state.items()}
