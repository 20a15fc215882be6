"""The stand-in GPU refuses and counts what CUDA would, so that tests on it can fail."""

import concurrent.futures
import copy

import numpy as np
import pytest
import torch

from fake_gpu import CUDA, FakeGpu
from rollcast.optim.accelerate import captured, fused


@pytest.fixture
def gpu():
    with FakeGpu() as gpu:
        yield gpu


def ones(*shape):
    return torch.ones(shape, device="cuda")


def test_results_and_gradients_stay_on_the_device(gpu):
    layer = copy.deepcopy(torch.nn.Linear(3, 2).to("cuda"))
    with gpu.counting() as counts:
        torch.nn.functional.one_hot(ones(4).long(), 3).float()
        (gradient,) = torch.autograd.grad(layer(ones(4, 3))[:, 0].sum(), layer.bias)
    assert (gradient.device, gradient.tolist()) == (torch.device("cuda", 0), [4, 0])
    assert (counts.uploads, counts.downloads, counts.waits) == (0, 0, 0)
    assert not torch.zeros_like(gradient, device="cpu").is_cuda
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: torch.vmap(torch.sin)(ones(2)).is_cuda).result()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones(2) + torch.ones(2),
        lambda: torch.stack([ones(), torch.ones(())]),
        lambda: torch.ones(2)[ones(1).long()],
        lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
        lambda: ones(2).numpy(),
        lambda: np.asarray(ones(2)),
    ],
)
def test_devices_cannot_be_mixed(gpu, mistake):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake()


WAITING = [
    lambda x: x.sum().item(),
    lambda x: x.tolist(),
    lambda x: x.cpu(),
    lambda x: x.nonzero(),
    lambda x: x[x > 0],
    lambda x: x[[0, 1]],
    lambda x: x.__setitem__(x.long(), 0),
    lambda x: x.new_tensor([1, 2]),
    lambda x: torch.as_tensor(np.ones(2), device="cuda"),
    lambda x: torch.cuda.synchronize(),
]


@pytest.mark.parametrize("wait", WAITING)
def test_a_wait_is_counted_and_cannot_be_captured(gpu, wait):
    x = ones(2)
    with gpu.counting() as counts:
        x[x > 1] = 0
        wait(x * torch.tensor(1.0))
    assert counts.waits == 1
    with pytest.raises(RuntimeError, match="previous error"), torch.cuda.graph(gpu.Graph()):
        wait(x)


def test_a_graph_copies_from_pinned_memory_only_and_runs_no_python(gpu):
    graph, total, pinned = torch.cuda.CUDAGraph(), ones(2), torch.ones(2, pin_memory=True)
    with torch.cuda.graph(graph):
        noise = torch.rand_like(total.add_(pinned.to("cuda", non_blocking=True)))
        with pytest.raises(RuntimeError, match="pinned"):
            total.copy_(torch.ones(2), non_blocking=True)
    assert total.tolist() == [1, 1]
    pinned.fill_(2)
    with gpu.counting() as counts:
        graph.replay()
    first = noise.tolist()
    graph.replay()
    assert total.tolist() == [5, 5]
    assert noise.tolist() != first
    assert (counts.replays, counts.launches, counts.uploaded_bytes, counts.waits) == (1, 0, 8, 0)


def test_the_host_must_wait_for_its_copies(gpu):
    pinned = ones(2).to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert pinned.isnan().all()
    event.synchronize()
    assert pinned.tolist() == [1, 1]
    pinned.to("cuda", non_blocking=True)
    pinned.numpy()[0] = 2
    with pytest.raises(RuntimeError, match="before its copy had finished"):
        torch.cuda.synchronize()


def test_a_stream_must_wait_for_another_whose_memory_it_uses(gpu):
    x, side = ones(2, 2), torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="did not wait"):
        x.sum()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x[:, 0].add_(1)
    x[:, 1].add_(1)
    with pytest.raises(RuntimeError, match="did not wait"):
        x.sum()


def test_memory_is_not_freed_while_a_stream_or_a_graph_needs_it(gpu):
    def lend(records):
        x, side = ones(2), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if records:
            x.record_stream(side)

    lend(records=True)
    x, graph = ones(2), torch.cuda.CUDAGraph()
    lend(records=False)
    with pytest.raises(RuntimeError, match="record_stream"):
        ones(2)
    with torch.cuda.graph(graph):
        x[1:].sum()
    graph.replay()
    del x
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


@pytest.mark.parametrize("traces", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_fused_function_is_one_kernel_and_cannot_wait(traces, caplog):
    with FakeGpu(traces=traces) as gpu:
        weights = ones(2).requires_grad_()

        def step(x):
            scale = torch.arange(2, device=CUDA) + x.new_tensor([1, 1])
            (gradient,) = torch.autograd.grad((weights * x * scale).sum(), weights)
            return weights.detach().add_(gradient)

        step, x = fused(step, CUDA), ones(2)
        step(x)
        with gpu.counting() as counts:
            step(x)
        step = captured(step, CUDA)
        assert [step(x).tolist() for _ in range(4)][-1] == [7, 13]
        assert (counts.launches, gpu.total.replays, caplog.text) == (1, 2, "")
        fused(lambda x: x * bool(x.any()), CUDA)(x)
        assert "cannot be compiled" in caplog.text


def test_python_calls_are_counted(gpu):
    def calls(count):
        with gpu.counting() as counts:
            for _ in range(count):
                len(())
        return counts.python_calls

    assert calls(10) - calls(3) == 7
