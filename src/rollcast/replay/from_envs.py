"""A replay buffer that rollouts fill, and that checkpoints store segment by segment."""

import functools
import hashlib
from typing import Any

import numpy as np
import safetensors.numpy

from rollcast.arrays import namespace_of
from rollcast.collect.rollout import ENV_REWARDS, UNDER_WAY, Rollout
from rollcast.optim.accelerate import captured
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.features import (
    RAW_VECTOR,
    VECTOR,
    Features,
    concat_features,
    index_features,
)
from rollcast.preprocessing.spaces import Array
from rollcast.replay.backend import Backend
from rollcast.replay.buffer import ReplayBuffer
from rollcast.replay.layout import INFO

_FORMAT_VERSION = 1  # of the columns in a segment


class EnvReplay:
    def __init__(self, buffer: ReplayBuffer, coding: ActionCoding) -> None:
        self.buffer, self._layout, self._backend = buffer, buffer.layout, buffer.backend
        self._coding = coding.on(self._backend.take)
        self.clear()

    def clear(self, first: int = 0) -> None:
        self.buffer.clear(first)
        self.env_steps = 0
        """The steps that all learners together have been given since it was empty."""
        self._set_heads({}, 0)
        self._checksums: dict[tuple[int, int], str] = {}  # by a segment's start and stop
        self._loading: dict[str, Any] = {}

    def _set_heads(self, heads: dict[int, int], num_envs: int) -> None:
        """An env's head is the row of its unfinished episode's observation, or -1."""
        rows = np.array([heads.get(env, -1) for env in range(num_envs)], np.int64)
        self._heads = self._backend.take(rows)
        vars(self).pop("_captured_add", None)  # it would write to the old ones

    def expect_envs(self, count: int) -> None:
        if count != len(self._heads):
            self._set_heads(self._heads_by_env(), count)

    def _heads_by_env(self) -> dict[int, int]:
        return {env: row for env, row in enumerate(self._heads.tolist()) if row >= 0}

    @functools.cached_property
    def _captured_add(self) -> Any:
        device = self._backend.device
        return captured(self._add, device, "Adding to the replay buffer") if device else self._add

    def add(self, rollout: Rollout, env_steps: int, captures: bool = False) -> None:
        """`rollout` must be sampled with `keeps_raw`. `captures` pays if its shape recurs."""
        columns, layout = rollout.columns, self._layout
        self.expect_envs(rollout.num_envs)
        xp, tail = namespace_of(columns["valid"]), columns["tail"]
        flags = [columns[name] for name in ("valid", "terminateds", "truncateds", UNDER_WAY)]
        names = (ENV_REWARDS, *layout.info_columns)
        numbers = [xp.asarray(columns[name], dtype=xp.float32) for name in names]
        obs, tails = _raw(rollout.obs), layout.newest(_raw(rollout.tail_obs))
        is_tensor = namespace_of(tails[VECTOR]) is not np
        index = Backend(tails[VECTOR].device if is_tensor else None).take(tail.clip(0))
        arguments = (
            xp.stack([*flags, tail >= 0]),
            xp.stack(numbers),
            columns["env_actions"].reshape(*tail.shape, *layout.action[0]),
            *(obs[key] for key in layout.frames),
            *(part[index] for part in tails.values()),
        )
        (self._captured_add if captures else self._add)(*map(self._backend.take, arguments))
        self.env_steps += env_steps

    def _add(self, flags: Any, numbers: Any, actions: Any, *parts: Any) -> list[Any]:
        """Add one env's rows after another's. All arguments are [time, env], or stacks of such."""
        buffer, layout, xp = self.buffer, self._layout, self._backend.xp
        obs = dict(zip(layout.frames, parts, strict=False))
        valid, terminated, truncated, under_way, has_tail = flags
        goes_on, shape = valid & ~(terminated | truncated), valid.shape
        # An episode goes on only if its observation matches, as its runner may have been replaced.
        resumes = under_way[0] & buffer.holds(self._heads, index_features(obs, 0))
        begins = (valid & ~xp.concatenate([resumes[None], goes_on[:-1]])).reshape(-1)
        firsts = self._backend.at_least(begins)
        sizes = xp.asarray(valid, dtype=xp.int64).reshape(-1)  # the rows that each step adds
        if has_firsts := len(begins[firsts]):
            frames, is_stored = layout.unstacked(index_features(_merged(obs), firsts))
            is_stored = is_stored & begins[firsts, None]
            sizes[firsts] += is_stored.sum(1)
        places = sizes.reshape(shape).T.reshape(-1).cumsum(0).reshape(shape[::-1]).T - 1
        rows, back = buffer.span[1] + places, xp.ones_like(places)
        back[0] = xp.where(resumes, rows[0] - self._heads, 1)
        is_open = (goes_on[:-1] & ~valid[1:]).any(0) | goes_on[-1]
        self._heads[:] = xp.where(is_open, rows[-1], -1)

        steps = {"action": self._coding.encode(actions), "terminated": terminated, "back": back}
        names = ("reward", *(INFO + name for name in layout.info_columns))
        steps |= dict(zip(names, numbers, strict=True), is_step=valid)
        for (key, frame), tail in zip(layout.newest(obs).items(), parts[len(obs) :], strict=True):
            where = has_tail.reshape(*shape, *[1] * (tail.ndim - 2))
            steps[key] = xp.where(where, tail, xp.concatenate([frame[1:], tail[-1:]]))
        columns, own_places = _merged(steps), xp.where(valid, places, -1).reshape(-1)
        if has_firsts:
            before = (
                places.reshape(-1, 1)[firsts] + self._backend.arange(layout.depth) - layout.depth
            )
            own_places = xp.concatenate([own_places, xp.where(is_stored, before, -1).reshape(-1)])
            frames = _merged(frames | {"back": (is_stored.cumsum(1) > 1) * 1})
            columns = concat_features([columns, self._with_no_step(frames)])
        buffer.append(columns, own_places)
        return []

    def _with_no_step(self, frames: Features) -> Features:
        count, columns = len(frames["back"]), self._layout.columns.items()
        zeros = self._backend.zeros
        return frames | {k: zeros((count, *s), kind) for k, (s, kind) in columns if k not in frames}

    def state(self) -> dict[str, Any]:
        """Only the segments that are new since the last call are read, to get their checksums."""
        spans = self.buffer.segments()
        self._checksums = {
            span: self._checksums.get(span) or hashlib.sha256(self._packed(*span)).hexdigest()
            for span in spans
        }
        return {
            "layout": self._described_layout(),
            "start": spans[0][0] if spans else self.buffer.count,
            "stop": self.buffer.count,
            "segments": list(self._checksums.values()),
            "priorities": self.buffer.priorities(),
            "heads": self._heads_by_env(),
            "env_steps": self.env_steps,
        }

    def read_segment(self, sha256: str) -> Array:
        span = next(span for span, own in self._checksums.items() if own == sha256)
        return np.frombuffer(self._packed(*span), np.uint8)

    def load(self, state: dict[str, Any] | None) -> bool:
        """Empty the buffer, and return whether `state` fits. If so, its segments must follow."""
        if not state or state["layout"] != self._described_layout():
            self.clear()
            return False
        self.clear(state["start"])
        self._set_heads(heads := dict(state["heads"]), max(heads, default=-1) + 1)
        self._loading, self.env_steps = state, state["env_steps"]
        return True

    def load_segment(self, sha256: str, content: Array) -> None:
        start = self.buffer.count
        self.buffer.append(safetensors.numpy.load(content.tobytes()))
        self._checksums[start, self.buffer.count] = sha256
        if self.buffer.count == self._loading["stop"]:
            self.buffer.load_priorities(self._loading["priorities"])
            self._loading = {}

    def _packed(self, start: int, stop: int) -> bytes:
        return safetensors.numpy.save(self.buffer.rows(start, stop))

    def _described_layout(self) -> dict[str, Any]:
        layout = self._layout
        return {"version": _FORMAT_VERSION, "depth": layout.depth, "columns": layout.columns}


def _raw(features: Features) -> Features:
    return features | {VECTOR: features[RAW_VECTOR]}


def _merged(columns: Features) -> Features:
    """Merge the first two axes of each array."""
    return {k: v.reshape(v.shape[0] * v.shape[1], *v.shape[2:]) for k, v in columns.items()}
