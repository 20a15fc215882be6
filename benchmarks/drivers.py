"""Rollcast's algorithms on the engine's own `Driver`, which needs no Ray."""

from rollcast import registry
from rollcast.collect.tensor_collector import STEPS_TO_REPAY_COMPILING
from rollcast.engine.driver import Driver
from rollcast.engine.workers import Workers
from workloads import ON_THE_CPU

_SOON = 20_000  # updates
_WARM_UP = 4  # iterations. A CUDA graph is captured in the third call


def started(algorithm, values):
    description = registry.describe(algorithm)
    driver = Driver(description, description.settings_class.parse({"seed": 0, **values}))
    driver.start(Workers())
    return driver


def warmed_up(algorithm, values, device):
    """Start a run that is left to find the GPU itself, and bring it to its steady state."""
    driver = started(algorithm, values if device == "cuda" else values | ON_THE_CPU)
    if device == "cuda" and not driver.settings.gpus.learner:
        raise RuntimeError("`num_gpus_per_learner: auto` did not take the GPU.")
    # `compile: auto` turns on after this many updates, so count them in place of taking them.
    if (due := driver.settings.first_compiled_update()) <= _SOON:
        driver.progress.updates = due
    if algorithm == "PPO":  # and a tensor env is compiled after these steps
        driver.progress.iterations = STEPS_TO_REPAY_COMPILING // driver.settings.steps_per_env + 1
    for _ in range(_WARM_UP if device == "cuda" else 1):
        driver.train()
    return driver


def env_steps(values, device):
    driver = warmed_up("PPO", values, device)
    return lambda: driver.train()["env_runners"]["num_env_steps_sampled"]


def updates(algorithm, values, device):
    driver = warmed_up(algorithm, values, device)
    return lambda: driver.train()["learners"]["default_policy"]["num_updates"]
