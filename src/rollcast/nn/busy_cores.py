"""Keeps torch's threads from slowing a run down on a busy machine.

OpenMP's threads spin while they wait for each other. That is fastest on an idle machine, and ten
times slower than one thread if the thread that they wait for has no core. Fewer threads would round
differently, so this changes only how they wait and where they run, which changes no result.
"""

import contextlib
import ctypes
import enum
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

_THREADS = Path("/proc/self/task")
_WINDOW_S = 0.25  # the least time over which a mode is judged
_STARVED = 0.2  # the share of that time for which a thread was ready and had no core
_FEW_CORES = 1.5  # threads that keep more than this many working cannot gain on one
_WINDOWS_ON_ONE_CORE = 12
_MOST_WINDOWS_BEFORE_SPINNING = 32


class Mode(enum.Enum):
    SPIN = enum.auto()
    SLEEP = enum.auto()
    ONE_CORE = enum.auto()
    """They also sleep, and take turns on one core, so that none queues for another core."""


class ModeChooser:
    """Chooses each window's mode from how the last one went."""

    def __init__(self) -> None:
        self.mode = Mode.SLEEP  # a wrong start costs less than with spinning
        self._windows_left = self._backoff = 0
        self._pace = {Mode.SLEEP: 0.0, Mode.ONE_CORE: math.inf}

    def add(self, starved: float, cores: float, pace: float) -> None:
        """Take a window's share of starving, the cores that worked, and its updates a second."""
        self._pace[self.mode], is_busy = pace, starved > _STARVED
        self._windows_left -= 1
        if self.mode is Mode.SPIN:
            doubled = min(max(2 * self._backoff, 1), _MOST_WINDOWS_BEFORE_SPINNING)
            self._windows_left = self._backoff = doubled if is_busy else max(self._backoff - 1, 0)
            self.mode = Mode.SLEEP if is_busy else Mode.SPIN
        elif self.mode is Mode.ONE_CORE:  # where they starve each other, whatever the load
            if self._windows_left <= 0 or pace < self._pace[Mode.SLEEP]:
                self.mode, self._windows_left = Mode.SLEEP, self._backoff
        elif not is_busy:
            self.mode = Mode.SPIN if self._windows_left <= 0 else Mode.SLEEP
        elif cores < _FEW_CORES and pace < self._pace[Mode.ONE_CORE]:
            self.mode, self._windows_left = Mode.ONE_CORE, _WINDOWS_ON_ONE_CORE
        else:
            self._pace[Mode.ONE_CORE] *= 1.1  # so that it is tried again


class _Window:
    def __init__(self) -> None:
        self.updates, self._waits = 0, _waits_by_thread()
        self._started, self._cpu_time = time.perf_counter(), time.process_time()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def figures(self) -> tuple[float, float, float]:
        seconds, worked = self.seconds, time.process_time() - self._cpu_time
        waited = max(now - self._waits.get(name, 0) for name, now in _waits_by_thread().items())
        return waited / seconds, worked / seconds, self.updates / seconds


class BusyCores:
    """Times a process's updates, and has OpenMP's threads wait as suits the machine's load."""

    def __init__(self) -> None:
        self.chooser = ModeChooser()
        self._window: _Window | None = None
        self._team: _IdleTeam | None = None  # while in use
        self._left_at = 0.0

    @contextlib.contextmanager
    def in_use(self, threads: int) -> Iterator[None]:
        """Apply the mode in this block only, as the process's other code is not timed."""
        if threads == 1 or self._team or not _openmp():
            yield
            return
        if time.perf_counter() - self._left_at > _WINDOW_S / 4:
            self._window = None  # the pause would count as slow updates
        self._team = self._new_team()
        try:
            yield
        finally:
            self._team.end()
            self._team, self._left_at = None, time.perf_counter()

    @contextlib.contextmanager
    def update(self, threads: int) -> Iterator[None]:
        """Time one of a learner's updates, inside `in_use`."""
        if threads == 1 or not self._team:
            yield
            return
        window, mode = self._window or _Window(), self.chooser.mode
        self._window = window
        with _on_one_core(threads) if mode is Mode.ONE_CORE else contextlib.nullcontext():
            yield
        window.updates += 1
        if window.seconds >= _WINDOW_S:
            self._window = None
            self.chooser.add(*window.figures())
            if Mode.SPIN in (mode, self.chooser.mode):
                self._team.end()
                self._team = self._new_team()

    def _new_team(self) -> "_IdleTeam":
        return _IdleTeam(self._is_starving if self.chooser.mode is Mode.SPIN else None)

    def _is_starving(self) -> bool:
        window = self._window
        return bool(window and window.seconds >= _WINDOW_S and window.figures()[0] > _STARVED)


class _IdleTeam:
    """Stops OpenMP's spinning until `end`.

    GNU OpenMP reads `OMP_WAIT_POLICY` only as it loads. But it all but stops spinning while it has
    more threads than the machine has cores, so a team of that size is started, and left asleep.
    """

    def __init__(self, is_due: Callable[[], bool] | None) -> None:
        """With `is_due`, start only once that holds, which may be in the middle of an update."""
        self._is_due, self._has_ended = is_due, threading.Event()
        threading.Thread(target=self._keep, name="rollcast-idle-team", daemon=True).start()

    def end(self) -> None:
        self._has_ended.set()

    def _keep(self) -> None:
        while self._is_due and not self._is_due():
            if self._has_ended.wait(_WINDOW_S):
                return
        _openmp().GOMP_parallel(_libc().getpid, None, _openmp().omp_get_num_procs() + 1, 0)
        self._has_ended.wait()


@contextlib.contextmanager
def _on_one_core(threads: int) -> Iterator[None]:
    def move_to(cores: set[int]) -> None:
        move = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: os.sched_setaffinity(0, cores))
        _openmp().GOMP_parallel(move, None, threads, 0)

    allowed = os.sched_getaffinity(0)
    try:
        move_to({_libc().sched_getcpu()})
        yield
    finally:
        move_to(allowed)


def _waits_by_thread() -> dict[str, float]:
    """Return the seconds for which each thread of this process has been queueing for a core."""
    waits = {}
    for folder in _THREADS.iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            waits[folder.name] = int((folder / "schedstat").read_bytes().split()[1]) / 1e9
    return waits


@functools.cache
def _openmp() -> Any:
    """Return torch's OpenMP library, or None if it or Linux's figures are not to be had."""
    library = ctypes.CDLL(torch._C.__file__)  # which finds the symbols of all that it links to
    is_usable = hasattr(library, "GOMP_parallel") and Path("/proc/self/schedstat").exists()
    return library if is_usable and "OMP_PROC_BIND" not in os.environ else None


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)


BUSY_CORES = BusyCores()
