"""Encodes a policy's state as text that the client sends back, so that replicas keep none."""

import base64
import contextlib
import hashlib
import json
import math
from typing import Any

import numpy as np

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array

_CHECKSUM_BYTES = 12


class StateCodec:
    """Adds a checksum, not a signature, to catch a state that is damaged or another policy's."""

    def __init__(self, template: list[Array], fingerprint: bytes) -> None:
        parts = [("target", "<f8"), *((str(i), a.dtype, a.shape) for i, a in enumerate(template))]
        self._layout = np.dtype(parts)
        self._fingerprint = fingerprint

    def encode(self, state: list[Array], target_return: float | None, action: Any = None) -> str:
        """`action` is the answer, as JSON, if that is not the one that `state` remembers."""
        target = math.nan if target_return is None else target_return
        content = np.array((target, *state), self._layout).tobytes()
        content += b"" if action is None else json.dumps(action).encode()
        return base64.urlsafe_b64encode(self._checksum(content) + content).decode()

    def decode(self, text: str) -> tuple[list[Array], float | None, Any]:
        """Return what `encode` was given."""
        try:
            packed = base64.urlsafe_b64decode(text)
        except ValueError:
            packed = b""
        checksum, content = packed[:_CHECKSUM_BYTES], packed[_CHECKSUM_BYTES:]
        if checksum == self._checksum(content):
            with contextlib.suppress(ValueError, RecursionError):
                target, *state = np.frombuffer(content, self._layout, count=1)[0]
                rest = content[self._layout.itemsize :]
                action = json.loads(rest) if rest else None
                return state, None if math.isnan(target) else float(target), action
        raise InputError(
            "`state` is malformed, or is another policy's. Send back the last answer's, "
            "or null to begin an episode."
        )

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._fingerprint + content).digest()[:_CHECKSUM_BYTES]
