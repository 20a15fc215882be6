"""When the step is captured, replayed or given up on. CUDA's graphs are a stand-in here."""

import numpy as np
import pytest
import torch

from cuda_graphs import Cuda
from loops import learning, rng
from rollcast.algorithms.ppo.objective import PPOObjective
from rollcast.optim import cuda_graphs


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(cuda_graphs.gc, "collect", lambda: None)  # it takes most of the time
    return Cuda(monkeypatch)


def learned(objective=PPOObjective, **changes):
    """Minibatches have 64 rows at first, and then 32."""
    trainer, rollout = learning(objective, env="Pendulum-v1", num_epochs=3, **changes)
    metrics = [trainer.learn(part, 0, rng()) for part in (rollout, rollout.envs(0, 2))]
    return metrics, [buffer.tolist() for buffer in trainer.optimizer.buffers()]


def test_replays_take_the_plain_steps(cuda, caplog):
    assert learned(compile=True, ewma_decay=0.9) == learned(ewma_decay=0.9)
    assert (len(cuda.used_pools), cuda.replays, caplog.text) == (1, 8, "")


def out_of_memory(cuda, batch):
    if cuda.capturing and len(batch["actions"]) == 32:
        raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("fault", "cause", "replays"),
    [
        (lambda _, batch: batch["rewards"].sum().item(), "`item` reads a tensor's value.", 0),
        (lambda _, batch: bool(batch["rewards"].any()), "synchronizing CUDA operation", 0),
        (lambda cuda, _: cuda.query(), "not permitted when stream is capturing", 0),
        (lambda *_: np.random.rand(), "with something other than torch.", 0),  # found after Adam
        (out_of_memory, "out of memory.", 4),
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
    assert (cuda.replays, cuda.sync_mode, cuda.generator_is_stuck) == (replays, 0, False)


def test_the_number_of_graphs_is_bounded_and_new_shapes_are_still_captured(cuda, caplog):
    total, limit = torch.zeros(()), cuda_graphs.MAX_CUDA_GRAPHS
    add = cuda_graphs.CudaGraphFunction(lambda x: total.add_(x.sum()))
    sizes, alive = [*range(1, 2 * limit + 5), 1], []
    for size in sizes:
        for value in (1.0, 2.0, 3.0, 4.0):
            result = add(torch.full([size], value))
        alive.append(len(cuda.graphs))
    assert result == 10 * sum(sizes)
    assert (max(alive), cuda.replays, caplog.text) == (limit, 2 * len(sizes), "")
