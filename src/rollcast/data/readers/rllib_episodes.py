"""Reads RLlib's recorded episodes: each row is the state of a `SingleAgentEpisode` chunk."""

from typing import Any

import numpy as np

from rollcast.data import rllib_arrays
from rollcast.data.cells import Column
from rollcast.data.chunks import Chunk, rows_from
from rollcast.data.files import File
from rollcast.errors import InputError
from rollcast.preprocessing.spec import DEFAULT_POLICY

COLUMN = "item"


def chunk_of(packed: bytes, place: str, file: File) -> Chunk:
    try:
        return _chunk(rllib_arrays.unpack_record(packed), place, file)
    except InputError:
        raise
    except rllib_arrays.PackingError as error:
        raise InputError(f"{place} {error}.") from None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{place} is not an episode as Ray records them ({error!r}).") from None


def _chunk(state: dict[str, Any], place: str, file: File) -> Chunk:
    locate = rows_from(place, 0, "step")

    def column(name: str, among: dict[str, Any] = state) -> Column:
        # The first `lookback` steps repeat the end of the episode's previous chunk.
        cells = _after(among[name]["data"], among[name]["lookback"], among[name].get("finalized"))
        return Column(name, cells, locate, file.max_unpacked_bytes)

    rewards, actions = column("rewards").scalars(), column("actions").action_leaves()
    steps = len(rewards)
    if steps != (stated := state["t"] - state["t_started"]):
        raise InputError(f"{place} says that it has {stated:,} steps, but it holds {steps:,}.")
    outputs, probs = state.get("extra_model_outputs") or {}, None
    name = next((name for name in ("action_prob", "action_logp") if name in outputs), None)
    if name and file.reads_action_probs():
        probs = column(name, outputs).probabilities()
    is_last = np.arange(steps) == steps - 1
    return Chunk.of_episode(
        place,
        column("observations").leaves(),
        actions,
        rewards,
        ends=is_last & bool(state["is_terminated"] or state["is_truncated"]),
        terminated=is_last & bool(state["is_terminated"]),
        episode_ids=np.full(steps, str(state["id_"]), object),
        t=int(state["t_started"]) + np.arange(steps),
        action_probs=probs,
        policy_id=str(state.get("module_id") or DEFAULT_POLICY),
    )


def _after(data: Any, start: int, is_arrays: bool) -> Any:
    """`data` is a list of steps, or if `is_arrays`, an array for each part of the space."""
    if isinstance(data, dict):
        return {key: _after(part, start, is_arrays) for key, part in data.items()}
    if is_arrays and isinstance(data, list):  # msgpack has no tuples
        return tuple(_after(part, start, is_arrays) for part in data)
    return data[start:]
