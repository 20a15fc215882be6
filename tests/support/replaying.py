"""Small off-policy algorithms, and ways to look into them."""

import numpy as np

from helpers import ENVS
from rollcast import algorithms
from rollcast.arrays import to_numpy
from rollcast.nn.weights import read_weights
from rollcast.replay.draws import KeyedDraws
from rollcast.storage import trees

NARROW = {"fcnet_hiddens": [8]}
_ANY = {"seed": 0, "model": NARROW, "train_batch_size_per_learner": 8}
_ONLINE = _ANY | {
    "rollout_fragment_length": 4,
    "min_sample_timesteps_per_iteration": 24,
    "num_steps_sampled_before_learning_starts": 8,
    "updates_per_env_step": 0.25,
    "replay_buffer_config": {"capacity": 64},
}
_OFFLINE = _ANY | {"min_train_timesteps_per_iteration": 32}
TINY = {
    "SAC": _ONLINE | {"env": f"{ENVS}:Drift", "q_model_config": NARROW},
    "DQN": _ONLINE | {"env": "CartPole-v1", "target_network_update_freq": 10},
    "IQL": _OFFLINE | {"q_model_config": NARROW},
    "BC": _OFFLINE,
}


def tiny(name, **changes):
    return getattr(algorithms, name)(TINY[name] | changes)


def experiment(name, config=(), **changes):
    config = TINY[name] | dict(config)
    env = {"env": config.pop("env")} if "env" in config else {}
    return {"run": name, **env, "stop": {"iterations": 3}, "config": config, **changes}


def trainer_of(algorithm):
    (result,) = algorithm.learner_group.foreach_learner(lambda learner: learner.trainers)
    return result.get()["default_policy"]


def learned(algorithm):
    """Every array of the trainers' state and of the policy, by name."""
    state = algorithm.get_state()
    return trees.split([state["state"]["trainers"], state["policy"]["weights"]])[1]


def all_transitions(buffer, n_step=1, gamma=1.0):
    rows = buffer.oldest + buffer.backend.arange(len(buffer))
    return buffer.transitions(rows[buffer.can_start(rows)], n_step, gamma)


def drawn_batches(experience, count, normalizers):
    draws = experience.draws_on_host(count, np.random.default_rng(0))
    return experience.batches(draws, experience.scales(normalizers))[0]


def draw(buffer, count, seed=0):
    """Return this many random rows, as those of one batch."""
    return to_numpy(KeyedDraws(buffer.backend.take(np.r_[seed])).rows(buffer, count)[0])


def begin(buffer, frames):
    """Add the frames of an episode's first observation, and return its row."""
    count = len(frames["vector"])
    columns = buffer.layout.columns.items()
    none = {name: np.zeros((count, *shape), kind) for name, (shape, kind) in columns}
    buffer.append(none | frames | {"back": np.arange(count) > 0})
    return buffer.count - 1


def extend(buffer, row, frames, actions, rewards, is_terminated):
    """Add the steps that follow the observation in `row`, and return the last one's row."""
    back, terminated = np.ones(len(rewards), np.int32), np.zeros(len(rewards), bool)
    back[0], terminated[-1] = buffer.count - row, is_terminated
    steps = {"action": actions, "reward": rewards, "terminated": terminated, "back": back}
    buffer.append(frames | steps | {"is_step": np.ones(len(rewards), bool)})
    return buffer.count - 1


def modules_of(algorithm):
    modules = trainer_of(algorithm).modules
    return {name: read_weights(module) for name, module in modules.items()}
