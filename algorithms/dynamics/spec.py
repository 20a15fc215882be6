"""Everything that decides what a dynamics model's weights mean."""

import dataclasses
from typing import Any

from rollcast.algorithms.dynamics.model_settings import DynamicsNetworkSettings
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.spaces import Space
from rollcast.preprocessing.spec import PolicySpec, check_same, layout

KIND = "dynamics"


@dataclasses.dataclass(frozen=True)
class DynamicsSpec:
    reading: PolicySpec
    """How observations are read, and with `has_encoder` the trunk that embeds them."""
    has_encoder: bool
    action_space: Space
    model: DynamicsNetworkSettings

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "DynamicsSpec":
        return cls(
            PolicySpec.from_dict(values["reading"]),
            values["has_encoder"],
            spaces.build(values["action_space"]),
            DynamicsNetworkSettings.parse(values["model"], "model"),
        )

    @classmethod
    def saved_in(cls, document: dict[str, Any]) -> "DynamicsSpec":
        if document["spec"].get("kind") != KIND:
            algorithm = document["trained_with"]["algorithm"]
            raise InputError(f"This is a policy that {algorithm} trained, not a dynamics model.")
        return cls.from_dict(document["spec"])

    def as_dict(self) -> dict[str, Any]:
        return {
            "kind": KIND,
            "reading": self.reading.as_dict(),
            "has_encoder": self.has_encoder,
            "action_space": spaces.describe(self.action_space),
            "model": self.model.as_dict(),
        }

    def check_fits(self, saved: "DynamicsSpec") -> None:
        check_same(self._comparable(), saved._comparable())
        self.reading.check_fits(saved.reading)

    def _comparable(self) -> dict[str, Any]:
        return {
            "encoder": self.has_encoder,
            "action_space": layout(self.action_space),
            **{f"model.{name}": value for name, value in self.model},
        }
