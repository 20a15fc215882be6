"""The smallest run of each built-in algorithm, to start and resume with changed settings."""

import copy
import functools
import itertools
import json
import re
import shutil

import numpy as np

import rollcast
import walked_envs
from helpers import learning_history
from rollcast import InputError
from rollcast.storage import trees
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.runs import find_checkpoint
from setting_changes import (
    CODE,
    DATA,
    SMALL_DYNAMICS,
    TWO_POLICIES,
)

EVALUATED = {"evaluation_interval": 1, "evaluation_duration": 2}
NETWORK = EVALUATED | {"model.fcnet_hiddens": [8]}
REPLAY = NETWORK | {
    **{"num_envs_per_env_runner": 2, "rollout_fragment_length": 8, "updates_per_env_step": 0.125},
    **{"min_sample_timesteps_per_iteration": 32, "num_steps_sampled_before_learning_starts": 8},
    **{"train_batch_size_per_learner": 16, "replay_buffer_config.capacity": 500},
}
OFFLINE = DATA | {"min_train_timesteps_per_iteration": 48}
CLONING = NETWORK | OFFLINE | {"train_batch_size_per_learner": 16}
CRITICS = {"q_model_config.fcnet_hiddens": [8]}
ROLLOUTS = {"train_batch_size_per_learner": 32}
SMALL = {
    "PPO": NETWORK | ROLLOUTS | {"num_envs_per_env_runner": 2, "num_epochs": 2, "lr": 0.01},
    "SAC": REPLAY | CRITICS,
    "DQN": REPLAY | {"target_network_update_freq": 40, "lr": 0.05},
    "IQL": CLONING | CRITICS,
    "BC": CLONING,
    "DT": EVALUATED | OFFLINE | {"embed_dim": 8, "num_layers": 1, "train_batch_size": 20},
    "ForwardDynamics": SMALL_DYNAMICS | ROLLOUTS | {"prediction_steps": 3},
}


class Runs:
    """Trains two iterations, and resumes for two more. Each result is computed once."""

    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()
        self._started, self._resumed = map(functools.cache, (self._start, self._resume))
        self._table = functools.cache(self._save_table)
        self._other_env = folder / "other.py"
        self._other_env.write_text(CODE.read_text().replace("* 0.7", "* 0.2"))

    def start(self, run, values, iterations=2):
        return self._started(run, json.dumps(values), iterations)[1]

    def resume(self, run, values, change):
        return self._resumed(run, json.dumps(values), json.dumps(change))

    def _start(self, run, text, iterations):
        values, out = json.loads(text), self._new_folder()
        plain = {"env": f"{CODE}:Wander", "seed": 0, "compile": False, **SMALL[run]}
        if run == "ForwardDynamics" and "input_config.paths" not in values:
            plain["num_envs_per_env_runner"] = 2
        if "env_config.sees" in values and run in ("PPO", "SAC", "DQN", "IQL", "BC"):
            del plain["model.fcnet_hiddens"]
        config = {}
        for key, value in self._with_paths(plain | values, values).items():
            put(config, key, value)
        experiment = {"run": run, "env": config.pop("env"), "stop": {"iterations": iterations}}
        experiment |= {"config": config}
        return out, outcome(lambda: rollcast.train(experiment, out=out, local=True, progress=False))

    def _resume(self, run, text, change):
        origin, out = self._started(run, text, 2)[0], self._new_folder()
        shutil.copytree(origin, out)
        values, overrides = json.loads(text), {"stop.iterations": 4}
        for key, value in self._with_paths(json.loads(change), values).items():
            if ".0." in key:  # an override replaces a whole list
                key, inner = key.split(".0.")
                first, *others = values.get(key, [{}])
                value = [first | {inner: value}, *others]
            elif key.endswith("env_config") and isinstance(value, dict):
                ((inner, value),) = value.items()
                key += f".{inner}"
            overrides[key if key == "env" else f"config.{key}"] = value
        return outcome(lambda: rollcast.resume(out, overrides, local=True, progress=False))

    def _new_folder(self):
        return self._folder / str(next(self._numbers))

    def _with_paths(self, values, scene):
        box, sees = scene["env_config.box"], scene.get("env_config.sees", "vector")
        other = {"env_config.box": box, "seed": 5}
        paths = {
            "{data}": lambda: self._table(box, sees, 0),
            "{other_data}": lambda: self._table(box, sees, 1),
            "{other_env}": lambda: f"{self._other_env}:Wander",
            "{policy}": lambda: self._started("PPO", json.dumps(other), 2)[0],
            "{policies}": lambda: self._started("PPO", json.dumps(other | TWO_POLICIES), 2)[0],
        }
        return json.loads(re.sub(r"{\w+}", lambda m: str(paths[m[0]]()), json.dumps(values)))

    def _save_table(self, box, sees, seed):
        file = self._new_folder().with_suffix(".npz")
        np.savez(file, **walked_envs.steps(box, sees if sees == "image" else "vector", seed))
        return file


def put(config, key, value):
    """Set a dotted key. None leaves it at its default, and a mapping is laid over the old one."""
    *groups, last = key.split(".")
    for name, inner in itertools.pairwise([*groups, last]):
        empty = [{}] if inner == "0" else {}
        config = config[0] if name == "0" else config.setdefault(name, empty)
    if value is not None:
        old = config.get(last)
        config[last] = old | value if isinstance(old, dict) else copy.deepcopy(value)


def outcome(train):
    """Return the refusal, or all that the run learned and measured, but no echo of a setting."""
    try:
        path = train().path
    except InputError as refusal:
        return refusal
    checkpoint = Checkpoint.read(find_checkpoint(path, "latest"))
    arrays = trees.split([checkpoint.policy["weights"], checkpoint.state["trainers"]])[1]
    rows = [
        {key: value for key, value in row.items() if not key.startswith("learners/")}
        for row in learning_history(path)
    ]
    return [array.tobytes() for array in arrays.values()], repr(rows), len(checkpoint.segments)
