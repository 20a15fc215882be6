"""Speed on a busy machine: with the threads that a run chooses, with plain OpenMP's, and with one.

Each busy process is a shell's endless loop.
"""

import contextlib
import os
import statistics
import subprocess

import turns
from workloads import ON_THE_CPU, Workload

WORKLOADS = {
    "SAC updates/s": ("SAC", {"env": "Pendulum-v1", "min_sample_timesteps_per_iteration": 20}),
    "Pong steps/s": ("PPO", Workload("ALE/Pong-v5", 8, 32, 4, 256).settings),
}


def rollcast(algorithm, values, spins=False):
    import drivers
    from rollcast.nn import busy_cores

    if spins:
        busy_cores._openmp = lambda: None
    learns_soon = {"num_steps_sampled_before_learning_starts": 20} if algorithm == "SAC" else {}
    driver = drivers.started(algorithm, values | learns_soon | ON_THE_CPU | {"compile": False})
    driver.train()
    return lambda: driver.train()["env_runners"]["num_env_steps_sampled"]


@contextlib.contextmanager
def busy(processes):
    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            process = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(process.kill)
        yield


def rates_by_load(plan, algorithm, values):
    """The contenders stay up while the load changes, so that time to adapt counts too."""
    variants = {
        "Rollcast's": (values,),
        "Always spinning": (values, True),
        "One": (values | {"use_free_cores": False},),
    }
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, arguments in variants.items():
            contender = turns.Contender(rollcast, algorithm, *arguments)
            contenders[name] = stack.enter_context(contextlib.closing(contender))
            contender.wait_until_ready()
        for processes in (0, os.cpu_count()):
            with busy(processes):
                rounds = [
                    [each.rate(plan.seconds) for each in contenders.values()]
                    for _ in range(plan.rounds)
                ]
            medians = map(statistics.median, zip(*rounds, strict=True))
            yield processes, dict(zip(contenders, medians, strict=True))


def table(plan):
    yield "Workload", "Busy processes", "Threads", "Rate", "Ratio"
    for name, workload in WORKLOADS.items():
        for processes, rates in rates_by_load(plan, *workload):
            yield from turns.rows(rates, "One", name, str(processes))
