"""With thousands of envs, the defaults that count env steps grow with their number."""

from rollcast.algorithms import DQNConfig, SACConfig
from rollcast.algorithms.dqn.settings import DQNSettings
from rollcast.experiment.spec import ExperimentSpec
from rollcast.settings import yaml_io

MANY = {"env": "CartPole-v1", "num_env_runners": 2, "num_envs_per_env_runner": 2048}
STRETCHED = {
    "rollout_fragment_length": 1,
    "updates_per_env_step": 0.25 / 32,
    "num_steps_sampled_before_learning_starts": 32_000,
    "min_sample_timesteps_per_iteration": 32_000,
    "target_network_update_freq": 16_000,
    "epsilon": [[0, 1.0], [320_000, 0.05]],
}


def test_defaults_by_hand_from_a_dict_and_from_the_builder():
    for settings in (DQNSettings.parse(MANY), DQNConfig().update_from_dict(MANY).settings()):
        assert {key: getattr(settings, key) for key in STRETCHED} == STRETCHED
        assert settings.replay_buffer_config.capacity == 256 * 4096
        assert settings.replay_buffer_config.is_prioritized
    few = DQNSettings.parse({"num_envs_per_env_runner": 128})
    assert all(map(few.is_default, (*STRETCHED, "replay_buffer_config")))


def test_a_given_value_stays_even_if_it_is_the_usual_default():
    given = {key: DQNSettings.defaults()[key] for key in (*STRETCHED, "replay_buffer_config")}
    for settings in (
        DQNSettings.parse(MANY | given),
        DQNConfig().update_from_dict(MANY | given).settings(),
    ):
        assert given.items() <= settings.as_dict().items()
    config = SACConfig().update_from_dict(MANY).training(training_intensity=64)
    assert config.settings().updates_per_env_step == 64 / 256


def dry_run(cli, tmp_path, values):
    (tmp_path / "file.yaml").write_text(yaml_io.dumps(values))
    done = cli("train", "file.yaml", "--dry-run")
    assert done.status == 0, done.err
    return yaml_io.loads(done.out, "")


def test_each_trial_of_a_sweep_gets_the_defaults_for_its_own_envs(cli, tmp_path):
    config = {"num_envs_per_env_runner": {"grid_search": [1, 4096]}}
    values = {"run": "DQN", "env": "CartPole-v1", "stop": {"env_steps": 10**6}, "config": config}
    spec = ExperimentSpec(dry_run(cli, tmp_path, values))
    trials = [spec.trial_spec(params).settings for params in spec.grid_points()]
    assert [each.updates_per_env_step for each in trials] == [0.25, 0.25 / 32]
    assert [each.replay_buffer_config.capacity for each in trials] == [100_000, 256 * 4096]


def test_rllibs_files_keep_rllibs_defaults(cli, tmp_path):
    entry = {"run": "DQN", "env": "CartPole-v1", "stop": {"timesteps_total": 10**6}}
    few, many = (
        dry_run(cli, tmp_path, {"name": entry | {"config": {"num_envs_per_worker": n}}})["config"]
        for n in (1, 256)
    )
    assert [key for key in STRETCHED if few[key] != many[key]] == ["updates_per_env_step"]
