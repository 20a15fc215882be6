"""The stand-in GPU's streams, events and graphs, after torch's "CUDA semantics" and CUDAGraph.cpp.

Kernels run at once. Vector clocks say what CUDA would guarantee to have run, and whatever relies on
more than that raises: two streams that use the same memory with no event between them, memory that
is freed while another stream or a graph needs it, or a host that changes pinned memory under a
copy. A copy to the host arrives only when the host waits for it.
"""

import collections
import contextlib
import functools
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
        self.freed = collections.Counter()  # the last launches that used memory which it got back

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

    def allocate(self, storages):
        """torch gives a stream's freed memory out again at once, whoever else has used it."""
        if storages and self.freed - (self.clock | self.gpu.host_clock):
            self.freed.clear()
            raise RuntimeError(
                "A stream allocates memory that another may still use: a tensor was freed with no "
                "wait and no `record_stream`."
            )
        for storage in storages:
            weakref.finalize(storage, self._take_back, _uses(storage), _recorded(storage))

    def _take_back(self, uses, recorded):
        for stream in uses.keys() - recorded:
            self.freed[stream] = max(self.freed[stream], *uses[stream].values())

    def keep(self, storage):
        """`Tensor.record_stream`."""
        _recorded(storage).add(self)

    def _use(self, storage, span, is_write):
        uses = _uses(storage)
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


def _uses(storage):
    return vars(storage).setdefault("uses", {})


def _recorded(storage):
    return vars(storage).setdefault("recorded", set())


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

    def capture(self, run, args, kwargs, reads, writes):
        """Run a kernel, so that the Python can go on, and note how to repeat and to undo it."""
        self._note(reads, writes)
        result = self.gpu.allocated(run(*args, **kwargs))
        given = {tensor.untyped_storage()._cdata for tensor in (*reads, *writes)}
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.untyped_storage()._cdata not in given:
                self._made[tensor.untyped_storage()._cdata] = _address(tensor)
                self._writes.append(_address(tensor))
        fixed = functools.partial(_as_captured, self.gpu)
        memory = tree_map_only(torch.Tensor, fixed, (args, kwargs, tree_leaves(result)))
        self.steps.append(functools.partial(_repeat, run, *memory))
        return result

    def capture_transfer(self, target, source):
        self.steps.append(functools.partial(self.gpu.transfer, _address(target), _address(source)))
        if self.gpu.holds(target):
            self._note([], [target])
            target.copy_(source)

    def _note(self, reads, writes):
        self._undo += [(_address(tensor), tensor.clone()) for tensor in writes]
        self._reads += [_address(t) for t in reads if t.untyped_storage()._cdata not in self._made]
        self._writes += map(_address, writes)

    def replay(self):
        gpu = self.gpu
        if not self.is_ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if gpu.stream.graph:
            gpu.forbid_in_capture()
        if self._workspace != self._stream.workspace:  # destroying a graph frees cuBLAS's
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        with gpu.unseen(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            if any(map(_is_freed, self._reads)):
                raise RuntimeError("A graph reads a tensor that has been freed since its capture.")
            gpu.count("replays")
            gpu.stream.launch(self._reads, self._writes)
            for step in self.steps:
                step()

    def reset(self):
        self.is_ready = False
        self.gpu.graphs.discard(self)


def _address(tensor):
    """A graph's view of a tensor. In CUDA, that would not keep its memory from being freed."""
    view = tensor.data
    vars(tensor.untyped_storage()).setdefault("addresses", weakref.WeakValueDictionary())[
        id(view)
    ] = view
    return view


def _as_captured(gpu, tensor):
    """A number on the host is an argument of the kernel, and so is frozen."""
    return _address(tensor) if gpu.holds(tensor) or tensor.ndim else tensor.clone()


def _is_freed(address):
    storage = address.untyped_storage()  # which is itself a user
    return (
        address.numel()
        and torch._C._storage_Use_Count(storage._cdata) == len(storage.addresses) + 1
        and not hasattr(storage, "is_pooled")
    )


def _repeat(run, args, kwargs, outputs):
    for old, new in zip(outputs, tree_leaves(run(*args, **kwargs)), strict=True):
        if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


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
