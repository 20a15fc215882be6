import importlib.util
import os

import numpy as np
import pytest

from helpers import ENVS, ROOT, files_of, python
from recordings import save_npz, table
from rollcast.experiment import presets
from rollcast.settings import yaml_io


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train cartpol", "Did you mean `cartpole`"),
        ("train gone.yaml", "There is no file gone.yaml"),
        ("train cartpole config.gama=1", "`config.gama` is not a supported setting. Did you"),
        ("train cartpole stop.env_step=1", "Did you mean `env_steps`"),
        ("train cartpole confg.lr=1", "Did you mean `config`"),
        ("train cartpole config.num_epochs=many", "should be a valid integer, not 'many'"),
        ("train cartpole config.callbacks=mine", "`mine` should be like `my_file.py:Name`"),
        ("train cartpole config.env=Acrobot-v1", "belongs at the top"),
        ("train cartpole stop=null", "`stop` is required"),
        ("train cartpole stop.env_steps=null stop.iterations=3", "has no length"),
        ("train cartpole format_version=3", "Upgrade Rollcast"),
        ("train cartpole run=ppo", "Did you mean `PPO`"),
        ("train cartpole run=os:getcwd", "not a subclass"),
        ("train cartpole env=CartPol-v1", "Did you mean `CartPole-v1`"),
        (f"train cartpole env={ENVS}:TextInput", "unsupported space"),
        (f"train cartpole env={ENVS}:WrongShape", "has shape (1,), but should have (4,)"),
        ("train cartpole init_from=nowhere", "does not exist"),
        ("train cartpole config.num_env_runners=3 --cpus 2", "needs 3 CPUs"),
        ("train cartpole config.num_learners=9 config.num_gpus_per_learner=1", "needs 9 GPUs"),
        ("train cartpole --address 127.0.0.1:1", "No Ray cluster answers"),
        ("train cartpole --address auto --cpus 2", "no effect with --address"),
        ("train cartpole --out ftp://bucket/run", "give a folder or s3://"),
        ("train cartpole --out /dev/null/run", "Cannot create"),
        (
            "train cartpole-asha config.lr.loguniform=[1,0.1]",
            "`config.lr`: `loguniform` needs low <",
        ),
        (
            "train cartpole-asha config.lr.loguniform=[0,1]",
            "`config.lr`: `loguniform` needs positive",
        ),
        ("train cartpole config.gamma.grid_search=[]", "`config.gamma`: `grid_search` is empty"),
        ("train cartpole config.gamma.uniform=[0.9,1.1]", "`config.gamma` should be less"),
        ("train cartpole config.gamma.uniform=3", "takes the numbers [low, high]"),
        ("train cartpole config.gamma.quniform=[0.1,0.9,0.3]", "divides both bounds"),
        ("train cartpole config.gama.uniform=[0,1]", "Did you mean `gamma`"),
        ("train cartpole config.seed.choice=[1,2]", "List the seeds in `seeds`"),
        ("train cartpole stop.updates.choice=[1,2]", "`stop.updates` cannot be searched"),
        ("train cartpole-asha config.gamma.grid_search=[1]", "`config.gamma`: Optuna cannot"),
        ("train cartpole-asha seeds=[1,2]", "`sweep.confirm: {top: K, seeds: N}`"),
        ("train pendulum-pbt seeds=[1,2]", "`sweep.confirm: {top: K, seeds: N}`"),
        ("train cartpole seeds=[1,1]", "lists a seed twice"),
        ("train cartpole seeds=[1] config.seed=1", "not both"),
        ("train cartpole-asha sweep.metric=vf_los", "no `vf_los`. Did you mean `vf_loss`"),
        ("train cartpole-asha sweep.metric=evaluation/episode_return", "evaluation_interval"),
        ("train cartpole-asha sweep.quantile=0.5", "needs `scheduler: pbt`"),
        ("train cartpole-asha sweep.grace_steps=1e6", "would never act"),
        ("train cartpole-asha stop.env_steps=null stop.time_s=5", "needs `stop.env_steps`"),
        ("train cartpole-asha sweep.num_samples=1e6", "the limit is 100,000"),
        (
            "train pendulum-pbt sweep.mutations.num_env_runners.choice=[0,1]",
            "`config.num_env_runners` cannot change",
        ),
        ("train pendulum-pbt config.model.fcnet_hiddens.choice=[[8],[9]]", "cannot change"),
        ("train pendulum-pbt sweep.mutations.gamma.uniform=[0.9,2]", "gamma` should be less"),
        ("train pendulum-pbt sweep.mutations.gamma=0.9", "should be a search space"),
        ("train cartpole wandb.api_key=secret", "`wandb.api_key` is not a supported setting"),
        ("train cartpole wandb.api_key_file=gone", "Cannot read `wandb.api_key_file`"),
        ("train cartpole wandb.api_key_file=gone --dry-run", "Cannot read `wandb.api_key_file`"),
        ("train cartpole config.num_sgd_iter=3", "Did you mean `num_epochs`"),
        (f"train cartpole run={ENVS.parent}/own_encoders.py:Aimless", "needs an `objective_class`"),
        (f"inspect {ROOT}/examples/a2c.yaml", "--dry-run"),
        ("train cartpole wandb.project=a/b", "`wandb.project`"),
        ("report .", "is not a run"),
        ("resume .", "is not a run"),
        ("evaluate .", "not a Rollcast run"),
        ("inspect nowhere", "does not exist"),
        ("presets nothing", "no preset"),
    ],
    ids=lambda value: value[:50],
)
def test_bad_input_gets_one_short_message_and_writes_nothing(cli, tmp_path, arguments, message):
    done = cli(*arguments.split(" "))
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert done.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_an_existing_folder_is_never_overwritten(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = files_of(tmp_path)
    assert cli("train", "cartpole", "--out", tmp_path).status == 2
    assert files_of(tmp_path) == before


def test_a_truncated_policy(cli, build, tmp_path):
    build().save_to_path(tmp_path)
    os.truncate(tmp_path / "policy/weights.safetensors", 100)
    for command in ("evaluate", "inspect"):
        done = cli(command, tmp_path)
        assert done.status == 2
        assert "weights.safetensors is truncated" in done.err


def test_an_env_that_cannot_be_built_shows_its_own_traceback(cli, tmp_path):
    (tmp_path / "broken.py").write_text("def make():\n    return 1 / 0\n")
    done = cli("train", "cartpole", "env=broken.py:make")
    assert done.status == 1
    assert 'broken.py", line 2, in make' in done.err
    assert "recipe.py" not in done.err


@pytest.mark.parametrize("name", presets.summaries())
def test_a_dry_run_prints_an_experiment_that_resolves_to_itself(
    cli, tmp_path, tmp_path_factory, name
):
    changes = []
    if name.startswith("dmc-") and not importlib.util.find_spec("dm_control"):
        pytest.skip("needs the `dmc` extra")
    if name.endswith(("-dt", "-iql")):
        features, actions = {"hopper-dt": (11, 3), "pendulum-iql": (3, 1)}.get(name, (4, None))
        columns = table(features=features)
        columns["action"] = np.zeros((8, actions)) if actions else columns["action"]
        changes = [f"data={save_npz(tmp_path_factory.mktemp('data') / 'a.npz', columns)}"]
    printed = cli("train", name, *changes, "--dry-run").out
    assert not list(tmp_path.iterdir())
    (tmp_path / "again.yaml").write_text(printed)
    assert cli("train", "again.yaml", "--dry-run").out == printed
    assert name in cli("presets").out
    assert yaml_io.loads(cli("presets", name).out, name)["env"] in printed


def test_paths_start_from_the_file_that_names_them(cli, tmp_path):
    folder = tmp_path / "project"
    (folder / "own_envs").mkdir(parents=True)
    (folder / "own_envs/maze.py").write_text("from tiny_envs import Counter as Maze")
    (folder / "wrap.py").write_text("from tiny_envs import Negate")
    (folder / "a.yaml").write_text(
        "env: own_envs.maze:Maze\nstop: {updates: 1}\nconfig: {wrappers: ['wrap.py:Negate']}"
    )
    config = yaml_io.loads(cli("train", "project/a.yaml", "--dry-run").out, "")["config"]
    assert config["python_path"] == [str(folder)]
    assert config["wrappers"][0]["name"] == f"{folder}/wrap.py:Negate"


def test_init_from_carries_named_sections_under_the_files_own(cli, build, tmp_path):
    model = {"fcnet_hiddens": [8], "log_std_init": -1}
    build(env="Pendulum-v1", model=model, gamma=0.5, lr=0.5).save_to_path(tmp_path / "old")
    (tmp_path / "new.yaml").write_text(
        "stop: {updates: 1}\ninit_from: {path: old, carry: [environment, model, gamma]}\n"
        "config: {model: {log_std_init: -2}}"
    )
    resolved = yaml_io.loads(cli("train", "new.yaml", "--dry-run").out, "")
    config = resolved["config"]
    assert (resolved["env"], config["gamma"], config["lr"]) == ("Pendulum-v1", 0.5, 3e-4)
    assert (config["model"]["fcnet_hiddens"], config["model"]["log_std_init"]) == ([8], -2)
    assert "do not fit" in cli("train", "new.yaml", "init_from.carry=[environment]").err
    assert "Did you mean `model`" in cli("train", "new.yaml", "init_from.carry=[modle]").err


def test_help_imports_nothing_heavy():
    code = """
import sys
from rollcast.cli.main import app
app(["train", "--help"], standalone_mode=False)
print(sorted({"torch", "ray", "gymnasium", "numpy"} & sys.modules.keys()))
"""
    assert python(code).endswith("[]\n")


@pytest.mark.parametrize(
    ("overrides", "is_told"),
    [
        (["config.gamma=0.9"], True),
        (["config.gamma.uniform=[0.9,1]", "sweep.num_samples=2"], True),
        (["config.num_epochs=2"], False),
        (["config.gamma=0.9", "changes=[]"], False),
    ],
)
def test_a_choice_that_a_change_will_replace_is_pointed_out(cli, tmp_path, overrides, is_told):
    changes = [{"env_steps": 5000, "config": {"gamma": 0.5}}]
    values = {"env": "CartPole-v1", "run": "PPO", "stop": {"env_steps": 9000}, "changes": changes}
    (tmp_path / "a.yaml").write_text(yaml_io.dumps(values))
    done = cli("train", "a.yaml", *overrides, "--dry-run")
    assert done.status == 0, done.err
    assert done.err.count("`changes` replaces `config.gamma` at 5,000 env steps") == is_told
