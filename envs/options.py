"""Checks of the values in an `env_config`."""

from typing import Any

from rollcast.errors import InputError


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(
            f"`env_config.{name}` should be a whole number from {least}, not {value!r}."
        )
    return value


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        listed = " or ".join(map(str, choices))
        raise InputError(f"`env_config.{name}` should be {listed}, not {value!r}.")
    return value
