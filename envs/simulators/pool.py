"""The simulators that this process has built.

Many can be built only once in a process, even after they were closed, and most take long. So one
copy serves the checks, the driver, training and evaluation, and stays open until it is replaced.
"""

import atexit
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector import VectorEnv

from rollcast.envs.simulators.conventions import is_simulator
from rollcast.envs.simulators.orders import Order
from rollcast.envs.simulators.rows import Rows
from rollcast.envs.simulators.simulator import Simulator
from rollcast.envs.simulators.state import Generators
from rollcast.errors import InputError, notices

_MOST_IDLE = 2  # of one env: a run's for training and for evaluation


class NoSecondCopy(InputError):
    """A simulator could not be built beside, or after, one with other settings."""


class SingleEnvMade(Exception):
    """A function with a parameter `num_envs` made an ordinary env. The recipe catches this."""


class Copy:
    def __init__(self, env: Any, order: Order, generators: Generators) -> None:
        self.order, self.orders = order, [order]  # the later ones could not be built
        self.simulator = simulator = Simulator(env, order.name, generators, order.seed)
        self.first_rows = Rows(simulator, 1)
        self.first_state = simulator.state() if simulator.can_save else None
        self.has_trained = False
        self.interrupt: Callable[[], None] | None = None
        """While an env runner has it: tells that runner that its episodes are lost."""

    @property
    def awaits_training(self) -> bool:
        return self.order.is_for_training and not self.has_trained


_copies: list[Copy] = []  # newest first


def adopt(env: Any, order: Order) -> None:
    """Keep a simulator that was built before it was known to be one."""
    _copies.insert(0, Copy(env, order, Generators(order.seed)))


def any_copy(order: Order) -> Copy:
    """Return a copy to look at, of any size. Its `first_rows` can be read without touching it."""
    return _first(lambda each: each.order.is_same_env(order)) or _built(order, lambda _: False)


def for_training(order: Order, interrupt: Callable[[], None]) -> Copy:
    """Return a copy that no run has left its marks on. Set its `interrupt` to None to return it."""
    copy = _first(lambda each: order in each.orders and not each.has_trained) or _built(
        order,
        lambda each: not each.interrupt and each.simulator.num_envs == order.num_envs,
    )
    if copy.has_trained and copy.first_state:
        copy.simulator.restore(copy.first_state)
    elif copy.has_trained:
        notices.warning(
            "`%s` can be built only once in a process, so this run gets the copy that an earlier "
            "one used, with whatever its `reset` keeps.",
            order.name,
        )
    copy.has_trained, copy.interrupt = True, interrupt
    _copies.insert(0, _copies.pop(_copies.index(copy)))
    return copy


@contextlib.contextmanager
def for_evaluation(order: Order) -> Iterator[Simulator]:
    """Lend a copy. If it can save its state, it is afterwards as it was."""

    def is_training(each: Copy) -> bool:
        is_own = each.order.is_same_env(order) and order.run_seed in (
            o.run_seed for o in each.orders
        )
        return bool(is_own and each.interrupt)

    def is_spare(each: Copy) -> bool:
        is_spent = each.simulator.has_stepped and not each.simulator.has_reset
        return order in each.orders and (
            each.orders[0] != order or not (each.has_trained or is_spent)
        )

    copy = _first(is_training)
    if copy is None or _is_worth_a_second_copy(copy.simulator):
        copy = _first(is_spare) or _built(order, lambda _: True)
    simulator = copy.simulator
    saved = simulator.state() if simulator.can_save else None
    if copy.interrupt and not saved:
        copy.interrupt()
    try:
        yield simulator
    finally:
        if saved:
            simulator.restore(saved)


def _is_worth_a_second_copy(simulator: Simulator) -> bool:
    """Isaac's simulators, which have a `reset` but are no `VectorEnv`, may crash on a second."""
    is_safe = isinstance(simulator.env, VectorEnv) or not simulator.has_reset
    return is_safe and not simulator.can_save


def close_idle() -> None:
    _close([each for each in _copies if not each.interrupt])


def _first(fits: Callable[[Copy], bool]) -> Copy | None:
    return next(filter(fits, _copies), None)


def _built(order: Order, will_do: Callable[[Copy], bool]) -> Copy:
    """Build a copy. If that fails beside others, take one that `will_do`, or close the idle."""
    others = [each for each in _copies if each.order.name == order.name]
    idle = [each for each in others if not each.interrupt]
    try:
        copy = _new(order)
    except (InputError, SingleEnvMade):
        raise
    except Exception as error:
        if not others:
            raise
        if found := _first(lambda each: each.order.is_same_env(order) and will_do(each)):
            found.orders.append(order)
            return found
        _close([each for each in idle if order.is_for_training or not each.awaits_training])
        try:
            copy = _new(order)
        except Exception:
            raise NoSecondCopy(
                f"`{order.name}` is needed with other settings than the copy that this process "
                f"has built, and building another raised {error!r}. For `evaluation_config`, set "
                "`evaluation_num_env_runners: 1`. For a video, put `render_mode: rgb_array` into "
                "`env_config`. For another run, start a new process."
            ) from error
    _close([each for n, each in enumerate(idle, 1) if each.has_trained or n >= _MOST_IDLE])
    _copies.insert(0, copy)
    return copy


def _new(order: Order) -> Copy:
    generators = Generators(order.seed)
    with generators.active():
        env = order.build(order)
    if not is_simulator(env, was_asked_for=True):
        getattr(env, "close", lambda: None)()
        raise SingleEnvMade
    return Copy(env, order, generators)


def _close(copies: list[Copy]) -> None:
    for copy in [each for each in copies if each in _copies]:
        _copies.remove(copy)
        copy.simulator.close()


atexit.register(_close, _copies)
