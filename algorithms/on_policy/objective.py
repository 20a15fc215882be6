"""The base class of a loss on the on-policy loop."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.collect.rollout import Rollout
from rollcast.engine.advantages import generalized_advantages, vtrace
from rollcast.engine.objective import BaseObjective
from rollcast.engine.trainer import UpdateRequest
from rollcast.errors import InputError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import Batch

SettingsT = TypeVar("SettingsT", bound=OnPolicySettings)


class Phase(NamedTuple):
    loss: Callable[[Batch], dict[str, Tensor]]
    every: int
    epochs: int


class RewardModel(Protocol):
    """Rewrites each rollout's rewards, and learns from the rollout in a loop of its own."""

    def rewrite(self, rollout: Rollout, request: UpdateRequest) -> tuple[Rollout, dict[str, Any]]:
        """Return the rollout that the objective learns from, and metrics."""

    def state(self) -> dict[str, Any]: ...

    def load_state(self, state: dict[str, Any]) -> None: ...

    def buffer_state(self) -> dict[str, Any]: ...

    def load_buffer(self, state: dict[str, Any] | None) -> str | None: ...


class Objective(BaseObjective[SettingsT]):
    """Subclass this and write `loss`. A tensor named `lr_factor` in `state` scales `lr`."""

    def __init__(self, network: ActorCritic, settings: SettingsT) -> None:
        super().__init__(network, settings)
        self._added_phase: Phase | None = None
        self._added_rewards: dict[str, RewardModel] = {}  # by their name in checkpoints and metrics

    def add_phase(
        self, loss: Callable[[Batch], dict[str, Tensor]], every: int, epochs: int = 1
    ) -> None:
        """After every so many iterations, minimise `loss` on the rollouts of those iterations.

        Its minibatches are like those of `self.loss`, but `action_logp`, `action_dist_inputs` and
        `vf_preds` come from the weights with which the phase begins.
        """
        if self._added_phase:
            raise InputError("An objective can call `add_phase` only once.")
        if min(every, epochs) < 1:
            raise InputError(f"`add_phase` needs counts of 1 or more, not {every} and {epochs}.")
        if self.network.trunk.graphs:
            raise InputError("`add_phase` cannot keep graph observations in a checkpoint.")
        self._added_phase = Phase(loss, every, epochs)

    @abc.abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Return named scalar terms for a minibatch. They are summed, minimised and logged.

        Every row is a real transition. The columns are `obs`, `actions`, `rewards`,
        `terminateds`, `truncateds`, what `advantages` returned, and from before the update
        `action_logp`, `action_dist_inputs` and `vf_preds`. `obs` is a dict for the network, in
        which `vector` holds whatever is no image, graph or mask.

        With `sample_while_learning`, `action_logp` is under the older weights that acted, and
        `proximal_logp` is under those from before the update.
        """

    def advantages(self, rollout: Batch) -> Batch:
        """Return `advantages`, `value_targets` and any other columns, each [time, env].

        `rollout` has the columns of `loss` in that shape (in `obs`, the two axes are one), with
        `vf_preds` and `next_vf_preds` from the current critic. Rows where `valid` is false are
        dropped afterwards. The last step of each fragment counts among the `truncateds`.
        """
        own = rollout["rewards"], rollout["vf_preds"], rollout["next_vf_preds"]
        arguments = (*own, *self._endings_and_factors(rollout))
        if "proximal_logp" in rollout:
            log_ratios = rollout["proximal_logp"] - rollout["action_logp"]
            advantages, targets = vtrace(*arguments, log_ratios)
            return {"advantages": advantages, "value_targets": targets}
        advantages = generalized_advantages(*arguments)
        return {"advantages": advantages, "value_targets": advantages + rollout["vf_preds"]}

    def gae(
        self,
        rollout: Batch,
        rewards: Tensor,
        values: Tensor,
        next_values: Tensor,
        gamma: Tensor | None = None,
    ) -> Tensor:
        """Return [time, env] advantages of another reward, such as a cost, given its critic's
        values of `obs` and `next_obs`. Each argument is [time, env], or flat as `obs` is."""
        valid = rollout["valid"]
        rewards, values, next_values = (
            each.reshape(valid.shape).where(valid, 0) for each in (rewards, values, next_values)
        )
        if not self.settings.use_gae:
            next_values = next_values.masked_fill(rollout["truncateds"], 0)
        rest = self._endings_and_factors(rollout, gamma)
        return generalized_advantages(rewards, values, next_values, *rest)

    def _endings_and_factors(
        self, rollout: Batch, gamma: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
        """Return the arguments of GAE that do not depend on the reward."""
        gamma = self.current["gamma"] if gamma is None else gamma
        lambda_ = self.current["lambda_"] if self.settings.use_gae else 1.0
        return rollout["terminateds"], rollout["truncateds"], gamma, lambda_

    def stop_after_epoch(self, metrics: dict[str, Tensor]) -> bool:
        """Return whether to skip the remaining epochs, given this one's means over all learners."""
        return False

    def _may_stop_early(self) -> bool:
        return self._replaces(Objective.stop_after_epoch)

    def _stops(self, metrics: dict[str, Tensor]) -> Tensor:
        """A built-in `stop_after_epoch` on tensors alone, which a pack runs for all members."""
        raise NotImplementedError()

    def _factors(self, metrics: dict[str, float]) -> dict[str, float]:
        """A built-in `after_update` is this and then `_scale_state`, which a pack batches."""
        return {}

    def _scale_state(self, factors: Mapping[str, Tensor | float]) -> None:
        for name, factor in factors.items():
            self.state[name].mul_(factor)

    def _is_row_mean(self) -> bool:
        """Whether all that `loss` returns and logs are means of what each row gives alone.

        A minibatch may then be split into chunks, or padded and given `ROW_WEIGHTS`. That cannot be
        known of a user's loss or encoder, which may use the statistics of a minibatch.
        """
        return False
