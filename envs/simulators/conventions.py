"""Tells a simulator from a single env, and reads what each library's kind says about itself."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from rollcast.envs import signatures
from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Space


def layers(env: Any) -> list[Any]:
    """Return Gymnasium's wrappers around an env, outermost first, and then the env."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper | VectorWrapper) else [env]


def attribute(env: Any, name: str) -> Any:
    """Return an attribute of the outermost layer that has it, or None."""
    found = (getattr(layer, name, None) for layer in layers(env))
    return next((value for value in found if value is not None), None)


def has_base(kind: type, name: str) -> bool:
    """Ask by name, so that the library need not be imported."""
    return any(base.__name__ == name for base in kind.__mro__)


def may_make_simulator(factory: Callable[..., Any]) -> bool:
    """Whether a class or a function says, before it is called, that it makes a batch of envs."""
    is_known = isinstance(factory, type) and (
        issubclass(factory, VectorEnv) or has_base(factory, "VecEnv")
    )
    is_marked = getattr(factory, "is_vector_env", None) is True
    return is_known or is_marked or signatures.names(factory, "num_envs")


def is_simulator(env: Any, was_asked_for: bool = False) -> bool:
    """`was_asked_for` says that it was given a `num_envs`, so that even one env is a batch."""
    if isinstance(env, VectorEnv) or is_rsl_rl(env):
        return True
    count = attribute(env, "num_envs")
    if not (isinstance(count, int | np.integer) and hasattr(env, "step")):
        return False
    if was_asked_for:
        return True
    actions, single = getattr(env, "action_space", None), attribute(env, "single_action_space")
    if single is not None:
        return bool(count > 1 or actions != single)
    return bool(count > 1 and (getattr(actions, "shape", None) or (0,))[0] == count)


def is_rsl_rl(env: Any) -> bool:
    has_its_names = hasattr(env, "get_observations") and hasattr(env, "num_actions")
    return has_its_names and not isinstance(env, VectorEnv | gym.Env)


def declared_reset_mode(env: Any) -> Any:
    """`SyncVectorEnv` writes its mode into its envs' `metadata`, which other envs may share."""
    if (own := attribute(env, "autoreset_mode")) is not None:
        return own
    metadata = getattr(env, "metadata", None)
    is_own = isinstance(metadata, Mapping) and metadata is not gym.Env.metadata
    return metadata.get("autoreset_mode") if is_own else None  # type: ignore[union-attr]


def resets_in_next_step(env: Any, name: str) -> bool:
    declared = declared_reset_mode(env)
    is_robots = is_rsl_rl(env) or isinstance(env, gym.Env) or attribute(env, "is_vector_env")
    if declared is None and is_robots and not isinstance(env, VectorEnv):
        return False  # as in rsl_rl, Isaac Lab and mjlab
    mode = getattr(declared, "value", declared)
    if mode not in (AutoresetMode.NEXT_STEP.value, AutoresetMode.SAME_STEP.value):
        found = "does not say when it resets" if mode is None else f"has the reset mode {declared}"
        raise InputError(
            f'`{name}` {found}. Set its `metadata["autoreset_mode"]` to Gymnasium\'s '
            "`AutoresetMode.SAME_STEP` if the step that ends an episode also begins the next one, "
            "or to `AutoresetMode.NEXT_STEP` if the step after it does."
        )
    return bool(mode == AutoresetMode.NEXT_STEP.value)


def single_spaces(env: Any, count: int, observations: Any, name: str) -> tuple[Space, Space]:
    """Return one env's observation and action space. `observations` is a batch, as tensors."""
    seen = _space_of(observations, name)
    whole, actions = (_as_space(attribute(env, f"{k}_space")) for k in ("observation", "action"))
    is_batched = whole is None or _shapes(whole) != _shapes(seen)
    if is_rsl_rl(env):  # a wrapper may show the spaces of its env, whose observations it regroups
        whole, is_batched = None, len(getattr(actions, "shape", None) or ()) > 1
    own = _as_space(attribute(env, "single_observation_space"))
    if own is None:
        own = seen if whole is None else _unbatched(whole, count) if is_batched else whole
    if (single := _as_space(attribute(env, "single_action_space"))) is not None:
        return own, single
    if actions is not None:
        return own, _unbatched(actions, count) if is_batched else actions
    if is_rsl_rl(env):
        return own, spaces.Box(-np.inf, np.inf, (int(env.num_actions),))
    raise InputError(f"`{name}` has no Gymnasium `single_action_space`.")


def _as_space(space: Any) -> Any:
    """Convert mjlab's look-alikes of Gymnasium's spaces."""
    if space is None or isinstance(space, gym.Space):
        return space
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return spaces.Dict({key: _as_space(part) for key, part in parts.items()})
    if not hasattr(space, "low"):
        return None
    low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
    return spaces.Box(low, high)


def _space_of(batch: Any, name: str) -> Space:
    if isinstance(batch, dict):
        return spaces.Dict({key: _space_of(part, name) for key, part in batch.items()})
    if isinstance(batch, tuple):
        return spaces.Tuple([_space_of(part, name) for part in batch])
    if str(batch.dtype) == "torch.uint8":
        return spaces.Box(0, 255, tuple(batch.shape[1:]), np.uint8)
    return spaces.Box(-np.inf, np.inf, tuple(batch.shape[1:]))


def _shapes(space: Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _shapes(part) for key, part in space.items()}
    return list(map(_shapes, space)) if isinstance(space, spaces.Tuple) else space.shape


def _unbatched(space: Any, count: int) -> Any:
    """Undo Gymnasium's `batch_space`. A space with no row for each env is one env's already."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _unbatched(part, count)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_unbatched(part, count) for part in space])
    if (space.shape or ())[:1] != (count,):
        return space
    if isinstance(space, spaces.MultiDiscrete):
        kind: Any = spaces.Discrete if space.nvec.ndim == 1 else spaces.MultiDiscrete
        return kind(space.nvec[0], start=space.start[0])
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(space.shape[1:])
    return spaces.Box(space.low[0, ...], space.high[0, ...], space.shape[1:], space.dtype)


def wrapped(env: Any, wrap: Callable[[Any], Any], name: object) -> Any:
    try:
        result = wrap(env)
    except AssertionError as error:  # as Gymnasium's wrappers refuse a class or a reset mode
        cause = str(error) or "it needs one that resets in the next step"
        raise InputError(f"The wrapper `{name}` cannot go around this simulator: {cause}") from None
    if not is_simulator(result, was_asked_for=True):
        raise InputError(f"The wrapper `{name}` did not return a batched simulator.")
    return result
