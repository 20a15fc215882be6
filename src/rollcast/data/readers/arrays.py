"""Reads one array for each column, as in D4RL and in replay buffers, for HDF5 and NPZ files.

An array needs only a `shape`, a `dtype`, and to give slices of its first axis.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.data.chunks import CHUNK_BYTES, Chunk, Locate, rows_from
from rollcast.data.columns import ColumnRoles
from rollcast.data.files import File
from rollcast.errors import InputError

Arrays = Mapping[str, Any]
_FEWEST_ZEROS = 16  # in the observations of rows that were never filled. Fewer could be real


class Span(NamedTuple):
    """Consecutive rows that a buffer has filled."""

    start: int
    stop: int
    env: int | None = None


def chunks_of(arrays: Arrays, file: File, spans: Sequence[Span] | None = None) -> Iterator[Chunk]:
    """`spans` are the rows to read, oldest first, if the file says which those are."""
    columns = _with_done({name: array for name, array in arrays.items() if array.shape}, file)
    roles = ColumnRoles.among(list(columns), file)
    columns = {name: columns[name] for name in roles.names()}
    lengths = {name: array.shape[0] for name, array in columns.items()}
    short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
    if lengths[short] != lengths[long]:
        raise InputError(
            f"{file.name}, row {lengths[short] + 1}: `{short}` has {lengths[short]} rows, but "
            f"`{long}` has {lengths[long]}."
        )
    # How the steps are laid out does not depend on whether their probabilities are read.
    steps = {name: columns[name] for name in roles.names(*roles.parts.keys() - {"action_prob"})}
    row_bytes = sum(map(_row_bytes, columns.values()))
    file.check_expansion(row_bytes * lengths[long])
    step = max(CHUNK_BYTES // max(row_bytes, 64), 2)
    if spans is None:
        spans = _ring(arrays, roles, lengths[long]) or [_filled(steps, roles, step, file)]
    if not all(0 <= span.start <= span.stop <= lengths[long] for span in spans):
        raise InputError(f"{file.name} is damaged: it says that it has rows beyond its arrays.")
    width = _second_axis(steps, roles)
    for name in roles.names("action_prob"):
        if width and columns[name].shape[1:2] != (width,):
            raise InputError(f"{file.name}: `{name}` has no value for each step.")
    env_axis = _env_axis(columns, roles, step, file) if width > 1 else 1

    for first, stop, env in spans:
        for start in range(first, stop, step):
            count = min(step, stop - start)
            table = {name: array[start : start + count] for name, array in columns.items()}
            locate, envs = rows_from(file.name, start), None if env is None else np.full(count, env)
            if width:
                table = {name: a.reshape(count * width, *a.shape[2:]) for name, a in table.items()}
                rows, cells = np.divmod(np.arange(count * width), width)
                locate, envs = _in_grid(locate, width), cells if env_axis else start + rows
            table = {name: a.tolist() if a.dtype.kind == "O" else a for name, a in table.items()}
            actors = () if envs is None else (envs,)
            yield from roles.chunks(table, locate, file, actors, is_self_contained=True)


def _row_bytes(array: Any) -> int:
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


def _in_grid(locate: Locate, width: int) -> Locate:
    return lambda index: f"{locate(index // width)}, column {index % width + 1}"


def _with_done(columns: Arrays, file: File) -> Arrays:
    """Turn the `episode_starts` of a Stable-Baselines3 rollout into a flag on the step before."""
    marks = ("done", "terminated", "truncated", "episode_id", "t")
    if "episode_starts" not in columns or ColumnRoles.among(list(columns), file).names(*marks):
        return columns
    starts = columns["episode_starts"]
    file.check_expansion(_row_bytes(starts) * starts.shape[0])
    starts = starts[0 : starts.shape[0]]
    return {**columns, "done": np.concatenate([starts[1:], np.zeros_like(starts[:1])])}


def _ring(arrays: Arrays, roles: ColumnRoles, length: int) -> list[Span]:
    """Go by the `pos` and `full` of a Stable-Baselines3 or CleanRL buffer, if they were saved."""
    if not all(name in arrays and arrays[name].shape == () for name in ("pos", "full")):
        return []
    position = int(arrays["pos"][()])
    if not arrays["full"][()]:
        return [Span(0, position)]
    # With `optimize_memory_usage`, the oldest step's observation has been overwritten.
    is_spoilt = "next_obs" not in roles.parts and "episode_starts" not in arrays
    return [Span(min(position + is_spoilt, length), length), Span(0, position)]


def _filled(columns: Arrays, roles: ColumnRoles, step: int, file: File) -> Span:
    """Leave out the rows of zeros at the end of a buffer that was saved before it was full."""
    arrays = sorted(columns.values(), key=_row_bytes)  # so that a large one is seldom looked at
    length, stop = arrays[0].shape[0], 0
    if not length or any(
        a.dtype.kind not in "biuf" or a[length - 1 : length].any() for a in arrays
    ):
        return Span(0, length)
    for start in range(0, length, step):
        for array in arrays:
            used = np.nonzero(array[start : start + step])[0]
            stop = max(stop, start + int(used[-1]) + 1) if len(used) else stop
    numbers = sum(math.prod(columns[name].shape[1:]) for name in roles.names("obs"))
    if (length - stop) * numbers < _FEWEST_ZEROS:
        return Span(0, length)
    file.notify(
        "unfilled",
        f"{file.name}: the last {length - stop:,} of {length:,} rows hold only zeros, as in a "
        "buffer that is not full. They are not read.",
    )
    return Span(0, stop)


def _second_axis(columns: Arrays, roles: ColumnRoles) -> int:
    """Return the length of an axis that all arrays have after their first, or else 0."""
    sizes = {array.shape[1:2] for array in columns.values()}
    if len(sizes) > 1 or sizes == {()}:
        return 0
    ((size,),) = sizes
    # Columns of shape [N, 1] have no such axis. A buffer of one env has actions of [N, 1, size].
    has_one_env = all(len(columns[name].shape) > 2 for name in roles.names("obs", "action"))
    return int(size) if size > 1 or has_one_env else 0


def _env_axis(columns: Arrays, roles: ColumnRoles, step: int, file: File) -> int:
    """Tell [steps, envs] from [envs or episodes, steps] by the first rows."""

    def first(role: str) -> Any:
        return columns[roles.names(role)[0]][0:step] if role in roles.parts else None

    obs, following, t = first("obs"), first("next_obs"), first("t")
    votes = [0, 0]  # for each axis, how often the next step lies along it
    if following is not None and following.shape == obs.shape:
        votes = [(following[:-1] == obs[1:]).sum(), (following[:, :-1] == obs[:, 1:]).sum()]
    elif t is not None and t.dtype.kind in "iuf":
        votes = [(np.diff(t, axis=axis) == 1).sum() for axis in (0, 1)]
    if votes[0] != votes[1]:
        return int(votes[0] > votes[1])
    flags = [first(role) for role in ("done", "terminated", "truncated") if role in roles.parts]
    ends = np.any([flag.reshape(*obs.shape[:2], -1).any(-1) for flag in flags], 0)
    env_axis = int(not (flags and ends[:, -1].all() and not ends[:, :-1].all()))
    shape = columns[roles.names("obs")[0]].shape
    names = ("steps", "envs") if env_axis else ("episodes", "steps")
    file.notify(
        "axes",
        f"{file.name} is read as {shape[0]:,} {names[0]} by {shape[1]:,} {names[1]}. If its steps "
        "are along the other axis, add `next_obs` or `t`, or swap the axes.",
    )
    return env_axis
