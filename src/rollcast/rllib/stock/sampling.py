"""Restates what RLlib's own modules sample their actions from, to give an action's probability."""

from typing import Any

import numpy as np
from ray.rllib.algorithms.dqn.default_dqn_rl_module import QF_PREDS, DefaultDQNRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian
from ray.rllib.utils.numpy import MAX_LOG_NN_OUTPUT, MIN_LOG_NN_OUTPUT

from rollcast.policy import probabilities
from rollcast.policy.probabilities import Distribution
from rollcast.preprocessing.action_spaces import ActionPart, action_parts
from rollcast.preprocessing.spaces import Array, Space

UNKNOWN = np.zeros((1, 0))


def inputs_of(module: Any, inputs: Any, outputs: dict[str, Any]) -> Array:
    """Return the parameters of the distribution that `forward_exploration` gave `outputs` for."""
    if _is_rllibs(type(module)) and isinstance(module, DefaultDQNRLModule):
        return np.asarray(module.compute_q_values(inputs)[QF_PREDS]).reshape(1, -1)
    if Columns.ACTIONS in outputs or Columns.ACTION_DIST_INPUTS not in outputs:
        return UNKNOWN  # the module drew the action by itself
    return np.array(outputs[Columns.ACTION_DIST_INPUTS].reshape(1, -1).numpy())


def is_rllibs_own(pipeline: Any) -> bool:
    """A user's connector may change the action in any way."""
    return all(_is_rllibs(type(connector)) for connector in pipeline.connectors)


def distributions(
    module: Any, space: Space, outputs: Array, normalizes: bool, clips: bool
) -> list[Distribution] | None:
    parts, kind = action_parts(space), module.get_exploration_action_dist_cls()
    if not (outputs.size and all(map(_is_rllibs, kind.__mro__[:2]))):
        return None
    if isinstance(module, DefaultDQNRLModule):
        epsilon = float(module.epsilon_schedule.get_current_value())
        legal = (outputs != 0) & (outputs > -np.inf)
        return [probabilities.Categorical.epsilon_greedy(parts[0], outputs, epsilon, legal, False)]
    if outputs.shape[1] != sum(sum(part.sizes) or 2 * part.width for part in parts):
        return None
    is_squashed = issubclass(kind, TorchSquashedGaussian)
    in_its_order = sorted(parts, key=lambda part: part.place)  # RLlib sorts a Dict's keys
    found = {
        part.place: _gaussian(part, own, normalizes, clips, is_squashed)
        if part.is_continuous
        else probabilities.of_logits(part, own)
        for part, own in probabilities.by_part(in_its_order, outputs, 2)
    }
    return [found[part.place] for part in parts]


def _gaussian(
    part: ActionPart, outputs: Array, normalizes: bool, clips: bool, is_squashed: bool
) -> Distribution:
    mean, log_std = np.split(outputs, 2, axis=1)
    if is_squashed:
        log_std = log_std.clip(MIN_LOG_NN_OUTPUT, MAX_LOG_NN_OUTPUT)
    low, high = (bound.ravel().astype(np.float64) for bound in (part.space.low, part.space.high))
    offset, scale = np.zeros_like(low), np.ones_like(low)
    if normalizes and part.space.is_bounded():
        offset, scale = (high + low) / 2, np.where(low < high, (high - low) / 2, 1)
    elif normalizes or not clips:
        low, high = -np.inf * scale, np.inf * scale
    if is_squashed:
        low, high = np.maximum(low, offset - scale), np.minimum(high, offset + scale)
    return probabilities.Gaussian(mean, log_std, offset, scale, low, high, is_squashed)


def _is_rllibs(kind: type) -> bool:
    return kind.__module__.startswith("ray.rllib.")
