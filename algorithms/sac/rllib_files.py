"""The rules for RLlib's experiment files with `run: SAC`."""

from typing import Any, ClassVar

from rollcast.algorithms.off_policy.rllib_files import OffPolicyTranslation
from rollcast.algorithms.sac.settings import SACSettings
from rollcast.settings import spellings
from rollcast.settings.model import UNUSED_MODEL_KEYS

_RATES = {
    "actor_learning_rate": "actor_lr",
    "critic_learning_rate": "critic_lr",
    "entropy_learning_rate": "alpha_lr",
}
_ONLY_VALUE = dict.fromkeys(
    ("use_state_preprocessor", "_deterministic_loss", "_use_beta_distribution"), False
)


def own_keys(key: str, value: Any) -> dict[str, Any] | None:
    """Return the settings that one of the old API stack's dicts stands for, if it is one."""
    if key == "optimization" and isinstance(value, dict):
        return {_RATES.get(name, f"{key}.{name}"): rate for name, rate in value.items()}
    if key == "policy_model_config" and isinstance(value, dict):
        return {"model": spellings.resolve_aliases(value, {}, UNUSED_MODEL_KEYS)}
    return None


class SACTranslation(OffPolicyTranslation):
    settings_class = SACSettings
    rllib_class = "ray.rllib.algorithms.sac:SAC"
    capacity = 1_000_000
    moved: ClassVar = OffPolicyTranslation.moved | {
        ("config", "Q_model"): ("config", "q_model_config"),
        ("config", "policy_model"): ("config", "policy_model_config"),
    }
    defaults: ClassVar = {
        "num_steps_sampled_before_learning_starts": 1500,
        "min_sample_timesteps_per_iteration": 100,
    }

    def _translate_model(self, config: dict[str, Any], is_new_stack: bool) -> None:
        model, given = config.get("model") or {}, config.pop("policy_model_config", None) or {}
        if (
            isinstance(model, dict) and not is_new_stack
        ):  # its two models have defaults of their own
            config.setdefault("q_model_config", {})
            model = {"fcnet_activation": "relu"} | model
        if isinstance(model, dict):
            config["model"] = model | (own_keys("policy_model_config", given) or {}).get(
                "model", {}
            )
        super()._translate_model(config, is_new_stack)

    def _translate_own_keys(self, config: dict[str, Any], is_new_stack: bool) -> None:
        super()._translate_own_keys(config, is_new_stack)
        config |= (own_keys("optimization", config.pop("optimization", {})) or {}) | config
        if config.get("target_entropy", "auto") is None:
            del config["target_entropy"]
        if is_new_stack:
            config.setdefault("actor_lr", 3e-5)
        self._tell_evaluation_is_greedy(config, "SAC")
        self._require_values(config, _ONLY_VALUE, "config")
