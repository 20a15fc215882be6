"""The policy that a server answers with. Another checkpoint can take over between two requests."""

import contextlib
import copy
from typing import Any

from rollcast.errors import InputError
from rollcast.serving.handlers import ActHandler, Acting

KEPT = 8
"""How many checkpoints of a stateful policy a server holds, for the episodes that they began."""


class CheckpointHandler(ActHandler):
    """Answers with one checkpoint, but leaves an episode to the earlier one that began it."""

    def __init__(self, document: dict[str, Any], acting: Acting) -> None:
        # States are tied to the weights, and RLlib keeps those in its own files.
        super().__init__(
            document | {"weights": document.get("pickles", document["weights"])}, acting
        )
        self.earlier: list[CheckpointHandler] = []

    def follow(self, previous: "CheckpointHandler") -> None:
        stateful = [each for each in (previous, *previous.earlier) if each._codecs]
        self.earlier = [each._alone() for each in stateful[: KEPT - 1]]

    def _alone(self) -> "CheckpointHandler":
        """Return a copy without the earlier handlers, so that the oldest can be freed."""
        alone = copy.copy(self)
        alone.earlier = []
        return alone

    def answer(self, body: dict[str, Any]) -> dict[str, Any]:
        if self.earlier and isinstance(state := body.get("state"), str):
            owner = next((each for each in (self, *self.earlier) if each._made(state)), self)
            return ActHandler.answer(owner, body)
        return super().answer(body)

    def _made(self, state: str) -> bool:
        for codec in self._codecs.values():
            with contextlib.suppress(InputError):
                codec.decode(state)
                return True
        return False


class ServedPolicy:
    def __init__(
        self, document: dict[str, Any], is_watched: bool = False, acting: Acting | None = None
    ) -> None:
        self.acting, self.is_watched = acting or Acting(), is_watched
        self.handler = CheckpointHandler(document, self.acting)

    @property
    def logged_as(self) -> dict[str, Any]:
        """What a log states of each policy."""
        return {name: own.describe(for_log=True) for name, own in self.handler.sources.items()}

    def switch_to(self, document: dict[str, Any]) -> None:
        """Any thread may call this. A request under way keeps the handler that it began with."""
        handler = CheckpointHandler(document, self.acting)
        handler.follow(self.handler)
        self.handler = handler

    async def catch_up(self) -> None:
        """Take over what other replicas may already answer with. One process has no others."""
