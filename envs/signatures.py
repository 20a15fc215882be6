"""Reads the signatures of users' classes and functions, to see how they can be called."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rollcast.errors import InputError, suggestion

_CONFIG_PARAMETERS = {"config", "env_config", "cfg", "ctx", "env_ctx", "context", "env_context"}


def _signature(call: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(call)
    except ValueError:  # compiled code may not tell
        return inspect.signature(lambda *args, **kwargs: None)


def names(call: Callable[..., Any], keyword: str) -> bool:
    """Whether it has a parameter of this name. `**kwargs` do not count."""
    return keyword in _signature(call).parameters


def requires(call: Callable[..., Any], keyword: str) -> bool:
    parameter = _signature(call).parameters.get(keyword)
    return parameter is not None and parameter.default is parameter.empty


def takes(call: Callable[..., Any], keyword: str) -> bool:
    parameters = _signature(call).parameters.values()
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters)


def takes_whole_config(factory: Callable[..., Any], config: Mapping[str, Any]) -> bool:
    """Tell RLlib's `Env(config)` from Gymnasium's `Env(**config)`."""
    first = next(iter(_signature(factory).parameters.values()), None)
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        return False
    is_named_so = first.name in _CONFIG_PARAMETERS or first.name.startswith("_")
    return is_named_so and first.name not in config


def check_arguments(problem: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    signature = _signature(call)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = next((key for key in kwargs if key not in signature.parameters), "")
        hint = suggestion(unknown, signature.parameters)
        raise InputError(f"{problem}: {error}.{hint}") from None
