import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray import tune

import recordings
import tiny_envs
from helpers import ENVS, python, same_weights, weights_of
from recordings import pick, save_csv, save_npz, save_parquet, table
from rollcast import InputError, NonFiniteError, Policy
from rollcast.algorithms import DT, PPO, DTConfig, MultiAgentSegmentationBuffer
from rollcast.envs.recipe import EnvRecipe
from rollcast.evaluation.evaluator import SingleAgentEvaluator

SMALL = {
    "seed": 0,
    "embed_dim": 16,
    "num_layers": 1,
    "model": {"max_seq_len": 3},
    "train_batch_size": 24,
    "min_train_timesteps_per_iteration": 72,
    "lr": 0.01,
}
NO_DROPOUT = dict.fromkeys(("embed_pdrop", "resid_pdrop", "attn_pdrop"), 0)
LEARNS = NO_DROPOUT | {"train_batch_size": 96, "min_train_timesteps_per_iteration": 96 * 200}
LENGTHS = [3, 9, 4, 7, 2, 8, 5, 6, 3, 4]


@pytest.fixture
def dt(request, tmp_path):
    """Build a small DT on the given columns."""

    def dt(columns=None, **changes):
        if changes.get("num_learners"):
            request.getfixturevalue("cluster")
        path = save_npz(tmp_path / "data.npz", columns or table(LENGTHS))
        algorithm = DTConfig().update_from_dict({**SMALL, "input_": path, **changes}).build_algo()
        request.addfinalizer(algorithm.stop)
        return algorithm

    return dt


def test_rllibs_former_calls_and_defaults(public, caplog):
    defaults = DTConfig()
    assert (defaults.embed_dim, defaults.num_layers, defaults.num_heads, defaults.lr) == (
        128,
        2,
        1,
        1e-4,
    )
    assert defaults.optimizer == {"weight_decay": 1e-4, "betas": [0.9, 0.95]}
    paths = {"paths": str(public / "rllib/pendulum/small.json"), "format": "json"}
    buffer = {"type": MultiAgentSegmentationBuffer, "capacity": 8}
    algorithm = (
        DTConfig()
        .environment(env="Pendulum-v1", clip_actions=True, normalize_actions=True)
        .framework("torch")
        .offline_data(input_="dataset", input_config=paths, actions_in_input_normalized=True)
        .training(train_batch_size=202, replay_buffer_config=buffer, model={"max_seq_len": 4})
        .training(num_layers=1, embed_dim=16, horizon=200, optimizer={"betas": (0.9, 0.99)})
        .evaluation(target_return=-120, evaluation_interval=1, evaluation_num_workers=1)
        .evaluation(evaluation_duration=2, evaluation_duration_unit="episodes")
        .evaluation(evaluation_config=DTConfig.overrides(input_="sampler", explore=False))
        .rollouts(num_rollout_workers=3, num_envs_per_worker=1)
        .resources(num_gpus=0)
        .debugging(log_level="ERROR")
        .exploration(explore=False)
        .reporting(min_train_timesteps_per_iteration=500)
        .build()
    )
    assert "`num_rollout_workers` is left out" in caplog.text
    result = algorithm.train()
    assert (result["num_updates_lifetime"], result["num_segments_trained_lifetime"]) == (3, 3 * 51)
    assert result["evaluation"]["env_runners"]["episode_len_mean"] == 200

    policy, obs = algorithm.get_policy(), np.zeros(3, np.float32)
    given = policy.get_initial_input_dict(obs)
    action, _, extra = algorithm.compute_single_action(input_dict=given)
    given = policy.get_next_input_dict(given, action, -10, obs, extra)
    assert algorithm.compute_single_action(input_dict=given)[2]["returns_to_go"] == -110
    algorithm.stop()


@pytest.mark.parametrize(("box", "targets"), [(False, [4, 8]), (True, [2, 4, 7])])
def test_it_learns_to_earn_each_target(dt, box, targets):
    env = {"env": tiny_envs.Dial, "env_config": {"box": box}, "evaluation_duration": 1}
    lr = {"lr_schedule": [[0, 0.01], [32 * 600, 0]], "warmup_updates": 100}
    algorithm = dt(recordings.dial(box), target_return=targets, **env, **LEARNS, **lr)
    for _ in range(3):
        algorithm.train()
    found = algorithm.evaluate()
    earned = [found["targets"][str(target)]["episode_return_mean"] for target in targets]
    assert earned == pytest.approx(targets, abs=0.4)
    assert found["env_runners"]["episode_return_mean"] == earned[0]


def test_filtered_cloning_copies_the_best_episodes(dt):
    cloning = {"top_fraction": 0.5, "return_conditioning": False}
    columns = recordings.dial()
    columns["reward"] = -columns["reward"]  # now action 1 is the better
    algorithm = dt(columns, env=tiny_envs.Dial, **cloning, **LEARNS)
    assert algorithm.train()["learners"]["default_policy"]["actions_loss"] < 0.05
    assert algorithm.evaluate()["env_runners"]["episode_return_mean"] == 4


def test_dict_observations_raw_or_already_flattened(dt, tmp_path):
    env, rows = tiny_envs.Nested(), []
    for seed in range(200):
        obs = env.reset(seed=seed)[0]
        nested = {"grid": obs["grid"].tolist(), "box": obs["box"].tolist()}
        rows.append((nested | {"z": {"1": obs["z"][1].tolist(), "0": obs["z"][0]}}, obs))
    columns = table([1] * 200) | {"action": np.array([obs["z"][0] - 1 for _, obs in rows])}
    flat = np.stack([gym.spaces.flatten(env.observation_space, obs) for _, obs in rows])
    raw = save_parquet(tmp_path / "raw", columns | {"obs": np.array([row for row, _ in rows])})
    trained = [
        dt(columns | {"obs": flat}, env=tiny_envs.Nested, evaluation_duration=40, **LEARNS | source)
        for source in ({}, {"input_": raw})
    ]
    for algorithm in trained:
        algorithm.train()
    assert same_weights(*map(weights_of, trained))
    assert trained[1].evaluate()["env_runners"]["episode_return_mean"] == 1


def test_defaults_and_scales_come_from_the_data_and_travel_with_the_policy(dt, tmp_path, caplog):
    columns = table([3, 2]) | {"reward": np.array([2.0, 0, 5, -9, 9])}
    columns["obs"][:, 1] = 3
    algorithm = dt(columns)
    assert (algorithm.config.horizon, algorithm.config.target_return) == (3, 7)
    assert "`horizon` is 3" in caplog.text
    assert "`target_return` is 7" in caplog.text
    network = Policy.load(algorithm.save_to_path(tmp_path / "saved")).actor.network
    np.testing.assert_allclose(network.observation_mean, columns["obs"].mean(0), rtol=1e-6)
    np.testing.assert_allclose(
        network.observation_deviation, [columns["obs"][:, 0].std(), 1], rtol=1e-6
    )
    assert network.return_scale == 9


def test_a_hook_sees_and_changes_each_batch_and_held_out_episodes_stay_out(dt):
    columns, seen = table(LENGTHS), []
    columns["obs"][:, 0] = columns["episode_id"]

    def hook(batch, workers=None, config=None):
        assert (config.embed_dim, batch["obs"].shape) == (16, (32, 3, 2))
        seen.extend(batch["obs"][:, -1, 0].tolist())
        return batch | {"actions": np.ones_like(batch["actions"])}

    algorithm = dt(columns, before_learn_on_batch=hook, held_out_fraction=0.2, **LEARNS)
    result = algorithm.train()
    assert result["learners"]["default_policy"]["actions_loss"] < 0.05
    held_out = set(range(10)) - set(seen)
    assert len(held_out) == 2

    errors, policy = [], algorithm.get_policy()
    for obs, actions, rewards in (recordings.episodes_of(columns)[index] for index in held_out):
        state, steps = policy.get_initial_state(target_return=sum(rewards)), []
        for t, action in enumerate(actions):
            before = {"prev_action": actions[t - 1], "prev_reward": rewards[t - 1]} if t else {}
            _, state, _ = policy.compute_single_action(obs[2 * t : 2 * t + 2], state, **before)
            state[1][-1] = action
            names = ("obs", "actions", "returns_to_go", "t")
            batch = {k: torch.from_numpy(v)[None] for k, v in zip(names, state, strict=True)}
            batch["actions"], batch["attention_masks"] = (
                batch["actions"][..., 0].long(),
                batch["t"] >= 0,
            )
            batch["returns_to_go"] = batch["returns_to_go"][..., None]
            logits = algorithm.get_module().forward_inference(batch)["action_dist_inputs"][0]
            steps += torch.nn.functional.cross_entropy(
                logits, batch["actions"][0], reduction="none"
            )[-t - 1 :].tolist()
        errors += steps
    assert result["held_out_loss"] == pytest.approx(np.mean(errors), rel=1e-4)


def test_a_stream_passes_over_every_episode_and_holds_only_its_capacity(dt):
    columns, batches = table(LENGTHS), []
    columns["obs"][:, 0] = columns["episode_id"]
    dt(
        columns,
        replay_buffer_config={"capacity": 2},
        held_out_fraction=0,
        min_train_timesteps_per_iteration=24 * 60,
        before_learn_on_batch=lambda batch: batches.append(set(batch["obs"][:, -1, 0])) or batch,
    ).train()
    assert max(map(len, batches)) == 2
    assert set().union(*batches) == set(range(10))


def test_a_failed_iteration_leaves_the_weights(dt):
    calls = []

    def spoil(batch):
        calls.append(1)
        return batch | {"obs": batch["obs"] * (np.nan if len(calls) == 2 else 1)}

    algorithm = dt(before_learn_on_batch=spoil)
    with pytest.raises(NonFiniteError, match="`actions_loss` became nan in optimiser step 2"):
        algorithm.train()
    assert np.isfinite(algorithm.train()["held_out_loss"])


def test_one_transformer_for_each_policy(dt, tmp_path):
    columns = recordings.dial()
    columns["policy_id"] = np.where(columns["action"] == 1, "low", "high.v2")
    algorithm = dt(columns, env=tiny_envs.Dial, evaluation_duration=1, **LEARNS)
    assert algorithm.train()["learners"].keys() == {"low", "high.v2"}
    found = algorithm.evaluate()
    assert {k: v["episode_return_mean"] for k, v in found["policies"].items()} == {
        "low": 4,
        "high.v2": 8,
    }
    saved = algorithm.save_to_path(tmp_path / "saved")
    policy = Policy.load(saved)
    assert policy.start_episode(policy_id="low").act([0]) == 1
    assert Policy.load(saved, policy_id="high.v2").compute_single_action([0])[0] == 2
    assert algorithm.compute_single_action([0], policy_id="high.v2")[2]["returns_to_go"] == 8
    with pytest.raises(InputError, match="`policy_id` is needed: the policies are low, high.v2"):
        policy.start_episode()


def test_batched_evaluation_plays_as_the_loaded_policy_does(dt, tmp_path):
    algorithm = dt(
        table(LENGTHS, features=4) | {"obs": np.zeros((51, 4))}, env="CartPole-v1", horizon=9
    )
    recipe = EnvRecipe(algorithm.config.settings().evaluation_env())
    policy = Policy.load(algorithm.save_to_path(tmp_path / "saved"))
    played = SingleAgentEvaluator.of(algorithm.get_policy(), recipe, num_envs=32).play(40, 5)
    assert played[:3] == SingleAgentEvaluator.of(policy, recipe).play(3, 5)
    lengths = [each.result.length for each in played]
    assert len(lengths) == 40
    assert len(set(lengths)) > 1
    assert max(lengths) > 9
    code = "import sys; sys.modules['ray'] = None; from rollcast import Policy\n"
    code += "print(Policy.load(sys.argv[1]).start_episode(3).act([0, 1, 0, 1]))"
    assert int(python(code, tmp_path / "saved")) == policy.start_episode(3).act([0, 1, 0, 1])


RESUME = """
import sys
from rollcast.algorithms import DT
algorithm = DT.from_checkpoint(sys.argv[1])
algorithm.train(), algorithm.train()
algorithm.save_to_path(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("capacity", "learners"), [(None, 0), (3, 0), pytest.param(2, 2, marks=pytest.mark.slow)]
)
def test_two_iterations_a_restore_and_two_more_equal_four(dt, s3, tmp_path, capacity, learners):
    changes = {"lr_schedule": [[0, 0.01], [200, 0]], "warmup_updates": 8, "loss_coef_obs": 1}
    if learners:
        s3.upload_file(str(save_csv(tmp_path / "a.csv", table(LENGTHS))), "bucket", "dt/a.csv")
        changes["input_"] = "s3://bucket/dt"
    algorithm = dt(
        seed=None, replay_buffer_config={"capacity": capacity}, num_learners=learners, **changes
    )
    algorithm.train(), algorithm.train()
    saved = algorithm.save_to_path(tmp_path / "saved")
    algorithm.train(), algorithm.train()
    expected = weights_of(algorithm)
    if capacity == 3:
        python(RESUME, saved, forked=True)
    algorithm.restore_from_path(saved)
    while algorithm.iteration < 4:
        algorithm.train()
    assert same_weights(weights_of(algorithm), expected)


def test_a_checkpoint_follows_moved_data_and_refuses_other_data(dt, tmp_path, caplog):
    algorithm = dt(replay_buffer_config={"capacity": 3}, before_learn_on_batch=lambda batch: batch)
    algorithm.train()
    saved = algorithm.save_to_path(tmp_path / "saved")
    with pytest.raises(InputError, match=r"from_checkpoint\(path, before_learn_on_batch=...\)"):
        DT.from_checkpoint(saved)
    with pytest.raises(InputError, match="is of DT, not PPO"):
        PPO.from_checkpoint(saved)
    for name, seed in (("same", 0), ("other", 1)):
        moved = {
            "input_": save_csv(tmp_path / name, table(LENGTHS, seed)),
            "before_learn_on_batch": None,
        }
        with (
            pytest.raises(InputError, match="not what the checkpoint")
            if seed
            else contextlib.nullcontext()
        ):
            DT.from_checkpoint(saved, replay_buffer_config={"capacity": 4}, **moved).stop()
    assert "streams from its start again" in caplog.text


def test_two_learners_take_the_step_of_one_on_the_joined_batch(dt, tmp_path):
    def keep(batch):
        np.savez(tmp_path / f"batch-{len(batch['t'])}.npz", **batch)
        return batch

    def replay(batch):
        parts = [np.load(tmp_path / f"batch-{count}.npz") for count in (3, 2)]
        assert not {*parts[0]["obs"][:, -1, 0]} & {*parts[1]["obs"][:, -1, 0]}
        return {name: np.concatenate([part[name] for part in parts]) for name in batch}

    columns = table(LENGTHS)
    columns["obs"][:, 0] = columns["episode_id"]
    one_update = NO_DROPOUT | {"train_batch_size": 15, "min_train_timesteps_per_iteration": 0}
    two = dt(columns, num_learners=2, before_learn_on_batch=keep, **one_update)
    one = dt(columns, before_learn_on_batch=replay, **one_update)
    results = [algorithm.train()["learners"]["default_policy"] for algorithm in (two, one)]
    assert results[0] == pytest.approx(results[1], rel=1e-4)
    moments = [
        a.get_state()["state"]["trainers"]["default_policy"]["optimizer"]["mean"]
        for a in (two, one)
    ]
    for name, moment in moments[0].items():
        np.testing.assert_allclose(moment, moments[1][name], atol=1e-7, rtol=1e-4)
    replicas = two.learner_group.foreach_learner(
        lambda own: own.module["default_policy"].state_dict()
    )
    torch.testing.assert_close(*(replica.get() for replica in replicas), atol=0, rtol=0)


def test_a_plain_tuner(cluster, tmp_path):
    config = DTConfig().update_from_dict(SMALL).training(lr=tune.grid_search([0.0, 0.01]))
    config.offline_data(input_=save_npz(tmp_path / "a.npz", recordings.dial()))
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 20}, verbose=0)
    best = (
        tune.Tuner(DT, param_space=config, run_config=run)
        .fit()
        .get_best_result("held_out_loss", "min")
    )
    assert best.config["lr"] == 0.01


def with_cell(columns, name, value):
    column = columns[name].astype(float)
    column[5] = value
    return columns | {name: column}


DIAL, BOX_DIAL = {"env": f"{ENVS}:Dial"}, {"env": f"{ENVS}:Dial", "env_config": {"box": True}}
STEPS, AMOUNTS = recordings.dial(), recordings.dial(box=True)


@pytest.mark.parametrize(
    ("columns", "changes", "message"),
    [
        (None, {"num_heads": 3}, r"`num_heads` \(3\) does not divide `embed_dim` \(16\)"),
        (None, {"horizon": 1}, "`horizon` should be greater than or equal to 2"),
        (None, {"horizon": 8}, r"`horizon` \(8\) is under the longest episode .* 9 steps"),
        (None, {"replay_buffer_config": {"max_seq_len": 4}}, "contradicts `model.max_seq_len`"),
        (
            None,
            {"replay_buffer_config": {"max_ep_len": 20}, "horizon": 30},
            "contradicts `horizon`",
        ),
        (None, {"lr_schedule": [[0, 1]]}, "`lr` has no effect"),
        (None, {"evaluation_duration": 1}, "no effect without an `env`"),
        (None, {"return_conditioning": False, "target_return": 1}, "`target_return` has no effect"),
        (None, {"target_return": {"other": 1}}, "names the policies other"),
        (None, {"gamma": 0.9}, "`gamma` can only be 1.0"),
        (None, {"input_": "sampler"}, "should be the paths of a dataset"),
        (None, {"before_learn_on_batch": lambda: 0}, "should take a batch"),
        (None, {"num_epochs": 2}, "`num_epochs` is not a supported setting"),
        (None, {"action_space": gym.spaces.Box(0, 10**6, (), int)}, "too many values"),
        (None, DIAL, r"data.npz, row 1: an observation of shape \(2,\) does not fit"),
        (
            with_cell(STEPS, "action", 3),
            DIAL,
            "data.npz, row 6: the action holds 3, which does not",
        ),
        (with_cell(STEPS, "action", 1.5), DIAL, "row 6: the action is no whole number"),
        (
            with_cell(AMOUNTS, "action", 2.5),
            BOX_DIAL,
            "row 6: the action holds 2.5, .* `clip_actions`",
        ),
        (AMOUNTS, BOX_DIAL | {"actions_in_input_normalized": True}, r"outside of \[-1, 1\]"),
        (STEPS, {"observation_space": gym.spaces.Discrete(3)}, "row 4: the observation holds 3"),
        (pick(STEPS, slice(4)), {"held_out_fraction": 0.5}, "needs two episodes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_and_data_that_does_not_fit(dt, columns, changes, message):
    with pytest.raises(InputError, match=message):
        dt(columns, **changes)


def test_actions_stored_normalized_or_unclipped_train_the_same(dt):
    loose = AMOUNTS["action"] + (AMOUNTS["action"] == 2)
    variants = [
        (AMOUNTS["action"], {}),
        (AMOUNTS["action"] - 1, {"actions_in_input_normalized": True}),
        (loose, {"clip_actions": True}),
    ]
    weights = []
    for actions, changes in variants:
        algorithm = dt(AMOUNTS | {"action": actions}, **BOX_DIAL, **changes)
        algorithm.train()
        weights.append(weights_of(algorithm))
    assert all(same_weights(weights[0], other) for other in weights[1:])


def test_actions_that_look_normalized_are_told(dt, caplog):
    dt(AMOUNTS | {"action": AMOUNTS["action"] / 2}, **BOX_DIAL)
    assert "All actions are in [-1, 1]" in caplog.text


def test_the_filter_leaves_the_held_out_episodes_alone(dt):
    losses = [dt(top_fraction=share, lr=0).train()["held_out_loss"] for share in (0.2, 1)]
    assert losses[0] == losses[1]


def test_init_from_takes_longer_episodes(dt, tmp_path):
    first = dt(table([3, 3]))
    first.train()
    second = dt(seed=1)
    second.init_from(first.save_to_path(tmp_path / "saved"))
    episodes = [algorithm.get_policy().start_episode(2) for algorithm in (first, second)]
    for obs in table([12])["obs"]:
        assert len({episode.act(obs, 0) for episode in episodes}) == 1
    table_of = [weights_of(each)["network.embed_time.weight"] for each in (first, second)]
    np.testing.assert_equal(table_of[1], table_of[0][[0, 1, *[2] * 7]])
