"""Hold whole training runs on a GPU to the CPU's results. It needs no Ray and no network.

A run warms up, saves a checkpoint, and takes one more iteration. A CPU takes the same one from the
checkpoint. An error is the difference between the two, relative to the size of the CPU's result.
Each case has a process of its own, and several run at once, since compiling takes most of the time.
"""

import argparse
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback

import torch

from gpu_checks import capturing, training
from gpu_checks.cases import CASES
from gpu_checks.runs import Failed
from rollcast.settings.limits import available_cpus

CAPTURING, OK = "capturing", "ok"
TABLE = "| Case | Check | Errors (limits) | Seconds | Result |\n|---|---|---|---|---|"


def labels(name):
    return list(capturing.CHECKS) if name == CAPTURING else training.labels(CASES[name])


def rows(name, device):
    """Yield each check's label, errors, seconds and result. An exception fails that check alone."""
    with tempfile.TemporaryDirectory() as folder:
        is_run = name in CASES
        checks = training.Checks(CASES[name], device, folder) if is_run else capturing.CHECKS
        for label in labels(name):
            started, errors = time.monotonic(), {}
            try:
                errors = checks[label]()
                result = OK if all(found <= limit for found, limit in errors.values()) else "FAILED"
            except Exception as failure:
                if not isinstance(failure, Failed):
                    traceback.print_exc()
                result = f"FAILED: {failure!s}".splitlines()[0]
            text = ", ".join(f"{k} {found:.1g} ({limit:g})" for k, (found, limit) in errors.items())
            yield label, text, f"{time.monotonic() - started:.0f}", result


def _send_rows(pipe, name, device):
    os.setpgrp()  # so that its compilers can be ended with it
    os.dup2(2, 1)  # stdout is for the table
    torch.set_num_threads(1)
    for row in rows(name, device):
        pipe.send(row)


def in_processes(names, device, jobs, limit_s):
    """Yield the cases' rows as they come. A check that was not reached in time fails."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + limit_s
    waiting, running, left = list(names), {}, {name: labels(name) for name in names}
    try:
        while (waiting or running) and (patience := deadline - time.monotonic()) > 0:
            while waiting and len(running) < jobs:
                name, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                process = context.Process(target=_send_rows, args=(theirs, name, device))
                process.start()
                theirs.close()
                running[ours] = name, process
            for pipe in multiprocessing.connection.wait(running, patience):
                name, process = running[pipe]
                try:
                    row = pipe.recv()
                except EOFError:
                    _end(running.pop(pipe)[1])
                    cause = f"FAILED: its process died with status {process.exitcode}"
                    yield from ((name, label, "", "", cause) for label in left.pop(name))
                else:
                    left[name].remove(row[0])
                    yield name, *row
    finally:
        for _, process in running.values():
            _end(process)
    for name, unreached in left.items():
        yield from ((name, label, "", "", "FAILED: not run in the time") for label in unreached)


def _end(process):
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:  # it has no group yet
        process.kill()
    process.join()


def lacks(name, device):
    if name == CAPTURING:
        return None if device == "cuda" else "a GPU"
    module = CASES[name].needs
    return module if module and not importlib.util.find_spec(module) else None


def main(arguments=None):
    known = [*CASES, CAPTURING]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(known)}; all by default")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--jobs", type=int, default=available_cpus(), help="cases at once")
    parser.add_argument("--limit", type=float, default=460, help="seconds for all of them")
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(known):
        parser.error(f"no such case: {', '.join(unknown)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        return f"FAILED: torch {torch.__version__} finds no GPU, so nothing was checked."

    where = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU, and on no GPU"
    print(f"torch {torch.__version__} on {where}.\n\n{TABLE}", flush=True)
    names, results, started = [], [], time.monotonic()
    for name in dict.fromkeys(options.cases or known):
        if missing := lacks(name, options.device):
            print(f"| {name} | | | | not run: it needs {missing} |")
        else:
            names.append(name)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.setdefault("ROLLCAST_CACHE", cache)
        for row in in_processes(names, options.device, options.jobs, options.limit):
            print(f"| {' | '.join(row)} |", flush=True)
            results.append(row[-1] == OK)
    seconds = time.monotonic() - started
    print(f"\n{sum(results)} of {len(results)} checks passed on {where}, in {seconds:.0f} s.")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
