"""The checks of a case. Each returns its errors by name, with their limits."""

import contextlib
import dataclasses
import functools
from unittest import mock

import torch

from gpu_checks import runs
from gpu_checks.runs import Failed

# The largest errors. TF32 and bfloat16 keep 11 and 8 bits of 24, which can change an action.
FLOAT32 = {"gradients": 0.02, "steps": 0.1, "returns": 0.02}
ROUNDED = {"gradients": 0.3, "steps": 0.5, "returns": 0.3}
_ERRORS = {"gradients": runs.gradient_error, "steps": runs.step_error, "returns": runs.return_error}
_PLAIN = {"compile": False}


def labels(case):
    precisions = ["plain", "float32", "defaults", *["bf16"] * case.has_bf16]
    return [*precisions, "resumed exactly"]


class Checks:
    """All but the last compare an iteration with the one that a CPU takes from its checkpoint."""

    def __init__(self, case, device, folder):
        self._case, self._on_gpu = case, device == "cuda"
        self._values = case.values | (runs.write_dataset(folder, case.data) if case.data else {})
        self._cached = functools.cache(self._iteration)

    def __getitem__(self, label):
        return {
            "plain": functools.partial(self._like_the_cpu, FLOAT32, _PLAIN),
            "float32": functools.partial(self._like_the_cpu, FLOAT32, {}),
            "defaults": functools.partial(self._like_the_cpu, ROUNDED, {}),
            "bf16": functools.partial(self._like_the_cpu, ROUNDED, {"bf16": True}),
            "resumed exactly": self._resumed_exactly,
        }[label]

    def _settings(self, changes):
        if not self._on_gpu:
            return self._values | {"num_gpus_per_learner": 0, "compile": True} | changes
        return self._values | ({} if self._case.is_auto else {"num_gpus_per_learner": 1}) | changes

    @contextlib.contextmanager
    def _on_this_gpu(self):
        has_no_room = mock.patch.object(torch.cuda, "mem_get_info", return_value=(0, 0))
        with (
            runs.fallbacks(0),
            has_no_room if self._case.buffer_on_host else contextlib.nullcontext(),
        ):
            yield

    def _iteration(self, has_tf32, **changes):
        case = self._case
        with self._on_this_gpu(), torch.backends.cudnn.flags(enabled=True, allow_tf32=has_tf32):
            values = self._settings(changes)
            found = runs.iteration(case.algorithm, values, None, case.evaluates, case.neighbours)
        if self._on_gpu and changes.get("compile", True):
            self._require_graphs(found.calls)
        return found

    def _require_graphs(self, calls):
        if calls["replay"] == calls["acting"]:
            raise Failed("No update was a replay of a CUDA graph.")
        if self._case.acts_as_graph and not calls["acting"]:
            raise Failed("Acting was no replay of a CUDA graph.")
        if calls["gradient"] and not self._case.is_irregular:
            raise Failed("The loss was no part of a CUDA graph.")
        if calls["_warm_up"]:
            raise Failed("Shapes still change, so not every call was a replay.")

    def _like_the_cpu(self, limits, changes):
        case = self._case
        found = self._cached(limits is ROUNDED, **changes | case.across_devices)
        # With `auto`, the saved choice of a GPU must not stop the resume.
        values = self._values | case.across_devices | _PLAIN
        start = dataclasses.replace(found.before, state=_as_of_a_cpu(found.before.state))
        with mock.patch.object(torch.cuda, "is_available", return_value=False):
            expected = runs.iteration(case.algorithm, values, start, case.evaluates)
        return {name: (_ERRORS[name](found, expected), limit) for name, limit in limits.items()}

    def _resumed_exactly(self):
        case, unbroken = self._case, self._cached(True)
        with self._on_this_gpu():
            resumed = runs.iteration(
                case.algorithm, self._settings({}), unbroken.before, neighbours=case.neighbours
            )
        return {"arrays that differ": (runs.differing_arrays(resumed, unbroken), 0)}


def _as_of_a_cpu(state):
    """A simulator starts anew on another kind of device, though the check's own can go on."""
    if isinstance(state, dict):
        return {k: "cpu" if k == "device" else _as_of_a_cpu(v) for k, v in state.items()}
    return list(map(_as_of_a_cpu, state)) if isinstance(state, list) else state
