"""The compiled step against the plain one, and the captured one where there is a GPU."""

import runpy

import numpy as np
import pytest
import torch

from helpers import ENVS, LSTM, NATIVE, PIXELS, ROOT, needs_compiler, same_weights, weights_of
from loops import learning, rng
from rollcast import InputError
from rollcast.algorithms.ppo.objective import PPOObjective
from rollcast.algorithms.ppo.settings import PPOSettings
from rollcast.nn.critics import QNetworks
from rollcast.nn.precision import learning_precision
from rollcast.nn.runtime import CPU
from rollcast.settings.compiler import compile_cache

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EVERYTHING = {
    **{"env": "Pendulum-v1", "model": {"squash_actions": True, "free_log_std": False}},
    **{"ewma_decay": 0.9, "dual_clip": 3, "use_kl_loss": True, "entropy_coeff": 0.1},
    **{"value_loss": "huber", "value_clip_range": 1, "weight_decay": 0.1},
}
CASES = {
    "plain": {},
    "everything": EVERYTHING,
    "masks": {"env": f"{ENVS}:Locks", "entropy_coeff": 0.1},
    "memory": {"model": LSTM},
    "pixels": {"env": f"{ENVS}:Camera", **PIXELS},
}
SLOW = ("everything", "masks", "memory", "pixels")


def libraries():
    return set(compile_cache().glob("*/*.so"))


def learned(device="cpu", **changes):
    updater, rollout = learning(device=device, **changes)
    metrics = [updater.learn(rollout, 0, rng()) for _ in range(2)][-1]
    return metrics, [
        t.cpu() for t in (*updater.optimizer.buffers(), *updater.objective.state.values())
    ]


@needs_compiler
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES]
)
def test_a_compiled_update_equals_the_plain_one(name):
    expected, found = (learned(**CASES[name], compile=choice) for choice in (False, True))
    assert found[0] == pytest.approx(expected[0], rel=1e-3, abs=1e-6)
    torch.testing.assert_close(found[1], expected[1], rtol=1e-3, atol=1e-5)


@needs_compiler
@pytest.mark.slow
def test_a_compiled_update_in_bf16_is_near_the_plain_one(caplog):
    expected, found = (learned(bf16=True, compile=choice) for choice in (False, True))
    assert "cannot be compiled" not in caplog.text
    assert found[0]["total_loss"] == pytest.approx(expected[0]["total_loss"], rel=0.02)


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_a_captured_update_equals_the_plain_one_on_a_cpu(name):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, found = learned(**CASES[name]), learned("cuda", **CASES[name], compile=True)
    torch.testing.assert_close(found[1], expected[1], rtol=1e-2, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("name", ["MLP", "CNN", "Transformer"])
def test_a_captured_step_never_waits_for_the_gpu(name):
    benchmark = runpy.run_path(ROOT / "benchmarks/step.py")
    change, step = benchmark["moved"](name, "cuda", compile=True)
    assert benchmark["difference"](change, benchmark["moved"](name, "cpu")[0]) < 0.05
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(0)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_compiler
def test_schedules_new_settings_and_uneven_minibatches_compile_nothing_and_resume_exactly(
    build, tmp_path
):
    ramp = {"schedule": "linear", "start": 0.01, "env_steps": 1000}
    unbroken = build(compile=True, lr=ramp, clip_param=ramp, **NATIVE)  # whose batches vary
    unbroken.train()
    compiled, resumed = libraries(), build(unbroken.save_to_path(tmp_path))
    assert compiled
    rows = {
        each.train()["env_runners"]["num_env_steps_sampled"] for each in (unbroken, resumed) * 4
    }
    assert len(rows) > 1
    assert same_weights(weights_of(resumed), weights_of(unbroken))
    mutated = build(
        tmp_path, lr=0, minibatch_size=30, vf_loss_coeff=2, grad_clip=9, adam_epsilon=1e-3
    )
    before = weights_of(mutated)
    mutated.train()
    assert same_weights(weights_of(mutated), before)
    assert libraries() == compiled


@needs_compiler
def test_auto_compiles_once_the_run_has_grown_long_and_resumes_exactly(
    build, tmp_path, monkeypatch
):
    def compiles(algorithm):
        algorithm.train()
        return algorithm._driver.learners.group[0].trainers["default_policy"].step.compiles_loss

    monkeypatch.setattr(PPOSettings, "updates_to_repay_compiling", 8)  # two iterations
    unbroken = build()
    assert not compiles(unbroken)
    resumed = build(unbroken.save_to_path(tmp_path))
    assert [compiles(each) for each in (unbroken, resumed) * 2] == [False, False, True, True]
    assert same_weights(weights_of(resumed), weights_of(unbroken))
    resumed.restore_from_path(tmp_path)
    assert not compiles(resumed)


@needs_compiler
@pytest.mark.slow
def test_a_compiled_step_takes_far_more_rows_than_it_was_traced_on():
    large = {"steps": 3000, "train_batch_size_per_learner": 12_000, "minibatch_size": 12_000}
    expected, found = (learned(**large, compile=choice) for choice in (False, True))
    torch.testing.assert_close(found[1], expected[1], rtol=1e-3, atol=1e-5)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"num_learners": 2}, {"curiosity": {"weight": 1, "minimum_dataset_size": 2}}]
)
def test_the_split_step_and_the_dynamics_model_compile(build, changes):
    plain, compiled = (build(**changes, compile=choice) for choice in (False, True))
    for algorithm in (plain, compiled):
        result = algorithm.train()["learners"]
    for name, weight in weights_of(plain).items():
        np.testing.assert_allclose(weights_of(compiled)[name], weight, atol=1e-5)
    expected = build(**changes).train()["learners"]
    for module, metrics in result.items():
        assert metrics == pytest.approx(expected[module], rel=1e-3, abs=1e-6)


def scaled_by(factor):
    class Scaled(PPOObjective):
        def loss(self, batch):
            return {"loss": self.network(batch["obs"])[1].sum() * factor(self, batch["actions"])}

    return Scaled


@needs_compiler
@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (lambda self, _: 1 if self.current["lr"] * 2 > 0 else 2, "no `if` on a tensor"),
        (lambda self, _: self.current["lr"].tolist(), "`tolist` reads"),
        (lambda self, _: np.random.rand(), "draws random numbers"),
        (lambda self, rows: 1 / len(rows), "number of rows"),
        (lambda self, rows: 1 if rows.shape[0] > 9 else 2, "number of rows"),
    ],
)
def test_a_loss_that_a_trace_would_freeze_is_refused(factor, message):
    updater, rollout = learning(scaled_by(factor), compile=True)
    with pytest.raises(InputError, match=message):
        updater.learn(rollout, 0, rng())


@needs_compiler
def test_an_objective_that_changes_a_python_value_is_refused():
    class Adapting(PPOObjective):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.own = {"strength": np.float32(1)}

        def after_update(self, metrics):
            self.own["strength"] *= 2

    updater, rollout = learning(Adapting, compile=True)
    with pytest.raises(InputError, match="changed its `own`"):
        updater.learn(rollout, 0, rng())


@needs_compiler
def test_when_compiling_starts_never_depends_on_the_runs_length(study_of, monkeypatch, build):
    def first(config=(), **stop):
        spec = study_of(stop=stop, config=config)
        assert spec.values["config"]["compile"] == dict(config).get("compile", "auto")
        return spec.trial_spec({}).settings.first_compiled_update()

    stops = [{"env_steps": 100}, {"env_steps": 1e7}, {"time_s": 600}, {"episode_return": 3}, {}]
    assert [first(**stop) for stop in stops] == [2000] * 5
    assert [first({"compile": choice}) for choice in (True, 1, 50, False)] == [0, 1, 50, np.inf]
    assert first({"num_gpus_per_learner": 1}) == 0
    assert first({"model": {"custom_encoder": "mine.py:Encoder"}, "compile": 50}) == np.inf
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert first() == first({"compile": 50}) == np.inf
    with pytest.raises(InputError, match="`no-such-compiler` is not on the PATH"):
        build(compile=True)


@pytest.mark.parametrize("name", ["plain", "pixels"])
def test_bf16_changes_an_update_a_little(name):
    exact, rough = (learned(**CASES[name], bf16=choice) for choice in (False, True))
    assert (
        exact[0]["total_loss"]
        != rough[0]["total_loss"]
        == pytest.approx(exact[0]["total_loss"], rel=0.02)
    )
    assert rough[1][0].dtype == torch.float32


def test_bf16_covers_critics_in_learning_only_and_needs_a_hidden_layer(build):
    trainer, _ = learning(steps=1, bf16=True)
    networks = (trainer.network.values, QNetworks(trainer.network.spec).of_all_actions)
    obs = {"vector": torch.linspace(-1, 1, 32).view(8, 4)}
    for network in networks:
        exact = network(obs)
        with learning_precision(CPU, bf16=True):
            rough = network(obs)
        assert not torch.equal(rough, exact)
        torch.testing.assert_close(rough, exact, atol=0.02, rtol=0.02)
    assert torch.equal(networks[0](obs), learning(steps=1)[0].network.values(obs))
    with pytest.raises(InputError, match="`bf16` has no effect"):
        build(bf16=True, model={"fcnet_hiddens": []})


def test_with_bf16_the_proximal_policy_starts_equal_to_the_trained_one():
    updater, rollout = learning(**CASES["pixels"], bf16=True, ewma_decay=0.9)
    steps, _ = updater.train(rollout, rng())
    assert steps["mean_kl_loss"][0] == 0 < steps["mean_kl_loss"][1]
