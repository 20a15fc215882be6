import numpy as np
import pytest

from helpers import settings
from rollcast import InputError
from rollcast.algorithms.ppo.settings import PPOSettings
from rollcast.settings.schedules import value_at


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_epoch": 3}, "`num_epoch` is not a supported setting. Did you mean `num_epochs`"),
        ({"model": {"fcnet_hidden": [8]}}, "`model.fcnet_hidden`.*Did you mean `fcnet_hiddens`"),
        ({"gama": 1, "num_epoch": 3}, "`gama`.*mean `gamma`.*\n`num_epoch`.*mean `num_epochs`"),
        ({"num_epochs": 1.5}, "`num_epochs` should be a valid integer, not 1.5"),
        ({"num_epochs": True}, "`num_epochs` should be a valid integer"),
        ({"gamma": 1.1}, "`gamma` should be less than or equal to 1"),
        ({"gamma": "0.9"}, "`gamma` should be a valid number"),
        ({"lr": float("nan")}, "`lr` should be a finite number"),
        ({"lr": -1}, "`lr` should be greater than or equal to 0"),
        ({"lr": [[5, 1.0]]}, "must start at 0"),
        ({"lr": [1, 2]}, "pairs"),
        ({"lr": {"schedule": "linear", "start": 1}}, "`lr` has no length"),
        ({"lr": {"schedule": "linear", "strat": 1}}, "`lr.strat`.*Did you mean `start`"),
        ({"minibatch_size": 999}, "larger than"),
        ({"num_envs_per_env_runner": 128}, "fewer than 2 steps"),
        ({"num_learners": 5}, "need an env each"),
        ({"num_learners": 2, "num_gpus_per_learner": 0.5}, "land on one GPU"),
        ({"num_gpus_per_learner": 2}, "`auto` or a number from 0 to 1, not 2"),
        ({"deterministic_cuda": True, "num_gpus_per_learner": 0}, "no effect"),
        ({"huber_delta": 2}, "no effect"),
        ({"observation_clip": 5}, "no effect"),
        ({"normalizer_warmup_steps": 5}, "no effect"),
        ({"num_cpus_per_env_runner": 2}, "no effect"),
        ({"clip_rewards": -1}, "positive number"),
        ({"framework": "tf2"}, "can only be 'torch'"),
        ({"train_batch_size": 512}, "contradict"),
        (
            {"evaluation_config": {"explore": True}},
            "`evaluation_config`: `explore` can only be False",
        ),
        ({"env": None}, "`env` is required"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        settings(**changes)


def test_numbers_of_other_types_and_rllibs_spellings():
    given = {"train_batch_size": 1e3, "num_learners": np.int64(2), "lambda_": 1}
    parsed = PPOSettings.parse({**given, "observation_filter": "MeanStdFilter"})
    assert (parsed.train_batch_size_per_learner, parsed.lambda_) == (500, 1.0)
    assert parsed.normalize_observations


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (2, [2, 2, 2, 2]),
        ({"schedule": "linear", "start": 4, "end": 2}, [4, 3.5, 2, 2]),
        ({"schedule": "linear", "start": 4, "env_steps": 50}, [4, 2, 0, 0]),
        ({"schedule": "cosine", "start": 4}, [4, 2 + 2**0.5, 0, 0]),
        ([[0, 0], [50, 1], [150, 3]], [0, 0.5, 2, 3]),
    ],
)
def test_schedules_at_0_25_100_and_500_steps(schedule, values):
    lr = PPOSettings.parse({"env": "x", "lr": schedule}).resolved(run_length=100).lr
    assert [value_at(lr, step) for step in (0, 25, 100, 500)] == pytest.approx(values)


def test_resolving_happens_once():
    values = {"env": "x", "lr": {"schedule": "linear", "start": 1}}
    first = PPOSettings.parse(values).resolved(100)
    assert first.seed is not None
    assert PPOSettings.parse(first.as_dict()).resolved(999) == first
