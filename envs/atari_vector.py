"""ale-py's vector env for training, with games that can be saved and restored.

Its emulators cannot be copied. So each is seeded at the start of a game, and is restored by playing
its actions since then again. Seeding reloads the ROM, which takes as long as 240 steps while all
the other emulators wait. They are therefore seeded only now and then, and several at once.
"""

from typing import Any

import numpy as np

from rollcast.envs.atari import SEEDS
from rollcast.envs.native import NativeEnvs
from rollcast.envs.vector import Step, Streams
from rollcast.envs.watchdog import watched
from rollcast.preprocessing.features import Features
from rollcast.preprocessing.spaces import Array
from rollcast.seeding import draw_seed

SEEDING_INTERVAL = 25_000  # steps. After each, every emulator is seeded when its game has ended
_GROUPS = 8  # an emulator waits until one in this many do, and its steps meanwhile are not `valid`
_LONGEST_WAIT = 1_000  # steps


class AtariEnvs(NativeEnvs):
    def start(self, streams: Streams) -> Features:
        count, self._rng = self.num_envs, streams(0)
        self._seeds = draw_seed(self._rng) % SEEDS + np.arange(count)
        self._time, self._seeded_at = 0, np.zeros(count, np.int64)
        self._ended, self._waiting = np.zeros((2, count), bool)
        space: Any = self.env.action_space
        kind = space.dtype if space.dtype.kind == "f" else np.uint8
        self._actions = np.empty((0, *space.shape), kind)  # since the earliest `_seeded_at`
        self._length = 0  # the rows of `_actions` that are in use. Those never change
        self._reset(~self._waiting)
        return self._read_batch(self._frames)

    def step(self, actions: Array) -> Step:
        if self._length == len(self._actions):
            room = np.empty((self._length + 64, *self._actions.shape[1:]), self._actions.dtype)
            self._actions = np.concatenate([self._actions, room])
        self._actions[self._length] = actions
        self._length, self._time = self._length + 1, self._time + 1
        rewards, terminated, truncated, info = self._advance(actions)
        valid = ~(self._ended | self._waiting)
        if not valid.all():
            is_due = self._seeded_at < self._time - self._time % SEEDING_INTERVAL
            self._waiting = ~valid & is_due
            enough = min(self.num_envs // _GROUPS, is_due.sum())
            if self._waiting.sum() >= enough or not self._time % _LONGEST_WAIT:
                self._seed(self._waiting)
        return self._result(
            self._frames, rewards, terminated & valid, truncated & valid, info, valid
        )

    def _seed(self, chosen: Array) -> None:
        """Begin a game from a new seed in these emulators, and forget the actions before it."""
        if not chosen.any():
            return
        self._seeds = np.where(chosen, self._rng.integers(SEEDS, size=self.num_envs), self._seeds)
        self._seeded_at = np.where(chosen, self._time, self._seeded_at)
        self._waiting = self._waiting & ~chosen
        needed = self._time - int(self._seeded_at.min())
        self._actions, self._length = self._actions[self._length - needed :], needed
        self._reset(chosen)

    @watched
    def _reset(self, chosen: Array) -> None:
        seeds: Any = self._seeds[chosen]
        self._frames = self.env.reset(seed=seeds, options={"reset_mask": chosen})[0]

    @watched
    def _advance(self, actions: Array) -> list[Any]:
        self._frames, *rest = self.env.step(actions)
        return rest

    def snapshot(self) -> Any:
        """It copies nothing, since none of these arrays is changed in place."""
        return {
            "generator": self._rng.bit_generator.state,
            "time": self._time,
            "seeds": self._seeds,
            "seeded_at": self._seeded_at,
            "actions": self._actions[: self._length],
            "ended": self._ended,
            "waiting": self._waiting,
            "newest_frames": self._frames[:, -1],
        }

    def restore(self, snapshot: Any) -> tuple[Features, Array]:
        self._rng.bit_generator.state, self._time = snapshot["generator"], snapshot["time"]
        self._seeds, self._seeded_at = snapshot["seeds"], snapshot["seeded_at"]
        self._actions, self._length = snapshot["actions"], len(snapshot["actions"])
        # All arrive together. Until its own seed, an emulator plays a game that does not matter.
        rows, kind = self._seeded_at - self._seeded_at.min(), self.env.action_space.dtype
        for row in range(self._length + 1):
            if (chosen := rows == row).any():
                self._reset(chosen)
            if row < self._length:
                self._advance(self._actions[row].astype(kind))
        is_same = self._frames[:, -1] == snapshot["newest_frames"]
        continued = is_same.reshape(self.num_envs, -1).all(1)
        self._ended, self._waiting = snapshot["ended"] & continued, snapshot["waiting"]
        self._seed(~continued)
        return self._read_batch(self._frames), continued

    def close(self) -> None:
        super().close()
        vars(self.env).pop("ale", None)  # ale-py ends its threads only when this is freed
