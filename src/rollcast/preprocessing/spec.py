"""Everything that decides what a policy's weights mean."""

import dataclasses
from typing import Any

from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.spaces import Space
from rollcast.settings import references
from rollcast.settings.model import ModelSettings
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.sections import MaskSource

KIND = "actor_critic"
DEFAULT_POLICY = "default_policy"  # RLlib's id for the only policy
_PREPROCESSING = (
    *("normalize_observations", "normalize_actions"),
    *("grayscale", "resize", "frame_stack", "standardize_images"),
)
_FOR_LEARNING = ("log_std_init", "max_seq_len")


@dataclasses.dataclass(frozen=True)
class PolicySpec:
    observation_space: Space
    action_space: Space
    model: ModelSettings
    normalize_observations: bool
    observation_clip: float | None
    normalize_actions: bool
    grayscale: bool
    resize: list[int] | None
    frame_stack: int
    standardize_images: bool
    action_mask_source: MaskSource
    python_path: list[str]
    """Where `model.custom_encoder` may be imported from."""

    @classmethod
    def of(
        cls,
        settings: SamplingSettings,
        observations: Space,
        actions: Space,
        mask_source: MaskSource = "none",
    ) -> "PolicySpec":
        named = {field.name: getattr(settings, field.name) for field in dataclasses.fields(cls)[2:]}
        named["action_mask_source"] = mask_source
        named["python_path"] = settings.python_path if settings.model.custom_encoder else []
        return cls(observations, actions, **named)

    @classmethod
    def saved_in(cls, document: dict[str, Any]) -> "PolicySpec":
        if document["spec"].get("kind") != KIND:
            algorithm = document["trained_with"]["algorithm"]
            raise InputError(f"The saved weights do not fit: {algorithm}'s are no actor-critic's.")
        return cls.from_dict(document["spec"])

    @classmethod
    def from_dict(cls, given: dict[str, Any]) -> "PolicySpec":
        values = {key: value for key, value in given.items() if key != "kind"}
        built = {
            "observation_space": spaces.build(values["observation_space"]),
            "action_space": spaces.build(values["action_space"]),
            "model": ModelSettings.parse(values["model"], "model"),
        }
        return cls(**{**values, **built})

    def as_dict(self) -> dict[str, Any]:
        return {
            "kind": KIND,
            **vars(self),
            "observation_space": spaces.describe(self.observation_space),
            "action_space": spaces.describe(self.action_space),
            "model": self.model.as_dict() | {"custom_encoder": self.encoder_name},
        }

    @property
    def encoder_name(self) -> str | None:
        given = self.model.custom_encoder
        return references.name_of(given) if isinstance(given, type) else given

    def check_fits(self, saved: "PolicySpec") -> None:
        """Refuse saved weights that would mean something else under this spec."""
        check_same(self._comparable(), saved._comparable())

    def _comparable(self) -> dict[str, Any]:
        return {
            "observation_space": layout(self.observation_space),
            "action_space": layout(self.action_space),
            "action_mask_source: observation": self.action_mask_source == "observation",
            **{name: getattr(self, name) for name in _PREPROCESSING},
            **{f"model.{name}": value for name, value in self.model if name not in _FOR_LEARNING},
            # By its name alone, since its file may have moved.
            "model.custom_encoder": self.encoder_name and references.split(self.encoder_name)[1],
        }


def check_same(own: dict[str, Any], saved: dict[str, Any]) -> None:
    for key, value in own.items():
        if value != saved[key]:
            raise InputError(
                f"The saved weights do not fit: they were trained with `{key}` {saved[key]}, and "
                f"here it is {value}."
            )


def layout(space: Space) -> str:
    """A space without the bounds of its Boxes, which may differ between variants of an env."""

    def name(description: dict[str, Any]) -> str:
        match description:
            case {"type": "Box", "shape": shape}:
                return f"Box{tuple(shape)}"
            case {"type": "Tuple", "spaces": parts}:
                return f"Tuple({', '.join(map(name, parts))})"
            case {"type": "Dict", "spaces": pairs}:
                return f"Dict({', '.join(f'{key!r}: {name(part)}' for key, part in pairs)})"
            case {"type": "Graph", "nodes": nodes, "edges": edges}:
                return f"Graph({name(nodes)}, {edges and name(edges)})"
        return str(spaces.build(description))

    return name(spaces.describe(space))
