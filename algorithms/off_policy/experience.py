"""What one learner draws its batches from: the envs' latest steps, a dataset, or both."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollcast import formatting
from rollcast.collect import rewards
from rollcast.collect.sampling import Normalizers
from rollcast.errors import notices
from rollcast.nn.runtime import CPU
from rollcast.optim.collectives import Collectives
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.normalizer import Normalizer
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec
from rollcast.replay.backend import HOST, Backend
from rollcast.replay.buffer import ReplayBuffer
from rollcast.replay.draws import NO_ROW, Draws, GeneratorDraws, KeyedDraws, require_steps
from rollcast.replay.from_data import DataReplay, DataSource
from rollcast.replay.from_envs import EnvReplay
from rollcast.replay.layout import Layout
from rollcast.settings.sections import OfflineDataSettings

Columns = dict[str, Any]  # arrays, though `obs` and `next_obs` are dicts of them
Scales = dict[str, Any]  # the settings and statistics that shape a batch, as arrays
_OBSERVATIONS = ("obs", "next_obs")


class Experience:
    """Its buffers hold what the env gave. Scaling and normalising happen when steps are drawn.

    They are made at their first use: all on the learner's `device` if they fit, or all on the host.
    """

    def __init__(
        self,
        spec: PolicySpec,
        settings: Any,
        source: DataSource | None,
        collectives: Collectives,
        info_columns: Sequence[str] = (),
        device: torch.device = CPU,
    ) -> None:
        self.settings, self._device = settings, device
        self._spec, self._source, self._collectives = spec, source, collectives
        self._reader, self._layout = (
            ObservationReader(spec),
            Layout.of(spec, settings, info_columns),
        )
        self._coding = ActionCoding(spec.action_space, spec.normalize_actions)
        self.is_prioritized = settings.samples and settings.replay_buffer_config.is_prioritized
        self.draws_by_key = True

    def resume_draws(self, by_key: bool) -> None:
        """Draw as a stored run did, unless the buffers are already in use."""
        if "backend" not in vars(self):
            self.draws_by_key = by_key

    @functools.cached_property
    def backend(self) -> Backend:
        if self._device == CPU or not self.draws_by_key:
            return HOST
        return self.backend_for(self.data_bytes + self.env_bytes)

    def backend_for(self, size: int) -> Backend:
        """Return the GPU's if it has room for this many bytes, and else the host's."""
        backend = Backend.where_it_fits(size, self._device, self.settings.gpus.learner or 1)
        if backend == HOST:
            notices.warning(
                "The steps to learn from take %s, for which the GPU has no room. They stay in the "
                "host's memory, which is slower.",
                formatting.size(size),
            )
        return backend

    @property
    def data_bytes(self) -> int:
        return self._data.buffer_bytes if self._source else 0

    @property
    def env_bytes(self) -> int:
        if not (settings := self.settings).samples:
            return 0
        capacity = settings.capacity_per_learner
        return ReplayBuffer.bytes_for(self._layout, capacity, self.is_prioritized)

    def keep_on(self, backend: Backend) -> None:
        """Use this backend, and move any steps that are already in a buffer there."""
        if vars(self).setdefault("backend", backend) == backend:
            return
        self.backend, earlier = backend, vars(self).pop("from_envs", None)
        vars(self).pop("from_data", None)
        if earlier and (replay := self.from_envs):
            replay.load(state := earlier.state())
            for sha256 in state["segments"]:
                replay.load_segment(sha256, earlier.read_segment(sha256))

    @property
    def data_key(self) -> str | None:
        """It is equal for learners that read the same steps from a dataset."""
        if not self._source:
            return None
        reading = [getattr(self.settings, name) for name in OfflineDataSettings.names()]
        return repr((self._source, self._spec.as_dict(), reading))

    def share_data(self, other: "Experience") -> None:
        """Read no dataset, but use that of a learner with the same `data_key` and backend."""
        self._data, self._held_out = other._data, other._held_out
        if other.shares()[-1][0] is vars(other).get("from_data"):
            self.from_data = other.from_data

    @functools.cached_property
    def from_envs(self) -> EnvReplay | None:
        if not (settings := self.settings).samples:
            return None
        alpha = settings.replay_buffer_config.alpha if self.is_prioritized else None
        buffer = ReplayBuffer(self._layout, settings.capacity_per_learner, alpha, self.backend)
        buffer.draws_by_generator = not self.draws_by_key
        return EnvReplay(buffer, self._coding)

    @functools.cached_property
    def _data(self) -> DataReplay:
        assert self._source
        return self._source.open(self.settings, self._spec, self._collectives.rank)

    @functools.cached_property
    def from_data(self) -> ReplayBuffer:
        return self._data.training_buffer(self._collectives, self.backend)

    @functools.cached_property
    def _held_out(self) -> ReplayBuffer | None:
        return self._data.held_out_buffer()

    def shares(self) -> list[tuple[ReplayBuffer, int]]:
        """Return each buffer with its rows in a batch. The envs' comes first."""
        settings, size = self.settings, self.settings.train_batch_size_per_learner
        if not self.from_envs:
            return [(self.from_data, size)]
        share = settings.offline_fraction if self._source else 0
        if not (offline := min(math.ceil(share * size - 1e-6), size - 1)):
            return [(self.from_envs.buffer, size)]
        return [(self.from_envs.buffer, size - offline), (self.from_data, offline)]

    def scales(self, normalizers: Normalizers) -> Scales:
        settings = self.settings
        scales = {
            "gamma": np.array([settings.gamma]),
            "reward_scale": np.array([settings.reward_scale], np.float32),
            "beta": np.array([settings.replay_buffer_config.beta if self.is_prioritized else 0.0]),
        }
        if normalizers.returns:
            scales["return_deviation"] = np.reshape(normalizers.returns.deviation, 1)
        if self._spec.normalize_observations:
            scales |= Normalizer.of(self._spec, self._reader, normalizers.observations)._asdict()
        return scales

    def draws_on_host(self, count: int, rng: np.random.Generator) -> Draws:
        return (
            KeyedDraws(draw_keys(count, rng)) if self.draws_by_key else GeneratorDraws(count, rng)
        )

    def batches(self, draws: Draws, scales: Scales) -> tuple[Columns, Any]:
        """Return the batches of several updates, and their rows in the first of the `shares`.

        Each array is [update, row, ...]. This changes nothing, and on a device never waits.
        """
        parts, drawn = [], []
        for buffer, size in self.shares():
            xp = buffer.backend.xp
            drawn.append(rows := draws.rows(buffer, size))
            weights = buffer.weights(rows, scales["beta"])
            parts.append(self._read(buffer, rows, draws, scales) | {"weights": weights})
        columns = map_columns(lambda *a: xp.concatenate(a, 1), *parts) if parts[1:] else parts[0]
        if self._coding.is_real.any():
            shape = columns["actions"].shape
            columns["noise"], columns["next_noise"] = draws.noise(*shape[1:])
            if not self.from_envs and self.from_data.constant_actions is not None:
                columns["is_constant"] = xp.tile(self.from_data.constant_actions, (*shape[:2], 1))
        return columns, drawn[0]

    def batches_on_host(
        self, count: int, scales: Scales, rng: np.random.Generator
    ) -> tuple[Columns, Any]:
        """Return the `batches` of this many updates, from buffers on the host."""
        with np.errstate(invalid="ignore", divide="ignore"):  # where there is `NO_ROW`
            columns, rows = self.batches(self.draws_on_host(count, rng), scales)
        require_steps(rows.min() == NO_ROW)
        return columns, rows

    def set_errors(self, rows: Any, errors: Any) -> None:
        """Set the priorities of the rows that `batches` gave. `errors` may have more."""
        if self.is_prioritized and (replay := self.from_envs):
            own = replay.buffer.backend.take(errors[: len(rows), : rows.shape[1]])
            replay.buffer.set_errors(rows.reshape(-1), own.reshape(-1))

    def held_out(self, normalizers: Normalizers, rng: np.random.Generator) -> list[Columns]:
        """Return the held-out steps in batches, on the host, each as [1, row, ...]."""
        if not (self.settings.held_out_fraction and (buffer := self._held_out)):
            return []
        rows, scales = np.arange(buffer.count), self.scales(normalizers)
        rows, size = rows[buffer.can_start(rows)], self.settings.train_batch_size_per_learner
        draws, parts = self.draws_on_host(1, rng), np.split(rows, range(size, len(rows), size))
        return [self._read(buffer, part[None], draws, scales) for part in parts]

    def _read(self, buffer: ReplayBuffer, rows: Any, draws: Draws, scales: Scales) -> Columns:
        n_step, limits, clip = self.settings.n_step, None, self.settings.reward_clipping

        def shaped(raw: Any) -> Any:
            own = rewards.scale_and_clip(raw, scales["reward_scale"], clip)
            deviation = scales.get("return_deviation")
            return own if deviation is None else rewards.divide(own, deviation)

        if isinstance(n_step, list):
            n_step, limits = n_step[1], draws.integers(n_step[0], n_step[1], rows.shape[1])
        columns = buffer.transitions(rows, n_step, scales["gamma"], shaped, limits)._asdict()
        del columns["rows"]
        columns |= columns.pop("info")
        if self._spec.normalize_observations:
            normalizer = Normalizer(*(scales[name] for name in Normalizer._fields))
            columns |= {key: normalizer.apply(columns[key]) for key in _OBSERVATIONS}
        return columns


def draw_keys(count: int, rng: np.random.Generator) -> Any:
    """Return a key for each of this many updates."""
    return rng.integers(2**62, size=count)


def map_columns(function: Any, *tables: Columns) -> Columns:
    """Apply a function to each array, or to the arrays under the same keys in several tables."""
    return {
        key: (map_columns if isinstance(value, dict) else _call)(
            function, *(t[key] for t in tables)
        )
        for key, value in tables[0].items()
    }


def _call(function: Any, *arrays: Any) -> Any:
    return function(*arrays)
