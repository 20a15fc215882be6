"""Finds what would stop one of RLlib's own algorithms, without starting Ray or unpickling."""

import contextlib
import itertools
from typing import Any

import gymnasium as gym
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rollcast.envs.multi_agent.agents import is_multi_agent
from rollcast.envs.simulators.orders import needs_separate_envs
from rollcast.envs.steps import checked_reset
from rollcast.errors import InputError
from rollcast.rllib.algorithm import recipe_of
from rollcast.rllib.stock import resuming
from rollcast.rllib.stock.config import as_input_error
from rollcast.settings import user_code
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.storage.checkpoints import Checkpoint


def check_trial(phases: list[AlgorithmSettings], saved: Checkpoint | None) -> None:
    check(phases[0], saved.policy["weights"] if saved else None)
    for before, after in itertools.pairwise(phases):
        _valid_config(after)
        resuming.check_can_go_on(user_code.storable(before), after)
    if saved:
        resuming.check_can_go_on(saved.settings, phases[0])
    else:
        resuming.tell_of_unread_keys(phases[0])


def _valid_config(settings: AlgorithmSettings) -> Any:
    config = settings.rllib_config()
    with as_input_error():
        config.validate()
        config.get_evaluation_config_object().validate()
    step = config.algo_class.training_step
    is_rllibs = step.__module__.startswith("ray.")
    if config.is_offline and is_rllibs and "offline_data" not in step.__code__.co_names:
        raise InputError(
            f"RLlib's own {config.algo_class.__name__} would step the env and ignore `data` or "
            "`input`: only its old API stack learns from logs."
        )
    return config


def check(settings: AlgorithmSettings, saved_weights: dict[str, Any] | None = None) -> None:
    """Build the module for the env, and refuse `saved_weights` if they do not fit it."""
    config = _valid_config(settings)
    if config.is_multi_agent:
        return
    if config.env_runner_cls is not None or (settings.env is None and not config.is_online):
        return
    if settings.env is None:
        raise InputError("`env` is required.")
    recipe = recipe_of(settings.training_env())
    if is_multi_agent(recipe):
        raise InputError(
            f"`{recipe.name}` has several agents. RLlib's own env runners take those only from "
            "Python, with `policies` and `policy_mapping_fn`."
        )
    if recipe.is_simulator():
        raise needs_separate_envs("RLlib's own env runner", recipe.name)
    with contextlib.closing(recipe.make()) as env:
        observation, info = checked_reset(env, 0, recipe.name)
        try:
            weights = _module_for(config, env, observation, info).get_state()
        except Exception as error:
            while error.__context__ and "has been deprecated" in str(error):
                error = error.__context__  # type: ignore[assignment]  # RLlib hides the cause
            raise InputError(
                f"RLlib cannot build the module and connectors for `{recipe.name}`, with "
                f"{env.observation_space} and {env.action_space}. {type(error).__name__}: {error}"
            ) from None
    if saved_weights is not None:  # they may hold more, such as a learner's target networks
        check_fits(weights, saved_weights)


def _module_for(config: Any, env: gym.Env[Any, Any], observation: Any, info: Any) -> Any:
    """Do what an env runner does before its first action."""
    vector_env = gym.vector.SyncVectorEnv([lambda: env])
    vector_env.closed = True  # the caller closes the env
    pair = (env.observation_space, env.action_space)
    spaces = {"__env__": pair, "__env_single__": pair}
    pipeline = config.build_env_to_module_connector(env=vector_env, spaces=spaces, device="cpu")
    spaces[DEFAULT_MODULE_ID] = (pipeline.observation_space, env.action_space)
    module = config.get_rl_module_spec(spaces=spaces, inference_only=False).build()
    episode = SingleAgentEpisode(observation_space=pair[0], action_space=pair[1])
    episode.add_env_reset(observation, info)
    pipeline(rl_module=module, batch={}, episodes=[episode], explore=False, shared_data={})
    return module


def check_fits(weights: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, own in weights.items():
        if name not in saved or saved[name].shape != own.shape:
            found = f"the shape {saved[name].shape}" if name in saved else "no such part"
            raise InputError(
                f"The saved weights do not fit: `{name}` has the shape {own.shape} here, and "
                f"they have {found}."
            )
