"""Keep passwords and keys out of what people share: policies, reports, W&B and job listings.

A secret is the value of a key that is named like one, or a URL with a password. It is replaced by
`{from_env: ROLLCAST_...}`, so that whoever has the secret can still use the settings.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rollcast.errors import InputError
from rollcast.settings import arguments, overrides

HIDDEN = "<secret>"
Keys = tuple[Any, ...]

_PASSWORD = r"pass(word|wd|phrase|code)|(^|_)(pwd|pass|pin)"
_KEY = r"(api|access|secret|private|license|licence|account|signing|encryption|auth|ssh)_?key(_id)?"
_OTHER = r"secret|token|credential|(^|_)(auth|authorization|cookie|bearer|creds|connection_string)"
_SECRET_NAME = re.compile(rf"({_PASSWORD}|{_KEY}|{_OTHER})s?(_?\d+)?$")
_NAME_OF_A_NUMBER = re.compile(r"pass(word|wd|phrase|code)$")  # `secret: 7` is more likely a game's
_VOCABULARY = re.compile(r"(^|_)(pad|[be]os|cls|sep|unk|mask|start|end|stop|special)_tokens?$")
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_CONTAINERS = ("config", "params", "trained_with", "settings", "spec")  # files keep settings there
_SHORTEST_IN_TEXT = 4  # a shorter secret would match all over a message


def secrets_in(settings: Any) -> dict[Keys, Any]:
    """Return each secret that is written in nested settings, by the keys that lead to it."""
    return {keys: value for keys, value in _leaves(settings, ()) if _is_secret(keys, value)}


def redacted(settings: Any) -> Any:
    """Return the settings without their secrets. Keys may be dotted, as a trial's `params` are."""
    places = secrets_in(settings)
    return replaced(settings, {keys: {arguments.FROM_ENV: _variable(keys)} for keys in places})


def left_out_of(settings: Any) -> list[Keys]:
    """Return the places in which `redacted` has replaced a secret."""
    named = ((keys, arguments.variable_of(value)) for keys, value in _leaves(settings, ()))
    return [keys for keys, name in named if name and name == _variable(keys)]


def replaced(settings: Any, values: dict[Keys, Any]) -> Any:
    """Return the settings with these values put in. Only what leads to them is copied."""
    for keys, value in values.items():
        settings = _with(settings, keys, value)
    return settings


def redacted_text(text: str, settings: Any) -> str:
    """Hide in a message or a command the secrets of `settings`, and those that they name."""
    found = [str(value) for value in secrets_in(settings).values()]
    found += [os.environ.get(name, "") for name in _variables_in(settings)]
    found += [password for each in (*found, text) for password in _URL_PASSWORD.findall(each)]
    for secret in sorted(found, key=len, reverse=True):
        if len(secret) >= _SHORTEST_IN_TEXT:
            text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
    return text


def sets_a_secret(word: str) -> bool:
    """Whether a word of a command line is a `KEY=VALUE` override that holds a secret."""
    try:
        given = overrides.parse([word], notify=False)
    except InputError:
        return False
    return bool(secrets_in({".".join(keys): value for keys, value in given.items()}))


def redacted_command(words: Iterable[str]) -> list[str]:
    return [f"{w.partition('=')[0]}={HIDDEN}" if sets_a_secret(w) else w for w in words]


def _leaves(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, dict) and arguments.variable_of(value) is None:
        for key, item in value.items():
            yield from _leaves(item, (*keys, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, (*keys, index))
    else:
        yield keys, value


def _variables_in(settings: Any) -> list[str]:
    return [name for _, value in _leaves(settings, ()) if (name := arguments.variable_of(value))]


def _is_secret(keys: Keys, value: Any) -> bool:
    if type(value) not in (str, int) or value == "" or "dtype" in keys[-1:]:
        return False
    if isinstance(value, int):
        return _is_named(keys, _NAME_OF_A_NUMBER)
    return bool(_URL_PASSWORD.search(value)) or _is_named(keys, _SECRET_NAME)


@functools.lru_cache(4096)  # every checkpoint asks about the same keys
def _is_named(keys: Keys, pattern: re.Pattern[str]) -> bool:
    names = [_snake_case(name) for key in keys if isinstance(key, str) for name in key.split(".")]
    return any(pattern.search(name) for name in _users_names(names) if not _VOCABULARY.search(name))


def _users_names(names: list[str]) -> list[str]:
    """Return the keys that name an argument or a setting, and not an agent, a task or a column."""
    for index, name in enumerate(names):
        if name in arguments.FREE_FORM or name.endswith(("_kwargs", "model_config", "config_dict")):
            return names[index + 1 :]
    if names[:1] in (["methods"], ["envs"], ["resolved"]):  # a study's own names come first
        names = names[names.index("config") :] if "config" in names else []
    return [name for name in names if name not in _CONTAINERS][:1]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).strip("_").lower()


def _variable(keys: Keys) -> str:
    below = (name for key in keys for name in str(key).split(".") if name not in _CONTAINERS)
    return _snake_case("_".join(["rollcast", *below])).upper()


def _with(values: Any, keys: Keys, value: Any) -> Any:
    if not keys:
        return value
    copy = dict(values) if isinstance(values, dict) else list(values)
    copy[keys[0]] = _with(values[keys[0]], keys[1:], value)
    return tuple(copy) if isinstance(values, tuple) else copy
