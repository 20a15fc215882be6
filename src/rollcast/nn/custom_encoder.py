"""A user's own encoder, and the consent that loading one needs."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from rollcast.errors import InputError
from rollcast.nn.inputs import Inputs
from rollcast.preprocessing.features import VECTOR
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings import references

_TRIAL_ROWS = 3


class EncoderMisfit(InputError):
    """The fault is the code's, not that of what was saved."""


class CustomEncoder(nn.Module):
    """Builds it, and tries it on blank rows: that tells its width, or why it does not fit."""

    def __init__(self, spec: PolicySpec, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        named, self._keys = spec.model.custom_encoder, list(shapes)
        self.name = spec.encoder_name
        kind = references.load(named, spec.python_path) if isinstance(named, str) else named
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise EncoderMisfit(f"The encoder `{self.name}` is not a subclass of torch.nn.Module.")
        blank = {
            key: torch.zeros(_TRIAL_ROWS, *shape, dtype=None if key == VECTOR else torch.uint8)
            for key, shape in shapes.items()
        }
        try:
            self.module = kind(dict(shapes), **spec.model.custom_encoder_config).eval()
            with torch.no_grad():
                outputs = self.module(blank)
        except Exception as error:
            raise EncoderMisfit(
                f"The encoder `{self.name}` does not fit observations of the shapes {shapes}: "
                f"{type(error).__name__}: {error}"
            ) from error
        is_tensor = isinstance(outputs, Tensor)
        if not (
            is_tensor and outputs.shape[:-1] == (_TRIAL_ROWS,) and outputs.dtype == torch.float32
        ):
            found = (
                f"{outputs.dtype} {list(outputs.shape)}" if is_tensor else type(outputs).__name__
            )
            raise EncoderMisfit(
                f"The encoder `{self.name}` should return float32 of shape [rows, features]. For "
                f"{_TRIAL_ROWS} rows it returned {found}."
            )
        self.features: int = outputs.shape[1]

    def forward(self, inputs: Inputs) -> Tensor:
        features: Tensor = self.module({key: inputs[key] for key in self._keys})
        return features


def with_code(document: dict[str, Any], encoder: Any, allow_code: bool) -> dict[str, Any]:
    """A stored policy or model, with the class in place of its encoder's name. Without the
    caller's consent, nothing that it names is imported."""
    spec = copy.deepcopy(document["spec"])
    own = spec.get("reading", spec)
    named = own.get("model", {}).get("custom_encoder")
    if named is None:
        if encoder is not None:
            raise InputError("This policy has no custom encoder, so `encoder` has no effect.")
        return document
    if encoder is None and not allow_code:
        raise InputError(
            f"This policy needs its own encoder, `{named}`, and loading that runs its code. If you "
            "trust it, allow that with `allow_code` (--allow-code), or pass the class as `encoder`."
        )
    if encoder is None or isinstance(encoder, str):
        encoder = references.load(encoder or named, own["python_path"])
    own["model"]["custom_encoder"] = encoder
    return document | {"spec": spec}
