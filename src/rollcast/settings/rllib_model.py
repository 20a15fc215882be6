"""Translate RLlib's `DefaultModelConfig` into the keys of `ModelSettings`."""

from collections.abc import Mapping
from typing import Any

# These defaults of RLlib's differ from Rollcast's, so they are passed on.
_DEFAULTS_TO_KEEP = ("fcnet_hiddens", "vf_share_layers", "free_log_std")


def from_default_model_config(
    values: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """`values` has all of the dataclass's fields. A key that Rollcast lacks stays as it is."""
    return {k: v for k, v in values.items() if v != defaults[k] or k in _DEFAULTS_TO_KEEP}
