"""A `Policy` that acts with one of RLlib's `RLModule`s, through its connectors."""

import contextlib
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space, normalize_action

from rollcast import seeding
from rollcast.errors import InputError, NonFiniteError
from rollcast.policy.policy import Policy
from rollcast.policy.probabilities import Distribution
from rollcast.preprocessing.memory import State
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY, NetworkSpec
from rollcast.rllib import ray_private
from rollcast.rllib.stock import checkpoints, sampling
from rollcast.rllib.stock.lookback import Lookback, Steps, episode_of
from rollcast.settings.stock import StockSettings

ray_private.skip_module_config_warning()
_LONG_AFTER_TRAINING = 2**62  # as the time step, so that a schedule of exploration has ended


class Parts(NamedTuple):
    module: Any
    env_to_module: Any
    module_to_env: Any
    spec: NetworkSpec
    normalizes_actions: bool
    clips_actions: bool

    @classmethod
    def load(cls, folder: Path, config: AlgorithmConfig) -> "Parts":
        module: Any = RLModule.from_checkpoint(folder / checkpoints.MODULE)
        pair = (module.observation_space, module.action_space)
        # The connectors are beside the learners, unless there was a local env runner.
        places = (folder, folder / "env_runner", folder / "eval_env_runner")
        saved = next((each for each in places if (each / checkpoints.CONNECTORS[0]).is_dir()), None)
        if saved:
            pair = _constructor_arguments(saved / checkpoints.CONNECTORS[0])[0]
        parts = cls.around(module.eval(), config, pair)
        pipelines = (parts.env_to_module, parts.module_to_env)
        for name, pipeline in zip(checkpoints.CONNECTORS, pipelines, strict=True):
            if saved:
                pipeline.restore_from_path(saved / name)
        return parts

    @classmethod
    def around(cls, module: Any, config: AlgorithmConfig, pair: Any) -> "Parts":
        """Build new connectors for an env with this `pair` of spaces."""
        spaces = {"__env__": pair, "__env_single__": pair}
        env_to_module = config.build_env_to_module_connector(spaces=spaces, device="cpu")
        module_to_env = config.build_module_to_env_connector(spaces=spaces)
        ray_private.freeze_filters(env_to_module)
        spec = NetworkSpec(*pair)
        return cls(
            module,
            env_to_module,
            module_to_env,
            spec,
            config.normalize_actions,
            config.clip_actions,
        )


def _constructor_arguments(folder: Path) -> Any:
    return pickle.loads((folder / checkpoints.CONSTRUCTOR).read_bytes())["ctor_args_and_kwargs"]


class StockStep(NamedTuple):
    action: Any
    state: State
    extra: dict[str, Any]
    outputs: Array
    """A batch of one: what it sampled the action from. It is empty if that is unknown."""

    def action_of(self, episode: int, space: gym.Space[Any]) -> Any:
        return int(self.action) if isinstance(space, gym.spaces.Discrete) else self.action


class StockActor:
    """Acts for one episode at a time, on raw observations, as RLlib's env runner does."""

    reader_spec = target_return = None

    def __init__(self, parts: Parts) -> None:
        self._parts, self.spec = parts, parts.spec
        first_state = convert_to_numpy(parts.module.get_initial_state())
        self._lookback = Lookback(self.spec, first_state, self._module_inputs)

    def initial_state(self, episodes: int, target_return: float | None = None) -> State:
        if target_return is not None:
            raise InputError("Only a return-conditioned policy takes a `target_return`.")
        return self._lookback.initial_state()

    def _module_inputs(self, episode: Any, shared: dict[str, Any] | None = None) -> Any:
        return self._parts.env_to_module(
            rl_module=self._parts.module,
            batch={},
            episodes=[episode],
            explore=False,
            shared_data=shared,
        )

    def act(
        self, state: State, observation: Any, action: Any, reward: float | None, explore: bool
    ) -> StockStep:
        """`action`, if given, and `reward` are those of the step before."""
        module, space = self._parts.module, self.spec.action_space
        if action is not None:
            action = _as_member(space, action, "`prev_action`")
            if self._parts.normalizes_actions:
                action = normalize_action(action, get_base_struct_from_space(space))
        steps = self._lookback.steps_in(state, action, reward)
        observation = _as_member(self.spec.observation_space, observation, "The observation")
        episode, shared = episode_of(self.spec, steps, observation), dict[str, Any]()
        inputs = self._module_inputs(episode, shared)
        if explore:
            outputs = module.forward_exploration(inputs, t=_LONG_AFTER_TRAINING)
        else:
            outputs = module.forward_inference(inputs)
        if torch.as_tensor(outputs.get(Columns.ACTION_DIST_INPUTS, 0)).isnan().any():
            raise NonFiniteError("The network's output for this observation is not finite.")
        sampled_from = sampling.inputs_of(module, inputs, outputs) if explore else sampling.UNKNOWN
        outputs = self._parts.module_to_env(
            rl_module=module, batch=outputs, episodes=[episode], explore=explore, shared_data=shared
        )
        own = {key: _first_row(column) for key, column in outputs.items()}
        chosen, hidden = own.pop(Columns.ACTIONS), own.pop(Columns.STATE_OUT, {})
        later = Steps(
            total=steps.total + 1,
            observations=[*steps.observations, episode.get_observations(-1)],
            actions=[*steps.actions, chosen],
            rewards=[*steps.rewards, 0.0],
            hidden=hidden,
        )
        for_env = own.pop(Columns.ACTIONS_FOR_ENV, chosen)
        return StockStep(for_env, self._lookback.state_of(later), own, sampled_from)

    def distributions(self, outputs: Array) -> list[Distribution] | None:
        parts = self._parts
        if not sampling.is_rllibs_own(parts.module_to_env):
            return None
        scaling = (parts.normalizes_actions, parts.clips_actions)
        return sampling.distributions(parts.module, self.spec.action_space, outputs, *scaling)


def _first_row(column: Any) -> Any:
    """A column is a list of rows, or an array, or for a nested action an array for each part."""
    return column[0] if isinstance(column, list) else tree.map_structure(lambda a: a[0], column)


def _as_member(space: gym.Space[Any], value: Any, what: str) -> Any:
    """Turn lists, as they come from JSON, into what the env would have given."""

    def leaf(part: gym.Space[Any], given: Any) -> Any:
        if isinstance(given, bytes) or part.shape is None:
            return given  # for a connector to decode
        array = np.array(given, part.dtype)
        if array.shape != part.shape or not np.isfinite(array).all():
            raise ValueError
        if not isinstance(part, gym.spaces.Box) and array[()] not in part:
            raise ValueError
        return array[()]

    structure = get_base_struct_from_space(space)
    try:
        return tree.map_structure_up_to(structure, leaf, structure, value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{what} should be finite numbers that fit {space}.") from None


class StockPolicy(Policy):
    """Its `extra` holds the module's other outputs, such as `action_dist_inputs`."""

    acts_in_batches = False

    @classmethod
    def unpickled(cls, document: dict[str, Any]) -> dict[str, Any]:
        """Return the document with its config loaded. Call this only with the user's consent."""
        with checkpoints.written(document["pickles"]) as folder, _explained():
            config = AlgorithmConfig.from_state(_constructor_arguments(folder)[0][0])
        trained_with = document["trained_with"]
        if trained_with["settings"]["env"] is None:  # RLlib saved it outside Rollcast
            recipe = getattr(config.env, "recipe", None)
            env = recipe.settings.as_dict() if recipe else {"env": config.env}
            settings = StockSettings.defaults() | env | {"env_config": dict(config.env_config)}
            name = type(config).__name__.removesuffix("Config")
            trained_with = {"algorithm": name, "settings": settings}
        return document | {"config": config, "trained_with": trained_with}

    @classmethod
    def from_document(cls, document: dict[str, Any], rng: np.random.Generator) -> Policy:
        if not isinstance(document.get("config"), AlgorithmConfig):  # which no file can hold
            raise InputError("RLlib trained this policy, so it cannot be used here.")
        with checkpoints.written(document["pickles"]) as folder, _explained():
            return cls.of(Parts.load(folder, document["config"]), rng)

    @classmethod
    def of(cls, parts: Parts, rng: np.random.Generator) -> "StockPolicy":
        return cls({DEFAULT_POLICY: StockActor(parts)}, rng)  # type: ignore[dict-item]

    def _step(  # type: ignore[override]
        self,
        actor: StockActor,
        state: State,
        observation: Any,
        prev_action: Any,
        prev_reward: float | None,
        action_mask: Any,
        explore: bool | None,
    ) -> StockStep:
        if action_mask is not None:
            raise InputError("This policy takes no `action_mask` beside its observation.")
        with torch.no_grad(), torch.random.fork_rng([], enabled=bool(explore)):
            if explore:
                torch.default_generator.manual_seed(seeding.draw_seed(self._rng))
            return actor.act(state, observation, prev_action, prev_reward, bool(explore))

    def _extra(self, actor: StockActor, step: StockStep) -> dict[str, Any]:  # type: ignore[override]
        return step.extra


@contextlib.contextmanager
def _explained() -> Any:
    try:
        yield
    except (ImportError, AttributeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise InputError(
            f"RLlib's checkpoint cannot be loaded: {error}. It needs the Ray version and the "
            "modules that it was saved with."
        ) from error
