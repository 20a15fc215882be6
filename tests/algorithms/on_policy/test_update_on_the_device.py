"""The update on tensors, with padding, in chunks and as CUDA graphs, against the plain one."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fake_gpu import FakeGpu
from helpers import GRU, LSTM, NATIVE, needs_compiler, settings
from loops import Recording, collector, learning, rng
from rollcast.algorithms.on_policy.trainer import OnPolicyTrainer
from rollcast.algorithms.ppo.objective import PPOObjective
from rollcast.collect.rollout import Rollout
from rollcast.engine import minibatches
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import to_inputs
from rollcast.nn.recurrent import sequence_grid
from rollcast.optim import cuda_graphs
from rollcast.optim.collectives import Collectives

TINY = {"fcnet_hiddens": [4]}
GAPS = {"max_episode_steps": 7, **NATIVE}  # its resets are rows that are not valid
ALL_TERMS = {"entropy_coeff": 0.1, "use_kl_loss": True}


@pytest.fixture(autouse=True)
def _no_garbage_collection(monkeypatch):
    monkeypatch.setattr(cuda_graphs.gc, "collect", lambda: None)  # it takes most of the time


def as_tensors(rollout, device="cpu"):
    """As a tensor env gives it on a GPU, with a row of `tail_obs` for each step."""
    tail = rollout.columns["tail"]
    places = np.where(tail >= 0, np.arange(tail.size).reshape(tail.shape), -1)
    tail_obs = {key: part[tail.ravel()] for key, part in rollout.tail_obs.items()}
    parts = (rollout.obs, rollout.columns | {"tail": places}, tail_obs)
    return Rollout(
        *(to_inputs(part, device) for part in parts), is_full=rollout.columns["valid"].all()
    )


def updates(source, rollouts, device="cpu", agents=False, objective=PPOObjective, **changes):
    """Return a trainer after it has learned from the rollouts, and all that it has computed."""
    given = settings(**changes, num_gpus_per_learner=int(device != "cpu"))
    own = objective(ActorCritic(source.actor.spec).to(device), given)
    trainer, generator = OnPolicyTrainer(own, Collectives(), agents), rng()
    metrics = [trainer.learn(rollout, 0, generator) for rollout in rollouts]
    return trainer, (metrics, trainer.optimizer.weights.cpu())


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize("changes", [{}, GAPS, GAPS | {"model": LSTM}])
def test_tensors_give_the_loss_the_rows_that_arrays_do(changes):
    class WithNextObs(Recording):
        needs_next_obs = True

    def rows(rollout):
        trainer, _ = learning(WithNextObs, steps=1, lr=0, num_epochs=2, **changes)
        trainer.learn(rollout, 0, rng())
        names = ("advantages", "value_targets", "action_logp", "actions")
        tables = [
            torch.column_stack([b["obs"]["vector"], b["next_obs"]["vector"], *map(b.get, names)])
            for b in trainer.objective.batches
        ]
        first, second = torch.cat(tables).chunk(2)
        assert not torch.equal(first, second)
        return [epoch[epoch[:, 0].argsort()] for epoch in (first, second)]

    rollout, _ = collector(**changes).collect(32, rng())
    expected = rows(rollout)
    assert len(expected[0]) == rollout.columns["valid"].sum()
    assert_close(rows(as_tensors(rollout)), expected)
    only_obs = {name: to_inputs(getattr(rollout, name), "cpu") for name in ("obs", "tail_obs")}
    torch.testing.assert_close(
        rows(dataclasses.replace(rollout, **only_obs)), expected, rtol=0, atol=0
    )


SLOW = pytest.mark.slow
CAPTURED = {
    "tensors": (True, False, {}),
    "several agents with LSTMs": (False, True, GAPS | ALL_TERMS | {"model": LSTM | TINY}),
    "gaps": (False, False, GAPS | ALL_TERMS),
    "tensors with gaps and a GRU": (True, False, GAPS | {"model": GRU | TINY}),
    "tensors that may stop": (True, False, {"target_kl": 1e-9, "recompute_advantages": True}),
    "uneven minibatches": (True, False, {"minibatch_size": 50, "rollout_fragment_length": 8}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[SLOW] * (n > 2)) for n, name in enumerate(CAPTURED)]
)
def test_captured_updates_equal_the_cpus_plain_ones(case, caplog, monkeypatch):
    has_tensors, agents, changes = CAPTURED[case]
    changes = {"model": TINY, "num_epochs": 2 if "target_kl" in changes else 1} | changes
    source = collector(**changes)
    rollouts = [source.collect(32, rng())[0] for _ in range(4)]

    def on(device):
        return [as_tensors(each, device) for each in rollouts] if has_tensors else rollouts

    _, expected = updates(source, on("cpu"), "cpu", agents, **changes)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # as for a GPU's RNNs
    with FakeGpu() as gpu:
        trainer, found = updates(source, on("cuda"), "cuda", agents, **changes, compile=True)
        assert trainer.step.compiles_loss
    assert gpu.total.replays
    assert not caplog.text
    assert_close(found, expected)


def test_a_users_loss_gets_no_padding_on_a_gpu():
    class Counting(PPOObjective):
        def loss(self, batch):
            self.log(rows=torch.ones_like(batch["rewards"]).sum())
            return super().loss(batch)

    source = collector(**GAPS, model=TINY)
    rollout, _ = source.collect(32, rng())
    with FakeGpu():
        changes = GAPS | {"model": TINY, "compile": True, "num_epochs": 1}
        _, ((metrics,), _) = updates(source, [rollout], "cuda", objective=Counting, **changes)
    assert metrics["rows"] * metrics["num_updates"] == rollout.columns["valid"].sum() < 128


def test_an_update_on_tensors_is_three_graphs_and_one_wait():
    changes = {"model": TINY, "num_epochs": 2, "compile": True}
    source = collector(**changes)
    with FakeGpu() as gpu:
        rollout = as_tensors(source.collect(32, rng())[0], "cuda")
        trainer, _ = updates(source, [rollout] * 3, "cuda", **changes)
        with gpu.counting() as counts:
            trainer.learn(rollout, 0, rng())
    assert (counts.replays, counts.waits, counts.uploads) == (3, 1, 0), counts.where
    assert counts.launches < 50


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.integers(0, 2), st.booleans())
def test_a_sequence_grid_has_each_sequence_in_a_column(lengths, spare, as_tensor):
    labels = np.repeat(rng().permutation(len(lengths)), lengths)
    shape = (max(lengths) + spare, len(lengths) + spare)
    grid = sequence_grid(torch.tensor(labels) if as_tensor else labels, shape if spare else None)
    assert grid.shape == shape
    assert sorted(grid.ravel().tolist()) == list(range(shape[0] * shape[1]))
    rows = [grid[:length, column].tolist() for column, length in enumerate(lengths)]
    assert np.concatenate(rows).tolist() == list(range(sum(lengths)))


def test_sizes_are_rounded_up_to_few_values():
    assert [minibatches.rounded_up(n) for n in (1, 3, 64, 65)] == [1, 4, 64, 128]
    assert [minibatches.rounded_up(n, bits=3) for n in (7, 9, 64, 65)] == [7, 10, 64, 80]


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=[needs_compiler, SLOW])])
def test_only_a_mean_over_rows_is_taken_in_chunks(monkeypatch, compile):
    changes = GAPS | ALL_TERMS
    source = collector(**changes)
    rollouts = [source.collect(32, rng())[0]]
    _, expected = updates(source, rollouts, **changes)
    for module in ("optim.step", "algorithms.on_policy.estimates"):
        monkeypatch.setattr(f"rollcast.{module}.CHUNK_ROWS", 20)
    _, found = updates(source, rollouts, **changes, compile=compile)
    assert not torch.equal(found[1], expected[1])
    assert_close(found, expected)
    trainer, _ = updates(source, rollouts, objective=Recording, **changes)
    assert min(len(batch["actions"]) for batch in trainer.objective.batches) > 20


def test_threads_and_compiling_follow_the_work_in_a_step():
    wide = {"train_batch_size_per_learner": 131_072, "minibatch_size": 32_768, "compile": "auto"}
    model = {"model": {"fcnet_hiddens": [64, 64]}}
    assert learning(steps=1, **wide, **model)[0].gains_from_threads()
    assert not learning(steps=1, **model)[0].gains_from_threads()
    assert settings(**wide).updates_to_repay_compiling == 125
