"""PPO on RLlib's own env runners and learners, for settings that need those."""

import functools
import inspect
import math
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms import ppo
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils import force_list

from rollcast.algorithms.ppo.settings import PPOSettings
from rollcast.distributed import cluster
from rollcast.distributed.placement import Placement
from rollcast.errors import InputError
from rollcast.policy.policy import Policy
from rollcast.preprocessing.spaces import build as build_space
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.rllib import ray_private
from rollcast.rllib.algorithm import RollcastAlgorithm
from rollcast.rllib.stock import config, rendezvous
from rollcast.rllib.stock.checkpoints import rllib_folder
from rollcast.rllib.stock.policy import Parts, StockPolicy
from rollcast.rllib.unsupported import Unsupported
from rollcast.settings import references, schedules
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.multi_agent import OVERRIDES

_SAME_MEANING = (
    *("gamma", "lambda_", "num_epochs", "train_batch_size_per_learner", "grad_clip"),
    *("vf_loss_coeff", "use_kl_loss", "kl_coeff", "kl_target", "normalize_actions"),
    *("rollout_fragment_length", "batch_mode"),
    *("evaluation_num_env_runners", "evaluation_parallel_to_training"),
    *("num_env_runners", "num_envs_per_env_runner", "num_cpus_per_env_runner"),
    *("sample_timeout_s", "metrics_num_episodes_for_smoothing"),
)
_CONVERTED = (
    *("lr", "entropy_coeff", "clip_param", "vf_clip_param", "minibatch_size", "clip_rewards"),
    *("gym_env_vectorize_mode", "model", "normalize_observations", "observation_clip"),
    "num_gpus_per_env_runner",
    *("policies", "policy_mapping_fn", "policies_to_train", "count_steps_by", OVERRIDES),
)
_COSINE_POINTS = 65


def config_of(settings: PPOSettings) -> ppo.PPOConfig:
    """Return RLlib's config with the same hyperparameters, and refuse those that it lacks."""
    _check_has_an_equivalent(settings)
    values = {name: getattr(settings, name) for name in _SAME_MEANING}
    mode, batch = settings.gym_env_vectorize_mode, settings.train_batch_size_per_learner
    values |= {
        "lr": _schedule(settings.lr),
        "entropy_coeff": _schedule(settings.entropy_coeff),
        "clip_param": math.inf if settings.clip_param is None else settings.clip_param,
        "vf_clip_param": settings.vf_clip_param or math.inf,
        "minibatch_size": settings.minibatch_size or math.ceil(batch / settings.num_minibatches),
        "clip_rewards": settings.reward_clipping or None,
        "gym_env_vectorize_mode": mode if mode == "async" else "sync",
        "clip_actions": True,
        "num_gpus_per_env_runner": settings.gpus.runner,
    }
    if settings.env is None and settings.is_default("num_envs_per_env_runner"):
        values["num_envs_per_env_runner"] = 1  # RLlib divides a runner's share of the batch by it
    values |= settings.rllib_values | {"model_config": _model_config(settings)}
    is_multi_agent = bool(settings.policies or settings.policy_mapping_fn)
    result: Any = config.configured(ppo.PPOConfig(RLlibPPO), settings, values, is_multi_agent)
    if is_multi_agent:
        _set_policies(result, settings)
    own = ray_private.env_to_module_builder(result)
    flattens = own is None and "rl_module_spec" not in settings.rllib_values
    clip = (settings.observation_clip or math.inf) if settings.normalize_observations else None
    connectors = functools.partial(_connectors, own, flattens, clip, is_multi_agent)
    result.env_runners(env_to_module_connector=connectors)
    return result  # type: ignore[no-any-return]


def _set_policies(result: Any, settings: PPOSettings) -> None:
    policies = {}
    for name, own in settings.policies.items():
        pair = (own.observation_space, own.action_space)
        policies[name] = PolicySpec(None, *(each and build_space(each) for each in pair))
    function = settings.policy_mapping_fn
    if isinstance(function, str):
        function = references.load(function, settings.python_path)
    given = {
        "policies": policies,
        "policy_mapping_fn": function,
        "policies_to_train": settings.policies_to_train,
        "count_steps_by": settings.count_steps_by,
    }
    with config.as_input_error():
        result.multi_agent(**{key: value for key, value in given.items() if value})
        result.rl_module(**{OVERRIDES: settings.algorithm_config_overrides_per_module})


def _check_has_an_equivalent(settings: PPOSettings) -> None:
    handled = {*_SAME_MEANING, *_CONVERTED, *AlgorithmSettings.model_fields}
    handled -= {"bf16"}
    names = [name for name in PPOSettings.model_fields if name not in handled]
    lacking = [name for name in names if not settings.is_default(name)]
    lacking += [
        name for name in ("compile", "deterministic_cuda") if getattr(settings, name) is True
    ]
    lacking += [] if isinstance(settings.clip_param, float | None) else ["clip_param as a schedule"]
    lacking += [
        f"policies.{k}" for k, own in settings.policies.items() if own.function or own.init_from
    ]
    model = settings.model
    known = {
        *config.MODEL_KEYS,
        "conv_padding",
        *([] if model.conv_features else ["conv_features"]),
    }
    lacking += [f"model.{key}" for key in model.chosen() if key not in known]
    if lacking:
        raise InputError(
            f"`{lacking[0]}` needs Rollcast's own env runners and learners, and "
            f"`{next(iter(settings.rllib_values))}` needs RLlib's. Choose one."
        )


def _model_config(settings: PPOSettings) -> dict[str, Any]:
    """A user's module gets only what the user gave. RLlib's default one gets Rollcast's sizes."""
    model, given = settings.model, settings.rllib_values.get("model_config", {})
    values = {k: value for k, value in model if k in config.MODEL_KEYS and not model.is_default(k)}
    if isinstance(filters := values.pop("conv_filters", "auto"), list):
        # RLlib pads each layer that does not say otherwise.
        paddings = [model.conv_padding.removesuffix("_but_last")] * (len(filters) - 1)
        paddings.append("same" if model.conv_padding == "same" else "valid")
        values["conv_filters"] = [[*f, own][:4] for f, own in zip(filters, paddings, strict=False)]
    if "rl_module_spec" not in settings.rllib_values:
        config.check_model_keys(given)
        values = {"fcnet_hiddens": model.fcnet_hiddens, "max_seq_len": model.max_seq_len} | values
    return values | dict(given)


def _schedule(schedule: schedules.Schedule) -> Any:
    if not isinstance(schedule, schedules.Ramp):
        return schedule
    count = _COSINE_POINTS if schedule.schedule == "cosine" else 2
    steps = np.unique(np.linspace(0, schedules.end_of(schedule), count).astype(int)).tolist()
    return [[step, schedules.value_at(schedule, step)] for step in steps]


def _connectors(
    own: Any,
    flattens: bool,
    clip: float | None,
    is_multi_agent: bool,
    env: Any,
    spaces: Any,
    device: Any,
) -> list[Any]:
    """Return the user's connectors, and those that do what Rollcast's preprocessing would."""
    connectors: list[Any] = []
    if own is not None:
        is_older_form = len(inspect.signature(own).parameters) == 1  # RLlib still takes it
        connectors += force_list(own(env) if is_older_form else own(env, spaces, device))
    space = getattr(env, "single_observation_space", None)
    if space is None and spaces and "__env_single__" in spaces:
        space = spaces["__env_single__"][0]
    parts = getattr(space, "spaces", {}).values() if is_multi_agent else [space]
    if flattens and not all(isinstance(part, gym.spaces.Box | None) for part in parts):
        connectors.append(FlattenObservations(multi_agent=is_multi_agent))
    if clip:
        connectors.append(MeanStdFilter(multi_agent=is_multi_agent, clip_by_value=clip))
    return connectors


class RLlibPPO(ppo.PPO):
    """RLlib's PPO, with the methods for acting that fail on its new API stack."""

    _acting: tuple[Parts, Policy] | None = None
    compute_actions: Any = RollcastAlgorithm.compute_actions
    export_policy_model: Any = Unsupported.export_policy_model
    export_policy_checkpoint: Any = Unsupported.export_policy_checkpoint
    add_policy: Any = Unsupported.add_policy
    remove_policy: Any = Unsupported.remove_policy

    def setup(self, config: Any) -> None:
        cluster.ensure(Placement({}, [], []))  # else RLlib starts one that listens to the network
        with rendezvous.for_rllibs_learners():
            super().setup(config)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # With no interval, RLlib would sample actions in the training envs.
        if self.eval_env_runner_group is None and self.config and self.config.env:
            self.eval_env_runner_group = EnvRunnerGroup(
                env_creator=self.env_creator, config=self.evaluation_config, logdir=self.logdir
            )
        return super().evaluate(*args, **kwargs)

    def compute_single_action(self, *args: Any, **kwargs: Any) -> Any:
        """See `Policy.compute_single_action`."""
        return self._policy.compute_single_action(*args, **kwargs)

    def get_policy(self, policy_id: str = DEFAULT_POLICY) -> Any:
        """Return a `Policy` that acts with the local env runner's module."""
        return self._policy.only(policy_id)

    def set_weights(self, weights: Any) -> None:
        learners: Any = self.learner_group
        learners.set_weights(weights)
        for group in filter(None, (self.env_runner_group, self.eval_env_runner_group)):
            group.sync_weights(from_worker_or_learner_group=learners, inference_only=True)

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        """Also takes a Rollcast run or checkpoint that holds RLlib's."""
        super().restore_from_path(str(rllib_folder(path) or path), *args, **kwargs)

    @property
    def _policy(self) -> Policy:
        runner: Any = self.env_runner
        if getattr(runner, "module", None) is None or self.config is None:
            raise InputError("No local env runner can act. Save, and use `Policy.load`.")
        if self.config.is_multi_agent:
            raise InputError("With several agents, RLlib's own PPO acts through `get_module`.")
        if self._acting is None:
            parts = Parts.around(runner.module, self.config, runner.get_spaces()["__env_single__"])
            rng = np.random.default_rng(self.config.seed)
            self._acting = parts, StockPolicy.of(parts, rng)
        parts, policy = self._acting
        parts.env_to_module.set_state(ray_private.env_to_module_of(runner).get_state())
        return policy
