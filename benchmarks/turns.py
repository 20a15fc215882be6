"""Measure libraries in turns, each in a process of its own, so that all meet the same machine."""

import collections
import contextlib
import dataclasses
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback

THREAD_COUNTS = sorted({1, os.cpu_count()})
_PATIENCE_S = 30


@dataclasses.dataclass(frozen=True)
class Plan:
    seconds: float = 1.5
    rounds: int = 3
    with_peers: bool = True


class Failed(Exception):
    pass


def _serve(pipe, build, arguments):
    os.dup2(2, 1)  # stdout is for the results
    import torch

    def finish():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    try:
        work = build(*arguments)
        work()  # warm-up
        finish()
        pipe.send("ready")
        while turn := pipe.recv():
            seconds, threads = turn
            if threads:
                torch.set_num_threads(threads)
            done, started = 0, time.perf_counter()
            while time.perf_counter() - started < seconds:
                done += work()
            finish()
            pipe.send(done / (time.perf_counter() - started))
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failed(f"{type(error).__name__}: {error}".splitlines()[0]))


class Contender:
    """A process that calls `build`, and then runs the function that this returns when told to."""

    def __init__(self, build, *arguments, deadline=None):
        """`deadline` is the `time.monotonic()` by which it must have warmed up."""
        context, self._deadline = multiprocessing.get_context("spawn"), deadline
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, build, arguments))
        self._process.start()
        theirs.close()

    def wait_until_ready(self):
        self._answer(self._deadline and max(self._deadline - time.monotonic(), 0))

    def rate(self, seconds, threads=None):
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send((seconds, threads))
        return self._answer(self._deadline and seconds + _PATIENCE_S)

    def _answer(self, patience):
        if not self._pipe.poll(patience):
            self._process.kill()
            raise Failed("it ran out of time")
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise Failed("its process died") from None
        if isinstance(answer, Failed):
            raise answer
        return answer

    def close(self):
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send(None)
        self._process.join(_PATIENCE_S)
        self._process.kill()


def jax_on(device):
    """Call this before importing JAX. By default it takes most of a GPU, or quietly the CPU."""
    platforms = "cuda,cpu" if device == "cuda" else "cpu"
    os.environ.update(JAX_PLATFORMS=platforms, XLA_PYTHON_CLIENT_PREALLOCATE="false")


def rates(plan, own, peers, jax_peers=()):
    """The median rate of each contender, which is given by name as `(build, *arguments)`.

    `build` returns a function that does some work and says how much. Rollcast and JAX choose their
    threads, and each of `peers` counts at its better number of torch threads.
    """
    peers, jax_peers = (peers, dict(jax_peers)) if plan.with_peers else ({}, {})
    samples = collections.defaultdict(lambda: collections.defaultdict(list))
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, how in (own | jax_peers | peers).items():
            contenders[name] = stack.enter_context(contextlib.closing(Contender(*how)))
            contenders[name].wait_until_ready()
        for _ in range(plan.rounds):
            for name, contender in contenders.items():
                for threads in THREAD_COUNTS if name in peers else [None]:
                    samples[name][threads].append(contender.rate(plan.seconds, threads))
    return {name: max(map(statistics.median, each.values())) for name, each in samples.items()}


def seconds_of(*arguments, **variables):
    """How long Python takes with these arguments and environment variables, in a new folder."""
    # A checkout needs to cache its bytecode, as pip has done for the peers.
    environment = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as folder:
        started, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        subprocess.run(command, cwd=folder, env=environment, stdout=2, check=True)
        return time.perf_counter() - started


def rows(figures, peer, *labels, digits=0):
    """A row for each figure, with its ratio to that of `peer` if that was measured."""
    for name, figure in figures.items():
        ratio = f"{figure / figures[peer]:.2f}×" if peer in figures else ""
        yield *labels, name, f"{figure:,.{digits}f}", ratio
