import dataclasses
import inspect

import pytest
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig as RLlibPPOConfig
from ray.rllib.models import MODEL_DEFAULTS
from ray.tune.experiment.config_parser import _make_parser

from helpers import ROOT, history, rollcast
from rollcast.rllib.files.ppo import PPO_DEFAULTS
from rollcast.settings import rllib_keys, yaml_io

SAMPLES = ROOT.parent / "shared/data/rllib_experiments"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="RLlib's sample files are absent")


@pytest.fixture
def dry_run(cli, tmp_path):
    def dry_run(config=(), *overrides, **entry):
        entry = {"env": "CartPole-v1", "run": "PPO", "stop": {"timesteps_total": 9e4}, **entry}
        (tmp_path / "old.yaml").write_text(
            yaml_io.dumps({"name": {**entry, "config": dict(config)}})
        )
        return cli("train", "old.yaml", *overrides, "--dry-run")

    return dry_run


def translated(done):
    assert done.status == 0, done.err
    return yaml_io.loads(done.out, "")


def test_what_a_file_leaves_out_is_as_in_the_installed_rllib(dry_run):
    config, stock = translated(dry_run())["config"], RLlibPPOConfig()
    shared = {key for key in config if key in stock} - {"seed", "model", "evaluation_config"}
    differing = {key for key in shared if config[key] != stock[key]}
    # None changes what one agent learns: resources, the kind of vector env, handling faults, and
    # how the defaults for several agents are written.
    assert differing == {
        "policies",
        "policy_mapping_fn",
        "num_cpus_per_learner",
        "num_cpus_for_main_process",
        "num_gpus_per_learner",
        "num_gpus_per_env_runner",
        "gym_env_vectorize_mode",
        "callbacks",
        "sample_timeout_s",
        "max_num_env_runner_restarts",
    }
    assert PPO_DEFAULTS.keys() - shared == {"train_batch_size", "adam_epsilon"}
    model = {key: value for key, value in config["model"].items() if key in stock.model}
    assert (model["conv_filters"], stock.model["conv_filters"]) == ("auto", None)
    assert {key for key, value in model.items() if value != stock.model[key]} == {"conv_filters"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            {"num_workers": 0, "num_envs_per_worker": 5},
            {"num_env_runners": 0, "num_envs_per_env_runner": 5},
        ),
        ({"num_rollout_workers": 1, "num_env_runners": 1}, {"num_env_runners": 1}),
        ({"num_sgd_iter": 3, "sgd_minibatch_size": 50}, {"num_epochs": 3, "minibatch_size": 50}),
        ({"lr": 1, "lr_schedule": [[0, 0.1], [9, 0]]}, {"lr": [[0, 0.1], [9, 0]]}),
        ({"lr": 1, "lr_schedule": None}, {"lr": 1}),
        ({"entropy_coeff_schedule": [[0, 0.1]]}, {"entropy_coeff": [[0, 0.1]]}),
        (
            {"observation_filter": "MeanStdFilter"},
            {"normalize_observations": True, "observation_clip": None},
        ),
        ({"num_gpus": 0.5}, {"num_gpus_per_learner": 0.5, "num_learners": 0}),
        (
            {"num_gpus": 4, "sgd_minibatch_size": 400},
            {"num_learners": 4, "minibatch_size": 100, "train_batch_size_per_learner": 1000},
        ),
        ({"num_gpus": 2, "_fake_gpus": True}, {"num_learners": 2, "num_gpus_per_learner": 0}),
        (
            {"vf_clip_param": {"grid_search": [1, float("inf")]}},
            {"vf_clip_param": {"grid_search": [1, None]}},
        ),
        (
            {"lr": 1, "lr_schedule": {"grid_search": [None, [[0, 2]]]}},
            {"lr": {"grid_search": [1, [[0, 2]]]}},
        ),
        (
            {"observation_filter": {"grid_search": ["NoFilter", "MeanStdFilter"]}},
            {"observation_clip": None},
        ),
        ({"horizon": 50, "clip_rewards": True}, {"max_episode_steps": 50, "clip_rewards": True}),
        ({"use_kl_loss": False, "kl_coeff": 0.0}, {"use_kl_loss": False}),
        ({"vf_clip_param": float("inf")}, {"vf_clip_param": None}),
        (
            {"rollout_fragment_length": 1000, "use_gae": True},
            {"train_batch_size_per_learner": 4000, "rollout_fragment_length": 1000},
        ),
        ({"sample_batch_size": 20}, {"rollout_fragment_length": 20}),
        ({"use_gae": False, "lambda": 0.5}, {"use_gae": False, "lambda": 1}),
        ({"horizon": float("inf")}, {"max_episode_steps": None}),
        ({"num_cpus_per_worker": 0}, {"num_cpus_per_env_runner": 0.001}),
        ({"num_gpus": 8}, {"num_learners": 0, "num_gpus_per_learner": 1, "minibatch_size": 128}),
        (
            {"multiagent": {"policies": {}}, "callbacks": {"on_episode_end": None}},
            {"callbacks": []},
        ),
        ({"train_batch_size_per_learner": 512}, {"train_batch_size_per_learner": 512}),
    ],
)
def test_spellings(dry_run, old, new):
    config = translated(dry_run({"num_envs_per_worker": 2, **old}))["config"]
    assert {key: config[key] for key in new} == new


def test_the_entrys_other_keys(dry_run):
    config = {
        "seed": {"grid_search": [1, 2]},
        "vf_share_layers": True,
        "model": {"fcnet_hiddens": [8]},
    }
    done = dry_run(
        {**config, "framework": "tf2"}, checkpoint_freq=5, local_dir="~/x", time_budget_s=9
    )
    found = translated(done)
    assert (found["seeds"], found["checkpoint"]["interval"]) == ([1, 2], 5)
    assert found["sweep"]["time_budget_s"] == 9
    assert (
        found["config"]["model"]["vf_share_layers"],
        found["config"]["model"]["fcnet_hiddens"],
    ) == (True, [8])
    assert "`local_dir`, `framework`" in done.err


@pytest.mark.parametrize(
    ("metric", "interval", "key"),
    [
        ("episode_reward_mean", 0, "episode_return"),
        ("sampler_results/episode_reward_mean", None, "episode_return"),
        ("env_runners/episode_return_mean", 1, "training_return"),
        ("evaluation/env_runners/episode_return_mean", 1, "episode_return"),
        ("env_runners/num_env_steps_sampled_lifetime", None, "env_steps"),
        ("time_total_s", None, "time_s"),
        ("training_iteration", None, "iterations"),
    ],
)
def test_stop_metrics(dry_run, metric, interval, key):
    assert translated(dry_run({"evaluation_interval": interval}, stop={metric: 9}))["stop"] == {
        key: 9
    }


@pytest.mark.parametrize(
    ("config", "entry", "message"),
    [
        ({"soft_horizon": True}, {}, "`config.soft_horizon: True` changes learning"),
        ({}, {"keep_checkpoints_num": 2, "checkpoint_score_attr": "min-loss"}, "`min-loss`"),
        ({"model": {"use_attention": True}}, {}, "`config.model.use_attention"),
        ({"multiagent": {"policies": ["a"], "replay_mode": "lockstep"}}, {}, "`replay_mode`"),
        ({"num_sgd_itr": 1}, {}, "Did you mean `num_sgd_iter`"),
        ({"num_sgd_iter": 1, "num_epochs": 2}, {}, "contradict"),
        ({"framework": {"grid_search": ["tf", "torch"]}}, {}, "cannot be searched"),
        ({"evaluation_config": {"explore": True}}, {}, "evaluation_config.explore"),
        ({"clip_actions": {"grid_search": [True, False]}}, {}, "cannot be searched"),
        ({"normalize_actions": {"grid_search": [True, False]}}, {}, "clip_actions"),
        ({"normalize_actions": False}, {}, "clip_actions"),
        ({}, {"stop": {"episodes_total": 9}}, "`stop.episodes_total`"),
        ({}, {"stop": {"evaluation/episode_reward_mean": 9}}, "`evaluation_interval` is off"),
        ({}, {"run": "A3C"}, "`run: A3C`"),
        ({}, {"restore": "x"}, "`restore`"),
    ],
)
def test_what_would_change_learning_is_refused(dry_run, config, entry, message):
    done = dry_run(config, **entry)
    assert done.status == 2
    assert message in done.err


def test_overrides_of_schedules_and_of_stop_metrics(dry_run):
    config = {"lr": 0.5, "lr_schedule": [[0, 1]], "evaluation_interval": 1}
    stop = {"episode_reward_mean": 1, "evaluation/episode_reward_mean": 2}
    stop |= {"timesteps_total": 8, "agent_timesteps_total": 9}
    found = translated(
        dry_run(config, "stop.training_return=3", "config.lr_schedule=null", stop=stop)
    )
    assert found["stop"] == {"training_return": 3, "episode_return": 2, "env_steps": 8}
    assert found["config"]["lr"] == 0.5
    assert translated(dry_run(config, "config.lr=0"))["config"]["lr"] == 0


def test_overrides_take_either_spelling_and_can_mend_a_file(dry_run):
    config = {"num_workers": 9, "num_epochs": 9, "soft_horizon": True, "num_gpus": 1}
    changes = ["config.num_env_runners=0", "config.num_sgd_iter=2", "stop.env_steps=7"]
    found = translated(dry_run(config, *changes, "config.soft_horizon=false", "config.num_gpus=0"))
    own = [
        found["config"][key] for key in ("num_env_runners", "num_epochs", "num_gpus_per_learner")
    ]
    assert (own, found["stop"]) == ([0, 2, 0], {"env_steps": 7})


@pytest.mark.parametrize(
    ("text", "num_epochs"),
    [
        ("{run: PPO, stop: {timesteps_total: 9}, config: {env: CartPole-v1}}", 30),
        ("{env: CartPole-v1, config: {num_workers: 0}}", 30),
        ("{run_or_experiment: PPO, checkpoint_freq: 1, config: {env: CartPole-v1}}", 30),
        ("{env: CartPole-v1, run: PPO, stop: {}, config: {lambda_: 0.9}}", 4),
    ],
)
def test_a_file_with_no_name_is_rllibs_if_a_key_says_so(cli, tmp_path, text, num_epochs):
    (tmp_path / "file.yaml").write_text(text)
    done = cli("train", "file.yaml", "--dry-run")
    assert translated(done)["config"]["num_epochs"] == num_epochs
    assert ("read as RLlib's" in done.err) == (num_epochs == 30)


def test_an_old_key_does_not_give_rllibs_defaults_to_a_file_in_rollcasts_layout(cli, tmp_path):
    text = "{env: CartPole-v1, stop: {env_steps: 9}, config: {num_workers: 0}}"
    (tmp_path / "file.yaml").write_text(text)
    assert "Did you mean `num_env_runners`" in cli("train", "file.yaml", "--dry-run").err


def test_every_key_of_tunes_experiments_is_translated_left_out_or_refused(dry_run):
    functions = (tune.Experiment, tune.run_experiments)
    installed = {name for each in functions for name in inspect.signature(each).parameters}
    installed |= vars(_make_parser().parse_args([])).keys()
    shared = {"run", "stop", "config", "max_failures", "checkpoint_config"}
    groups = (rllib_keys.ENTRY_MOVED, rllib_keys.ENTRY_EXECUTION_ONLY, rllib_keys.ENTRY_REFUSED)
    assert installed.difference(shared, *groups) == {"experiments", "_remote"}

    left_out = dry_run(**dict.fromkeys(rllib_keys.ENTRY_EXECUTION_ONLY, "x"))
    assert translated(left_out)["stop"] == {"env_steps": 90_000}
    assert all(f"`{key}`" in left_out.err for key in rllib_keys.ENTRY_EXECUTION_ONLY)
    refused = dry_run(**dict.fromkeys(rllib_keys.ENTRY_REFUSED, "x"))
    assert refused.status == 2
    assert all(f"`{key}` is not supported" in refused.err for key in rllib_keys.ENTRY_REFUSED)
    unset = dict.fromkeys({*rllib_keys.ENTRY_REFUSED, *rllib_keys.ENTRY_MOVED})
    del unset["run_or_experiment"]
    assert not translated(dry_run(**unset)).get("sweep")
    found = translated(dry_run(repeat=2, max_concurrent_trials=1, max_failures=-1))
    assert (found["sweep"]["num_samples"], found["sweep"]["max_concurrent_trials"]) == (2, 1)
    assert found["max_failures"] == 10**9


TUNES_DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(tune.CheckpointConfig)
    if not field.name.startswith("_") and field.default != "DEPRECATED"
}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"checkpoint_freq": 0}, [10, 60, 3, 1]),
        ({"checkpoint_config": TUNES_DEFAULTS}, [10, 60, 3, 1]),
        ({"checkpoint_freq": 5}, [5, 1e9, 3, 1e9]),
        ({"checkpoint_config": {"checkpoint_frequency": 5, "num_to_keep": 2}}, [5, 1e9, 0, 2]),
        (
            {"keep_checkpoints_num": 2, "checkpoint_score_attr": "episode_reward_mean"},
            [10, 60, 2, 1],
        ),
    ],
)
def test_checkpoints(dry_run, entry, expected):
    done = dry_run(**entry)
    found = translated(done)["checkpoint"]
    assert [
        found[key] for key in ("interval", "interval_s", "keep_best", "keep_latest")
    ] == expected


def test_a_file_may_list_every_default_of_rllibs_old_model(dry_run):
    listed = {**MODEL_DEFAULTS, "vf_share_layers": False}
    assert (
        translated(dry_run({"model": listed}))["config"]["model"]
        == (translated(dry_run())["config"]["model"])
    )


def test_old_names_of_model_keys(dry_run):
    old = {"post_fcnet_hiddens": [8], "use_lstm": True, "lstm_use_prev_action_reward": True}
    old |= {"fcnet_weights_initializer": "normal_", "fcnet_weights_initializer_config": {"std": 2}}
    new = {"head_fcnet_hiddens": [8], "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
    new |= {"fcnet_kernel_initializer": "normal_", "fcnet_kernel_initializer_kwargs": {"std": 2}}
    model = translated(dry_run({"model": old}))["config"]["model"]
    assert {key: model[key] for key in new} == new


@pytest.mark.parametrize(
    ("config", "padding"),
    [
        ({"model": {}}, "same_but_last"),
        ({"model_config": {}}, "same"),
        ({"_enable_new_api_stack": True}, "same"),
        ({"_enable_rl_module_api": False, "num_learner_workers": 0}, "same_but_last"),
    ],
)
def test_the_padding_is_that_of_the_files_api_stack(dry_run, config, padding):
    model = translated(dry_run(config))["config"]["model"]
    assert (model["conv_padding"], model["conv_features"]) == (padding, None)


@pytest.mark.parametrize(
    ("env", "config", "env_config"),
    [
        ("PongNoFrameskip-v4", {}, {"repeat_action_probability": 0}),
        ("ALE/Pong-v5", {"env_config": {"frameskip": 1}}, {}),
        (
            "ALE/Pong-v5",
            {"model": {"dim": 42, "framestack": False}},
            {"maxpool": False, "img_height": 42, "img_width": 42, "stack_num": 1},
        ),
    ],
)
def test_atari(dry_run, env, config, env_config):
    found = translated(dry_run(config, env=env))
    assert (found["env"], found["config"]["env_config"]) == ("ALE/Pong-v5", env_config)
    assert found["config"]["frame_skip"] in (None, 4)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"use_critic": False}, "use_critic"),
        ({"timesteps_per_iteration": 9000}, "min_sample_timesteps_per_iteration"),
        ({"model": {"fcnet_use_layernorm": True}}, "model_config"),
    ],
)
def test_keys_that_need_rllibs_own_ppo_are_passed_on(dry_run, config, key):
    found = translated(dry_run(config, stop={"training_iteration": 2}))["config"]
    assert key in found
    assert found["model_config"]["fcnet_hiddens"] == [256, 256]


def test_callbacks_are_named_as_rllib_names_them(dry_run):
    name = "ray.rllib.callbacks.callbacks.RLlibCallback"
    assert translated(dry_run({"callbacks": name}))["config"]["callbacks"] == [name]


@needs_samples
@pytest.mark.parametrize(
    ("name", "status", "text"),
    [
        ("cartpole-ppo", 0, "fcnet_activation: linear"),
        ("pendulum-ppo", 0, "lambda: 0.1"),
        ("cartpole-ppo-grid-search-example", 0, "grid_search: [128, 256, 512]"),
        ("cartpole-ppo-hyperband", 0, "num_samples: 3"),
        ("atari-ppo", 0, "rollout_fragment_length: 100"),
        ("halfcheetah-ppo", 2, "`HalfCheetah-v2` is retired. Its successor is `HalfCheetah-v5`"),
        ("hopper-ppo", 2, "`Hopper-v1` is retired. Its successor is `Hopper-v5`"),
        ("repeatafterme-ppo-lstm", 2, "repeat_after_me_env"),
    ],
)
def test_rllibs_own_files(cli, tmp_path, name, status, text):
    done = cli("train", SAMPLES / f"{name}.yaml", "--dry-run")
    assert done.status == status
    assert text in (done.err if status else done.out)
    if not status:
        (tmp_path / "new.yaml").write_text(done.out)
        assert cli("train", "new.yaml", "--dry-run").out == done.out


@needs_samples
@pytest.mark.slow
@pytest.mark.parametrize(("name", "mark"), [("cartpole-ppo", 150), ("pendulum-ppo", -400)])
def test_rllibs_own_files_reach_their_marks(tmp_path, name, mark):
    rollcast("train", SAMPLES / f"{name}.yaml", "config.seed=0", "--out", tmp_path)
    assert history(tmp_path)[-1]["env_runners/episode_return_mean"] >= mark
