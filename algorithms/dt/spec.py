"""Everything that decides what a Decision Transformer's weights mean."""

import dataclasses
from typing import Any

from rollcast.algorithms.dt.settings import DTSettings
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.spaces import Space
from rollcast.preprocessing.spec import check_same, layout

KIND = "transformer"


@dataclasses.dataclass(frozen=True)
class DTSpec:
    observation_space: Space
    action_space: Space
    normalize_actions: bool
    max_seq_len: int
    horizon: int
    embed_dim: int
    num_layers: int
    num_heads: int
    return_conditioning: bool
    target_return: float | None
    """What to ask for when the caller does not say."""

    @classmethod
    def of(
        cls, settings: DTSettings, policy_id: str, observations: Space, actions: Space
    ) -> "DTSpec":
        assert settings.horizon, "settings are resolved before they are used"
        return cls(
            *(observations, actions, settings.normalize_actions),
            *(settings.model.max_seq_len, settings.horizon),
            *(settings.embed_dim, settings.num_layers, settings.num_heads),
            return_conditioning=settings.return_conditioning,
            target_return=next(iter(settings.targets_of(policy_id)), None),
        )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "DTSpec":
        built = {key: spaces.build(values[key]) for key in ("observation_space", "action_space")}
        return cls(**{**values, **built})

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "observation_space": spaces.describe(self.observation_space),
            "action_space": spaces.describe(self.action_space),
        }

    def _comparable(self) -> dict[str, Any]:
        return vars(self) | {
            "observation_space": layout(self.observation_space),
            "action_space": layout(self.action_space),
            "target_return": None,
        }


def specs_in(document: dict[str, Any]) -> dict[str, DTSpec]:
    """Those of a saved policy, by policy id."""
    if document["spec"].get("kind") != KIND:
        algorithm = document["trained_with"]["algorithm"]
        raise InputError(f"The saved weights do not fit: they are of {algorithm}, not of DT.")
    return {name: DTSpec.from_dict(s) for name, s in document["spec"]["policies"].items()}


def check_fits(
    specs: dict[str, DTSpec], document: dict[str, Any], any_horizon: bool = False
) -> None:
    """Refuse saved weights that would mean something else under these specs."""
    saved = specs_in(document)
    check_same({"policy ids": sorted(specs)}, {"policy ids": sorted(saved)})
    for policy_id, spec in specs.items():
        theirs = saved[policy_id]._comparable() | ({"horizon": spec.horizon} if any_horizon else {})
        check_same(spec._comparable(), theirs)
