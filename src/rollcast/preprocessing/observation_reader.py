"""Splits a raw observation into `Features`: a vector, images, graphs and an action mask."""

import copy
import functools
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError
from rollcast.preprocessing.action_spaces import unflatten_action
from rollcast.preprocessing.features import MASK, VECTOR, Features
from rollcast.preprocessing.graphs import CURSOR_KEY, POINTERS_KEY, GraphReader
from rollcast.preprocessing.images import ImageReader, is_image
from rollcast.preprocessing.masks import MASK_KEY, MaskReader
from rollcast.preprocessing.observations import KeyPath, flattener, leaves, part_at
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import NetworkSpec, PolicySpec
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.sections import MaskSource


class FlatSpec(PolicySpec):
    """The spec of a policy with masks that takes its whole observation as one vector."""

    @classmethod
    def with_masks(cls, spec: NetworkSpec, source: MaskSource) -> PolicySpec:
        defaults = SamplingSettings.model_construct()
        return cls.of(defaults, spec.observation_space, spec.action_space, source)


class ObservationReader:
    def __init__(self, spec: PolicySpec, origin: str = "") -> None:
        """`origin` goes into messages, like " from `CartPole-v1`"."""
        self._spec = spec
        name = f"observation{origin}"
        parts = {} if isinstance(spec, FlatSpec) else leaves(spec.observation_space)
        has_mask = parts and spec.action_mask_source == "observation"
        taken: list[KeyPath] = [(MASK_KEY,)] if has_mask else []
        if groups := spec.observation_groups:
            taken += {
                place[:1] for place in parts if not any(place[0] in g for g in groups.values())
            }
            parts = {place: part for place, part in parts.items() if place[:1] not in taken}
        graphs = [place for place, part in parts.items() if isinstance(part, spaces.Graph)]
        indices: dict[Any, Space] = {}
        for graph in filter(None, graphs):
            beside = [p for key in (CURSOR_KEY, POINTERS_KEY) if (p := (*graph[:-1], key)) in parts]
            indices |= {place[-1]: parts[place] for place in beside}
            taken += beside
        if indices and len(graphs) > 1:
            raise InputError(f"`{min(indices)}` needs one graph, and the {name} has {len(graphs)}.")

        self.images: dict[str, ImageReader] = {}
        self.graphs: dict[str, GraphReader] = {}
        self.places: dict[str, KeyPath] = {}
        for place, part in parts.items():
            part_name = name + "".join(f"[{key!r}]" for key in place)
            if isinstance(part, spaces.Graph):
                key = f"graph_{len(self.graphs)}"
                self.graphs[key] = GraphReader(part, part_name, indices)
                self.places[key] = place
            elif is_image(part):
                key = f"image_{len(self.images)}"
                self.images[key] = ImageReader(part, part_name, spec.grayscale, spec.resize)
                self.places[key] = place
        self.unflattened = {*taken, *self.places.values()}
        self.flatten = flattener(spec.observation_space, name, self.unflattened)
        self.pointers = sum(graph.pointers for graph in self.graphs.values())
        self._check_pointers()
        self.masks = None
        if self.pointers or spec.action_mask_source != "none":
            name = f"action mask{origin}"
            self.masks = MaskReader(spec.action_space, name, spec.model.free_log_std)

    def __call__(
        self,
        observation: Any,
        mask: Any = None,
        batch: tuple[int, ...] = (),
        copies_images: bool = True,
    ) -> Features:
        """Graphs and masks are read one observation at a time, with no `batch`."""
        features: Features = {VECTOR: self.flatten(observation, batch)}
        for key, place in self.places.items():
            part = part_at(observation, place)
            if key in self.images:
                features[key] = self.images[key](part, batch, copies_images)
            else:
                features[key] = self.graphs[key](part, part_at(observation, place[:-1]))
        if self.masks:
            source = self._spec.action_mask_source
            mask = observation[MASK_KEY] if source == "observation" else mask
            legal = np.ones(self.masks.size, bool) if source == "none" else self.masks(mask)
            if self.pointers:
                legal[-self.pointers :] &= features["graph_0"].marked[-self.pointers :] >= 0
            features[MASK] = legal
        return features

    def for_acting(self, observation: Any) -> Any:
        """Return one observation with filler under the keys that the actor does not read."""
        if not self._spec.observation_groups:
            return observation
        keys, filler = self._actors_keys_and_filler
        if not (isinstance(observation, Mapping) and observation.keys() >= {*keys}):
            got = list(observation) if isinstance(observation, Mapping) else observation
            raise InputError(
                f"The {self.flatten.name} should be a dict with the keys {keys}, not "
                f"{reprlib.repr(got)}."
            )
        return filler | {key: observation[key] for key in keys}

    @functools.cached_property
    def _actors_keys_and_filler(self) -> tuple[list[str], dict[str, Any]]:
        whole: Any = copy.deepcopy(self._spec.observation_space)
        whole.seed(0)
        return [*self._spec.actor_space], whole.sample()  # type: ignore[misc]

    def split_flat(self, rows: Array) -> dict[KeyPath, Array]:
        """Split a dataset's rows, in which even images are columns of one vector, by part."""
        parts = leaves(self._spec.observation_space)
        stops = np.cumsum([flattener(part).size for part in parts.values()])
        return dict(zip(parts, np.split(rows, stops[:-1], axis=1), strict=True))

    def vector_of(self, rows: Array) -> Array:
        """Return those columns of a dataset's rows that are neither images nor masks."""
        taken, parts = self.unflattened, self.split_flat(rows)
        rest = [own for place, own in parts.items() if not taken & {place, place[:1]}]
        return np.concatenate([rows[:, :0], *rest], 1)

    def read_flat(self, rows: Array) -> Features:
        """Return the vector and the images of a dataset's rows."""
        features, parts = {VECTOR: self.vector_of(rows)}, self.split_flat(rows)
        for key, image in self.images.items():
            frames = parts[self.places[key]].reshape(-1, *image.raw_shape)
            features[key] = image(frames, (len(rows),))
        return features

    def read_flat_with_masks(self, rows: Array) -> Features:
        """Like `read_flat`. A dataset has only the masks that are part of the observation."""
        features, masks = self.read_flat(rows), self.masks
        if masks and self._spec.action_mask_source == "observation":
            space: Any = self._spec.observation_space
            parts = [v for k, v in self.split_flat(rows).items() if k[0] == MASK_KEY]
            kinds, of_row = np.unique(np.concatenate(parts, 1), axis=0, return_inverse=True)
            read = [masks(unflatten_action(space[MASK_KEY], kind)) for kind in kinds]
            features[MASK] = np.array(read)[of_row]
        elif masks:
            features[MASK] = np.ones((len(rows), masks.width), bool)
        return features

    def _check_pointers(self) -> None:
        actions = self._spec.action_space
        if self.pointers > (int(actions.n) if isinstance(actions, spaces.Discrete) else 0):
            raise InputError(
                f"`{POINTERS_KEY}` gives nodes for the last {self.pointers} actions of a Discrete "
                f"space, but the action space is {actions}."
            )
