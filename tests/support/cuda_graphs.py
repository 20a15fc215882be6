"""A stand-in for `torch.cuda`'s graphs on the CPU, after torch's manual and its `CUDAGraph.cpp`.

A capture runs the Python, records the kernels and changes no tensor. A replay runs those kernels on
the same memory, without the Python. It shows nothing of streams, memory pools or CUDA's kernels.
"""

import contextlib
import itertools
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.kernels, self.undo, self.is_broken = cuda, [], [], False

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kernel is torch.ops.aten._local_scalar_dense.default:
            if self.cuda.sync_mode == "error":
                raise RuntimeError("called a synchronizing CUDA operation")
            self.cuda.query()
        if kernel._schema.is_mutable:
            self.undo.append((args[0].data, args[0].clone()))
        result = kernel(*args, **kwargs)
        if not (kernel.is_view or torch.Tag.inplace_view in kernel.tags):
            memory = tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result))
            self.kernels.append((kernel, *memory))
        return result

    def replay(self):
        if self.workspace != self.stream.workspace:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self.cuda.replays += 1
        for kernel, args, kwargs, result in self.kernels:
            fresh = kernel(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if old is not None:
                    old.copy_(new)


class Stream:
    device = "cpu"

    def __init__(self, cuda):
        self.query, self.workspace = cuda.query, 0

    def wait_stream(self, other):
        pass

    def free_workspace(self):
        self.workspace += 1


class Cuda:
    def __init__(self, monkeypatch):
        self.sync_mode, self.capturing, self.generator_is_stuck = 0, None, False
        self.replays, self.graphs, self.used_pools = 0, weakref.WeakSet(), set()
        replaced = {
            "CUDAGraph": lambda: Graph(self),
            "graph": self.capture,
            "graph_pool_handle": itertools.count().__next__,
            "Stream": lambda: Stream(self),
            "current_stream": lambda: Stream(self),
            "stream": contextlib.nullcontext,
            "synchronize": lambda: None,
            "get_sync_debug_mode": lambda: self.sync_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
        }
        for name, value in replaced.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)

    def query(self):
        """Like any call that CUDA forbids in a capture, it breaks the capture off."""
        if self.capturing:
            self.capturing.is_broken = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\n...")

    @contextlib.contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        if pool in self.used_pools and not any(other.pool == pool for other in self.graphs):
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED")
        self.used_pools.add(pool)
        graph.pool, graph.stream, graph.workspace = pool, stream, stream.workspace
        self.capturing, self.generator_is_stuck = graph, True
        try:
            with torch.random.fork_rng([]), graph:
                yield
        finally:
            self.capturing = None
            for tensor, before in reversed(graph.undo):
                tensor.copy_(before)
            if graph.is_broken:
                raise RuntimeError("CUDA error: operation failed due to a previous error")
            self.generator_is_stuck = False
            self.graphs.add(graph)
            weakref.finalize(graph, stream.free_workspace)
