"""Exports a policy to ONNX, and keeps the file only if onnxruntime chooses the same actions."""

import copy
import importlib.util
import json
import logging
import pkgutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces

from rollcast.errors import GaveUp, InputError, missing_extra
from rollcast.policy.onnx.graphs import PolicyGraph, name_of
from rollcast.policy.policy import Policy
from rollcast.preprocessing import spaces
from rollcast.preprocessing.action_spaces import action_parts, flatten_action, unflatten_action
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.observations import KeyPath, leaves, part_at
from rollcast.preprocessing.spaces import Array, Space
from rollcast.storage import atomic, trees
from rollcast.storage.locations import is_url

FORMAT_VERSION = 1  # of the names and meanings of the inputs and outputs
_TOLERANCE = 1e-5  # times the size of the actions, if that is over 1
_STEPS_BEYOND_THE_CONTEXT = 8


def export(policy: Policy, out: Path) -> dict[str, Any]:
    """Write the file. Returns its inputs and outputs, and the check's largest difference."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if not importlib.util.find_spec(package):
            raise missing_extra("Export", "onnx")
    if not hasattr(policy, "onnx_graph_class"):
        raise InputError("RLlib trained this policy, and its connectors cannot be exported.")
    if is_url(out):
        raise InputError("--out is a URL, but the graph is written to a local or mounted folder.")
    if out.exists():
        raise InputError(f"{out} exists already. Choose another --out.")
    graph: PolicyGraph = pkgutil.resolve_name(policy.onnx_graph_class)(policy.actor)
    target = policy.actor.target_return
    described = {
        "format_version": FORMAT_VERSION,
        "observation_space": spaces.describe(policy.observation_space),
        "action_space": spaces.describe(policy.action_space),
        "target_return": target,
        **(columns := policy.columns.describe()),
    }
    policy = policy.without_columns()  # the graph has a category's index in place of its text
    try:
        with atomic.new_file(out) as draft:
            draft.touch()  # an unwritable place is refused before the slow part
            model = _traced(graph)
            model.metadata_props.add(key="rollcast", value=json.dumps(trees.split(described)[0]))
            draft.write_bytes(model.SerializeToString())
            difference = max(_check(draft, graph, policy, count) for count in (1, 5))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None
    inputs = {
        name: f"{np.dtype(kind)} {['batch', *shape]}"
        for name, (shape, kind) in graph.inputs.items()
    }
    return {"inputs": inputs, "outputs": graph.outputs, "difference": difference, **columns}


def _zeros(graph: PolicyGraph, count: int) -> dict[str, Any]:
    return {name: np.zeros((count, *shape), kind) for name, (shape, kind) in graph.inputs.items()}


def _traced(graph: PolicyGraph) -> Any:
    # From a batch of 1, the size would be frozen into the graph without an error.
    example = tuple(map(torch.from_numpy, _zeros(graph, 3).values()))
    batch = torch.export.Dim("batch")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph.eval(),
            example,
            input_names=list(graph.inputs),
            output_names=graph.outputs,
            dynamic_shapes=(tuple({0: batch} for _ in example),),
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # each holds a stack trace, with this machine's paths
        del node.metadata_props[:]
    return model


def _check(file: Path, graph: PolicyGraph, policy: Policy, count: int) -> float:
    """Play `count` made-up episodes with both, and return the largest difference in an action."""
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    space, rng = policy.observation_space, np.random.default_rng(0)
    probes, target = Probes(policy, graph), policy.actor.target_return
    feeds, largest = _zeros(graph, count), 0.0
    episodes = [policy.start_episode() for _ in range(count)]
    previous: list[Any] = [None] * count
    for step in range(graph.context_length + _STEPS_BEYOND_THE_CONTEXT):
        seen, rewards = [probes.draw() for _ in episodes], rng.uniform(-1, 1, count) * (step > 0)
        values: dict[str, Any] = {"reward": rewards, "target_return": np.full(count, target or 0)}
        values |= {name_of(place): [part_at(obs, place) for obs in seen] for place in leaves(space)}
        masks = [probes.mask() if MASK_KEY in feeds else None for _ in episodes]
        values[MASK_KEY] = masks
        feeds |= {k: np.array(v, feeds[k].dtype) for k, v in values.items() if k in feeds}
        pairs = zip(episodes, seen, rewards, previous, masks, strict=True)
        chosen = [e.act(obs, r, prev_action=a, action_mask=m) for e, obs, r, a, m in pairs]
        expected = np.array([flatten_action(policy.action_space, action) for action in chosen])
        outputs = dict(zip(graph.outputs, session.run(None, feeds), strict=True))
        feeds |= {k.removeprefix("next_"): v for k, v in outputs.items() if k.startswith("next_")}
        parts = [v.reshape(count, -1) for k, v in outputs.items() if not k.startswith("next_")]
        actions = np.concatenate(parts, 1, dtype=np.float64)
        previous = [unflatten_action(policy.action_space, action) for action in actions]
        largest = max(largest, float(np.abs(actions - expected).max()))
        if not np.abs(actions - expected).max() <= _TOLERANCE * max(np.abs(expected).max(), 1):
            raise GaveUp(
                f"In onnxruntime the graph chose {actions.tolist()}, and the policy "
                f"{expected.tolist()}. Nothing was written."
            )
    return largest


class Probes:
    """Draws test observations, half like those of training, as saturation would hide a fault."""

    def __init__(self, policy: Policy, graph: PolicyGraph) -> None:
        self._space, self._rng = copy.deepcopy(policy.observation_space), np.random.default_rng(0)
        self._actions, self._graph = policy.action_space, graph
        self._space.seed(0)

    def draw(self) -> Any:
        mean, deviation = self._graph.statistics
        typical = iter(self._rng.normal(mean, 2 * deviation))
        return self._part(self._space, (), typical, is_typical=self._rng.random() < 0.5)

    def mask(self) -> Array:
        """Draw a concatenated mask that leaves each entry of the action a legal choice."""
        sizes = [size for part in action_parts(self._actions) for size in part.sizes]
        return np.concatenate([self._rng.permutation(n) <= self._rng.integers(n) for n in sizes])

    def _part(
        self, space: Space, place: KeyPath, features: Iterator[float], is_typical: bool
    ) -> Any:
        if place == (MASK_KEY,) and self._graph.mask_inputs not in ([], [MASK_KEY]):
            if place not in self._graph.unflattened:
                np.fromiter(features, float, gym_spaces.flatdim(space))  # skips the mask's own
            places = self._graph.mask_places
            in_order = np.argsort(places)[(places < 0).sum() :]
            return unflatten_action(space, self.mask()[in_order])
        if isinstance(space, gym_spaces.Dict | gym_spaces.Tuple):
            is_dict = isinstance(space, gym_spaces.Dict)
            keys: Any = space.spaces if is_dict else range(len(space))
            parts = {k: self._part(space[k], (*place, k), features, is_typical) for k in keys}
            return parts if is_dict else tuple(parts.values())
        if place in self._graph.unflattened:
            return space.sample()
        typical = np.fromiter(features, float, gym_spaces.flatdim(space))
        if not (isinstance(space, gym_spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            return space.sample()
        bounded = spaces.is_real_bound(space.low) & spaces.is_real_bound(space.high)
        anywhere = self._rng.uniform(*np.where(bounded, [space.low, space.high], 0))
        chosen = np.where(bounded & (not is_typical), anywhere, typical.reshape(space.shape))
        return chosen.astype(np.float32)
