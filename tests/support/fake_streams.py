"""The stand-in GPU's streams, events and graphs, after torch's "CUDA semantics" and CUDAGraph.cpp.

Kernels run at once. Vector clocks say what CUDA would guarantee to have run, and whatever relies on
more than that raises: two streams that use the same memory with no event between them, or a host
that changes pinned memory under a copy. A copy to the host arrives only when the host waits for it.
"""

import collections
import contextlib
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
NOT_WHILE_CAPTURING = "CUDA error: operation not permitted when stream is capturing\n..."


def spoil(tensor):
    """Give it values that nobody could want, as memory has that was not written yet."""
    tensor.fill_(torch.nan if tensor.is_floating_point() else 113)


class Stream:
    gpu, device, device_index = None, CUDA, 0

    def __init__(self, device=None, priority=0):
        self.clock = collections.Counter()  # of each stream, how many launches come before the next
        self.graph = None  # that is capturing this stream
        self.workspace, self.cuda_stream = 0, id(self)

    def __enter__(self):
        self.gpu.thread.streams.append(self)
        return self

    def __exit__(self, *_):
        self.gpu.thread.streams.pop()

    def record_event(self, event=None):
        event = event or self.gpu.Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.gpu.wait("synchronize", self.clock)

    def query(self):
        self.gpu.forbid_in_capture()
        self.gpu.catch_up(self.clock)
        return True

    def launch(self, reads, writes):
        """Put a kernel last in this stream. Raises if another stream may still use its memory."""
        self.clock |= self.gpu.host_clock
        self.clock[self] += 1
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                self._use(tensor.untyped_storage(), _span(tensor), is_write)

    def _use(self, storage, span, is_write):
        uses = vars(storage).setdefault("uses", {})
        for stream in uses.keys() - {self}:
            done = self.clock[stream]
            for (other, wrote), tick in uses[stream].items():
                if tick > done and (wrote or is_write) and _overlap(span, other):
                    raise RuntimeError(
                        f"A stream {'writes' if is_write else 'reads'} a tensor of shape "
                        f"{list(span[1])} that another may still be "
                        f"{'writing' if wrote else 'reading'}: it did not wait for that stream."
                    )
        uses.setdefault(self, {})[span, is_write] = self.clock[self]

    def free_workspace(self):
        self.workspace += 1


def _span(tensor):
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _overlap(*spans):
    def places(offset, shape, strides):
        end = offset + sum(size * stride for size, stride in zip(shape, strides, strict=True))
        return torch.arange(end + 1).as_strided(shape, strides, offset)

    return torch.isin(*(places(*span) for span in spans)).any().item()


class Event:
    gpu, device = None, CUDA

    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.clock, self.graph = collections.Counter(), None

    def record(self, stream=None):
        stream = stream or self.gpu.stream
        self.clock, self.graph = stream.clock.copy(), stream.graph

    def wait(self, stream=None):
        stream = stream or self.gpu.stream
        if stream.graph and not self.graph and self.clock:
            stream.graph.is_broken = True
            raise RuntimeError("CUDA error: dependency created on uncaptured work")
        if self.graph and self.graph.is_capturing:  # the stream joins the capture
            stream.graph = self.graph
            self.graph.streams.add(stream)
        stream.clock |= self.clock

    def synchronize(self):
        self.gpu.wait("Event.synchronize", self.clock)

    def query(self):
        self.gpu.forbid_in_capture()
        self.gpu.catch_up(self.clock)
        return True


class Graph:
    """A capture runs the Python, records the kernels and changes no tensor. A replay runs those
    kernels on the same memory, without the Python."""

    gpu = None

    def __init__(self, keep_graph=False):
        self.steps, self.generators = [], set()
        self.is_capturing = self.is_broken = self.is_ready = False
        self._undo, self._made, self._reads, self._writes = [], {}, [], []

    def register_generator_state(self, generator):
        self.generators.add(generator._cdata)

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        gpu = self.gpu
        if gpu.stream is gpu.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if gpu.stream.graph:
            raise RuntimeError("CUDA error: a capture cannot begin inside another")
        self._pool = gpu.new_pool() if pool is None else pool
        if pool in gpu.used_pools and not any(other.pool() == pool for other in gpu.graphs):
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED")
        gpu.used_pools.add(self._pool)
        self._stream, self._workspace = gpu.stream, gpu.stream.workspace
        self.streams, self.error_mode = {gpu.stream}, capture_error_mode
        self._generator_state = gpu.generator.get_state()
        gpu.stream.graph = gpu.capturing = gpu.thread.capturing = self
        self.is_capturing = gpu.generator_is_stuck = True

    def capture_end(self):
        gpu, self.is_capturing = self.gpu, False
        gpu.capturing = gpu.thread.capturing = None
        for stream in self.streams:
            stream.graph = None
        with gpu.unseen():
            for tensor, before in reversed(self._undo):
                tensor.copy_(before)
            for tensor in self._made.values():
                spoil(tensor)
        self._undo.clear()
        gpu.generator.set_state(self._generator_state)
        if self.is_broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error")
        gpu.generator_is_stuck, self.is_ready = False, True
        gpu.graphs.add(self)
        weakref.finalize(self, self._stream.free_workspace)

    def capture(self, kernel, args, kwargs, reads, writes):
        """Run a kernel, so that the Python can go on, and note how to repeat and to undo it."""
        self._undo += [(tensor.detach(), tensor.clone()) for tensor in writes]
        self._reads += [t.detach() for t in reads if t.untyped_storage()._cdata not in self._made]
        self._writes += [t.detach() for t in writes]
        result = self.gpu.execute(kernel, args, kwargs)
        given = {tensor.untyped_storage()._cdata for tensor in (*reads, *writes)}
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.untyped_storage()._cdata not in given:
                self._made[tensor.untyped_storage()._cdata] = tensor.detach()
                self._writes.append(tensor.detach())

        def fixed(tensor):  # a number on the host is an argument of the kernel, and so is frozen
            is_number = not self.gpu.holds(tensor) and not tensor.ndim
            return tensor.clone() if is_number else tensor.detach()

        args, kwargs = tree_map_only(torch.Tensor, fixed, (args, kwargs))
        outputs = [t.detach() if torch.is_tensor(t) else None for t in tree_leaves(result)]

        def repeat():
            fresh = tree_leaves(self.gpu.execute(kernel, args, kwargs))
            for old, new in zip(outputs, fresh, strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(repeat)
        return result

    def capture_transfer(self, target, source):
        target, source = target.detach(), source.detach()
        self.steps.append(lambda: self.gpu.transfer(target, source))
        if self.gpu.holds(target):
            self._undo.append((target, target.clone()))
            target.copy_(source)

    def replay(self):
        gpu = self.gpu
        if not self.is_ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if gpu.stream.graph:
            gpu.forbid_in_capture()
        if self._workspace != self._stream.workspace:  # destroying a graph frees cuBLAS's
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        with gpu.unseen(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            gpu.count("replays")
            gpu.stream.launch(self._reads, self._writes)
            for step in self.steps:
                step()

    def reset(self):
        self.is_ready = False
        self.gpu.graphs.discard(self)


@contextlib.contextmanager
def capture(gpu, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    """`torch.cuda.graph`."""
    gpu.synchronize()
    with stream or gpu.capture_stream:
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
