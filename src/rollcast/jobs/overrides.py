"""Checks the overrides of a resumed job, whose run may be where only the cluster can read it."""

import pydantic

from rollcast.settings import overrides as overriding
from rollcast.settings import search, spellings
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.base import UnknownSettings


def check_config(overrides: overriding.Overrides, schema: type[AlgorithmSettings]) -> None:
    """Refuse unknown keys and bad values. Whether one fits the other settings is left open."""
    for keys, value in overrides.items():
        config = overriding.apply({}, {keys: value}).get("config")
        if not isinstance(config, dict) or search.has_space(config):
            continue
        config = {key: own for key, own in config.items() if key not in spellings.INPUT_KEYS}
        try:
            schema.model_validate(config)
        except pydantic.ValidationError as error:
            for problem in error.errors():
                is_unknown = isinstance(problem.get("ctx", {}).get("error"), UnknownSettings)
                is_at_key = ("config", *problem["loc"])[: len(keys)] == keys
                if is_unknown or (is_at_key and not isinstance(value, dict)):
                    schema.parse(config, "config")  # raises it in Rollcast's words
