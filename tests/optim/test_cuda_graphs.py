"""When the step is captured, replayed or given up on. CUDA's graphs are a stand-in here."""

import numpy as np
import pytest
import torch

from fake_gpu import FakeGpu
from loops import learning, rng
from rollcast.algorithms.ppo.objective import PPOObjective
from rollcast.nn.runtime import GPU
from rollcast.optim import cuda_graphs
from rollcast.optim.accelerate import captured


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(cuda_graphs.gc, "collect", lambda: None)  # it takes most of the time
    with FakeGpu() as gpu:
        yield gpu


class Own(PPOObjective):
    """A user's loss, whose minibatches are never padded."""


def learned(objective=Own, **changes):
    """Minibatches have 48 rows at first, and then 32. Neither is usual, so each step is a graph."""
    sizes = {"env": "Pendulum-v1", "num_epochs": 2, "model": {"fcnet_hiddens": []}}
    trainer, rollout = learning(objective, GPU, **sizes, **changes, num_gpus_per_learner=1)
    metrics = [trainer.learn(rollout.envs(0, count), 0, rng()) for count in (3, 2)]
    return metrics, [buffer.tolist() for buffer in trainer.optimizer.buffers()]


def test_replays_take_the_plain_steps(cuda, caplog):
    assert learned(compile=True, ewma_decay=0.9) == learned(ewma_decay=0.9)
    assert (len(cuda.used_pools), cuda.total.replays, caplog.text) == (1, 4, "")


def out_of_memory(cuda, batch):
    if cuda.capturing and len(batch["actions"]) == 32:
        raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("fault", "cause", "replays"),
    [
        (lambda _, batch: batch["rewards"].sum().item(), "`item` reads a tensor's value.", 0),
        (lambda _, batch: bool(batch["rewards"].any()), "synchronizing CUDA operation", 0),
        (lambda cuda, _: torch.cuda.synchronize(), "not permitted when stream is capturing", 0),
        (lambda *_: np.random.rand(), "with something other than torch.", 0),  # found after Adam
        (out_of_memory, "out of memory.", 2),
    ],
)
def test_a_failed_capture_loses_no_step_and_repeats_none(cuda, caplog, fault, cause, replays):
    class Faulty(PPOObjective):
        def loss(self, batch):
            fault(cuda, batch)
            return super().loss(batch)

    assert learned(Faulty, compile=True) == learned()
    (notice,) = caplog.messages
    assert "cannot be captured" in notice
    assert notice.endswith(cause)
    assert (cuda.total.replays, cuda.sync_mode, cuda.generator_is_stuck) == (replays, 0, False)


def test_the_number_of_graphs_is_bounded_and_new_shapes_are_still_captured(cuda, caplog):
    total, limit = torch.zeros((), device=GPU), cuda_graphs.MAX_CUDA_GRAPHS
    add = captured(lambda x: total.add_(x.sum()), GPU)
    sizes, alive = [*range(1, 2 * limit + 5), 1], []
    for size in sizes:
        for value in (1.0, 2.0, 3.0, 4.0):
            result = add(torch.full([size], value, device=GPU))
        alive.append(len(add._recordings))
    assert result == 10 * sum(sizes)
    assert (max(alive), cuda.total.replays, caplog.text) == (limit, 2 * len(sizes), "")


def test_a_graph_takes_in_the_captured_functions_that_it_calls(cuda, caplog):
    count = torch.zeros(1, device=GPU)
    inner = captured(lambda: count.add_(1), GPU)
    outer = captured(lambda: [inner().clone(), inner() > 8], GPU)
    results = [outer() for _ in range(5)]
    assert [[each.item() for each in pair] for pair in results[-2:]] == [[7, False], [9, True]]
    assert (cuda.total.replays, len(cuda.graphs), caplog.text) == (3, 1, "")
