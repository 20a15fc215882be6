import contextlib
import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest

import recordings
from helpers import ENVS, GRU, LSTM, PIXELS, SMALL
from rollcast.envs.recipe import EnvRecipe


@dataclasses.dataclass
class Trained:
    algorithm: object
    path: Path
    env: object


def _ppo(env, env_config=(), **changes):
    from rollcast.algorithms import PPOConfig

    own = {
        "env": env if "-v" in env else f"{ENVS}:{env}",
        "env_config": dict(env_config),
        "lr": 0.01,
    }
    return PPOConfig().update_from_dict(SMALL | own | changes)


def _dt(folder, env, **changes):
    from rollcast.algorithms import DTConfig

    columns = recordings.dial()
    if env == "Drift":
        rng, columns = np.random.default_rng(0), recordings.table([30] * 4)
        columns |= {"obs": rng.normal(100, 5, (120, 3)), "action": rng.uniform(10, 20, (120, 2))}
    small = {"embed_dim": 16, "num_heads": 2, "lr": 0.01, "min_train_timesteps_per_iteration": 2000}
    data = recordings.save_npz(folder / "data.npz", columns)
    own = {"env": f"{ENVS}:{env}", "input_": str(data), "train_batch_size": 100, "seed": 0}
    return DTConfig().update_from_dict(small | own | changes)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A briefly trained policy of each kind, by name."""
    built = []

    @functools.cache
    def trained(kind):
        folder = tmp_path_factory.mktemp("trained")
        config = {
            "mlp": lambda: _ppo("Drift", normalize_observations=True),
            "squashed": lambda: _ppo("Drift", model={"squash_actions": True}),
            "nested": lambda: _ppo("Nested", normalize_observations=True),
            "multi_discrete": lambda: _ppo("Match", {"kind": "multi_discrete"}),
            "multi_binary": lambda: _ppo("Match", {"kind": "multi_binary"}),
            "lstm": lambda: _ppo("Drift", normalize_observations=True, frame_stack=2, model=LSTM),
            "pixels": lambda: _ppo("Camera", **PIXELS),
            "curious": lambda: _ppo("Drift", curiosity={"weight": 1}),
            "masked_parts": lambda: _ppo("Locks", {"source": "observation"}),
            "cue_recall": lambda: _ppo("rollcast/CueRecall-v0", model=GRU),
            "taxi": lambda: _ppo("Taxi-v3", max_episode_steps=20),
            "graph": lambda: _ppo("rollcast/ExpressionEditing-v0", model=GRU),
            "transformer": lambda: _dt(folder, "Drift"),
            "discrete_transformer": lambda: _dt(folder, "Dial", model={"max_seq_len": 1}),
            "cloning": lambda: _dt(folder, "Dial", return_conditioning=False),
        }[kind]()
        built.append(algorithm := config.build_algo())
        for _ in range(3):
            algorithm.train()
        env = EnvRecipe(config.settings().training_env()).make()
        return Trained(algorithm, Path(algorithm.save_to_path(folder / "saved")), env)

    yield trained
    for algorithm in built:
        algorithm.stop()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def start(trained, folder, monkeypatch):
    """Start a server that logs to `folder`, and writes at once."""
    from logging_servers import Server

    monkeypatch.setattr("rollcast.serving.log._INTERVAL_S", 0.002)
    with contextlib.ExitStack() as stack:
        yield lambda kind="mlp", **options: stack.enter_context(
            Server(trained(kind).path, folder, **options)
        )
