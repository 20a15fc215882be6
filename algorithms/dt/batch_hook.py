"""The user's `before_learn_on_batch`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollcast.algorithms.dt.segmentation_buffer import Segments
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.errors import InputError
from rollcast.settings import references

_NAME = "`before_learn_on_batch`"


class BatchHook:
    """Called as RLlib called it, `hook(batch, workers, config)`, with as many as it needs.

    There are no workers, so that one is None. A hook that names `policy_id` gets it too.
    """

    def __init__(self, settings: DTSettings, config: Any = None) -> None:
        hook = settings.before_learn_on_batch
        if isinstance(hook, str):
            if not references.split(hook)[0]:
                raise InputError(f"{_NAME} should be like `my_hook.py:function`, not `{hook}`.")
            hook = references.load(hook, settings.python_path)
        if not callable(hook):
            raise InputError(f"{_NAME} should name a function, not {hook!r}.")
        self._hook: Callable[..., Any] = hook
        signature = inspect.signature(hook)
        self._takes_id = "policy_id" in signature.parameters
        wants_config = list(signature.parameters)[2:3] == ["config"]
        for count in (2,) if wants_config else range(3):
            self._others = (None, config)[:count]
            try:
                signature.bind(None, *self._others, **self._named(""))
                return
            except TypeError:
                continue
        raise InputError(f"{_NAME} should take a batch, but it takes {signature}.")

    def _named(self, policy_id: str) -> dict[str, str]:
        return {"policy_id": policy_id} if self._takes_id else {}

    def __call__(self, batch: Segments, policy_id: str) -> Segments:
        before = {name: (column.shape[1:], column.dtype) for name, column in batch.items()}
        result = self._hook(batch, *self._others, **self._named(policy_id))
        if not isinstance(result, Mapping) or not result.keys() >= before.keys():
            raise InputError(f"{_NAME} should return a batch with {', '.join(before)}.")
        changed = {name: np.array(result[name], dtype) for name, (_, dtype) in before.items()}
        count = changed["t"].shape[:1]
        for name, (shape, _) in before.items():
            if changed[name].shape != (*count, *shape) or not changed[name].size:
                raise InputError(
                    f"{_NAME} returned `{name}` of shape {changed[name].shape}. It should be "
                    f"(segments, {', '.join(map(str, shape))}), with at least one segment."
                )
        return changed
