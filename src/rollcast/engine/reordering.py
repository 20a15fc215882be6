"""Rearranges saved weights for a run that has the same observation and action in another order.

Entries are matched by name: by their keys in a Dict, or by the columns that they were read from.
Categories are matched by their texts, and a new one starts as the mean of its column's others.
"""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollcast.errors import InputError, notices
from rollcast.nn.runtime import reproducible
from rollcast.nn.trunk import Trunk
from rollcast.policy.documents import networks_in
from rollcast.preprocessing import spaces
from rollcast.preprocessing.action_spaces import action_parts, is_categorical
from rollcast.preprocessing.named_columns import (
    COLUMNS,
    Field,
    plain_name,
    require_listed,
    saved_fields,
)
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.observations import KeyPath, leaves
from rollcast.preprocessing.spaces import Space
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec, layout
from rollcast.settings.sections import EnvironmentSettings

NO_ENV = EnvironmentSettings()
Names = list[Field]
Arrays = dict[str, Any]
_Slots = list[tuple[int, int]]  # for each input or output of a layer: its entry, and a choice


@dataclasses.dataclass(frozen=True)
class Move:
    """Says where some consecutive inputs or outputs of a layer come from."""

    sources: list[list[int]]
    """For each, the saved places whose mean it gets. That is one place, unless it is new."""
    saved_size: int

    def repeated(self, count: int) -> "Move":
        shifts = [frame * self.saved_size for frame in range(count)]
        sources = [[shift + at for at in own] for shift in shifts for own in self.sources]
        return Move(sources, count * self.saved_size)


@dataclasses.dataclass(frozen=True)
class Order:
    """Says where each entry of an observation or an action was in the saved one."""

    role: str
    saved: Space
    space: Space
    entries: list[int] | None  # None if nothing moves
    choices: dict[int, list[int | None]] = dataclasses.field(default_factory=dict)
    """For each entry whose categories have changed, their saved indices. A new one has None."""

    def __bool__(self) -> bool:
        return self.entries is not None or bool(self.choices)

    def refuse(self, cause: str) -> InputError:
        if self.choices:
            return InputError(
                f"The saved weights do not fit: they have other categories in the `{self.role}`, "
                f"and {cause}."
            )
        return InputError(
            f"The saved weights do not fit: they have the `{self.role}` in another order, and "
            f"{cause}. Use the saved order, in the env's Dict or in `data.columns.{self.role}`."
        )

    def of_features(self, without: Collection[KeyPath] = (), stack: int = 1) -> Move:
        """Say where each feature of a flat observation was, or of a stack of them."""
        return self._moved(lambda space: _feature_slots(space, without)).repeated(stack)

    def of_entries(self) -> Move:
        return Move([[entry] for entry in self._entries()], _size(self.saved))

    def _entries(self) -> list[int]:
        return self.entries or list(range(_size(self.space)))

    def of_actions(self, with_scales: bool = False) -> Move:
        """The same for a one-hot action. `with_scales`, a scale follows each Box's means."""
        return self._moved(lambda space: _action_slots(space, with_scales))

    def of_real_entries(self) -> Move:
        return self._moved(
            lambda space: [slot for slot in _action_slots(space, True) if slot[1] < 0]
        )

    def saved_space(self) -> dict[str, Any]:
        """Describe the saved space in the new order, with the bounds that it had."""
        if not self:
            return spaces.describe(self.saved)
        old, order = leaves(self.saved), self._entries()

        def arranged(space: Any, place: KeyPath) -> Space:
            if isinstance(space, gym_spaces.Dict):
                return gym_spaces.Dict([(k, arranged(v, (*place, k))) for k, v in space.items()])
            if isinstance(box := old.get(place), gym_spaces.Box) and not place:
                low, high = (b.ravel()[order].reshape(box.shape) for b in (box.low, box.high))
                return gym_spaces.Box(low, high, dtype=low.dtype.type)
            is_category = self.choices and isinstance(space, gym_spaces.Discrete)
            return old[place] if place and place in old and not is_category else space

        return spaces.describe(arranged(self.space, ()))

    def _moved(self, slots_of: Callable[[Space], _Slots]) -> Move:
        places = {slot: index for index, slot in enumerate(slots_of(self.saved))}
        entries, slots = self._entries(), slots_of(self.space)
        widths = collections.Counter(entry for entry, _ in slots)
        if any(widths[entry] not in (0, len(own)) for entry, own in self.choices.items()):
            raise self.refuse("its space holds them as quantities")
        wanted = [
            (entries[entry], self.choices[entry][which] if entry in self.choices else which)
            for entry, which in slots
        ]
        changed = {entries[entry] for entry in self.choices}
        if any(entry not in changed for entry, _ in places.keys() ^ set(wanted)):
            raise self.refuse("its entries are of different kinds")
        sources = [
            [places[entry, which]]
            if which is not None
            else [index for slot, index in places.items() if slot[0] == entry]
            for entry, which in wanted
        ]
        return Move(sources, len(places))


def orders(
    document: dict[str, Any],
    saved: Sequence[Space],
    own: Sequence[Space],
    names: dict[str, Names],
    policy_id: str,
    settings: Any,
) -> tuple[Order, Order]:
    """Match the observation and the action. `names` are those of the new run's data, if any."""
    trained_with, by_policy = document["trained_with"]["settings"], document.get(COLUMNS, {})
    stored = saved_fields(document, policy_id) if by_policy else {}
    is_same_env = settings.env and all(
        repr(trained_with.get(key)) == repr(getattr(settings, key)) for key in ("env", "env_config")
    )
    found = []
    for role, old, new in zip(("obs", "action"), saved, own, strict=True):
        texts = [_categories(each.get(role, [])) for each in (stored, names)]
        entries = _by_keys(old, new, any(texts))
        if entries is None and (mine := names.get(role)) and _size(old) == _size(new):
            theirs = stored.get(role) if by_policy else _from_settings(trained_with, role, mine)
            entries = _by_columns(theirs := theirs or mine, mine, role)
            if entries and is_same_env:
                raise InputError(
                    f"The saved policy took the `{role}` of this env to be {_listed(theirs)}, and "
                    f"this data has {_listed(mine)}. List the columns in the env's order in "
                    f"`data.columns.{role}`."
                )
        if entries and len(entries) != _size(new):
            raise Order(role, old, new, entries).refuse("the data holds it one-hot encoded")
        if settings.env and not texts[1]:  # otherwise the run's own data lists them
            require_listed({role: stored.get(role, [])})
        choices = _choices(texts[0], texts[1], entries) if _size(old) == _size(new) else {}
        found.append(order := Order(role, old, new, entries, choices))
        if choices and is_same_env:
            raise order.refuse("the env numbers them")
    return found[0], found[1]


def rearrange(arrays: Arrays, key: str, axis: int, *moves: Move, start: int = 0) -> None:
    """Replace `arrays[key]`. Along `axis`, each of the moves applies to the next few places."""
    saved, sources = arrays[key], [[at] for at in range(start)]
    for move in moves:
        sources += [[start + at for at in own] for own in move.sources]
        start += move.saved_size
    sources += [[at] for at in range(start, saved.shape[axis])]
    arrays[key] = saved.take([own[0] for own in sources], axis)
    for at, own in enumerate(sources):
        if len(own) > 1:
            np.moveaxis(arrays[key], axis, 0)[at] = saved.take(own, axis).mean(axis)


def actor_critic_in_order(
    document: dict[str, Any],
    spec: PolicySpec,
    names: dict[str, Names],
    policy_id: str,
    settings: Any,
) -> dict[str, Any]:
    """Return one saved actor-critic, with any critics, as if it had learned in `spec`'s order."""
    saved = PolicySpec.saved_in(document)
    old, new = ((each.observation_space, each.action_space) for each in (saved, spec))
    obs, action = orders(document, old, new, names, policy_id, settings)
    if not (obs or action):
        return document
    described = {"observation_space": obs.saved_space(), "action_space": action.saved_space()}
    document = document | {"spec": document["spec"] | described}
    spec.check_fits(PolicySpec.saved_in(document))
    reader, model = ObservationReader(saved), saved.model
    if obs and (model.custom_encoder or not model.fcnet_hiddens):
        raise obs.refuse("no layer of `model.fcnet_hiddens` reads it")
    if reader.places != ObservationReader(spec).places or (obs and () in reader.unflattened):
        raise obs.refuse("images and graphs are not moved")
    if obs and saved.observation_groups:
        raise obs.refuse("`observation_groups` divides it")
    if action and model.is_recurrent and model.lstm_use_prev_action:
        raise action.refuse("the RNN reads it")
    features = obs.of_features(reader.unflattened, saved.frame_stack)

    def with_inputs_moved(weights: Arrays) -> Arrays:
        weights = dict(weights)
        for key in [key for key in weights if key.endswith("trunk.vector.layers.0.weight")]:
            rearrange(weights, key, 1, features)
        return weights

    def critic(name: str, weights: Arrays) -> Arrays:
        weights = with_inputs_moved(weights)
        first = "layers.0.weight" if "layers.0.weight" in weights else "output.weight"
        if first in weights and weights[first].ndim == 3:  # [twin, input, output]
            width = len(features.sources)
            if any(key.startswith("trunk.") for key in weights):
                with reproducible(0):
                    width = Trunk(spec, ObservationReader(spec)).features
            else:
                rearrange(weights, first, 1, features)
            if weights[first].shape[1] > width:
                rearrange(weights, first, 1, action.of_entries(), start=width)
            if action.choices and weights["output.bias"].shape[2] == action.of_actions().saved_size:
                for key in ("output.weight", "output.bias"):  # a value for each action
                    rearrange(weights, key, 2, action.of_actions())
        elif any(np.ndim(array) > 1 for array in weights.values()):
            raise (obs or action).refuse(f"the layout of its module `{name}` is not known")
        return weights

    weights, stats = (
        with_inputs_moved(document["weights"]),
        dict(document["normalizers"]["observations"]),
    )
    for key in ("mean", "variance"):
        rearrange(stats, key, 0, features)
    if action:
        _move_head(weights, action, model.free_log_std)
    return document | {
        "weights": weights,
        "normalizers": document["normalizers"] | {"observations": stats},
        "modules": {name: critic(name, own) for name, own in document.get("modules", {}).items()},
    }


def actor_critics_for(document: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Return all saved actor-critics as if they had learned from these columns, by policy id."""
    moved = {
        name: actor_critic_in_order(own, PolicySpec.saved_in(own), columns[name], name, NO_ENV)
        for name, own in networks_in(document).items()
    }
    if "policies" not in document["spec"]:
        return moved[DEFAULT_POLICY]
    keys = ("weights", "normalizers", "modules")
    return document | {key: {name: own[key] for name, own in moved.items()} for key in keys}


def _move_head(weights: Arrays, action: Order, has_free_scales: bool) -> None:
    for key in ("head.linear.weight", "head.linear.bias"):
        rearrange(weights, key, 0, action.of_actions(with_scales=not has_free_scales))

    def scales(space: Space) -> dict[str, int]:
        return {
            f"head.parts.{index}.log_std" if part.place else "head.log_std": part.width
            for index, part in enumerate(action_parts(space))
            if part.is_continuous and has_free_scales
        }

    if old := [weights.pop(key) for key in scales(action.saved)]:
        new = scales(action.space)
        moved = np.concatenate(old)[np.ravel(action.of_real_entries().sources)]
        weights |= zip(new, np.split(moved, np.cumsum(list(new.values()))[:-1]), strict=True)


def _size(space: Space) -> int:
    return sum(math.prod(part.shape or ()) for part in leaves(space).values())


def _feature_slots(space: Space, without: Collection[KeyPath]) -> _Slots:
    counts: list[int] = []
    part: Any
    for place, part in leaves(space).items():
        size = math.prod(part.shape or ())
        if place in without or place[:1] in without:
            counts += [0] * size
        elif is_categorical(part) and not isinstance(part, gym_spaces.Box):
            counts += np.ravel(part.nvec if part.shape else part.n).tolist()
        else:
            counts += [1] * size
    return [(entry, which) for entry, count in enumerate(counts) for which in range(count)]


def _action_slots(space: Space, with_scales: bool) -> _Slots:
    slots: _Slots = []
    for part in action_parts(space):
        entries = range(part.columns.start, part.columns.stop)
        counts = zip(entries, part.sizes or [1] * part.width, strict=True)
        slots += [(entry, which) for entry, count in counts for which in range(count)]
        slots += [(entry, -1) for entry in entries if with_scales and part.is_continuous]
    return slots


def _categories(fields: Names) -> dict[int, list[str]]:
    """Return the texts of each entry that has any."""
    starts = itertools.accumulate((field.size for field in fields), initial=0)
    return {at: f.categories for f, at in zip(fields, starts, strict=False) if f.categories}


def _choices(
    saved: dict[int, list[str]], own: dict[int, list[str]], entries: list[int] | None
) -> dict[int, list[int | None]]:
    choices = {}
    for entry, texts in own.items():
        if (before := saved.get(entries[entry] if entries else entry, texts)) != texts:
            indices = {text: index for index, text in enumerate(before)}
            choices[entry] = [indices.get(text) for text in texts]
    return choices


def _by_keys(saved: Space, space: Space, has_categories: bool) -> list[int] | None:
    def kind(part: Space) -> str:
        return (
            "choice" if has_categories and isinstance(part, gym_spaces.Discrete) else layout(part)
        )

    old, new = ({place: kind(part) for place, part in leaves(s).items()} for s in (saved, space))
    if old != new or list(old) == list(new):
        return None
    old_entries, new_entries = (
        [(place, i) for place, part in leaves(s).items() for i in range(_size(part))]
        for s in (saved, space)
    )
    places = {entry: index for index, entry in enumerate(old_entries)}
    return [places[entry] for entry in new_entries]


def _by_columns(saved: Names, own: Names, role: str) -> list[int] | None:
    """Columns that only one side has are matched in their order, as if they had been renamed."""
    old, new = (
        [(plain_name(field.name), i) for field in each for i in range(field.size)]
        for each in (saved, own)
    )
    places, shared = {entry: index for index, entry in enumerate(old)}, set(old) & set(new)
    if len(old) != len(new) or len(places) < len(old) or len(set(new)) < len(new):
        return None
    if len(shared) < len(new) and len(saved) > 1 and len(own) > 1:
        notices.warning(
            f"The saved policy's `{role}` was read from {_listed(saved)}, and this run's is from "
            f"{_listed(own)}. Columns whose names differ are matched in their order."
        )
    others = (index for entry, index in places.items() if entry not in shared)
    entries = [places[entry] if entry in shared else next(others) for entry in new]
    return None if entries == sorted(entries) else entries


def _from_settings(settings: dict[str, Any], role: str, own: Names) -> Names | None:
    """Tell the columns of a policy that was saved without their names."""
    data, sizes = settings.get("input_config", {}), {f.name: f.size for f in own}
    if isinstance(named := data.get("columns", {}).get(role), list):
        return [Field(name, sizes.get(name, 1)) for name in named]
    numbered = [re.fullmatch(r"(\D+)(\d+)\]?", name) for name in sizes]
    numbers = {match[0]: int(match[2]) for match in numbered if match}
    is_usual = len(numbers) == len(own) and len({match[1] for match in numbered if match}) == 1
    return (
        sorted(own, key=lambda each: numbers[each[0]]) if is_usual and data.get("paths") else None
    )


def _listed(names: Names) -> str:
    return f"[{', '.join(field.name for field in names)}]"
