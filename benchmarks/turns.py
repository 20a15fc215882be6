"""Measure contenders in turns, each in a process of its own, so that all meet the same machine."""

import contextlib
import multiprocessing
import os
import statistics
import time

ROUNDS = 3


def _serve(pipe, threads, build, arguments):
    os.dup2(2, 1)  # stdout is for the results
    import torch

    if threads:
        torch.set_num_threads(threads)
    work = build(*arguments)
    work()  # warm-up
    pipe.send("ready")
    while seconds := pipe.recv():
        done, spent = 0, 0.0
        while spent < seconds:
            started, result = time.perf_counter(), work()
            # Work that has a cost around it times itself.
            count, took = result if isinstance(result, tuple) else (result, None)
            done, spent = done + count, spent + (took or time.perf_counter() - started)
        pipe.send(done / spent)


@contextlib.contextmanager
def _contender(threads, build, *arguments):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, threads, build, arguments))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        with contextlib.suppress(BrokenPipeError):
            ours.send(0)
        process.join()


def rates(contenders, seconds, rounds=ROUNDS):
    """`contenders` maps a name to (threads, build, *arguments). Returns each one's median rate.

    With None for the threads, the library chooses.
    """
    samples = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        pipes = {name: stack.enter_context(_contender(*how)) for name, how in contenders.items()}
        for _ in range(rounds):
            for name, pipe in pipes.items():
                pipe.send(seconds)
                samples[name].append(pipe.recv())
    return {name: statistics.median(values) for name, values in samples.items()}


def at_best_thread_count(build, arguments, others, seconds):
    """The rates of `others`, and of a peer at whichever of 1 thread and all threads suits it."""
    counts = sorted({1, os.cpu_count()})
    measured = rates({**others, **{n: (n, build, *arguments) for n in counts}}, seconds)
    best = max(counts, key=measured.get)
    return {name: measured[name] for name in others}, measured[best], best
