"""Run the RLlib callbacks that Rollcast supports, and refuse the others."""

from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback

from rollcast.errors import InputError

# Runners return columns and build no episodes, so only the algorithm's own events exist.
EVENTS = (
    "on_algorithm_init",
    "on_train_result",
    "on_evaluate_start",
    "on_evaluate_end",
    "on_checkpoint_loaded",
)
CONFIG_KEYS = ("callbacks_class", *(f"callbacks_{event}" for event in EVENTS))


def refuse(event: str) -> InputError:
    return InputError(
        f"The callback `{event}` would never be called. Supported: {', '.join(EVENTS)}. "
        "To see single steps or episodes, use a Gymnasium wrapper."
    )


def check(callback_class: Any) -> None:
    if not (isinstance(callback_class, type) and issubclass(callback_class, RLlibCallback)):
        raise InputError(f"`callbacks` should be RLlibCallback classes, not {callback_class!r}.")
    for name in dir(callback_class):
        is_overridden = getattr(callback_class, name, None) is not getattr(
            RLlibCallback, name, None
        )
        if name.startswith("on_") and name not in EVENTS and is_overridden:
            raise refuse(name)


def build(config: Any) -> list[RLlibCallback]:
    return [callback_class() for callback_class in config.callback_classes()]


def fire(algorithm: Any, event: str, **arguments: Any) -> None:
    functions = getattr(algorithm.config, f"callbacks_{event}")
    make_callback(
        event, algorithm.callbacks, functions, kwargs={"algorithm": algorithm, **arguments}
    )
