"""Carries new checkpoints from `serve --watch` to the replicas on Ray Serve.

Replicas fetch them from an actor, so they need no access to the run, and one that is restarted
finds the current checkpoint. This module imports no torch, which keeps the actor small.
"""

import threading
from collections.abc import Callable
from typing import Any

import ray

_TIMEOUT_S = 10
Entries = dict[int, Any]  # references to the latest updates, by their serial numbers


class _LatestUpdates:
    def __init__(self) -> None:
        self._entries: Entries = {}

    def set(self, entries: Entries) -> None:
        self._entries = entries

    def get(self) -> Entries:
        return self._entries


class Publisher:
    def __init__(self, kept: int) -> None:
        remote: Any = ray.remote(num_cpus=0, max_restarts=-1)(_LatestUpdates)
        self.actor, self._kept = remote.remote(), kept
        self._entries: Entries = {}

    def publish(self, update: Any) -> None:
        latest = [*self._entries.items(), (max(self._entries, default=0) + 1, ray.put(update))]
        self._entries = dict(latest[-self._kept :])

    def send(self) -> None:
        """Call this again and again: an actor that has lost its node starts empty."""
        self.actor.set.remote(self._entries)


class Subscriber:
    def __init__(self, actor: Any, take: Callable[[Any], None]) -> None:
        self._actor, self._take = actor, take
        self._taken, self._lock = 0, threading.Lock()

    def fetch(self) -> None:
        """Call `take` with each update that is new, oldest first."""
        with self._lock:
            for serial, entry in ray.get(self._actor.get.remote(), timeout=_TIMEOUT_S).items():
                if serial > self._taken:
                    update = ray.get(entry, timeout=_TIMEOUT_S)
                    self._taken = serial  # one that cannot be used must not hold up the next
                    self._take(update)
