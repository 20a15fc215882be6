"""What is learned from the logs once for all policies: features, and the logs' own policy."""

import functools
import math
from typing import ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rollcast.algorithms.off_policy.objective import OffPolicyObjective
from rollcast.algorithms.off_policy.settings import OfflineSettings
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.critics import StackedLinear
from rollcast.nn.inputs import Batch
from rollcast.preprocessing.features import VECTOR
from rollcast.settings.schedules import Schedule

STATE, ACTION = "state", "action"
HAS_OUTCOME, IS_HELD_OUT = "has_outcome", "is_held_out"
FITS = 5
_WIDTH = 128
_DISCOUNTS = (0.7, 0.9, 0.97)
_PROBES = 32


class FeatureSettings(OfflineSettings):
    lr: Schedule = 1e-3
    """Adam's learning rate."""


class FeatureNetworks(nn.Module):
    """An MLP for each fit, from an observation and an action."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = StackedLinear(FITS, inputs, _WIDTH)
        self.second = StackedLinear(FITS, _WIDTH, _WIDTH)
        self.output = StackedLinear(FITS, _WIDTH, outputs)
        self.output.weight.data *= 0.1
        self.output.bias.data.zero_()

    def layers_of(self, fit: int, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Return one fit's first layer before its activation, and its last hidden one."""
        first, second = (
            functools.partial(functional.linear, weight=own.weight[fit].T, bias=own.bias[fit, 0])
            for own in (self.first, self.second)
        )
        embedded = first(pairs)
        return embedded, functional.silu(second(functional.silu(embedded)))

    def forward(self, pairs: Tensor) -> Tensor:
        hidden = functional.silu(self.first(pairs.expand(FITS, -1, -1)))
        outputs: Tensor = self.output(functional.silu(self.second(hidden)))
        return outputs


class FeatureObjective(OffPolicyObjective[FeatureSettings]):
    """An observation here is a logged observation with its action, and an action is its bins.

    The networks learn the Q-values of the logs' policy at several discounts. Another policy's
    values depend on more, so they also predict the reward, the ending and the next observation.
    `network` learns how often the logs take each bin, from the rows that are not held out.
    """

    info_columns: ClassVar[tuple[str, ...]] = (HAS_OUTCOME, IS_HELD_OUT)

    def __init__(self, network: ActorCritic, settings: FeatureSettings) -> None:
        super().__init__(network, settings)
        space = network.spec.observation_space
        assert isinstance(space, spaces.Dict)
        self._size = size = spaces.flatdim(space[STATE])
        outputs = 2 + size + _PROBES + len(_DISCOUNTS)
        self.networks = FeatureNetworks(spaces.flatdim(space), outputs)
        self.state |= {
            "frequencies": torch.randn(size, _PROBES) * 1.5 / math.sqrt(size),
            "phases": torch.rand(_PROBES) * 2 * math.pi,
            "discounts": torch.tensor(_DISCOUNTS),
            # The logs' statistics, which are filled in before training.
            "change_scale": torch.ones(size),
            "ending_scale": torch.ones(()),
            "reward_mean": torch.zeros(()),
            "reward_scale": torch.ones(()),
        }
        self.add_optimizer("feature_loss", self.networks, self.current["lr"])
        self.add_optimizer("policy_loss", network, self.current["lr"])

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        pairs, next_pairs, own = batch["obs"][VECTOR], batch["next_obs"][VECTOR], self.state
        goes_on, has_outcome = batch["discounts"][:, None], batch[HAS_OUTCOME][:, None]
        rewards, discounts = batch["rewards"][:, None], own["discounts"]
        state, next_state = pairs[:, : self._size], next_pairs[:, : self._size]
        with torch.no_grad():
            next_q = self.networks(next_pairs)[..., -len(_DISCOUNTS) :]
        q_targets = rewards * (1 - discounts) ** 0.7 + discounts * goes_on * next_q
        probes = torch.addmm(own["phases"], next_state, own["frequencies"]).cos()
        change = (next_state - state) * own["change_scale"] * (2 / math.sqrt(self._size))
        reward, ending, following, q = self.networks(pairs).split(
            [1, 1, self._size + _PROBES, len(_DISCOUNTS)], -1
        )
        next_targets = torch.cat([change, probes * (3 / math.sqrt(_PROBES))], 1)
        errors = [
            reward - 2 * (rewards - own["reward_mean"]) * own["reward_scale"],
            (ending - (1 - goes_on) * own["ending_scale"]) * has_outcome,
            (following - next_targets) * (has_outcome * goes_on),
            (q - q_targets) * has_outcome,
        ]
        log_probs = self.network.distribution(batch["obs"]).log_prob(batch["actions"])
        return {
            "feature_loss": torch.cat(errors, -1).square().sum(-1).mean(),
            "policy_loss": -(log_probs * (1 - batch[IS_HELD_OUT])).mean(),
        }
