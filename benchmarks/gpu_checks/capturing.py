"""Checks that a GPU still gives the right results after graphs were dropped or a capture failed."""

import functools

import torch

from gpu_checks import runs
from rollcast.optim.accelerate import captured
from rollcast.optim.cuda_graphs import MAX_CUDA_GRAPHS

GPU = torch.device("cuda", 0)


def _errors(found, expected):
    on_host = ([each.numpy(force=True) for each in own] for own in (found, expected))
    return {"results": (runs.error(*on_host), 1e-5)}


def _many_shapes():
    """More sizes than there is room for graphs, and then the latest of them again."""
    weights = torch.rand(512, 512, device=GPU)
    product, found, expected = captured(lambda x: x @ weights, GPU), [], []
    with runs.fallbacks(0):
        for size in [*range(1, MAX_CUDA_GRAPHS + 4), MAX_CUDA_GRAPHS + 1, MAX_CUDA_GRAPHS]:
            for x in torch.rand(4, size, 512, device=GPU):
                found.append(product(x))
                expected.append(x @ weights)
    return _errors(found, expected)


def _after_failure(fault):
    """No step may be lost or repeated, and another function's graph must still work."""
    weights, total = torch.rand(64, 64, device=GPU), torch.zeros(64, 64, device=GPU)

    def add(x):
        torch.rand_like(x)  # a failed capture must leave the generator usable
        total.add_(x @ weights)
        fault(x)
        return total.clone()

    faulty, sound = captured(add, GPU), captured(lambda x: x @ weights, GPU)
    inputs = torch.rand(8, 64, 64, device=GPU)
    with runs.fallbacks(1):
        found = [sound(x) for x in inputs] + [faulty(x) for x in inputs] + [sound(inputs[0])]
    products = inputs @ weights
    return _errors(found, [*products, *products.cumsum(0), products[0]])


CHECKS = {
    "many shapes": _many_shapes,
    "a function that waits": functools.partial(_after_failure, lambda x: bool(x.any())),
    "a capture that CUDA breaks off": functools.partial(
        _after_failure, lambda _: torch.cuda.current_stream().query()
    ),
}
