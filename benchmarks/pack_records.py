"""What a pack's driver and records cost for each member, without the time of the kernels."""

import concurrent.futures
import contextlib
import multiprocessing
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

SIZES = (256, 1024)
QUIET = 30  # iterations, after which come one with a checkpoint and one with an evaluation
EXPERIMENT = {
    "env": "CartPole-v1",
    "stop": {},
    "checkpoint": {"interval": QUIET + 2, "interval_s": 1e6, "keep_best": 0},
    "config": {
        "gym_env_vectorize_mode": "tensor",
        "compile": False,
        "num_gpus_per_learner": 0,
        "num_envs_per_env_runner": 2,
        "train_batch_size_per_learner": 4,
        "minibatch_size": 4,
        "num_epochs": 1,
        "evaluation_interval": QUIET + 3,
    },
}


@contextlib.contextmanager
def timing(owner, name):
    """Yield a list of the CPU times of a method's calls."""
    seconds, method = [], getattr(owner, name)

    def timed(*arguments):
        started = time.thread_time()
        try:
            return method(*arguments)
        finally:
            seconds.append(time.thread_time() - started)

    with mock.patch.object(owner, name, timed):
        yield seconds


def measure(size):
    from rollcast.engine.pack import Pack
    from rollcast.experiment import packed_trials
    from rollcast.experiment.messages import TrialRequest
    from rollcast.experiment.packed_trials import PackedTrials
    from rollcast.metrics import TRAINING_RETURN
    from rollcast.optim import stack
    from rollcast.storage.runs import RunFolder
    from rollcast.sweep.launchers.local_trial import REPORT_INTERVAL_S

    def add(slot):
        experiment = EXPERIMENT | {"config": EXPERIMENT["config"] | {"seed": slot}}
        request = (str(run), f"{slot:05d}", Path.cwd(), experiment, [], TRAINING_RETURN, "max")
        trials.add(slot, TrialRequest(*request))

    def costs(iterations):
        """Microseconds for each member and iteration, until all of it is written."""
        with (
            timing(Pack, "train") as pack,
            timing(stack._Batched, "__call__") as kernels,
            mock.patch.object(packed_trials, "time", wraps=time) as clock,
        ):
            # It reports and writes as seldom as it would if the kernels took no time.
            clock.monotonic = lambda: time.monotonic() - sum(kernels)
            own, everyones = time.thread_time(), time.process_time()
            while left := iterations - len(pack):
                least = (sum(pack) - sum(kernels)) / max(len(pack), 1)  # so as not to pass the last
                seconds = min(REPORT_INTERVAL_S, least * (left - 1) / 2)
                for result in trials.run_for(seconds).values():
                    if isinstance(result, Exception):
                        raise result
            started, trained = time.perf_counter(), time.thread_time()
            trials.flush()
            flushing = time.thread_time() - trained
            own, everyones = time.thread_time() - own, time.process_time() - everyones
        parts = {
            "pack": sum(pack) - sum(kernels),
            "trials": own - sum(pack),
            "writers": everyones - own,
            "flushing": flushing,
            "waited": time.perf_counter() - started,
        }
        return {name: 1e6 * spent / size / len(pack) for name, spent in parts.items()}

    with tempfile.TemporaryDirectory() as folder:
        run, process = RunFolder.create(f"{folder}/run", "", {}), psutil.Process()
        with contextlib.closing(trials := PackedTrials(1, is_fused=False)):
            add(0)  # the imports and caches are no member's
            trials.run_for(0)
        run, before = RunFolder.create(f"{folder}/pack", "", {}), process.memory_info().rss
        with contextlib.closing(trials := PackedTrials(size, is_fused=False)):
            for slot in range(size):
                add(slot)
            first, quiet = costs(1), costs(QUIET)
            saving, evaluating = costs(1), costs(1)
            grown = process.memory_info().rss - before

    def total(parts):
        return parts["pack"] + parts["trials"] + parts["writers"]

    taking = saving["trials"] - saving["flushing"] - quiet["trials"]
    writing = saving["flushing"] + saving["writers"]
    return {
        "An iteration, with its history and events, µs": total(quiet),
        "… in the pack's own Python": quiet["pack"],
        "… in the trial's rules and its report": quiet["trials"],
        "… in the threads that write": quiet["writers"],
        "Taking a checkpoint, µs": taking,
        "Writing one that is not outdated first, µs": writing,
        "… and until it is on disk, by the clock": saving["waited"],
        "An iteration, if every tenth takes a checkpoint, µs": total(quiet) + taking / 10,
        "An evaluation of the first weights, µs": evaluating["trials"] - evaluating["flushing"],
        "Setting up, µs": total(first),
        "Memory, kB": grown / size / 1e3,
    }


def table(plan):
    yield "For each member", *(f"Of {size:,}" for size in SIZES)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        columns = list(processes.map(measure, SIZES))
    for name in columns[0]:
        yield name, *(f"{column[name]:,.0f}" for column in columns)
