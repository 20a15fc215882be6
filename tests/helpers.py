import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rollcast.algorithms.on_policy.settings import PPOSettings
from rollcast.nn.actor_critic import ActorCritic
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings import compiler, yaml_io

needs_compiler = pytest.mark.skipif(bool(compiler.what_is_missing()), reason="needs a compiler")
ROOT = Path(__file__).parent.parent
PUBLIC = ROOT.parent / "shared/data"
ENVS = Path(__file__).with_name("tiny_envs.py")
COMMAND = [sys.executable, "-m", "rollcast"]
SMALL = {
    "env": "CartPole-v1",
    "seed": 0,
    "num_envs_per_env_runner": 4,
    "train_batch_size_per_learner": 128,
    "minibatch_size": 64,
    "num_epochs": 2,
}
PREVIOUS = {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
LSTM = {"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 5, **PREVIOUS}
GRU = {"use_gru": True, "lstm_cell_size": 16, "max_seq_len": 5, **PREVIOUS}
PIXELS = {
    "grayscale": True,
    "resize": [9, 11],
    "frame_stack": 3,
    "standardize_images": True,
    "model": {"conv_filters": [[4, 3, 2]], "conv_features": 16, "head_fcnet_hiddens": [8]},
}


def settings(**changes):
    return PPOSettings.parse({**SMALL, **changes}).resolved()


def network_for(observation_space, action_space, seed=0, **changes):
    spec = PolicySpec.of(settings(**changes), observation_space, action_space)
    return spec, ActorCritic(spec, seed)


def weights_of(algorithm):
    return algorithm.get_weights()["default_policy"]


def same_weights(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def python(code, *arguments, prefix=(), **options):
    """Run code in a new process, and return what it printed."""
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def rollcast(*arguments, status=0, **options):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == status, done.stderr
    return done


def history(run, trial="00000"):
    path = Path(run, "trials", trial, "metrics.jsonl")
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


def files_of(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def write_experiment(folder, config=(), **changes):
    """Four iterations of 32 steps, in an env whose return is its `pay`."""
    tiny = {"num_envs_per_env_runner": 2, "train_batch_size_per_learner": 32, "num_epochs": 1}
    values = {"env": f"{ENVS}:Paid", "stop": {"env_steps": 128}, **changes}
    values["config"] = {**tiny, "model": {"fcnet_hiddens": [8]}, **dict(config)}
    file = folder / "sweep.yaml"
    file.write_text(yaml_io.dumps(values))
    return file


def pays(*values, kind="grid_search"):
    return {"env_config": {"pay": {kind: list(values)}}}
