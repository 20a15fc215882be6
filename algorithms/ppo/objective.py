"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rollcast.algorithms.on_policy.objective import Objective
from rollcast.algorithms.ppo.settings import PPOSettings
from rollcast.engine import losses
from rollcast.engine.minibatches import ROW_WEIGHTS
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.distributions import Distribution
from rollcast.nn.inputs import Batch

_LR_FACTOR_RANGE = (0.01, 30.0)


class PPOObjective(Objective[PPOSettings]):
    """A subclass can replace `surrogate`, `value_loss` or `entropy_bonus`, or add to `loss`."""

    def __init__(self, network: ActorCritic, settings: PPOSettings) -> None:
        super().__init__(network, settings)
        # A factor on `kl_coeff`, so that a new `kl_coeff` still acts after a resume.
        self.state["kl_factor"] = torch.ones_like(self.current["kl_coeff"])
        if settings.desired_kl is not None:
            self.state["lr_factor"] = torch.ones_like(self.current["lr"])
        decay = self.current.get("ewma_decay")
        self._proximal = None if decay is None else self.add_target_network(decay)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        settings, current = self.settings, self.current
        distribution, values = self.network(batch["obs"])

        def weighted(rows: Tensor) -> Tensor:
            return rows * batch[ROW_WEIGHTS] if ROW_WEIGHTS in batch else rows

        log_probs = distribution.log_prob(batch["actions"])
        old, weights = batch, None
        if self._proximal:  # PPO-EWMA clips against a moving average, not the policy that acted
            proximal, _ = self._proximal(batch["obs"])
            old = {
                "action_logp": proximal.log_prob(batch["actions"]),
                "action_dist_inputs": proximal.inputs(),
            }
        elif "proximal_logp" in batch:
            old = batch | {"action_logp": batch["proximal_logp"]}
        if old is not batch:
            weights = losses.importance(old["action_logp"], batch["action_logp"], log_probs)
        log_ratio = log_probs - old["action_logp"]
        ratio = log_ratio.exp()
        surrogate = self.surrogate(batch, ratio)
        surrogate = surrogate if weights is None else weights * surrogate
        value_loss = weighted(self.value_loss(batch, values))
        terms = {
            "policy_loss": -weighted(surrogate).mean(),
            "weighted_vf_loss": current["vf_loss_coeff"] * value_loss.mean(),
        }

        has_bonus = settings.entropy_coeff != 0
        with torch.set_grad_enabled(has_bonus):
            entropy = weighted(self.entropy_bonus(batch, distribution))
        if has_bonus:
            terms["entropy_loss"] = -current["entropy_coeff"] * entropy.mean()

        if settings.use_kl_loss:
            kl = weighted(distribution.kl_from(old["action_dist_inputs"]))
            kl_coeff = current["kl_coeff"] * self.state["kl_factor"]
            terms["kl_penalty"] = kl_coeff * kl.mean()
            self.log(curr_kl_coeff=kl_coeff)
        else:
            kl = weighted(losses.approximate_kl(log_ratio.detach()))

        self.log(vf_loss=value_loss, entropy=entropy, mean_kl_loss=kl)
        if (clip := current.get("clip_param")) is not None:
            self.log(clip_fraction=weighted((ratio.detach() - 1).abs() > clip))
        return terms

    def surrogate(self, batch: Batch, ratio: Tensor) -> Tensor:
        """Return what the policy maximises in each row, given the action's probability ratio."""
        clip, dual_clip = self.current.get("clip_param"), self.current.get("dual_clip")
        return losses.clipped_objective(ratio, batch["advantages"], clip, dual_clip)

    def value_loss(self, batch: Batch, values: Tensor) -> Tensor:
        """Return the critic's loss in each row, which `vf_loss_coeff` weighs."""
        current = self.current
        return losses.value_loss(
            values,
            batch["value_targets"],
            batch["vf_preds"],
            huber_delta=current["huber_delta"] if self.settings.value_loss == "huber" else None,
            clip_range=current.get("value_clip_range"),
            cap=current.get("vf_clip_param"),
        )

    def entropy_bonus(self, batch: Batch, distribution: Distribution) -> Tensor:
        """Return the bonus of each row, which `entropy_coeff` weighs."""
        return distribution.entropy()

    def stop_after_epoch(self, metrics: dict[str, Tensor]) -> bool:
        return "target_kl" in self.current and bool(self._stops(metrics))

    def _stops(self, metrics: dict[str, Tensor]) -> Tensor:
        return metrics["mean_kl_loss"] > self.current["target_kl"]

    def _may_stop_early(self) -> bool:
        return self._replaces(PPOObjective.stop_after_epoch) or "target_kl" in self.current

    def _adapts_after_update(self) -> bool:
        is_replaced = self._replaces(PPOObjective.after_update)
        return is_replaced or self.settings.use_kl_loss or self.settings.desired_kl is not None

    def _is_row_mean(self) -> bool:
        return type(self) is PPOObjective and not self.settings.model.custom_encoder

    def after_update(self, metrics: dict[str, float]) -> None:
        self._scale_state(self._factors(metrics))

    def _factors(self, metrics: dict[str, float]) -> dict[str, float]:
        settings, factors = self.settings, {}
        if settings.use_kl_loss:
            kl = metrics["mean_kl_loss"]
            factors["kl_factor"] = losses.kl_coeff_change(kl, settings.kl_target)
        if settings.desired_kl is not None:
            kl = metrics["mean_kl_loss"]
            factors["lr_factor"] = losses.lr_change(kl, metrics["curr_desired_kl"])
        return factors

    def _scale_state(self, factors: Mapping[str, Tensor | float]) -> None:
        super()._scale_state(factors)
        if "lr_factor" in factors:
            self.state["lr_factor"].clamp_(*_LR_FACTOR_RANGE)
