import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms import Algorithm
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_parts
from helpers import ENVS, SMALL
from rollcast import InputError, Policy
from rollcast.algorithms import PPO, PPOConfig

RECURRENT = RLModuleSpec(rllib_parts.Recurrent, model_config={"width": 8, "max_seq_len": 5})


@pytest.fixture
def built(cluster, request):
    def built(config):
        algorithm = config.build_algo()
        request.addfinalizer(algorithm.stop)
        return algorithm

    return built


def small(config_class=PPOConfig, **changes):
    return config_class().update_from_dict(SMALL | {"evaluation_interval": 1} | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"rl_module_spec": RECURRENT},
        {"env_to_module_connector": rllib_parts.with_history, "num_env_runners": 1},
        pytest.param({"use_critic": False, "env": "Pendulum-v1"}, marks=pytest.mark.slow),
        {
            "learner_config_dict": {"a": 1},
            "normalize_observations": True,
            "model": {"use_lstm": True},
        },
    ],
    ids=["module", "connectors", "box", "filter"],
)
def test_a_loaded_policy_acts_as_the_evaluation_did(built, tmp_path, changes):
    config = small(**changes).evaluation(evaluation_duration=4)
    algorithm = built(config.environment(max_episode_steps=12))
    assert isinstance(algorithm, PPO)
    algorithm.train()
    algorithm.evaluate()
    saved = algorithm.save_to_path(tmp_path)
    with pytest.raises(InputError, match="allow_code"):
        Policy.load(saved)
    policy = Policy.load(saved, allow_code=True)

    runner, raw = algorithm.eval_env_runner, []
    env = runner.env.unwrapped.envs[0]
    runner.env.unwrapped.envs[0] = Spy(env, raw)
    episodes = runner.sample(num_episodes=runner.num_envs, explore=False)
    state, reward = policy.get_initial_state(), None
    for observation, action, next_reward in raw[: next(i for i, row in enumerate(raw) if not row)]:
        arguments = {"prev_reward": reward, "full_fetch": True}
        assert algorithm.compute_single_action(observation, state, **arguments)[0] == pytest.approx(
            action, abs=1e-5
        )
        chosen, state, extra = policy.compute_single_action(
            observation.tolist(), state, **arguments
        )
        assert chosen == pytest.approx(action, abs=1e-5)
        reward = next_reward
    logits = [each.get_extra_model_outputs("action_dist_inputs", -1) for each in episodes]
    assert any(np.allclose(extra["action_dist_inputs"], each, atol=1e-5) for each in logits)


class Spy(gym.Wrapper):
    """Records each step's raw observation, action and reward, and None at an episode's end."""

    def __init__(self, env, rows):
        super().__init__(env)
        self.rows = rows

    def reset(self, **options):
        self.observation, info = self.env.reset(**options)
        return self.observation, info

    def step(self, action):
        result = self.env.step(action)
        self.rows.append((self.observation, action, result[1]))
        self.rows.extend([None] if any(result[2:4]) else [])
        self.observation = result[0]
        return result


@pytest.mark.slow
def test_a_config_subclass_names_the_module_and_the_learner(built, caplog, tmp_path):
    class Own(PPOConfig):
        def get_default_rl_module_spec(self):
            return RECURRENT

        def get_default_learner_class(self):
            return rllib_parts.Shrinking

    config = small(Own, learner_config_dict={"weight": 10.0}, lr=1e-2).callbacks(
        rllib_parts.Counting
    )
    algorithm = built(config)
    first, second = algorithm.train(), algorithm.train()
    assert isinstance(algorithm.get_module(), rllib_parts.Recurrent)
    assert (
        second["learners"]["default_policy"]["size"] < first["learners"]["default_policy"]["size"]
    )
    assert second["env_runners"]["ends"] == second["env_runners"]["num_episodes_lifetime"]
    assert caplog.text.count("which is slower") == 1

    saved = algorithm.save_to_path(tmp_path)
    with pytest.raises(InputError, match="allow_code"):
        PPO.from_checkpoint(saved)
    for restored in (PPO.from_checkpoint(saved, allow_code=True), Algorithm.from_checkpoint(saved)):
        assert restored.train()["training_iteration"] == 3
        restored.stop()


def test_it_evaluates_greedily_and_acts_with_the_present_weights(built):
    config = small(env="FrozenLake-v1", evaluation_interval=None, grad_clip_by="value")
    config.environment(env_config={"desc": ["SG", "HH"], "is_slippery": False}, max_episode_steps=3)
    algorithm = built(config)
    for action, expected in ((2, 1), (1, 0)):  # right to the goal, or down into a hole
        weights = algorithm.get_weights()
        weights["default_policy"]["pi.net.mlp.0.weight"][:] = 0
        weights["default_policy"]["pi.net.mlp.0.bias"][:] = 0.1 * np.eye(4)[action]
        algorithm.set_weights(weights)
        assert algorithm.compute_actions({"a": 0}) == {"a": action}
        assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == expected


def test_rllib_gets_the_same_hyperparameters():
    ramp = {"schedule": "cosine", "start": 1.0, "env_steps": 6400}
    config = PPOConfig().environment("CartPole-v1").training(use_critic=False, lr=ramp, gamma=0.5)
    config.rl_module(model_config=DefaultModelConfig(log_std_clip_param=3))
    own = config.settings().resolved().rllib_config()
    assert (own.gamma, own.lambda_, own.minibatch_size, own.use_kl_loss) == (0.5, 0.95, 512, False)
    assert (own.lr[32], own.lr[-1]) == ([3200, pytest.approx(0.5)], [6400, 0])
    assert (own.model_config["fcnet_hiddens"], own.model_config["log_std_clip_param"]) == (
        [256, 256],
        3,
    )


def test_rllib_gets_rollcasts_unpadded_filters_as_such():
    config = small(use_critic=False, model={"conv_filters": [[4, 3, 2], [8, 3, 1, "same"]]})
    filters = config.settings().resolved().rllib_config().model_config["conv_filters"]
    assert filters == [[4, 3, 2, "valid"], [8, 3, 1, "same"]]


class OwnStep(PPO):
    def training_step(self):
        raise AssertionError


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        (PPO, {"dual_clip": 3}, "`dual_clip` needs Rollcast's own"),
        (PPO, {"model": {"use_gru": True}}, "`model.use_gru` needs Rollcast's own"),
        (PPO, {"model_config": {"fcnet_hidens": [8]}}, "Did you mean `fcnet_hiddens`"),
        (PPO, {"rl_module_spec": {"module_clas": "a.py:B"}}, "Did you mean `module_class`"),
        (PPO, {"env": f"{ENVS}:Match", "env_config": {"kind": "multi_binary"}}, "cannot build the"),
        (OwnStep, {}, "would ignore what OwnStep changes"),
    ],
)
def test_what_rllibs_ppo_would_ignore_is_refused(algorithm, changes, message):
    with pytest.raises(InputError, match=message):
        algorithm(SMALL | {"use_critic": False} | changes)


def test_python_takes_the_keys_that_files_take(caplog):
    config = (
        small().resources(num_gpus=0).debugging(log_level="ERROR").environment(render_env=False)
    )
    config.training(num_sgd_iter=3, kl_coeff=0, explore=True).validate()
    settings = PPOConfig.from_dict(config.to_dict()).settings()
    assert (settings.num_epochs, settings.use_kl_loss, settings.runs_on_rllib) == (3, False, False)
    assert "`log_level`, `render_env`" in caplog.text


def test_a_kl_coefficient_turns_the_penalty_on(build):
    for algorithm in (build(kl_coeff=0.2, kl_target=0.01), PPO(SMALL | {"kl_target": 0.01})):
        assert algorithm.train()["learners"]["default_policy"]["curr_kl_coeff"] == pytest.approx(
            0.2
        )
    assert not small(use_kl_loss=False).training(kl_coeff=0.2).settings().use_kl_loss
