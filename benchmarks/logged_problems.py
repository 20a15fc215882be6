"""Problems for off-policy evaluation: logs, policies of mixed quality, and their true returns.

Each problem is built once into a folder. The truth is the mean of many played episodes.
"""

import dataclasses
import functools
import json
import sys
from pathlib import Path

import numpy as np

import rollcast
from rollcast.api.policies import collect

EXAMPLES = Path(__file__).parent.parent / "examples"
sys.path.insert(0, str(EXAMPLES))

from inventory.rules import reorder  # noqa: E402

SMALL = {"fcnet_hiddens": [64, 64]}
TRANSFORMER = {"model": {"max_seq_len": 3}, "embed_dim": 64, "train_batch_size": 384}
TRANSFORMER |= {"lr": 1e-3, "warmup_updates": 100, "grad_clip": 1}
TRANSFORMER |= {"min_train_timesteps_per_iteration": 38_400}
EPISODES = 500
YEARS = {"years": [2019, 2020, 2021]}


@dataclasses.dataclass
class Problem:
    name: str
    folder: Path
    logs: str
    env: str
    env_config: dict = dataclasses.field(default_factory=dict)
    reading: dict = dataclasses.field(default_factory=dict)  # settings that the logs need
    recorder: tuple = ()  # a policy, its number of episodes, and its share of random actions
    policies: dict = dataclasses.field(default_factory=dict)  # by name: a policy and its target

    def train(self, name, experiment, overrides=None, targets=(None,)):
        out = self.folder / name.replace(" ", "-")
        if not out.exists():
            overrides = {"config.seed": 0, "config.evaluation_interval": None} | (overrides or {})
            rollcast.train(experiment, overrides, out=out, local=True, progress=False)
        for target in targets:
            self.policies[name if target is None else f"{name} at {target}"] = (str(out), target)

    def learn_from_logs(self, name, run, updates, targets=(None,), **config):
        if run == "DT":
            config["target_return"] = list(targets)
        else:
            config = {"model": SMALL, "normalize_observations": True} | config
            config |= {"min_train_timesteps_per_iteration": 25_600}
        if run == "IQL":
            config |= {"q_model_config": SMALL, "n_step": 3, "tau": 0.02, "expectile": 0.8}
            config |= dict.fromkeys(("actor_lr", "critic_lr", "value_lr"), 2e-3)
        config |= self.reading | {"env_config": self.env_config}
        experiment = {"run": run, "env": self.env, "data": self.logs, "config": config}
        self.train(name, experiment | {"stop": {"updates": updates}}, targets=targets)

    def add_rule(self, name, function, **arguments):
        self.policies[name] = (functools.partial(function, **arguments), None)

    def true_returns(self, horizon):
        file = self.folder / "played.json"
        known = json.loads(file.read_text()) if file.exists() else {}
        for name, (policy, target) in self.policies.items():
            if name not in known:
                played = rollcast.evaluate(
                    policy, self.env, self.env_config, EPISODES, 1, target_return=target
                )
                known[name] = played["returns"]
                file.write_text(json.dumps(known))
        # Only CartPole's episodes outlast its logs', and each of its steps earns 1.
        return np.array([np.minimum(known[name], horizon).mean() for name in self.policies])

    def record(self, seed):
        """Return the path of new logs."""
        policy, episodes, random_actions = self.recorder
        if not (file := self.folder / f"{seed}.parquet").exists():
            env = {"env": self.env, "env_config": self.env_config}
            collect(policy, file, episodes, seed, random_actions=random_actions, **env)
        return str(file)


def inventory(folder, _):
    own = Problem(
        "Inventory", folder, "", "inventory.shop:Shop", YEARS, recorder=(reorder, 200, 0.1)
    )
    own.logs = own.record(0)
    for below, up_to in ((2, 5), (3, 6), (4, 7), (5, 9), (7, 11)):
        own.add_rule(f"rule {below} to {up_to}", reorder, below=below, up_to=up_to)
    own.learn_from_logs("BC short", "BC", 100)
    own.learn_from_logs("BC", "BC", 2000, lr=3e-3)
    own.learn_from_logs("DT", "DT", 1000, (-1200, -2200), **TRANSFORMER)
    for steps in (30_000, 100_000):
        own.train(f"PPO {steps}", EXAMPLES / "inventory.yaml", {"stop.env_steps": steps})
    return own


def pendulum(folder, data):
    own = Problem("Pendulum", folder, str(data / "rllib/pendulum/*.zip"), "Pendulum-v1")
    own.reading = {"actions_in_input_normalized": True}
    for updates in (200, 3000):
        own.learn_from_logs(f"BC {updates}", "BC", updates, lr=2e-3)
    own.learn_from_logs("BC best tenth", "BC", 2000, lr=2e-3, top_fraction=0.1)
    own.learn_from_logs("BC best half", "BC", 3000, lr=2e-3, top_fraction=0.5)
    for beta, updates in ((10, 500), (1, 3000), (10, 4000)):
        shape = {"beta": beta, "reward_scale": 0.1, "gamma": 0.98}
        own.learn_from_logs(f"IQL {beta} {updates}", "IQL", updates, **shape)
    own.learn_from_logs("DT", "DT", 1500, (-120, -1200), **TRANSFORMER)
    for steps in (20_000, 60_000):
        own.train(f"PPO {steps}", "pendulum", {"stop": {"env_steps": steps}})
    own.recorder = (own.policies["BC 3000"][0], 100, 0.2)
    return own


def lean(observation, angle, turning, speed=0.0):
    return int(np.dot(observation, [0, speed, angle, turning]) > 0)


def cartpole(folder, data):
    own = Problem("CartPole", folder, str(data / "hdf5/cartpole_v1.1.0.h5"), "CartPole-v1")
    own.recorder = (functools.partial(lean, angle=1, turning=0.1), 300, 0.6)
    own.add_rule("by angle", lean, angle=1, turning=0)
    own.add_rule("by turning", lean, angle=0, turning=1)
    own.add_rule("by both", lean, angle=1, turning=0.5)
    own.add_rule("against speed", lean, angle=1, turning=0.1, speed=-0.1)
    own.learn_from_logs("BC", "BC", 1000)
    own.learn_from_logs("BC best tenth", "BC", 1000, top_fraction=0.1)
    own.learn_from_logs("IQL", "IQL", 2000, beta=3, reward_scale=0.1)
    own.learn_from_logs("DT", "DT", 1000, (30, 80, 150), **TRANSFORMER)
    own.train("PPO short", "cartpole", {"stop": {"env_steps": 4000}})
    return own


PROBLEMS = {"inventory": inventory, "pendulum": pendulum, "cartpole": cartpole}


def build(name, folder, data):
    (folder / name).mkdir(parents=True, exist_ok=True)
    return PROBLEMS[name](folder / name, data)
