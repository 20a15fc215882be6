"""A stand-in for one CUDA GPU, which computes real values on the CPU and counts what would be slow.

    with FakeGpu() as gpu:
        ...  # build and warm up on "cuda"
        with gpu.counting() as counts:
            driver.train()
        assert counts.waits == 1, counts

Its tensors are ordinary ones whose storage carries a mark. A function mode says what device they
are on, and a dispatch mode applies CUDA's rules to each kernel, in threads that start inside too.
A `fused` function counts as one kernel. With `traces`, its traced graph runs in place of Inductor's
kernels. That takes seconds, so by default the function itself runs.

With `rounds`, products and convolutions round their inputs as TF32 does, where that is allowed.
It shows nothing of speed, or of CUDA's and Triton's own kernels.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import sys
import threading
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

import fake_streams
from fake_streams import CUDA, NOT_WHILE_CAPTURING
from rollcast.optim import compiled_step
from rollcast.optim.graph_recorder import GraphRecorder
from rollcast.optim.op_recorder import OpRecorder

aten, CPU = torch.ops.aten, torch.device("cpu")
_TORCH = str(Path(torch.__file__).parent)
_NOT_THE_PROGRAM = (_TORCH, __file__, fake_streams.__file__, contextlib.__file__)
_MIXED = "Expected all tensors to be on the same device, but found cuda:0 and cpu in `{}`"
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_TAKES_HOST_TENSORS = (aten._pack_padded_sequence, aten.set_)
_TAKES_NO_HOST_NUMBER = (
    *(aten.cat, aten.stack, aten.gather, aten.scatter, aten.scatter_, aten.scatter_add),
    *(aten.index_select, aten.index_copy, aten.index_copy_, aten.index_add, aten.index_add_),
)
_NO_KERNEL = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view)
_IN_TF32 = dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm), "mm")
_IN_TF32 |= dict.fromkeys((aten.convolution, aten.convolution_backward), "conv")
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_NOT_DETERMINISTIC = (  # from the manual of `torch.use_deterministic_algorithms`
    *(aten._adaptive_avg_pool2d_backward, aten.adaptive_max_pool2d_backward, aten.histc),
    *(aten.nll_loss2d_forward, aten.grid_sampler_2d_backward, aten.put_, aten.kthvalue),
)


@dataclasses.dataclass
class Counts:
    uploads: int = 0  # copies from the host to the device
    uploaded_bytes: int = 0
    pageable_uploads: int = 0  # those among them that are not from pinned memory
    downloads: int = 0
    downloaded_bytes: int = 0
    waits: int = 0  # of the host for the device
    launches: int = 0  # of kernels outside graphs
    replays: int = 0
    python_calls: int = 0  # that code outside torch makes, in this thread and in new ones
    where: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    """The copies and waits, by their kind and line."""


class _PerThread(threading.local):
    def __init__(self):
        self.streams, self.capturing = [], None
        self.on_gpu = False  # whether the torch function that is running works on the GPU
        self.checks_on_device = False  # whether its CUDA version skips the CPU's reads of values
        self.is_unseen = self.is_fusing = self.is_tracing = False


class FakeGpu(contextlib.ExitStack):
    def __init__(self, memory=80 << 30, traces=False, rounds=False):
        super().__init__()
        self.traces, self.rounds = traces, rounds
        self.memory, self.thread, self.lock = memory, _PerThread(), threading.RLock()
        self.Stream, self.Event, self.Graph = (
            type(base.__name__, (base,), {"gpu": self})
            for base in (fake_streams.Stream, fake_streams.Event, fake_streams.Graph)
        )
        self.default_stream, self.capture_stream = self.Stream(), self.Stream()
        self.host_clock = collections.Counter()  # of each stream, the launches that are known done
        self.generator, self.generator_is_stuck = torch.Generator().manual_seed(1), False
        self.sync_mode, self.capturing = 0, None
        self.graphs, self.used_pools = weakref.WeakSet(), set()
        self.new_pool = zip(itertools.repeat(0), itertools.count(1)).__next__
        self.total = Counts()
        self._counts, self._in_flight, self._streams = [self.total], [], {self.default_stream}

    def __enter__(self):
        super().__enter__()
        for owner, replaced in _replacements(self).items():
            for name, value in replaced.items():
                self.enter_context(mock.patch.object(owner, name, value))
        self.enter_context(self.modes())
        return self

    @contextlib.contextmanager
    def modes(self):
        with _Functions(self), _Kernels(self):
            yield

    @contextlib.contextmanager
    def counting(self):
        """Yields the block's `Counts`."""
        counts = Counts()

        def profile(frame, event, _):
            caller = frame if event == "c_call" else frame.f_back if event == "call" else None
            if caller and not caller.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
                counts.python_calls += not (self.thread.is_unseen or self.thread.is_fusing)

        self._counts.append(counts)
        threading.setprofile(profile)
        sys.setprofile(profile)
        try:
            yield counts
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
            self._counts = [each for each in self._counts if each is not counts]

    def count(self, name, amount=1, what=None):
        frame = sys._getframe(1)
        while what and frame.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
            frame = frame.f_back
        for counts in self._counts:
            vars(counts)[name] += amount
            if what:
                counts.where[
                    f"{what} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
                ] += 1

    @contextlib.contextmanager
    def setting(self, **values):
        """Set this thread's flags for the block."""
        before = {name: getattr(self.thread, name) for name in values}
        vars(self.thread).update(values)
        try:
            yield
        finally:
            vars(self.thread).update(before)

    @contextlib.contextmanager
    def unseen(self):
        """For the stand-in's own work, in which all tensors are the CPU's."""
        with (
            self.setting(is_unseen=True),
            self.lock,
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
        ):
            yield

    def holds(self, tensor):
        return _place(tensor) == "cuda"

    @property
    def stream(self):
        stream = self.thread.streams[-1] if self.thread.streams else self.default_stream
        self._streams.add(stream)
        return stream

    def allocated(self, result):
        """Mark a kernel's results. Those that are new belong to the current stream."""
        new = [_storage(tensor) for tensor in _tensors(result) if not self.holds(tensor)]
        if self.stream.graph:
            for storage in new:
                storage.is_pooled = True
        else:
            self.stream.allocate(new)
        return _mark(result, "cuda")

    def forbid_in_capture(self, in_any_thread=False):
        """Like any call that CUDA forbids in a capture, it breaks the capture off."""
        graph = self.capturing
        if graph and (self.thread.capturing or in_any_thread or graph.error_mode == "global"):
            graph.is_broken = True
            raise RuntimeError(NOT_WHILE_CAPTURING)

    def wait(self, what, clock=None):
        if self.thread.is_fusing:
            raise RuntimeError(f"A function that waits for the device ({what}) cannot be traced.")
        if self.sync_mode in (2, "error") and what != "Event.synchronize":  # in every thread
            raise RuntimeError("called a synchronizing CUDA operation")
        self.forbid_in_capture()
        self.count("waits", what=what)
        self.catch_up(self.stream.clock if clock is None else clock)

    def synchronize(self, device=None):
        self.forbid_in_capture(in_any_thread=True)
        self.count("waits", what="synchronize")
        for stream in list(self._streams):
            self.catch_up(stream.clock)

    def catch_up(self, clock):
        """The host learns that these launches are done, and their copies are finished."""
        with self.unseen():
            self.host_clock |= clock
            flying, self._in_flight = self._in_flight, []
            for stream, tick, finish in flying:
                if tick <= self.host_clock[stream]:
                    finish()
                else:
                    self._in_flight.append((stream, tick, finish))

    def copy(self, target, source, non_blocking):
        """Between the host and the device."""
        is_upload = self.holds(target)
        is_pinned = _place(source if is_upload else target) == "pinned"
        if (graph := self.stream.graph) and non_blocking:
            if not is_pinned:
                raise RuntimeError(
                    "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the "
                    "CPU tensor is pinned."
                )
            return graph.capture_transfer(target, source)
        if graph:
            self.wait("a blocking copy")
        self.transfer(target, source)
        if not non_blocking or not (is_pinned or is_upload):
            self.wait("a blocking copy")
        return None

    def transfer(self, target, source):
        stream, value, target, source = (
            self.stream,
            source.clone(),
            target.detach(),
            source.detach(),
        )

        def require_unchanged():
            if not torch.equal(*(each.flatten().view(torch.uint8) for each in (value, source))):
                raise RuntimeError("The host changed pinned memory before its copy had finished.")

        if self.holds(target):
            stream.launch([], [target])
            target.copy_(value)
            self.count("uploads", what="an upload")
            self.count("uploaded_bytes", source.nbytes)
            self.count("pageable_uploads", _place(source) != "pinned")
            finish = require_unchanged if _place(source) == "pinned" else None
        else:
            stream.launch([source], [])
            fake_streams.spoil(target)
            self.count("downloads", what="a download")
            self.count("downloaded_bytes", source.nbytes)
            finish = functools.partial(target.copy_, value)
        if finish:
            self._in_flight.append((stream, stream.clock[stream], finish))

    def bind(self, kernel):
        """Return what runs this kernel, in the precision that is set now."""
        flags = {"mm": torch.backends.cuda.matmul, "conv": torch.backends.cudnn.conv}
        kind = self.rounds and _IN_TF32.get(kernel.overloadpacket)
        return functools.partial(self._run, kernel, kind and flags[kind].fp32_precision == "tf32")

    def _run(self, kernel, in_tf32, /, *args, **kwargs):
        """It draws from the device's generator."""
        if in_tf32:
            args = tree_map_only(Tensor, _in_tf32, args)
        if torch.Tag.nondeterministic_seeded not in kernel.tags or kwargs.get("generator"):
            return kernel(*args, **kwargs)
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            return kernel(*args, **kwargs)
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)

    def fuse(self, compiled, arguments):
        """In place of `CompiledFunction._kernels`."""
        function = compiled._function
        if self.traces:
            function = self._traced(function, arguments)
        else:
            with (
                compiled_step._tracing(),
                self.setting(is_fusing=True),
                torch.random.fork_rng([CUDA]),
            ):
                OpRecorder().run(function, arguments)

        def run(arguments):
            self.count("launches", not self.stream.graph)
            token = compiled_step.is_tracing.set(True)
            try:
                with self.setting(is_fusing=True):
                    return tree_map(Tensor.clone, function(*arguments))
            finally:
                compiled_step.is_tracing.reset(token)

        return run

    def _traced(self, function, arguments):
        from rollcast.optim import tracing

        with compiled_step._tracing(), self.setting(is_tracing=True):
            module, held, is_single = tracing.trace(function, arguments)
        _mark([getattr(module, n.target) for n in module.graph.find_nodes(op="get_attr")], "cuda")
        run = compiled_step._with_held(lambda tensors: module(*tensors), held, is_single)
        return torch.no_grad()(lambda *arguments: run(arguments))


def _in_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    return (tensor.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)


@contextlib.contextmanager
def _without_onednn():
    """Its LSTM gives what the backward pass needs only in grad mode, and a replay has none."""
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return None if isinstance(tensor, FakeTensor) else tensor.untyped_storage()


def _place(tensor):
    return getattr(_storage(tensor), "place", "cpu")


def _mark(result, place):
    for tensor in _tensors(result):
        if (storage := _storage(tensor)) is not None:
            storage.place = place
    return result


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return []


def _is_traced_code():
    """A trace is made on the CPU's fake tensors, and only the traced code is told otherwise."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    file = frame.f_code.co_filename
    return not (file.startswith(_TORCH) or file.endswith("optim/tracing.py"))


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class _Functions(TorchFunctionMode):
    """What Python sees of the device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(func, "__name__", "")
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if name == "__get__":
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            asked = getattr(func.__self__, "__name__", "")
            is_on_gpu = _is_traced_code() if gpu.thread.is_tracing else gpu.holds(args[0])
            return answers[asked] if asked in answers and is_on_gpu else func(*args)
        if gpu.thread.is_tracing:
            args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs))
            return func(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._moved(*self._destination(name, *args, **kwargs))
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            return self._from_data(func, args, kwargs)
        if name in ("is_pinned", "pin_memory", "get_device"):
            return self._about_memory(name, args[0])
        if name in ("numpy", "__array__", "tolist") and gpu.holds(args[0]):
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError(
                    "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy "
                    "the tensor to host memory first."
                )
            return func(self._moved(args[0].detach(), False), *args[1:], **kwargs)
        if kwargs.get("device") is None:
            on_gpu = any(map(gpu.holds, _tensors([args, list(kwargs.values())])))
        elif on_gpu := _is_cuda(kwargs["device"]):
            kwargs["device"] = CPU
        on_gpu |= gpu.thread.is_fusing and gpu.traces
        is_pinned = kwargs.pop("pin_memory", False)
        if (generator := kwargs.get("generator")) and on_gpu != (generator.device.type == "cuda"):
            raise RuntimeError(f"Expected another device type for generator in `{name}`")
        classes = kwargs.get("num_classes", args[1] if len(args) > 1 else -1)
        skips_checks = name in ("__repr__", "__deepcopy__") or (name == "one_hot" and classes != -1)
        with (
            gpu.setting(on_gpu=on_gpu, checks_on_device=skips_checks),
            _without_onednn() if on_gpu and name == "lstm" else contextlib.nullcontext(),
        ):
            result = func(*args, **kwargs)
        if is_pinned or (name == "__deepcopy__" and on_gpu):
            _mark(result, "pinned" if is_pinned else "cuda")
        return result

    def _destination(self, name, tensor, *args, **kwargs):
        if name == "cpu":
            return tensor, False
        if name == "cuda":
            return tensor, True, None, kwargs.get("non_blocking", False)
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            to_gpu = self.gpu.holds(args[0])
        else:
            to_gpu = self.gpu.holds(tensor) if device is None else _is_cuda(device)
        return tensor, to_gpu, dtype, non_blocking, copy, layout or torch.preserve_format

    def _moved(
        self,
        tensor,
        to_gpu,
        dtype=None,
        non_blocking=False,
        copy=False,
        layout=torch.preserve_format,
    ):
        with self.gpu.setting(on_gpu=to_gpu):
            if to_gpu == self.gpu.holds(tensor):
                return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
            moved = torch.empty_like(tensor, dtype=dtype, memory_format=layout)
            if to_gpu:
                self.gpu.allocated(moved)
            else:
                _mark(moved, "pinned" if non_blocking else "cpu")
            return moved.copy_(tensor, non_blocking)

    def _from_data(self, func, args, kwargs):
        device, is_pinned = kwargs.pop("device", None), kwargs.pop("pin_memory", False)
        on_gpu = isinstance(args[0], Tensor) and self.gpu.holds(args[0])
        with self.gpu.setting(on_gpu=False):
            tensor = func(*args, **kwargs)
        on_gpu = on_gpu if device is None else _is_cuda(device)
        if on_gpu and self.gpu.thread.is_fusing and not isinstance(args[-1], Tensor):
            return self.gpu.allocated(tensor.clone())  # a constant of the trace
        tensor = self._moved(tensor, on_gpu)
        return _mark(tensor, "pinned") if is_pinned else tensor

    def _about_memory(self, name, tensor):
        if name != "pin_memory":
            return {
                "is_pinned": _place(tensor) == "pinned",
                "get_device": self.gpu.holds(tensor) - 1,
            }.get(name)
        if self.gpu.holds(tensor):
            raise RuntimeError(
                "cannot pin 'torch.cuda.Tensor' only dense CPU tensors can be pinned"
            )
        return tensor if _place(tensor) == "pinned" else _mark(tensor.clone(), "pinned")


class _Kernels(TorchDispatchMode):
    """What CUDA does with each operation, those of a backward pass too."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch imports its compiler, which takes a second

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        gpu, kwargs, op = self.gpu, kwargs or {}, kernel.overloadpacket
        if gpu.thread.is_tracing:
            return kernel(*args, **kwargs)
        tensors = _tensors([args, list(kwargs.values())])
        on_device = [tensor for tensor in tensors if gpu.holds(tensor)]
        is_like = op in _NO_KERNEL[1:4] or op.__name__.startswith("new_") or "_like" in op.__name__
        is_factory = not tensors or (is_like and kwargs.get("device"))
        on_gpu = gpu.thread.on_gpu if is_factory else bool(on_device)
        if not on_gpu or kernel.is_view or torch.Tag.inplace_view in kernel.tags or types:
            return kernel(*args, **kwargs)
        with gpu.unseen():
            if op is aten.copy_ and len(on_device) == 1 and len(tensors) == 2:
                gpu.copy(args[0], args[1], args[2] if len(args) > 2 else False)
                return args[0]
            if op in _NO_KERNEL:
                return gpu.allocated(kernel(*args, **kwargs))
            if gpu.thread.checks_on_device and op is aten._local_scalar_dense:
                return kernel(*args, **kwargs)
            writes = _written(kernel, args, kwargs)
            if not is_factory:
                self._check_devices(op, args, [t for t in tensors if not gpu.holds(t)], writes)
            self._check_generator(kernel, kwargs)
            if op in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
                message = f"{op} does not have a deterministic implementation"
                if not torch.is_deterministic_algorithms_warn_only_enabled():
                    raise RuntimeError(message)
                warnings.warn(message, stacklevel=1)
            if not gpu.stream.graph:
                gpu.stream.launch([] if is_factory else on_device, writes)
                gpu.count("launches", not gpu.thread.is_fusing)
            if _waits(kernel, args, kwargs):
                gpu.wait(op.__name__.replace("_local_scalar_dense", "item"))
            if graph := gpu.stream.graph:
                return graph.capture(gpu.bind(kernel), args, kwargs, on_device, writes)
            result = gpu.allocated(gpu.bind(kernel)(*args, **kwargs))
            if not writes:
                gpu.stream.launch([], _tensors(result))
            return result

    def _check_devices(self, op, args, on_host, writes):
        if op in _TAKES_HOST_TENSORS or not on_host:
            return
        if not all(map(self.gpu.holds, writes)) or (
            op in _INDEXING and not self.gpu.holds(args[0])
        ):
            raise RuntimeError(_MIXED.format(op))
        if op in _INDEXING:
            if len(args) > 2 and args[2].ndim and not self.gpu.holds(args[2]):
                raise RuntimeError(_MIXED.format(op))
            for tensor in on_host:  # which torch copies to the device, even `x[rows] = 0`'s zero
                if not self.gpu.thread.is_fusing and (
                    tensor.ndim or not self._is_masked_fill(args)
                ):
                    self.gpu.copy(_mark(torch.empty_like(tensor), "cuda"), tensor, False)
        elif op in _TAKES_NO_HOST_NUMBER or any(tensor.ndim for tensor in on_host):
            raise RuntimeError(_MIXED.format(op))

    @staticmethod
    def _is_masked_fill(args):
        indices = _tensors(args[1])
        if len(args) < 3 or args[2].numel() != 1 or _place(args[2]) == "cuda":
            return False
        return len(indices) == 1 and indices[0].dtype == torch.bool and not any(args[3:])

    def _check_generator(self, kernel, kwargs):
        if torch.Tag.nondeterministic_seeded not in kernel.tags:
            return
        graph, generator = self.gpu.stream.graph, kwargs.get("generator")
        if graph and generator and generator._cdata not in graph.generators:
            raise RuntimeError(
                "Attempt to increase offset for a CUDA generator not in capture mode."
            )
        if not graph and not generator and self.gpu.generator_is_stuck:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")


def _written(kernel, args, kwargs):
    given = dict(zip((each.name for each in kernel._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in kernel._schema.arguments if a.alias_info and a.alias_info.is_write]
    return _tensors([given.get(name) for name in names])


def _waits(kernel, args, kwargs):
    """Whether the host needs a value or a shape that the device has yet to compute."""
    if kernel.overloadpacket in _INDEXING:
        masks = [i for i in _tensors(args[1]) if i.dtype == torch.bool and _place(i) == "cuda"]
        return bool(masks) and not _Kernels._is_masked_fill(args)
    if kernel in (aten.normal.Tensor_Tensor, aten.normal.float_Tensor):  # it checks `std`
        return True
    return bool(_WAITING_TAGS & set(kernel.tags)) and kwargs.get("output_size") is None


def _replacements(gpu):
    autocast, start_thread = torch.autocast.__init__, threading.Thread._bootstrap_inner
    own_device, record = FakeTensor.device.fget, GraphRecorder.__torch_dispatch__

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

        def __init__(self, device="cpu"):
            self._device = CUDA if _is_cuda(device) else CPU

        device = property(lambda self: self._device)

    def in_modes(thread):
        with gpu.modes():
            start_thread(thread)

    def fake_device(tensor):
        return CUDA if gpu.thread.is_tracing and _is_traced_code() else own_device(tensor)

    def record_device(recorder, kernel, types, args=(), kwargs=None):
        """Below Python every device is the CPU here, and with CUDA a recorder sees the real one."""
        result = record(recorder, kernel, types, args, kwargs)
        if (kwargs or {}).get("device") and gpu.holds(result):
            recorder._nodes[id(result)].update_kwarg("device", CUDA)
        return result

    def manual_seed(seed):
        gpu.generator.manual_seed((seed + 1) % 2**64)  # a GPU draws other numbers than a CPU

    def set_stream(stream):
        gpu.thread.streams[-1:] = [stream]

    def answering(value, *names):  # a function for each, or torch's compiler cannot be imported
        return {name: lambda *_, **__: value for name in names}

    properties = SimpleNamespace(name="a stand-in GPU", total_memory=gpu.memory, major=9, minor=0)
    cuda = {
        **answering(True, "is_available", "is_initialized", "is_bf16_supported"),
        **answering(None, "init", "_lazy_init", "set_device", "empty_cache"),
        **answering(0, "current_device", "memory_allocated", "memory_reserved"),
        "device_count": lambda: 1,
        "device": contextlib.nullcontext,
        "get_device_name": lambda device=None: properties.name,
        "get_device_properties": lambda device=None: properties,
        "get_device_capability": lambda device=None: (9, 0),
        "mem_get_info": lambda device=None: (gpu.memory, gpu.memory),
        "manual_seed": manual_seed,
        "manual_seed_all": lambda seed: manual_seed(seed),
        "get_rng_state": lambda device=None: gpu.generator.get_state(),
        "set_rng_state": lambda state, device=None: gpu.generator.set_state(state),
        "synchronize": gpu.synchronize,
        "get_sync_debug_mode": lambda: gpu.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_mode", mode),
        "Stream": gpu.Stream,
        "Event": gpu.Event,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "set_stream": set_stream,
        "current_stream": lambda device=None: gpu.stream,
        "default_stream": lambda device=None: gpu.default_stream,
        "CUDAGraph": gpu.Graph,
        "graph": functools.partial(fake_streams.capture, gpu),
        "graph_pool_handle": gpu.new_pool,
        "is_current_stream_capturing": lambda: bool(gpu.stream.graph),
    }
    return {
        torch.cuda: cuda,
        torch: {"Generator": Generator},
        torch.backends.cudnn: answering(False, "is_acceptable"),
        torch.autocast: {
            "__init__": lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k)
        },
        compiled_step: answering(None, "missing_for_gpu"),
        compiled_step.CompiledFunction: {"_kernels": lambda *given: gpu.fuse(*given)},
        GraphRecorder: {"__torch_dispatch__": record_device},
        Tensor: {"record_stream": lambda tensor, stream: stream.keep(_storage(tensor))},
        FakeTensor: {"device": property(fake_device)},
        threading.Thread: {"_bootstrap_inner": in_modes},
    }
