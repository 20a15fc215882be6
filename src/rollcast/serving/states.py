"""A policy's state as text that the client carries, so that any replica can go on from it."""

import base64
import hashlib
import math

import numpy as np

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array

_CHECK_BYTES = 12


class StateCodec:
    """The check is no secret. It catches a state that was cut, changed or of other weights."""

    def __init__(self, template: list[Array], fingerprint: bytes) -> None:
        parts = [("target", "<f8"), *((str(i), a.dtype, a.shape) for i, a in enumerate(template))]
        self._layout, self._fingerprint = np.dtype(parts), fingerprint

    def encode(self, state: list[Array], target_return: float | None) -> str:
        target = math.nan if target_return is None else target_return
        content = np.array((target, *state), self._layout).tobytes()
        return base64.urlsafe_b64encode(self._check(content) + content).decode()

    def decode(self, text: str) -> tuple[list[Array], float | None]:
        """Return the state, and the target that its episode was asked for."""
        try:
            packed = base64.urlsafe_b64decode(text)
        except ValueError:
            packed = b""
        check, content = packed[:_CHECK_BYTES], packed[_CHECK_BYTES:]
        if len(content) != self._layout.itemsize or check != self._check(content):
            raise InputError(
                "`state` is malformed, or is another policy's. Send back the last answer's, "
                "or null to begin an episode."
            )
        target, *state = np.frombuffer(content, self._layout)[0]
        return state, None if math.isnan(target) else float(target)

    def _check(self, content: bytes) -> bytes:
        return hashlib.sha256(self._fingerprint + content).digest()[:_CHECK_BYTES]
