"""Drivers alone and in packs."""

import dataclasses
import pkgutil

import numpy as np

from helpers import SMALL
from rollcast import registry
from rollcast.engine.driver import Driver
from rollcast.engine.workers import Workers
from rollcast.nn import runtime


def started(objective=None, settings_class=None, **changes):
    description = registry.describe("PPO")
    if objective:
        description = dataclasses.replace(description, objective_class=objective)
    driver = Driver(
        description, (settings_class or description.settings_class).parse(SMALL | changes)
    )
    driver.start(Workers())
    return driver


def pack_of(drivers, size=None, is_fused=False):
    """`drivers` are a list, or a dict by slot."""
    drivers = drivers if isinstance(drivers, dict) else dict(enumerate(drivers))
    first = next(iter(drivers.values()))
    pack_class = pkgutil.resolve_name(registry.describe(first.name).pack_class)
    pack = pack_class(size or len(drivers), runtime.learner_device(first.settings), is_fused)
    for slot, driver in drivers.items():
        pack.join(slot, driver)
    return pack


def trained(pack, iterations=1):
    """Return the last result, with every driver up to date. No member may fail."""
    for _ in range(iterations):
        result = pack.train()
        for error in result.failures.values():
            raise error
    for slot in pack.members:
        pack.sync(slot)
    return result


def flat_weights(driver):
    return np.concatenate([w.ravel() for w in driver.state.weights()["default_policy"].values()])
