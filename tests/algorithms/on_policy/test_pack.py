"""Trials of PPO that train together in one learner."""

import numpy as np
import pytest
import torch

import tiny_envs
from fake_gpu import FakeGpu
from helpers import LSTM
from packing import flat_weights, pack_of, started, trained
from rollcast.algorithms import PPOObjective, PPOSettings
from rollcast.errors import CannotPack, NonFiniteError
from rollcast.storage.history import flatten
from tensor_envs import Broken, Count, Mixed

TENSORS = {"gym_env_vectorize_mode": "tensor"}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
VARIANTS = [
    {"seed": 1, "lr": 1e-3, "entropy_coeff": 0.01, "gamma": 0.9},
    {
        "seed": 2,
        "lr": [[0, 3e-3], [300, 0]],
        "entropy_coeff": 0.1,
        "clip_param": 0.01,
        "lambda": 0.5,
    },
]


class Pull(PPOSettings):
    pull: float = 1.0


class Pulled(PPOObjective):
    """Has a setting, a module, a column of `info`, advantages and a hook of its own."""

    info_columns = ("cost",)

    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.guess = torch.nn.Linear(2, 1)
        self.state["weight"] = torch.ones(())

    def advantages(self, rollout):
        return super().advantages(rollout | {"rewards": rollout["rewards"] - rollout["cost"]})

    def loss(self, batch):
        errors = torch.zeros(len(batch["cost"]))
        errors += self.guess(batch["obs"]["vector"])[:, 0] - batch["cost"]
        weight = self.current["pull"] * self.state["weight"] * torch.tensor(0.5)
        return super().loss(batch) | {"guess_loss": weight * errors.square().mean()}

    def after_update(self, metrics):
        self.state["weight"] *= 1 + metrics["guess_loss"] / 100


CASES = {
    "batched": {},
    "tensors": TENSORS,
    "box": {"env": "Pendulum-v1", "normalizer_warmup_steps": 16, "frame_stack": 2, **NORMALIZED},
    "separate with masks": {"env": "Taxi-v3", "max_episode_steps": 9, "use_kl_loss": True},
    "nested tensors": {"env": Mixed, "info_metrics": {"illegal": "sum"}, **NORMALIZED},
    "all terms": {
        **{"env": "Pendulum-v1", "ewma_decay": 0.9, "desired_kl": 1e-4, "weight_decay": 0.1},
        **{"recompute_advantages": True, "minibatch_size": 50, "max_episode_steps": 7, **TENSORS},
        "model": {"squash_actions": True, "free_log_std": False},
    },
    "own objective": {"env": Count, "objective": Pulled, "settings_class": Pull},
}


def comparable(row):
    return {key: value for key, value in row.items() if "time" not in key and value is not None}


@pytest.mark.parametrize("case", CASES)
def test_a_member_equals_the_trial_alone(case):
    own = [CASES[case] | variant for variant in VARIANTS]
    if "objective" in CASES[case]:
        own[1]["pull"] = 3.0
    alone, packed = ([started(**each) for each in own] for _ in range(2))
    first = [flat_weights(driver) for driver in alone]
    result = trained(pack_of(packed, size=3), 2)
    for slot, (one, other) in enumerate(zip(alone, packed, strict=True)):
        one.train()
        expected = flatten(one.train())
        assert result.rows()[slot].keys() == expected.keys()
        assert comparable(result.rows()[slot]) == pytest.approx(comparable(expected), 2e-3, 1e-5)
        change = np.linalg.norm(flat_weights(one) - first[slot])
        assert np.linalg.norm(flat_weights(other) - flat_weights(one)) < 1e-3 * change


@pytest.mark.parametrize("env", [{}, TENSORS])
def test_a_member_does_not_depend_on_its_neighbours_values_or_fate(env):
    def weights_beside(**neighbours):
        own = started(**env, target_kl=1.0)
        others = {
            int(k[-1]): started(**env, **{"target_kl": 1.0} | v) for k, v in neighbours.items()
        }
        pack, failures = pack_of(others | {1: own}, size=3), {}
        for _ in range(2):
            for slot, error in pack.train().failures.items():
                failures[slot] = error
                pack.leave(slot)
        pack.sync(1)
        return flat_weights(own), failures

    expected, _ = weights_beside()
    found, failures = weights_beside(
        at_0={"seed": 5, "lr": 1e30}, at_2={"seed": 6, "target_kl": 1e-12}
    )
    np.testing.assert_array_equal(found, expected)
    assert list(failures) == [0]
    assert isinstance(failures[0], NonFiniteError)


def test_target_kl_stops_one_members_epochs():
    own = [{"target_kl": limit, "num_epochs": 3} for limit in (1e-12, 1.0)]
    packed = [started(**each) for each in own]
    result = trained(pack_of(packed), 2)
    assert result.columns["learners/default_policy/num_updates"].tolist() == [2, 6]
    alone = started(**own[0])
    alone.train(), alone.train()
    np.testing.assert_allclose(flat_weights(packed[0]), flat_weights(alone), atol=1e-6)


class FailsOnRequest(tiny_envs.gym.Wrapper):
    def __init__(self, fails):
        super().__init__(tiny_envs.gym.make("CartPole-v1"))
        self.fails = fails

    def step(self, action):
        if self.fails:
            raise OSError("The simulator is gone.")
        return super().step(action)


def test_an_envs_error_fails_its_member_alone():
    drivers = [started(env=FailsOnRequest, env_config={"fails": each}) for each in (True, False)]
    result = pack_of(drivers).train()
    assert {slot: str(error) for slot, error in result.failures.items()} == {
        0: "The simulator is gone."
    }
    assert result.rows()[1]["learners/default_policy/num_updates"] == 4


def test_a_tensor_envs_nan_is_named():
    (error,) = (
        pack_of([started(env=Broken, env_config={"fault": "reward"})]).train().failures.values()
    )
    assert "NaN or infinite reward" in str(error)


@pytest.mark.parametrize("env", [{"env": "Pendulum-v1"}, {"env": Count}])
def test_a_checkpoint_goes_on_exactly_in_a_later_place_and_also_alone(env):
    unbroken = started(**env, **NORMALIZED)
    pack = pack_of({0: started(**env, **NORMALIZED, seed=9), 1: unbroken})
    trained(pack)
    checkpoint = unbroken.to_checkpoint()
    expected = trained(pack).rows()[1]
    resumed, alone = started(**env, **NORMALIZED), started(**env, **NORMALIZED)
    for driver in (resumed, alone):
        driver.resume_from(checkpoint)
    pack.leave(1)
    pack.join(1, resumed)
    assert comparable(trained(pack).rows()[1]) == comparable(expected)
    np.testing.assert_array_equal(flat_weights(resumed), flat_weights(unbroken))
    alone.train()
    np.testing.assert_allclose(flat_weights(alone), flat_weights(unbroken), atol=1e-6)


class Noisy(PPOObjective):
    def loss(self, batch):
        return super().loss(batch | {"advantages": batch["advantages"] + torch.randn(())})


class Literal(PPOObjective):
    def loss(self, batch):
        return {name: self.settings.pull * term for name, term in super().loss(batch).items()}


class Annealed(PPOObjective):
    weight = 1.0

    def after_update(self, metrics):
        self.weight /= 2


@pytest.mark.parametrize(
    ("objective", "slots", "reason"),
    [
        (Noisy, [0, 1], "draws from torch's generator"),
        (Literal, [1], "differs from the other trials' in more than numbers"),
        (Annealed, [0, 1], "changes an attribute"),
    ],
)
def test_an_objective_that_a_pack_would_get_wrong_is_sent_on_alone(objective, slots, reason):
    drivers = [started(objective, Pull, pull=pull) for pull in (1.0, 2.0)]
    failures = pack_of(drivers).train().failures
    assert sorted(failures) == slots
    assert all(isinstance(each, CannotPack) and reason in str(each) for each in failures.values())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": LSTM}, "more than dense layers"),
        ({"batch_mode": "complete_episodes"}, "complete_episodes"),
        ({"gym_env_vectorize_mode": "vector_entry_point"}, "vector env"),
        ({"curiosity": {"weight": 1}}, "curiosity"),
    ],
)
def test_what_cannot_be_packed_is_told(changes, reason):
    with pytest.raises(CannotPack, match=reason):
        pack_of([started(**changes)])


@pytest.mark.parametrize("changes", [{"num_epochs": 3}, {"target_kl": 0.1}, TENSORS])
def test_a_member_is_not_trained_by_the_loop_of_another(changes):
    ((slot, error),) = pack_of([started(), started(**changes)]).train().failures.items()
    assert (slot, type(error)) == (1, CannotPack)


@pytest.mark.slow
def test_on_a_gpu_the_launches_and_waits_do_not_grow_with_the_members():
    def counted(size):
        gpus = {"num_gpus_per_learner": 1, "num_gpus_per_env_runner": 1}
        sizes = {"train_batch_size_per_learner": 16, "minibatch_size": 8}
        pack = pack_of(
            [started(seed=seed, **TENSORS, **gpus, **sizes) for seed in range(size)], None, True
        )
        trained(pack, 3)
        with gpu.counting() as counts:
            assert not pack.train().failures
        return counts.uploads, counts.downloads, counts.waits, counts.launches, counts.replays

    with FakeGpu() as gpu:
        few, many = counted(2), counted(4)
    assert few == many
    assert few[-1] == 2
