"""Builds a dynamics network for a policy's observations, with a frozen encoder if it needs one."""

import dataclasses

import numpy as np
import torch

from rollcast import seeding
from rollcast.algorithms.dynamics.network import DynamicsNetwork, DynamicsSpec
from rollcast.algorithms.dynamics.settings import DynamicsSettings, FrozenEncoder
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError, prefixed
from rollcast.policy.actor import Actor
from rollcast.policy.documents import network_in, read_policy, with_code
from rollcast.policy.policy import policy_from
from rollcast.preprocessing.named_columns import require_listed
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import KIND, PolicySpec, layout
from rollcast.settings import shipped
from rollcast.settings.model import RNN_SETTINGS, ModelSettings


def build_network(settings: DynamicsSettings, source: PolicySpec, run_seed: int) -> DynamicsNetwork:
    encoder, reader = settings.encoder, ObservationReader(source)
    if encoder is None and reader.places:
        encoder = FrozenEncoder()
    saved = encoder_actor(settings)
    if saved:
        reading = _saved_encoder_spec(saved.spec, source)
    else:
        reading = _random_encoder_spec(encoder, source, reader)
    if reading.action_mask_source != "observation":  # masks from elsewhere do not concern the model
        reading = dataclasses.replace(reading, action_mask_source="none")
    spec = DynamicsSpec(reading, encoder is not None, source.action_space, settings.model)
    seed = seeding.draw_seed(seeding.generator(run_seed, seeding.Stream.WEIGHTS, 1))
    try:
        network = DynamicsNetwork(spec, seed)
    except InputError as error:
        cause = str(error).replace("model.conv_filters", "encoder.conv_filters")
        raise InputError(f"The dynamics model's encoder does not fit. {cause}") from None
    if saved and (trunk := network.embedding.trunk):
        weights = saved.network.trunk.state_dict()
        trunk.load_state_dict({name: weights[name] for name in trunk.state_dict()})
        network.embedding.normalizer.copy_(torch.from_numpy(np.array(saved.normalizer)))
    return network


def check_window_in_env(settings: DynamicsSettings, recipe: EnvRecipe) -> None:
    settings.check_window(recipe.time_limit(), f"`{recipe.name}` ends them after")


def encoder_actor(settings: DynamicsSettings) -> Actor | None:
    """Load the saved policy whose trunk is the encoder, if the settings name one."""
    if not (settings.encoder and settings.encoder.path):
        return None
    return saved_actor("encoder", settings.encoder.path, settings.encoder.allow_code)


def saved_actor(setting: str, path: str, allow_code: bool) -> Actor:
    with prefixed(f"`{setting}`:"):
        document = network_in(read_policy(shipped.local_path(path)))
        if document["spec"].get("kind") != KIND:
            raise InputError(f"{path} holds no actor-critic, such as PPO trains.")
        policy = policy_from(with_code(document, None, allow_code), np.random.default_rng(0))
        if setting == "acting_policy":
            require_listed(policy.columns.fields)
    assert isinstance(policy.actor, Actor)
    return policy.actor


def _random_encoder_spec(
    encoder: FrozenEncoder | None, source: PolicySpec, reader: ObservationReader
) -> PolicySpec:
    model = ModelSettings()
    if encoder:
        if encoder.conv_filters is not None and not reader.images:
            raise InputError("`encoder.conv_filters` has no effect: the observation has no image.")
        filters = encoder.conv_filters
        model = model.replace(
            fcnet_hiddens=[encoder.features],
            fcnet_activation="relu",  # the inputs are not normalised, and tanh would saturate
            conv_filters=source.model.conv_filters if filters is None else filters,
            conv_features=encoder.features,
            graph_features=encoder.features,
            graph_heads=1,
        )
    plain = {"frame_stack": 1, "normalize_observations": False, "standardize_images": False}
    return dataclasses.replace(source, model=model, **plain)  # type: ignore[arg-type]


def _saved_encoder_spec(saved: PolicySpec, source: PolicySpec) -> PolicySpec:
    def preprocessing(spec: PolicySpec) -> dict[str, object]:
        return {
            "observation_space": layout(spec.observation_space),
            "action_mask_source: observation": spec.action_mask_source == "observation",
            "grayscale": spec.grayscale,
            "resize": spec.resize,
            "frame_stack": min(spec.frame_stack, saved.frame_stack),  # older frames can be left out
        }

    for name, needed in preprocessing(saved).items():
        if needed != (found := preprocessing(source)[name]):
            raise InputError(
                f"The `encoder` does not fit the observations: it was trained with `{name}` "
                f"{needed}, and here it is {found}."
            )
    model = {k: v for k, v in saved.model if k not in (*RNN_SETTINGS, "use_lstm", "use_gru")}
    return dataclasses.replace(saved, model=ModelSettings.parse(model))
