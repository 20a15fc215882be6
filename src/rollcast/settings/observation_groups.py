"""The setting `observation_groups`: which keys of a Dict observation each network reads."""

from typing import Annotated

from pydantic import Field

from rollcast.settings.base import Items, Settings

_Keys = Annotated[Items[str], Field(min_length=1)]


class ObservationGroups(Settings):
    actor: _Keys
    """The keys that the actor reads. A trained policy needs no others."""
    critic: _Keys | None = None
    """The keys that the critics read. By default, the actor's."""
