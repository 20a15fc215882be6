"""The actor-critic network."""

import torch
from torch import Tensor, nn

from rollcast.errors import InputError
from rollcast.nn.central_critic import CentralCritic
from rollcast.nn.distributions import Distribution
from rollcast.nn.graph_attention import Pointer
from rollcast.nn.heads import ActionHead, QHead, action_head
from rollcast.nn.inputs import Inputs
from rollcast.nn.layers import CNN, MLP, initialize, orthogonal
from rollcast.nn.runtime import reproducible
from rollcast.nn.trunk import Encoded, Trunk
from rollcast.preprocessing.features import GLOBAL, MASK, VECTOR
from rollcast.preprocessing.masks import ILLEGAL
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec

CRITIC_PARTS = ("critic_trunk", "critic_layers", "central_critic", "value_head")


class ActorCritic(nn.Module):
    """Takes preprocessed observations, one per row. A bare tensor stands for their `vector`."""

    def __init__(self, spec: PolicySpec, seed: int = 0) -> None:
        super().__init__()
        reader, model = ObservationReader(spec), spec.model
        _check_settings_apply(spec, reader)
        self.spec, is_shared = spec, model.vf_share_layers
        if spec.has_critic and spec.has_critics_own_keys:
            is_shared = False
        elif is_shared is None:
            is_shared = bool(reader.places) or spec.outputs_q_values or not spec.has_critic
        with reproducible(seed):
            self.trunk = Trunk(spec, reader)
            self.critic_trunk = None if is_shared else Trunk(spec, reader, "critic")
            head = (model.head_fcnet_hiddens, model.head_fcnet_activation)
            critics_features = (self.critic_trunk or self.trunk).features
            self.actor_layers = MLP(self.trunk.features, *head) if head[0] else None
            has_layers = self.actor_layers and spec.has_critic
            self.critic_layers = MLP(critics_features, *head) if has_layers else None
            features = [self.trunk.features, *model.head_fcnet_hiddens][-1]
            self.head: ActionHead = action_head(
                features, spec.action_space, model, spec.normalize_actions, reader.pointers
            )
            if spec.outputs_q_values:
                self.head = QHead(features, spec.action_space)
            self.pointer = Pointer(features, model.graph_features) if reader.pointers else None
            features = [critics_features, *model.head_fcnet_hiddens][-1]
            self.central_critic = CentralCritic(spec, features) if spec.global_state else None
            features = self.central_critic.features if self.central_critic else features
            self.value_head = orthogonal(nn.Linear(features, 1), 1.0) if spec.has_critic else None
            heads = (self.actor_layers, self.critic_layers, self.head.linear, self.value_head)
            initialize(heads, model, "head_fcnet")
        self.vector_size = reader.flatten.size * spec.frame_stack
        self.num_features = self.trunk.features
        num_trunks = 1 if is_shared else 2
        self.state_size = num_trunks * self.trunk.memory.state_size if self.trunk.memory else 0

    @property
    def device(self) -> torch.device:
        return self.head.linear.bias.device

    def forward(self, obs: Inputs | Tensor) -> tuple[Distribution, Tensor]:
        """Return the action distribution and the value of each row."""
        inputs, critic_trunk = _as_inputs(obs), self.critic_trunk
        encoded = self.trunk(inputs)
        values = self._values(critic_trunk(inputs) if critic_trunk else encoded, inputs)
        return self.head.distribution(self._outputs(encoded, inputs)), values

    def act(self, obs: Inputs | Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the action head's outputs for one step, and a recurrent network's next state."""
        inputs = _as_inputs(obs)
        encoded = self.trunk(inputs)
        state = encoded.next_state
        if self.state_size and self.critic_trunk:
            state = torch.cat([state, self.critic_trunk(inputs).next_state], 1)
        return self._outputs(encoded, inputs), state

    def values(self, obs: Inputs | Tensor) -> Tensor:
        inputs = _as_inputs(obs)
        return self._values((self.critic_trunk or self.trunk)(inputs), inputs)

    def distribution(self, obs: Inputs | Tensor) -> Distribution:
        """Like `forward` without the values, so a central critic needs no global state."""
        inputs = _as_inputs(obs)
        return self.head.distribution(self._outputs(self.trunk(inputs), inputs))

    def features(self, obs: Inputs | Tensor) -> Tensor:
        """Return the output of the actor's trunk, [rows, `num_features`], for a further head."""
        features: Tensor = self.trunk(_as_inputs(obs)).features
        return features

    def q_values(self, obs: Inputs | Tensor) -> Tensor:
        """Return the value of each action, legal or not. With a critic, that is V + A - mean(A)."""
        inputs, critic_trunk = _as_inputs(obs), self.critic_trunk
        encoded = self.trunk(inputs)
        outputs = self._outputs(encoded, {})
        if self.value_head is None:
            return outputs
        values = self._values(critic_trunk(inputs) if critic_trunk else encoded, inputs)
        return values[:, None] + outputs - outputs.mean(1, keepdim=True)

    def actor_and_critic(self) -> tuple[nn.Module, nn.Module]:
        """Return the layers that acting needs, and those that only the values need."""
        actor, critic = nn.ModuleDict(), nn.ModuleDict()
        for name, child in self.named_children():
            (critic if name in CRITIC_PARTS else actor)[name] = child
        return actor, critic

    def check_bf16(self, is_wanted: bool) -> None:
        layers = (isinstance(m, CNN) or (isinstance(m, MLP) and m.layers) for m in self.modules())
        if is_wanted and not any(layers):
            raise InputError(
                "`bf16` has no effect: this policy has no built-in CNN or hidden layer."
            )

    def _outputs(self, encoded: Encoded, inputs: Inputs) -> Tensor:
        x = self.actor_layers(encoded.features) if self.actor_layers else encoded.features
        outputs: Tensor = self.head.linear(x)
        if self.pointer:
            outputs = torch.cat([outputs, self.pointer(x, encoded.nodes)], 1)
        return torch.where(inputs[MASK], outputs, ILLEGAL) if MASK in inputs else outputs

    def _values(self, encoded: Encoded, inputs: Inputs) -> Tensor:
        if self.value_head is None:
            raise InputError("This network has no critic, so it gives no values.")
        x = self.critic_layers(encoded.features) if self.critic_layers else encoded.features
        if self.central_critic:
            if GLOBAL + VECTOR not in inputs:
                raise InputError("A central critic has values only in training, with the state.")
            x = self.central_critic(x, inputs)
        values: Tensor = self.value_head(x)
        return values.squeeze(-1)


def _as_inputs(obs: Inputs | Tensor) -> Inputs:
    return obs if isinstance(obs, dict) else {VECTOR: obs}


def _check_settings_apply(spec: PolicySpec, reader: ObservationReader) -> None:
    images, has_vector = reader.images.values(), reader.flatten.size > 0
    if not (has_vector or reader.places):
        raise InputError(f"The observation space {spec.observation_space} holds only a mask.")
    if spec.standardize_images and spec.model.custom_encoder:
        raise InputError("`standardize_images` has no effect beside `model.custom_encoder`.")
    if spec.model.vf_share_layers is not None and not spec.has_critic:
        raise InputError("`model.vf_share_layers` has no effect: this network has no value head.")
    if spec.model.vf_share_layers and spec.has_critics_own_keys:
        raise InputError(
            "`model.vf_share_layers` needs an actor and a critic with the same "
            f"`observation_groups`, and they are {spec.observation_groups}."
        )
    changed = [f"model.{name}" for name in spec.model.chosen()]
    switches = ("normalize_observations", "grayscale", "resize", "standardize_images")
    changed += [name for name in switches if getattr(spec, name)]
    if spec.frame_stack > 1:
        changed.append("frame_stack")
    state_has_image = len(spec.global_state or ()) > 1
    needs = {
        ("model.fcnet_",): ("nothing but images and graphs", has_vector or bool(spec.global_state)),
        ("model.conv_", "resize", "standardize_images"): (
            "no uint8 image",
            bool(images) or state_has_image,
        ),
        ("grayscale",): (
            "no colour image",
            any(image.is_greyed for image in images) or state_has_image,
        ),
        ("model.custom_",): ("nothing but graphs", has_vector or bool(images)),
        ("model.graph_",): ("no graph", bool(reader.graphs)),
        ("frame_stack",): ("nothing but graphs", has_vector or bool(images)),
        ("normalize_observations",): (
            "no Box, other than images and graphs" if reader.places else "no Box",
            reader.flatten.continuous.any(),
        ),
    }
    for prefixes, (lack, is_met) in needs.items():
        for name in changed:
            if name.startswith(prefixes) and not is_met:
                raise InputError(
                    f"`{name}` has no effect on the observation space {spec.observation_space}: "
                    f"it holds {lack}."
                )
