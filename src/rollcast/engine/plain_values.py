"""Records the numbers, arrays and tensors that an objective keeps outside its `state`.

A checkpoint saves those that have changed. A change is refused if it could not be saved, or if a
compiled step would miss it.
"""

import collections
import contextlib
import pickle
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn

from rollcast.engine.attributes import holds_weights, is_users, walk
from rollcast.errors import InputError

Copy = tuple[str, Any]  # a kind of value, and what a checkpoint holds of it
Copies = dict[str, dict[Any, Copy]]  # by the holder's name and the key in it

_SELF = "self"
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_NUMBERS = (int, float, np.number)
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_SEQUENCES: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "SimpleNamespace": lambda values: types.SimpleNamespace(**values),
}


class _NotPlain(Exception):
    pass


class PlainValues:
    """Those of an objective, and of its holders: the dicts, objects and modules it starts with.

    One that has not changed is not saved, since `__init__` may derive it from new settings.
    """

    def __init__(
        self, attributes: dict[str, Any], skipped: Iterable[object], device: torch.device
    ) -> None:
        self._skipped, self._device = {id(each): each for each in skipped}, device
        self._holders = {_SELF: attributes}
        self._names: dict[int, tuple[str, object]] = {}  # of the holders, which this keeps alive
        seen = set(self._skipped) - {id(attributes["network"])}
        for name, value in walk(attributes.items(), f"{_SELF}.", seen):
            for own_name, holder in _holders_in(name, value):
                self._holders[own_name] = holder if isinstance(holder, dict) else vars(holder)
                self._names[id(holder)] = own_name, holder
        self._originals = {name: dict(holder) for name, holder in self._holders.items()}
        self._first, self._first_rest = self._record()
        self._first_identities, self._is_checked = self._identities(), False

    def check(self, is_compiled: bool) -> None:
        """Call this after each update, so that a run does not fail only at its first checkpoint."""
        for name, identity in self._identities().items() if is_compiled else ():
            if self._first_identities.get(name) != identity:
                raise InputError(
                    f"The objective has changed its `{name}`, which a compiled step would not "
                    "notice. Keep it in a tensor of `state` and change that in place, or set "
                    "`compile: false`."
                )
        if not self._is_checked:
            self._is_checked = True
            self.state()

    def state(self) -> Copies:
        copies, rest = self._record()
        for name in (name for name in rest if rest[name] != self._first_rest.get(name)):
            raise InputError(
                f"The objective's `{name.removeprefix(f'{_SELF}.')}` has changed in a way that "
                "cannot be saved, so a resume would reset it. Make its objects in `__init__` and "
                "change them in place, or keep only numbers, arrays and tensors in it."
            )
        changed = _differences(copies, self._first)
        for name, first in self._first.items():
            for key in first.keys() - self._holders[name].keys():
                changed.setdefault(name, {})[key] = ("deleted", None)
        return changed

    def load(self, saved: Copies) -> None:
        wanted = {name: first | saved.get(name, {}) for name, first in self._first.items()}
        present = self._record()[0]
        for name, values in _differences(wanted, present).items():
            holder = self._holders[name]
            for key, (kind, value) in values.items():
                if kind == "deleted":
                    holder.pop(key, None)
                else:
                    holder[key] = self._restored(kind, value, holder.get(key))
        for name, values in present.items():
            holder, originals = self._holders[name], self._originals[name]
            for key in values.keys() - wanted[name].keys():  # it was made after the save
                del holder[key]
                holder.update({key: originals[key]} if key in originals else {})

    def _identities(self) -> dict[str, object]:
        own = self._holders[_SELF]
        return {key: _identity(own[key]) for key in own if key not in ("logged", "network")}

    def _record(self) -> tuple[Copies, dict[str, object]]:
        """Return the values that can be put back, and a fingerprint of each of the others."""
        copies: Copies = {name: {} for name in self._holders}
        rest = {}
        for name, holder in self._holders.items():
            is_module = holder.keys() >= _OF_EVERY_MODULE
            for key, value in holder.items():
                if id(value) in self._skipped or (is_module and key in _OF_EVERY_MODULE):
                    continue
                with contextlib.suppress(_NotPlain, RecursionError):  # which a cycle raises
                    if isinstance(key, str | int | float | tuple | np.integer):
                        copies[name][key] = self._copy(value)
                        continue
                # Encoders come from other libraries too, whose objects keep caches.
                is_checked = not name.startswith(f"{_SELF}.network.")
                if is_checked and (fingerprint := self._fingerprint(value, set())):
                    rest[f"{name}.{key}"] = fingerprint
        return copies, rest

    def _copy(self, value: Any) -> Copy:
        if leaf := _copy_of_leaf(value):
            return leaf
        kind = type(value).__name__
        if id(value) in self._names or is_users(value):
            raise _NotPlain
        if kind in _SEQUENCES or kind == "deque":
            # Long lists of numbers are common, and take less room without a kind for each.
            items = [item if isinstance(item, _NUMBERS) else self._copy(item) for item in value]
            return kind, (items, getattr(value, "maxlen", None))
        factory = getattr(value, "default_factory", None)
        if kind in _MAPPINGS or (kind == "defaultdict" and factory in _FACTORIES.values()):
            pairs = [(self._copy(key), self._copy(item)) for key, item in _parts(value)]
            return kind, (pairs, factory and factory.__name__)
        raise _NotPlain

    def _restored(self, kind: str, value: Any, present: Any = None) -> Any:
        if kind == "tensor":
            tensor = torch.tensor(value, device=self._device)
            if type(present) is not Tensor or present.shape != tensor.shape:
                return tensor
            present.data = present.data.to(tensor.dtype).copy_(tensor)  # a compiled step holds it
            return present
        if kind in ("value", "scalar", "array"):
            return value[()] if kind == "scalar" else value.copy() if kind == "array" else value
        parts, option = value
        if kind in _SEQUENCES or kind == "deque":
            items = [
                each if isinstance(each, _NUMBERS) else self._restored(*each) for each in parts
            ]
            return collections.deque(items, option) if kind == "deque" else _SEQUENCES[kind](items)
        values = {self._restored(*key): self._restored(*item) for key, item in parts}
        return (
            collections.defaultdict(_FACTORIES[option], values)
            if option
            else _MAPPINGS[kind](values)
        )

    def _fingerprint(self, value: Any, seen: set[int]) -> object:
        """Return something that changes with the plain values in it, or None if it has none."""
        if id(value) in self._names:
            return self._names[id(value)][0]
        is_scratch = isinstance(value, Tensor) and value.grad_fn is not None  # of one loss
        if is_scratch or id(value) in seen or id(value) in self._skipped or holds_weights(value):
            return None
        if leaf := _copy_of_leaf(value):
            return pickle.dumps(leaf)
        seen.add(id(value))
        parts = ((key, self._fingerprint(item, seen)) for key, item in _parts(value))
        return [(str(key), found) for key, found in parts if found] or None


def _holders_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the value if it is a holder. Of a module, yield the parts that the user has made."""
    if isinstance(value, nn.Module):
        is_own = not type(value).__module__.startswith("rollcast.")
        roots = [(p, each) for p, each in value.named_modules(prefix=name) if is_users(each)]
        for path, root in [(name, value)] if is_own else roots:
            yield from root.named_modules(prefix=path)
    elif isinstance(value, dict) or _is_object(value):
        yield name, value


def _is_object(value: Any) -> bool:
    is_known = is_users(value) or isinstance(value, types.SimpleNamespace | RunningMeanStd)
    return is_known and hasattr(value, "__dict__")


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return enumerate(value)
    return vars(value).items() if _is_object(value) else ()


def _copy_of_leaf(value: Any) -> Copy | None:
    # Tracing leaves tensors of other classes, with no values, in what a loss keeps.
    if type(value) is Tensor and not holds_weights(value) and value.layout == torch.strided:
        own = value.float() if value.dtype == torch.bfloat16 else value
        return "tensor", own.numpy(force=True).copy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "array" if isinstance(value, np.ndarray) else "scalar", np.array(value)
    return ("value", value) if isinstance(value, int | float | str | None) else None


def _identity(value: Any) -> object:
    """Return what a compiled step has fixed of it: a tensor's place, and any other value."""
    if isinstance(value, Tensor):
        return value.data_ptr()
    if isinstance(value, nn.Module):
        return [weight.data_ptr() for weight in value.parameters()]
    if isinstance(value, dict | list | tuple):
        return [_identity(part) for _, part in _parts(value)]
    return pickle.dumps(leaf) if (leaf := _copy_of_leaf(value)) else id(value)


def _differences(new: Copies, old: Copies) -> Copies:
    changed = {
        name: {k: v for k, v in own.items() if pickle.dumps(v) != pickle.dumps(old[name].get(k))}
        for name, own in new.items()
    }
    return {name: own for name, own in changed.items() if own}
