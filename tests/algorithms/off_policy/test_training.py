"""The off-policy loop: its counts, its workers, its settings and users' own losses."""

import numpy as np
import pytest
import torch
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

import rollcast
from helpers import ENVS, PIXELS, ROOT, history, needs_compiler, same_weights, weights_of
from replaying import NARROW, TINY, drawn_batches, experiment, learned, modules_of, trainer_of
from rollcast import Policy
from rollcast.algorithms import SAC, DQNConfig, OffPolicyAlgorithm, OffPolicyObjective, SACConfig
from rollcast.collect.sampling import Normalizers
from rollcast.errors import InputError, NonFiniteError
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.serving.handlers import ActHandler, read_servable
from rollcast.settings import yaml_io
from rollcast.storage.runs import RunFolder

QUICK = {
    "env": f"{ENVS}:Match",
    "model": {"fcnet_hiddens": [16]},
    "train_batch_size_per_learner": 32,
    "min_sample_timesteps_per_iteration": 160,
    "updates_per_env_step": 1,
}
QUICK_SAC = {
    "actor_lr": 0.01,
    "critic_lr": 0.03,
    "initial_alpha": 0.02,
    "q_model_config": {"fcnet_hiddens": [32]},
}


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [("DQN", "discrete", {"lr": 0.01}), ("SAC", "discrete", QUICK_SAC), ("SAC", "box", QUICK_SAC)],
)
def test_it_learns(small, name, kind, changes):
    algorithm = small(name, **QUICK, env_config={"kind": kind}, **changes)
    before = algorithm.evaluate()["env_runners"]["episode_return_mean"]
    algorithm.train()
    assert before < 0.8 < algorithm.evaluate()["env_runners"]["episode_return_mean"]


def test_the_normalisers_warm_up_earns_no_updates(small):
    result = small("SAC", normalize_observations=True, normalizer_warmup_steps=100).train()
    assert (result["num_env_steps_sampled_lifetime"], result["num_updates_lifetime"]) == (124, 4)


def test_a_new_run_explores_as_its_own_settings_say(small, tmp_path):
    def temperature(algorithm):
        return modules_of(algorithm)["temperature"]["log_alpha"].item()

    old = small("SAC")
    old.train()
    same, other = small("SAC"), small("SAC", initial_alpha=0.5)
    for algorithm in (same, other):
        algorithm.init_from(old.save_to_path(tmp_path / "sac"))
    assert temperature(same) == temperature(old) != 0
    assert temperature(other) == pytest.approx(np.log(0.5))

    saved, dqn = small("DQN").save_to_path(tmp_path / "dqn"), small("DQN", epsilon=0.25)
    assert dqn.get_module().network.head.epsilon == 0.25
    dqn.init_from(saved)
    assert dqn.get_module().network.head.epsilon == 0.25
    with pytest.raises(InputError, match="trained with `dueling` True"):
        small("DQN", dueling=False).init_from(saved)


def test_steps_are_scaled_and_normalised_as_things_stand_when_they_are_drawn(small):
    values = {"env": f"{ENVS}:Counter", "env_config": {"reward": 3.0}, "gamma": 0.5}
    algorithm = small("DQN", normalize_observations=True, observation_clip=None, **values)
    algorithm.train()
    kept = trainer_of(algorithm).experience.from_envs
    algorithm.reconfigure(algorithm.config.settings().replace(reward_scale=2.0, n_step=[1, 2]))
    experience = trainer_of(algorithm).experience
    stats = RunningMeanStd(1, np.r_[100.0], np.r_[4.0])
    drawn = drawn_batches(experience, 9, Normalizers(stats, stats))
    steps = 2 * (drawn["next_obs"]["vector"] - drawn["obs"]["vector"])[..., 0]
    assert experience.from_envs is kept
    assert drawn["obs"]["vector"].max() < (24 - 100) / 2
    assert set(zip(steps.flat, drawn["rewards"].flat, drawn["discounts"].flat, strict=True)) == {
        (1, 3, 0.5),
        (2, 4.5, 0.25),
    }


def test_a_failed_update_changes_nothing(small):
    algorithm = small("SAC")
    algorithm.train()
    before = learned(algorithm)
    algorithm.reconfigure(algorithm.config.settings().replace(reward_scale=1e30))
    with pytest.raises(NonFiniteError, match="qf_loss"):
        algorithm.train()
    assert same_weights(learned(algorithm), before)


def test_remote_runners_and_learners_agree_and_resume_exactly(small, tmp_path):
    workers = {"num_env_runners": 2, "num_learners": 2, "sample_while_learning": True}
    algorithm = small("DQN", **workers, n_step=2)
    algorithm.train()
    saved = algorithm.save_to_path(tmp_path / "saved")
    assert algorithm.train()["num_updates_lifetime"] == 10
    expected = learned(algorithm)
    each = algorithm.learner_group.foreach_learner(lambda own: own.module.get_state())
    assert same_weights(*(result.get()["default_policy"] for result in each))
    algorithm.restore_from_path(saved)
    algorithm.train()
    assert same_weights(learned(algorithm), expected)


@pytest.mark.parametrize("source", ["info", "observation"])
@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_masks_hold_in_exploring_and_keep_values_finite(small, name, source):
    locks = {"env": f"{ENVS}:Locks", "env_config": {"sizes": [4], "source": source}}
    assert abs(small(name, **locks).train()["learners"]["default_policy"]["qf_mean"]) < 5


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("SAC", {"env": f"{ENVS}:Camera", **PIXELS, "normalize_observations": True}),
        ("DQN", {"env": f"{ENVS}:Nested", "normalize_observations": True}),
    ],
)
def test_the_saved_policy_acts_alike_everywhere(small, tmp_path, name, changes):
    algorithm = small(name, **changes)
    algorithm.train()
    policy = Policy.load(saved := algorithm.save_to_path(tmp_path / "saved"))
    policy.observation_space.seed(0)
    observation = policy.observation_space.sample()
    action, _, extra = policy.compute_single_action(observation, full_fetch=True)
    assert np.array_equal(action, algorithm.compute_single_action(observation, full_fetch=True)[0])
    as_json = policy.observation_space.to_jsonable([observation])
    assert "vf_preds" not in extra
    if name == "DQN":
        assert extra["q_values"].argmax() + policy.action_space.start == action
        assert extra["action_prob"] < 1  # it still explores
        return
    served = ActHandler(read_servable(saved, False))
    answer = served.answer({"observation": {key: own[0] for key, own in as_json.items()}})
    assert np.array_equal(np.float32(answer["action"]), action)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SAC", "DQN"])
def test_the_onnx_export_agrees(small, cli, tmp_path, name):
    algorithm = small(name)
    algorithm.train()
    done = cli("export", algorithm.save_to_path(tmp_path / "saved"), "--out", "policy.onnx")
    assert (done.status, (tmp_path / "policy.onnx").is_file()) == (0, True), done.err


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", ["SAC", "DQN"])
def test_the_compiled_step_learns_like_the_plain_one_and_resumes_exactly(small, name):
    plain, compiled = (small(name, compile=each) for each in (False, True))
    for algorithm in (plain, compiled):
        algorithm.train()
    assert all(step.compiles_loss for step in trainer_of(compiled)._steps.values())
    for key, expected in weights_of(plain).items():
        np.testing.assert_allclose(weights_of(compiled)[key], expected, atol=1e-5)
    resumed = type(compiled).from_state(compiled.get_state())
    for algorithm in (compiled, resumed):
        algorithm.train()
    assert same_weights(learned(resumed), learned(compiled))


def test_pbt_hands_on_the_critics_and_each_trial_keeps_its_buffer(small, tmp_path):
    donor, heir = small("SAC"), small("SAC", seed=1)
    for algorithm in (donor, heir, donor):
        algorithm.train()
    own = heir.get_state()["segments"].keys()
    heir.inherit(donor.to_checkpoint())
    assert same_weights(learned(heir), learned(donor))
    assert heir.get_state()["segments"].keys() == own

    sweep = {"scheduler": "pbt", "num_samples": 2, "interval_steps": 24, "metric": "qf_loss"}
    config = {"critic_lr": {"loguniform": [1e-4, 1e-2]}}
    values = experiment("SAC", config, sweep=sweep, stop={"env_steps": 72})
    rollcast.train(values, out=tmp_path / "run", local=True, progress=False)
    trials = RunFolder.open(tmp_path / "run").trials()
    assert any(trial.record().exploits for trial in trials)
    for trial in trials:
        latest = trial.history.latest()
        assert latest["learners/default_policy/replay_buffer_size"] == 64
        assert (
            latest["learners/default_policy/curr_critic_lr"] == trial.record().config["critic_lr"]
        )


def test_td3_from_the_examples_trains_resumes_and_plays(cli, tmp_path):
    sizes = [f"config.{k}={v}" for k, v in TINY["DQN"].items() if isinstance(v, int | float)]
    arguments = [ROOT / "examples/td3.yaml", *sizes, "config.evaluation_duration=1", "--local"]
    assert cli("train", *arguments, "stop.env_steps=24", "--out", "run").status == 0
    assert cli("resume", "run", "stop.env_steps=48", "--local").status == 0
    assert history(tmp_path / "run")[-1]["learners/default_policy/actor_loss"] != 0
    assert cli("evaluate", "run").status == 0


def losing(terms, optimized="loss", keeps_module=True):
    class Own(OffPolicyObjective):
        def __init__(self, network, settings):
            super().__init__(network, settings)
            module = network if keeps_module else torch.nn.Linear(1, 1)
            if optimized:
                self.add_optimizer(optimized, module, self.current["gamma"])

        def loss(self, batch):
            return dict.fromkeys(terms, self.network.act(batch["obs"])[0].mean())

    return type("Own", (OffPolicyAlgorithm,), {"objective_class": Own})


@pytest.mark.parametrize(
    ("algorithm_class", "changes", "message"),
    [
        (losing(["los"]), {}, "a term for each optimiser.*Did you mean"),
        (losing(["loss", "other"]), {}, "`other` has only one"),
        (losing(["loss"], optimized=None), {}, "should call `add_optimizer`"),
        (losing(["loss"], keeps_module=False), {}, "saved only if it is an attribute"),
        (losing(["loss"]), {"replay_buffer_config": {"type": "PrioritizedReplayBuffer"}}, "set_td"),
    ],
)
def test_mistakes_in_a_users_loss_are_named(algorithm_class, changes, message):
    with pytest.raises(InputError, match=message):
        algorithm_class(TINY["DQN"] | changes).train()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("DQN", {"env": "Pendulum-v1"}, "DQN needs a Discrete action space"),
        ("DQN", {"env": "rollcast/ExpressionEditing-v0", "model": {}}, "cannot hold graphs"),
        ("DQN", {"epsilon": [[0, 2], [9, 0]]}, "`epsilon` is a probability"),
        ("DQN", {"model": {"use_lstm": True}}, "Use `frame_stack`"),
        ("DQN", {"n_step": 0}, "`config.n_step`"),
        ("DQN", {"n_step": [3, 2]}, "lower end first"),
        ("DQN", {"replay_buffer_config": {"capacity": 3}}, "should be at least 5"),
        ("DQN", {"replay_buffer_config": {"capacity": 1e12}}, "is free. Lower `replay_buffer"),
        ("DQN", {"offline_fraction": 0.1}, "`offline_fraction` has no effect"),
        ("SAC", {"replay_buffer_config": {"alpha": 0.5}}, "`alpha` has no effect"),
        ("SAC", {"env": f"{ENVS}:Locks"}, "a Discrete action space or a Box"),
        ("SAC", {"model": {"squash_actions": False}}, "needs `model.squash_actions`"),
        ("SAC", {"model": {"vf_share_layers": True}}, "has no value head"),
        ("SAC", {"env": f"{ROOT}/tests/support/agent_envs.py:Signal"}, "agents"),
        ("SAC", {"lr": 0.1}, "`lr` can only be None"),
        ("IQL", {"env": "CartPole-v1"}, "data"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    cli, tmp_path, name, changes, message
):
    (tmp_path / "bad.yaml").write_text(yaml_io.dumps(experiment(name, changes)))
    done = cli("train", "bad.yaml", "--local", "--out", "run")
    assert (done.status, message in done.err, (tmp_path / "run").exists()) == (2, True, False), (
        done.err
    )


def test_a_learner_checks_its_own_memory_and_the_size_is_stated(small, caplog):
    with pytest.raises(InputError, match="GB of memory"):
        small("DQN", replay_buffer_config={"capacity": 10**12})
    caplog.clear()
    buffer = trainer_of(
        small("SAC", replay_buffer_config={"capacity": 64_000})
    ).experience.from_envs
    arrays = [*buffer.buffer._columns.values(), buffer.buffer._ahead]
    assert f"takes {sum(each.nbytes for each in arrays) / 1e6:.3g} MB" in caplog.text


def test_rllibs_builder_calls_give_the_settings_that_they_mean():
    model = DefaultModelConfig(fcnet_hiddens=[32], head_fcnet_hiddens=[16])
    sac = (
        SACConfig()
        .environment("Pendulum-v1", clip_actions=False)
        .training(lr=None, train_batch_size=64, training_intensity=16, n_step=(2, 5))
        .training(optimization={"actor_learning_rate": 0.1}, replay_buffer_config={"capacity": 99})
        .rl_module(model_config=model)
        .build_algo()
    )
    settings = sac.config.settings()
    assert isinstance(sac, SAC)
    assert (settings.updates_per_env_step, settings.actor_lr, settings.n_step) == (
        0.25,
        0.1,
        [2, 5],
    )
    assert settings.model.fcnet_activation == settings.q_model_config.fcnet_activation == "tanh"
    assert settings.q_model_config.fcnet_hiddens == [32]
    dqn = DQNConfig().training(hiddens=[4], model=NARROW, epsilon=[(0, 1.0), (9, 0.1)], noisy=False)
    assert (dqn.settings().model.head_fcnet_hiddens, dqn.total_train_batch_size) == ([4], 64)


@pytest.mark.slow
def test_td3_learns(tmp_path):
    run = rollcast.train(ROOT / "examples/td3.yaml", {"config.seed": 0}, out=tmp_path, local=True)
    assert rollcast.evaluate(run.policy(), env="Pendulum-v1", episodes=20)["return_mean"] > -300
