"""The spec of a network: what it is built from, and whether saved weights fit it."""

import dataclasses
from typing import Any, Self

from gymnasium.spaces import Dict

from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.images import is_image
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.observations import leaves
from rollcast.preprocessing.spaces import Space
from rollcast.settings import references
from rollcast.settings.model import ModelSettings
from rollcast.settings.sections import MaskSource, NetworkSettings

KIND = "actor_critic"
DEFAULT_POLICY = "default_policy"  # RLlib's id for the only policy
_SPACES = ("observation_space", "action_space")
# These may differ from a saved policy's, or are compared only in part.
_NOT_COMPARED = (
    *("model", "observation_clip", "action_mask_source", "python_path"),
    *("global_state", "has_critic"),
)
_FOR_LEARNING = ("log_std_init", "max_seq_len", "_initializer", "_initializer_kwargs")


@dataclasses.dataclass(frozen=True)
class NetworkSpec:
    """The spaces and settings that a network is built from. They are saved with its weights."""

    observation_space: Space
    action_space: Space

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(**values | {key: spaces.build(values[key]) for key in _SPACES})

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {key: spaces.describe(getattr(self, key)) for key in _SPACES}

    @property
    def actor_space(self) -> Space:
        """The part of the observation that acting needs."""
        return self.observation_space

    def check_fits(self, saved: Self) -> None:
        """Refuse saved weights that would mean something else under this spec."""
        check_same(self._comparable(), saved._comparable())

    def _comparable(self) -> dict[str, Any]:
        return vars(self) | {key: layout(getattr(self, key)) for key in _SPACES}


@dataclasses.dataclass(frozen=True)
class PolicySpec(NetworkSpec):
    """The spec of an actor-critic."""

    model: ModelSettings
    normalize_observations: bool
    observation_clip: float | None
    normalize_actions: bool
    grayscale: bool
    resize: list[int] | None
    frame_stack: int
    standardize_images: bool
    action_mask_source: MaskSource
    python_path: list[str]  # where `model.custom_encoder` may be imported from
    global_state: dict[str, list[int]] | None = None  # the shapes that a central critic reads
    has_critic: bool = True  # whether the network also outputs the observation's value
    outputs_q_values: bool = False  # in place of logits. With a critic, it is a dueling network
    observation_groups: dict[str, list[str]] | None = None  # the `actor`'s and the `critic`'s keys

    @property
    def actor_space(self) -> Space:
        if not self.observation_groups:
            return self.observation_space
        keys = [*self.observation_groups["actor"]]
        keys += [MASK_KEY] * (self.action_mask_source == "observation")
        whole: Any = self.observation_space
        return Dict([(key, part) for key, part in whole.items() if key in keys])

    @property
    def has_critics_own_keys(self) -> bool:
        groups = self.observation_groups
        return groups is not None and groups["actor"] != groups["critic"]

    @classmethod
    def of(
        cls,
        settings: NetworkSettings,
        observations: Space,
        actions: Space,
        mask_source: MaskSource = "none",
    ) -> "PolicySpec":
        fields = dataclasses.fields(cls)[len(_SPACES) :]  # those with a default are no settings
        named = {
            f.name: getattr(settings, f.name) for f in fields if f.default is dataclasses.MISSING
        }
        named["action_mask_source"] = mask_source
        if not settings.model.custom_encoder:
            named["python_path"] = []
        return cls(observations, actions, **named)

    @classmethod
    def saved_in(cls, document: dict[str, Any]) -> "PolicySpec":
        if document["spec"].get("kind") != KIND:
            algorithm = document["trained_with"]["algorithm"]
            raise InputError(f"The saved weights do not fit: {algorithm}'s are no actor-critic's.")
        return cls.from_dict(document["spec"])

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        fields = {key: value for key, value in values.items() if key != "kind"}
        return super().from_dict(fields | {"model": ModelSettings.parse(values["model"], "model")})

    def as_dict(self) -> dict[str, Any]:
        model = self.model.as_dict() | {"custom_encoder": self.encoder_name}
        described = {"kind": KIND, **super().as_dict(), "model": model}
        if not self.observation_groups:
            del described["observation_groups"]
        return described

    @property
    def encoder_name(self) -> str | None:
        encoder = self.model.custom_encoder
        return references.name_of(encoder) if isinstance(encoder, type) else encoder

    def _comparable(self) -> dict[str, Any]:
        model = {name: value for name, value in self.model if not name.endswith(_FOR_LEARNING)}
        if not any(map(is_image, leaves(self.observation_space).values())):
            model |= {name: None for name in model if name.startswith("conv_")}
        return {
            **{k: value for k, value in super()._comparable().items() if k not in _NOT_COMPARED},
            "action_mask_source: observation": self.action_mask_source == "observation",
            **{f"model.{name}": value for name, value in model.items()},
            # Only the class's name is compared, since its file may have moved.
            "model.custom_encoder": self.encoder_name and references.split(self.encoder_name)[1],
        }


def check_same(current: dict[str, Any], saved: dict[str, Any]) -> None:
    for key, value in current.items():
        if value != saved[key]:
            raise InputError(
                f"The saved weights do not fit: they were trained with `{key}` {saved[key]}, and "
                f"here it is {value}."
            )


def layout(space: Space) -> str:
    """Describe a space without its Boxes' bounds, which may differ between variants of an env."""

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
