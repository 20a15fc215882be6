"""Speeds up a function of tensors by compiling it with Inductor. What is built is kept on disk."""

import contextlib
import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollcast.errors import InputError, notices
from rollcast.optim.compile_guards import AnyFunction, Results, is_tracing
from rollcast.optim.op_recorder import OpRecorder
from rollcast.settings.compiler import (
    compile_cache,
    missing_for_gpu,
    missing_requirement,
    native_target,
)
from rollcast.storage import atomic, locks

_Run = Callable[[Sequence[Tensor]], Results]
_FORMAT = 4  # of a library's inputs and outputs, and of how `tracing` rewrites operations
_CHECKSUM = ".sha256"  # the suffix of the file beside a library
_REHEARSED_ROWS = (3, 2053)
_TRACED_ROWS = 256  # the code depends on this, so it is the same whatever comes first
_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "size_asserts": False,
    "cpp.vec_isa_ok": True,
    "cpp.use_decompose_tanh": True,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}


class _UntraceableError(Exception):
    pass


class CompiledFunction:
    """Compiles a function, with its backward pass and its writes to the tensors that it holds.

    `accelerate.fused` describes the arguments.
    """

    def __init__(
        self,
        function: AnyFunction,
        device: torch.device,
        name: str,
        advice: str | None = None,
        rows_vary: bool = False,
    ) -> None:
        self._function, self._name, self._advice = function, name, advice
        self._is_for_gpu = device.type == "cuda"
        self._rows_vary = rows_vary and not self._is_for_gpu
        self._runs: dict[object, _Run] = {}
        self._has_failed = False

    def __call__(self, *arguments: Tensor) -> Results:
        if self._has_failed or is_tracing.get():
            return self._function(*arguments)
        if self._rows_vary and arguments[0].shape[0] < 2:  # a trace assumes two or more
            return self._function(*arguments)
        kinds = None if self._rows_vary else tuple((each.shape, each.dtype) for each in arguments)
        if kinds not in self._runs:
            self._runs[kinds] = self._compile([*map(Tensor.contiguous, arguments)])
        return self._runs[kinds](arguments)

    def _compile(self, arguments: Sequence[Tensor]) -> _Run:
        # A node may lack what the driver's has.
        if missing := missing_for_gpu() if self._is_for_gpu else missing_requirement():
            return self._plain(f"Compiling needs {missing}.")
        try:
            return self._kernels(arguments) if self._is_for_gpu else self._library(arguments)
        except _UntraceableError as error:
            if self._advice is None:
                return self._plain(str(error))
            message = f"{self._name} cannot be compiled. {error} {self._advice}"
            raise InputError(message) from error.__cause__
        except InputError:
            raise
        except Exception as error:  # such as a compiler that is too old, or a fault of Inductor
            lines = (line for line in str(error).splitlines() if "error:" in line)
            return self._plain(next(lines, str(error).partition("\n")[0]))

    def _plain(self, cause: str) -> _Run:
        notices.warning(
            "%s cannot be compiled, so it runs as it is, which is slower. %s", self._name, cause
        )
        self._has_failed = True
        return lambda arguments: self._function(*arguments)

    def _kernels(self, arguments: Sequence[Tensor]) -> _Run:
        """Trace the function, and have Inductor build its GPU kernels or find them in its cache."""
        from rollcast.optim import tracing

        with warnings.catch_warnings(action="ignore"):
            with _tracing():
                traced = tracing.trace(self._function, arguments)
            run = tracing.build_kernels(traced, arguments, compile_cache() / "kernels")
        return _with_held(run, traced.held, traced.is_single)

    def _library(self, arguments: Sequence[Tensor]) -> _Run:
        """Find the function's library by the operations of a trial run, and build it if need be."""
        recorder = OpRecorder()
        with _tracing():
            for rows in _REHEARSED_ROWS[: 1 + self._rows_vary]:
                recorder.run(self._function, self._resized(arguments, rows))
        key = recorder.fingerprint
        machine = (native_target(), torch.backends.cpu.get_cpu_capability())
        versions = (_FORMAT, _OPTIONS, torch.__version__, torch.version.git_version)
        key.update(repr((machine, versions, torch.get_num_threads())).encode())
        library = compile_cache() / key.hexdigest()[:32] / "step.so"
        run = self._open(library, arguments, recorder.held)
        return _with_held(run, recorder.held, recorder.is_single)

    def _open(self, library: Path, arguments: Sequence[Tensor], held: list[Tensor]) -> Any:
        if not _is_intact(library):
            library.parent.mkdir(parents=True, exist_ok=True)
            with locks.acquire(library.parent, patience_s=math.inf):  # only one trial builds it
                if not _is_intact(library):
                    self._build(self._resized(arguments, _TRACED_ROWS), held, library)
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run

    def _build(self, arguments: Sequence[Tensor], held: list[Tensor], library: Path) -> None:
        from rollcast.optim import tracing

        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            with _tracing():
                traced = tracing.trace(self._function, arguments, held, self._rows_vary)
                program = tracing.export(traced, arguments, self._rows_vary)
            with atomic.new_file(library) as draft:
                tracing.build_library(program, [*arguments, *held], dict(_OPTIONS), draft)
                atomic.replace_file(library.with_suffix(_CHECKSUM), _sha256(draft))

    def _resized(self, arguments: Sequence[Tensor], rows: int) -> list[Tensor]:
        if not self._rows_vary:
            return [each.clone() for each in arguments]
        return [each[torch.arange(rows) % len(each)].contiguous() for each in arguments]


def _with_held(
    run: Callable[[list[Tensor]], list[Tensor]], held: list[Tensor], is_single: bool
) -> _Run:
    def call(arguments: Sequence[Tensor]) -> Results:
        results = run([*map(Tensor.contiguous, arguments), *held])
        return results[0] if is_single else results

    return call


def _is_intact(library: Path) -> bool:
    """Loading a library that is cut off or damaged would kill the process with a signal."""
    try:
        return library.with_suffix(_CHECKSUM).read_bytes() == _sha256(library).encode()
    except FileNotFoundError:
        return False


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    token = is_tracing.set(True)
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise _UntraceableError(f"{type(error).__name__}: {error}".splitlines()[0]) from error
    finally:
        is_tracing.reset(token)
