"""Trains a case on a device, and measures how an iteration differs from the same one elsewhere."""

import collections
import contextlib
import logging.handlers
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import drivers
from rollcast import registry
from rollcast.errors import notices
from rollcast.metrics import TRAINING_RETURN
from rollcast.nn import runtime
from rollcast.optim.adam import FlatAdam
from rollcast.optim.cuda_graphs import CudaGraphFunction
from rollcast.storage.checkpoints import Checkpoint

WARM_UP = 4  # iterations, after which every graph is captured and Adam's first steps are past


class Failed(Exception):
    pass


class Iteration(NamedTuple):
    """One iteration of a run."""

    before: Checkpoint
    after: Checkpoint
    metrics: dict
    calls: collections.Counter
    """Of a few methods, by name. `acting` counts the replays of graphs while sampling."""


def write_dataset(folder, kind):
    rng, path = np.random.default_rng(0), Path(folder, f"{kind}.npz")
    obs = rng.standard_normal((1000, 11), np.float32)
    actions = np.tanh(obs[:, :3]) if kind == "continuous" else obs[:, :3].argmax(1)
    ends = np.arange(1000) % 100 == 99
    np.savez(path, observations=obs, actions=actions, rewards=obs[:, 0], terminals=ends)
    return {"input": str(path), "held_out_fraction": 0}


def saved(driver):
    """A checkpoint that was written to disk and read back."""
    with tempfile.TemporaryDirectory() as folder:
        driver.to_checkpoint().write(folder)
        return Checkpoint.read(folder).in_memory()


def in_a_pack(driver, others):
    """Return a pack that has `driver` in slot 1 and an empty slot, and its `train` for `driver`."""
    pack_class = pkgutil.resolve_name(registry.describe(driver.name).pack_class)
    device, is_fused = runtime.learner_device(driver.settings), bool(driver.settings.compile)
    pack = pack_class(len(others) + 2, device, is_fused)
    for slot, member in enumerate([others[0], driver, *others[1:]]):
        pack.join(slot, member)

    def train():
        result = pack.train()
        for failure in result.failures.values():
            raise failure
        pack.sync(1)
        own = {"episode_return_mean": result.rows()[1].get(TRAINING_RETURN)}
        return {"env_runners": own} if pack.sampler else {}

    return pack, train


def iteration(algorithm, values, start=None, evaluates=False, neighbours=()):
    """Warm a run up, or resume it from the checkpoint `start`, and then take one iteration."""
    with contextlib.ExitStack() as stack:
        driver, calls = drivers.started(algorithm, values), collections.Counter()
        stack.callback(driver.stop)
        if start:
            driver.resume_from(start)
        pack, train, others = None, driver.train, []
        for seed, changes in enumerate(neighbours, start=1):
            others.append(drivers.started(algorithm, values | changes | {"seed": seed}))
            stack.callback(others[-1].stop)
        if others:
            pack, train = in_a_pack(driver, others)
        for _ in range(0 if start else WARM_UP):
            train()
        before = start or saved(driver)
        stack.enter_context(_counted(torch.cuda.CUDAGraph, "replay", calls))
        stack.enter_context(_counted(CudaGraphFunction, "_warm_up", calls))
        stack.enter_context(_counted(FlatAdam, "gradient", calls))
        if pack and pack.sampler:
            stack.enter_context(_replays_in(pack.sampler, "sample", calls))
        elif driver.runners:
            collector = driver.runners.group[0].collector
            stack.enter_context(_replays_in(collector, "collect", calls))
        metrics = train()
        counted, after = calls.copy(), saved(driver)
        if evaluates:
            metrics["evaluation"] = driver.evaluate()
        return Iteration(before, after, metrics, counted)


def _counted(owner, name, calls):
    method = getattr(owner, name)

    def counting(*arguments):
        calls[name] += 1
        return method(*arguments)

    return mock.patch.object(owner, name, counting)


def _replays_in(collector, name, calls):
    method = getattr(collector, name)

    def counting(*arguments, **options):
        before, result = calls["replay"], method(*arguments, **options)
        calls["acting"] += calls["replay"] - before
        return result

    return mock.patch.object(collector, name, counting)


@contextlib.contextmanager
def fallbacks(expected):
    """Fail unless this many functions in the block could not be compiled or captured."""
    handler = logging.handlers.BufferingHandler(sys.maxsize)
    notices.addHandler(handler)
    try:
        yield
    finally:
        notices.removeHandler(handler)
    texts = (record.getMessage() for record in handler.buffer)
    found = [text for text in texts if "runs as it is" in text]
    if len(found) != expected:
        raise Failed(" ".join(found) or "There was no notice that the capture failed.")


def error(found, expected):
    """The size of the difference between two lists of arrays, relative to that of the second."""
    found, expected = (np.concatenate(each, None, dtype=np.float64) for each in (found, expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def gradient_error(found, expected):
    """Adam's first moment is a mean of the latest gradients. The worst optimiser counts."""
    pairs = zip(
        *(_moments(each.after.state["trainers"]) for each in (found, expected)), strict=True
    )
    return float(np.max([error(*pair) for pair in pairs]))


def _moments(state):
    if isinstance(state, dict) and state.keys() == {"steps", "mean", "square"}:
        yield _arrays(state["mean"])
    elif isinstance(state, dict):
        for key in sorted(state):
            yield from _moments(state[key])


def _arrays(tree):
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, list | tuple):
        return [array for part in tree for array in _arrays(part)]
    return [tree] if isinstance(tree, np.ndarray) else []


def step_error(found, expected):
    """Of the change of the weights. Adam magnifies the rounding of a gradient that is near 0."""

    def change(own):
        weights = (_arrays(each.policy["weights"]) for each in (own.after, own.before))
        return [np.float64(new) - old for new, old in zip(*weights, strict=True)]

    return error(change(found), change(expected))


def return_error(found, expected):
    """Of the mean returns of training and of evaluation, relative to at least 1."""

    def returns(metrics):
        sections = (each.get("env_runners") for each in (metrics, metrics.get("evaluation", {})))
        return np.array([own["episode_return_mean"] for own in sections if own], np.float64)

    found, expected = returns(found.metrics), returns(expected.metrics)
    differences = abs(found - expected) / np.maximum(abs(expected), 1)
    return float(differences.max(initial=0, where=~(np.isnan(found) & np.isnan(expected))))


def differing_arrays(found, expected):
    """The number of arrays in which two checkpoints are not equal bit for bit."""
    parts = (_arrays([each.after.policy, each.after.state]) for each in (found, expected))
    return sum(one.tobytes() != other.tobytes() for one, other in zip(*parts, strict=True))
