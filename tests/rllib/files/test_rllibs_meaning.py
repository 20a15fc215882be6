"""A file or a script for RLlib's SAC, DQN, IQL or BC means what RLlib's own code makes of it."""

import itertools

import numpy as np
import pytest
import torch
from ray.rllib.algorithms import bc, dqn, iql, ppo, sac
from ray.rllib.algorithms.dqn.dqn import calculate_rr_weights

import rollcast
from helpers import ENVS, history, latest_weights, same_weights
from recordings import dial, save_npz
from replaying import NARROW, trainer_of
from rollcast import InputError, algorithms
from rollcast.experiment import resolve
from rollcast.settings import overrides

DIAL = f"{ENVS}:Dial"
ENV_OF = {"DQN": "CartPole-v1", "SAC": "Pendulum-v1", "PPO": "CartPole-v1", "BC": DIAL, "IQL": DIAL}
NEW_STACK = {"enable_rl_module_and_learner": True}
PLANT = """
import pathlib
import gymnasium as gym

class Plant(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        pathlib.Path(__file__).with_name("stepped").touch()
        return self.observation_space.low, float(action), True, False, {}
"""


def as_file(run, config, env=None, steps=1000):
    entry = {"run": run, "env": env or ENV_OF[run], "stop": {"timesteps_total": steps}}
    return {"name": entry | {"config": config}}


def trials_of(run, config):
    return [trial.settings for trial in resolve.load(as_file(run, config), {})[1]]


@pytest.fixture
def logs(tmp_path):
    return str(save_npz(tmp_path / "log.npz", dial()))


@pytest.mark.parametrize("learners", [0, 2])
@pytest.mark.parametrize(
    ("run", "theirs"),
    [
        *(("DQN", dqn.DQNConfig), ("SAC", sac.SACConfig), ("PPO", ppo.PPOConfig)),
        *(("BC", bc.BCConfig), ("IQL", iql.IQLConfig)),
    ],
)
def test_what_a_file_leaves_out_has_rllibs_default(logs, run, theirs, learners):
    config = theirs().learners(num_learners=learners)
    given = {"input": logs} if run in ("BC", "IQL") else {"num_envs_per_env_runner": 2}
    (settings,) = trials_of(run, NEW_STACK | given | {"num_learners": learners})
    others = {
        *("env", "seed", "model", "q_model_config", "input_config", "callbacks", *given),
        *("evaluation_config", "sample_timeout_s", "max_num_env_runner_restarts"),
        *("num_cpus_per_learner", "num_cpus_for_main_process", "gym_env_vectorize_mode"),
        *("num_gpus_per_learner", "num_gpus_per_env_runner"),
        *("store_buffer_in_checkpoints", "policies", "policy_mapping_fn"),
        *("min_train_timesteps_per_iteration", "target_entropy"),  # these have tests of their own
        *(["target_network_update_freq"] if run == "IQL" else []),
        *(["rollout_fragment_length"] if run != "PPO" else []),  # it decides the update ratio
    }
    own = {k: v for k, v in settings.as_dict().items() if k not in others and hasattr(config, k)}
    expected = {key: getattr(config, key) for key in own}
    if run == "DQN":
        expected["epsilon"] = list(map(list, config.epsilon))
    assert own == expected


def test_the_update_ratio_is_that_of_rllibs_turns():
    for intensity, runners, envs in itertools.product((None, 3, 20, 100), (0, 1, 3), (1, 2)):
        given = {"num_env_runners": runners, "num_envs_per_env_runner": envs}
        given |= {"training_intensity": intensity, "rollout_fragment_length": 4}
        samples, updates = calculate_rr_weights(dqn.DQNConfig().update_from_dict(given))
        (settings,) = trials_of("DQN", given)
        steps = samples * 4 * envs * max(runners, 1)
        assert settings.updates_per_env_step == pytest.approx(updates / steps), given


@pytest.mark.parametrize("space", [{"grid_search": [32, 64]}, {"uniform": [32, 64]}])
def test_a_searched_intensity_counts_the_local_runner_too(space):
    trials = trials_of("DQN", {"training_intensity": space, "num_env_runners": 1})
    assert {settings.updates_per_env_step for settings in trials} == {2, 4}


def test_an_iteration_of_the_new_stack_is_an_epoch(logs):
    updates = -(-len(dial()["reward"]) // 7)
    assert updates > 1
    for run in ("BC", "IQL"):
        (settings,) = trials_of(run, {"input": logs, "train_batch_size_per_learner": 7})
        assert settings.iteration_length == updates
    assert settings.target_network_update_freq == updates * 7  # once, after all of them
    (old,) = trials_of("BC", {"input": logs, "train_batch_size": 7})
    assert old.iteration_length == 1


@pytest.mark.parametrize(("config", "entropy"), [({}, 0.98 * np.log(2)), (NEW_STACK, -1)])
def test_sac_has_rllibs_losses(small, config, entropy):
    (settings,) = trials_of("SAC", config)
    own = {key: getattr(settings, key) for key in ("td_error_loss_fn", "target_entropy")}
    objective = trainer_of(small("SAC", env="CartPole-v1", **own)).objective
    obs, actions = {"vector": torch.zeros(8, 4)}, torch.zeros(8, dtype=torch.long)
    batch = {"obs": obs, "next_obs": obs, "actions": actions, "discounts": torch.zeros(8)}
    batch |= {"rewards": torch.linspace(-3, 3, 8), "weights": torch.linspace(0, 1, 8)}
    objective.temperature.log_alpha.data.fill_(1)
    terms, huber = objective.loss(batch), torch.nn.HuberLoss(reduction="none", delta=1.0)
    each = [huber(q, batch["rewards"]) for q in objective.critics(obs, actions)]
    assert terms["qf_loss"].item() == pytest.approx(sum(each).mul(batch["weights"]).mean().item())
    found = objective.network.distribution(obs).entropy().mean() - terms["alpha_loss"]
    assert found.item() == pytest.approx(entropy, abs=1e-5)


@pytest.mark.parametrize("run", ["DQN", pytest.param("SAC", marks=pytest.mark.slow)])
def test_with_input_only_the_logs_teach(tmp_path, run):
    actions = np.arange(40) % 2
    logs = {"obs": np.zeros((40, 1), np.float32), "action": actions, "reward": actions * 1.0}
    save_npz(tmp_path / "logs.npz", logs | {"terminated": np.ones(40, bool)})
    (tmp_path / "plant.py").write_text(PLANT)
    config = {"input": str(tmp_path / "logs.npz"), "num_workers": 2, "learning_starts": 40}
    config |= {"timesteps_per_iteration": 200, "rollout_fragment_length": 2, "seed": 0}
    config |= {"model_config": NARROW, "lr" if run == "DQN" else "critic_lr": 0.05}

    def trained(name, steps):
        file = as_file(run, config, f"{tmp_path}/plant.py:Plant", steps)
        return rollcast.train(file, out=tmp_path / name, local=True, progress=False)

    def resume(**changes):
        rollcast.resume(tmp_path / "half", overrides=changes, local=True, progress=False)

    assert trained("whole", 400).policy().compute_single_action([0.0]) == 1
    rows = history(tmp_path / "whole")
    assert [row["learners/default_policy/num_updates"] for row in rows] == [40, 50]
    trained("half", 200)
    with pytest.raises(InputError, match="offline_fraction"):
        resume(**{"stop.env_steps": 400, "config.offline_fraction": 0.5})
    resume(**{"stop.env_steps": 400})
    assert same_weights(latest_weights(tmp_path / "half"), latest_weights(tmp_path / "whole"))
    assert not (tmp_path / "stepped").exists()


def test_logs_alone_are_evaluated_in_the_env_if_asked(logs):
    config = algorithms.SACConfig().environment(DIAL).offline_data(input_=logs, offline_fraction=1)
    config.evaluation(evaluation_interval=1, evaluation_config={"input": "sampler"})
    config.training(model=NARROW, q_model_config=NARROW, learning_starts=0)
    algorithm = config.reporting(min_sample_timesteps_per_iteration=3).build_algo()
    result = algorithm.train()
    algorithm.stop()
    assert result["evaluation"]["env_runners"]["num_episodes"] == 10
    assert "env_runners" not in result
    with pytest.raises(InputError, match="`num_env_runners` has no effect"):
        config.env_runners(num_env_runners=1).settings()


@pytest.mark.parametrize(
    ("run", "keys", "expected"),
    [
        (
            "DQN",
            {"replay_buffer_config": {"prioritized_replay_alpha": 0.3, "learning_starts": 7}},
            {"replay_buffer_config.alpha": 0.3, "num_steps_sampled_before_learning_starts": 7},
        ),
        (
            "DQN",
            {"buffer_size": 99, "prioritized_replay": False, "prioritized_replay_eps": 1e-6},
            {
                "replay_buffer_config.capacity": 99,
                "replay_buffer_config.type": "EpisodeReplayBuffer",
            },
        ),
        (
            "DQN",
            {"exploration_config": {"final_epsilon": 0.07}, "noisy": False, "sigma0": 0.8},
            {"epsilon": [[0, 1], [10_000, 0.07]]},
        ),
        (
            "DQN",
            {"lr_schedule": [[0, 0.1], [9, 0]], "lr": 0.5, "hiddens": [5], "num_gpus": 0.5},
            {
                "lr": [[0, 0.1], [9, 0]],
                "model.head_fcnet_hiddens": [5],
                "num_gpus_per_learner": 0.5,
            },
        ),
        (
            "SAC",
            {"optimization_config": {"actor_learning_rate": 7e-4}, "no_done_at_end": True},
            {"actor_lr": 7e-4},
        ),
        (
            "SAC",
            {"Q_model": NARROW, "policy_model": {"fcnet_hiddens": [3]}, "min_iter_time_s": 1},
            {"q_model_config.fcnet_hiddens": [8], "model.fcnet_hiddens": [3]},
        ),
        (
            "BC",
            {"model": {"post_fcnet_hiddens": [4], "custom_model": None}, "num_workers": 2},
            {"model.head_fcnet_hiddens": [4]},
        ),
        (
            "PPO",
            {"entropy_coeff_schedule": [[0, 0.1], [9, 0]], "vf_share_layers": True},
            {"entropy_coeff": [[0, 0.1], [9, 0]], "model.vf_share_layers": True},
        ),
    ],
)
def test_python_takes_the_keys_that_files_take(logs, run, keys, expected):
    keys = keys | ({"input": logs} if run == "BC" else {})
    config = getattr(algorithms, f"{run}Config")().environment(ENV_OF[run]).training(**keys)
    for settings in (config.settings(), *trials_of(run, keys)):
        values = settings.as_dict()
        assert {key: overrides.get(values, tuple(key.split("."))) for key in expected} == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"exploration_config": {"type": "SoftQ"}}, "exploration_config.type: SoftQ"),
        ({"replay_buffer_config": {"capacty": 5}}, "Did you mean `capacity`"),
        ({"soft_horizon": True}, "soft_horizon"),
    ],
)
def test_python_refuses_what_files_refuse(keys, message):
    with pytest.raises(InputError, match=message):
        algorithms.DQNConfig().training(**keys)


@pytest.mark.parametrize(
    ("env", "status"), [("CartPole-v1", 0), ("MountainCarContinuous-v0", 0), ("Pendulum-v1", 2)]
)
def test_sac_needs_normalised_actions_only_where_they_differ(cli, tmp_path, env, status):
    (tmp_path / "file.yaml").write_text(
        f"a: {{run: SAC, env: {env}, stop: {{timesteps_total: 9999}}, "
        "config: {normalize_actions: false}}"
    )
    done = cli("train", "file.yaml", "--dry-run")
    assert done.status == status, done.err
