"""Greedy episodes, played through `Policy` as any caller would play them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from rollcast.envs.recipe import Env
from rollcast.envs.steps import checked_reset, checked_step, observation_flattener
from rollcast.errors import InputError, NonFiniteError, notices
from rollcast.policy.policy import Policy
from rollcast.policy.spec import PolicySpec, layout

# A greedy policy can walk into a wall for ever, in an env where a sampling one would not.
STEP_LIMIT = 100_000


@dataclasses.dataclass(frozen=True)
class Episodes:
    returns: Sequence[float]
    lengths: Sequence[int]

    def metrics(self) -> dict[str, float]:
        """Under RLlib's names. All are NaN until an episode has ended."""
        returns, lengths = (np.array(v or [math.nan], float) for v in (self.returns, self.lengths))
        return {
            "episode_return_mean": float(returns.mean()),
            "episode_return_median": float(np.median(returns)),
            "episode_return_min": float(returns.min()),
            "episode_return_max": float(returns.max()),
            "episode_len_mean": float(lengths.mean()),
        }


def check_fits(policy: Policy | PolicySpec, env: Env) -> None:
    for space in ("observation_space", "action_space"):
        expected, found = layout(getattr(policy, space)), layout(getattr(env, space))
        if expected != found:
            raise InputError(
                f"The evaluation env has the `{space}` {found}, but the policy has {expected}."
            )


def play(
    policy: Policy, env: Env, name: str, episodes: int, seed: int, max_steps: int | None
) -> Episodes:
    """The first reset takes `seed`, and later episodes go on in that random stream."""
    flatten = observation_flattener(env, name)
    limit = max_steps or max(STEP_LIMIT, (env.spec and env.spec.max_episode_steps) or 0)
    returns, lengths = [], []
    for index in range(episodes):
        observation = checked_reset(env, None if index else seed, name)
        episode = policy.start_episode()
        reward, total, steps, over = None, 0.0, 0, False
        while not over and steps < limit:
            try:
                action = episode.act(observation, reward)
            except InputError:
                if np.isfinite(flatten(observation)).all():
                    raise
                raise _not_finite("observation", name, steps) from None
            observation, reward, terminated, truncated = checked_step(env, action, name)
            total, steps, over = total + reward, steps + 1, terminated or truncated
            if not math.isfinite(reward):
                raise _not_finite("reward", name, steps)
        if not over:
            notices.warning(
                "An evaluation episode was cut at %d steps. Set `max_episode_steps`.", limit
            )
        returns.append(total)
        lengths.append(steps)
    return Episodes(returns, lengths)


def _not_finite(what: str, name: str, step: int) -> NonFiniteError:
    return NonFiniteError(
        f"The env `{name}` gave a NaN or infinite {what} at step {step} of an evaluation episode."
    )
