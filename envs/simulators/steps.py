"""One step of a simulator, as tensors, whichever library's conventions it follows."""

import dataclasses
import functools
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rollcast.errors import InputError

FINAL_KEYS = ("final_obs", "final_observation")
_FINAL_INFO, _LOG = "final_info", "log"


def as_tensors(value: Any, what: str) -> Any:
    """Convert nested arrays of NumPy, torch or JAX. The result may share their memory."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping):
        return {key: as_tensors(part, what) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(as_tensors(part, what) for part in value)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return torch.from_dlpack(value)  # type: ignore[attr-defined]
    try:
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{what} should be numbers, not {reprlib.repr(value)}.") from None


def per_env(value: Any, count: int, what: str) -> Tensor:
    tensor = as_tensors(value, what)
    if not isinstance(tensor, Tensor) or tensor.shape not in ((count,), (count, 1)):
        found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(value)
        raise InputError(f"{what} should have a number for each of the {count} envs, not {found}.")
    return tensor.reshape(count)


@dataclasses.dataclass(frozen=True)
class Stepped:
    """Its `observations` and `info` may be the simulator's buffers, until its next step."""

    observations: Any
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Mapping[Any, Any]
    name: str

    @classmethod
    def of(cls, result: Any, count: int, is_rsl_rl: bool, name: str) -> "Stepped":
        parts = "observations, rewards, " + ("dones" if is_rsl_rl else "terminated, truncated")
        is_sequence = isinstance(result, tuple | list) and len(result) == (4 if is_rsl_rl else 5)
        if not (is_sequence and isinstance(result[-1], Mapping)):
            raise InputError(
                f"`step` of `{name}` should return ({parts}, a dict), not {reprlib.repr(result)}."
            )
        observations, rewards, *ends, info = result
        if is_rsl_rl and "time_outs" in info:
            ends.append(info["time_outs"])
        rewards = per_env(rewards, count, f"The rewards of `{name}`").to(torch.float32, copy=True)
        flags = [per_env(each, count, f"The endings of `{name}`") for each in ends]
        terminated, *others = (each.to(rewards.device, torch.bool, copy=True) for each in flags)
        truncated = others[0] if others else torch.zeros_like(terminated)
        if is_rsl_rl:
            terminated, truncated = terminated & ~truncated, terminated & truncated
        observations = as_tensors(observations, f"The observations of `{name}`")
        return cls(observations, rewards, terminated, truncated, info, name)

    @functools.cached_property
    def ended(self) -> Tensor:
        return self.terminated | self.truncated

    def final_observations(self) -> Any:
        """Return the observations from before a reset in the same step, or None if it gave none."""
        given: Any = next((self.info[k] for k in FINAL_KEYS if self.info.get(k) is not None), None)
        what = f"The final observations of `{self.name}`"
        if not _has_an_object_for_each_env(given):
            return None if given is None else as_tensors(given, what)
        rows = [index for index, own in enumerate(given) if own is not None]

        def filled(batch: Tensor, *own: Tensor) -> Tensor:
            batch = batch.clone()
            if own:
                batch[rows] = torch.stack(own).to(batch)
            return batch

        return tree_map(filled, self.observations, *(as_tensors(given[i], what) for i in rows))

    def info_names(self) -> list[str]:
        tables = (self.info, self._final_info or {})
        keys = dict.fromkeys(key for table in (*tables, *map(_log_in, tables)) for key in table)
        special = (*FINAL_KEYS, _FINAL_INFO, _LOG)
        return [k for k in keys if isinstance(k, str) and k[:1] != "_" and k not in special]

    def info_values(self, name: str) -> tuple[Tensor, Tensor]:
        """Return each env's number under this key for the step it took, and which envs gave one."""
        values, is_given = self._in_table(self.info, name)
        if self._final_info is None:
            return values, is_given
        last, is_last_given = self._in_table(self._final_info, name)
        return last.where(self.ended, values), is_last_given.where(self.ended, is_given)

    @functools.cached_property
    def _final_info(self) -> Mapping[Any, Any] | None:
        """Where it is given, the rest of an ended env's `info` is of its next episode."""
        given = self.info.get(_FINAL_INFO)
        if not _has_an_object_for_each_env(given):
            return given
        rows = [own or {} for own in given]  # type: ignore[union-attr]
        table: dict[str, Any] = {}
        for key in {key for own in rows for key in own}:
            table[key] = [own.get(key, 0) for own in rows]
            table[f"_{key}"] = [key in own for own in rows]
        return table

    def _in_table(self, table: Mapping[Any, Any], name: str) -> tuple[Tensor, Tensor]:
        like, what = self.rewards, f"`info[{name!r}]` of `{self.name}`"
        is_logged = name not in table
        value = (_log_in(table) if is_logged else table).get(name)
        if value is None:
            return torch.zeros_like(like), torch.zeros_like(self.ended)
        if isinstance(value, int | float):
            return torch.full_like(like, value), torch.ones_like(self.ended)
        tensor = as_tensors(value, what)
        if isinstance(tensor, Tensor) and (not tensor.ndim or is_logged):
            tensor = tensor if tensor.shape == like.shape else tensor.float().mean().expand_as(like)
        values = per_env(tensor, len(like), what).to(like)
        if (mask := table.get(f"_{name}")) is None:
            return values, torch.ones_like(self.ended)
        return values, per_env(mask, len(like), what).to(self.ended)


def _log_in(info: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the robot simulators' `extras["log"]`, with dots for the slashes that metrics use."""
    log = own if isinstance(own := info.get(_LOG), Mapping) else {}
    return {str(key).strip("/").replace("/", "."): value for key, value in log.items()}


def _has_an_object_for_each_env(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)
