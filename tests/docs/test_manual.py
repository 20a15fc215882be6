"""The manual's samples, links and generated files."""

import json
import re
import shlex
import shutil
import subprocess

import jsonschema
import numpy as np
import pytest
import typer.main

from helpers import COMMAND, ROOT, history, python, rollcast
from rollcast import Policy
from rollcast.api.policies import collect
from rollcast.cli.main import app
from rollcast.experiment import presets, resolve
from rollcast.settings import overrides, yaml_io
from servers import running
from shop_logs import save, shop_rows
from sweep_helpers import direct

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
SCHEMA = ROOT / "docs/experiment.schema.json"
CHATTER = re.compile(r"Warning|WARNING|INFO|[Dd]eprecat|\(raylet\)|pid=")


def samples(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.M | re.S)


def commands(name):
    lines = (line for sample in samples(name, "sh") for line in sample.splitlines())
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture(scope="module")
def schema():
    document = json.loads(SCHEMA.read_text())
    jsonschema.Draft202012Validator.check_schema(document)
    return jsonschema.Draft202012Validator(document)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """What the pages take for granted."""
    folder = tmp_path_factory.mktemp("project")

    def train(name, preset, *changes):
        given = overrides.parse(["config.seed=0", "stop.iterations=1", *changes])
        direct(resolve.load(presets.path_of(preset), given)[0], folder / "runs" / name)

    for name, preset in (
        ("first", "pendulum"),
        ("sweep", "cartpole"),
        ("model", "pendulum-dynamics"),
    ):
        train(name, preset)
    shutil.copytree(folder / "runs/sweep", folder / "runs/search")
    for run, out in (("first", "logs/pendulum.parquet"), ("sweep", "cartpole.parquet")):
        (folder / "logs").mkdir(exist_ok=True)
        collect(folder / "runs" / run, folder / out, episodes=4, seed=0)
    train(
        "dt",
        "cartpole-dt",
        f"data.paths={folder}/cartpole.parquet",
        "config.min_train_timesteps_per_iteration=1",
    )
    (folder / "log.csv").write_text("x,speed,torque,r,game\n" + "0.5,1,0,1,a\n1.5,2,1,1,a\n" * 2)
    save(folder / "sales.csv", shop_rows(60))
    (folder / "my_wrappers.py").write_text("def Sticky(env, probability): return env")
    for example in ("fourier.py", "ppg.py"):
        shutil.copy(ROOT / "examples" / example, folder)
    parts = "from rllib_parts import Recurrent as MyModule, Shrinking as MyLearner"
    (folder / "parts.py").write_text(f"{parts}, with_history as make_connectors")
    return folder


@pytest.mark.parametrize("name", [name for name in PAGES if samples(name, "python")])
def test_python_samples_run(project, monkeypatch, name):
    monkeypatch.chdir(project)
    seen = np.zeros(4, np.float32)
    known = {"Policy": Policy, "observation": seen, "next_observation": seen, "reward": 1.0}
    known |= {"last_reward": None, "__name__": __name__}
    for sample in samples(name, "python"):
        exec(sample, known)
    if "MyAlgo" in known:
        algorithm = known["MyAlgo"].get_default_config().environment("CartPole-v1").build_algo()
        assert "entropy_loss" in algorithm.train()["learners"]["default_policy"]
        algorithm = known["DDPG"](
            {"env": "Pendulum-v1", "num_steps_sampled_before_learning_starts": 998}
        )
        assert "actor_loss" in algorithm.train()["learners"]["default_policy"]


@pytest.mark.parametrize("name", [name for name in PAGES if samples(name, "yaml")])
def test_experiment_samples_resolve(project, schema, name):
    for sample in samples(name, "yaml"):
        values = yaml_io.loads(sample, name)
        if "applications" in values:  # Ray Serve's own file
            continue
        if "run" not in values and "data" in values:
            values = {"run": "DT", "stop": {"updates": 9}, **values}
        elif not any("run" in part for part in values.values() if isinstance(part, dict)):
            values = {"stop": {"env_steps": 100_000}, **values}
            values |= {} if values.keys() & {"data", "env", "envs"} else {"env": "Pendulum-v1"}
        (file := project / "sample.yaml").write_text(yaml_io.dumps(values))
        study, _ = resolve.load(file, {})
        schema.validate(study.written)


@pytest.mark.parametrize("name", PAGES)
def test_commands_parse_and_links_lead_somewhere(name):
    for program, *arguments in filter(None, commands(name)):
        if program == "rollcast":
            command = typer.main.get_command(app).commands[arguments[0]]
            command.make_context(arguments[0], arguments[1:])
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


@pytest.mark.slow
def test_the_sac_preset_goes_on_from_the_iql_preset(project):
    offline, online = (arguments for _, *arguments in commands("offline.md"))
    rollcast(*offline, "stop.iterations=1", cwd=project)
    run = rollcast(*online, "stop.iterations=2", cwd=project).stdout.strip()
    assert "initial_evaluation/env_runners/episode_return_mean" in history(project / run)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tour.md", "decision-transformer.md", "dynamics.md"])
def test_commands_run_and_print_no_chatter(tmp_path, name):
    (tmp_path / "search.yaml").write_text(samples("tour.md", "yaml")[0])
    remaining = iter(commands(name))
    for _, *arguments in remaining:
        if arguments[0] != "serve":
            done = rollcast(*arguments, cwd=tmp_path, forked=False)
            assert not CHATTER.search(done.stdout + done.stderr), done.stderr
            continue
        with running(*COMMAND, *arguments[:-1], 0, cwd=tmp_path) as server:
            url = server.stdout.readline().strip()
            request = [word.replace("http://127.0.0.1:8000", url) for word in next(remaining)]
            answer = json.loads(subprocess.check_output(request))
        observation = json.loads(request[request.index("-d") + 1])["observation"]
        policy = Policy.load(tmp_path / arguments[1])
        assert answer["action"] == policy.compute_single_action(observation)


@pytest.mark.parametrize(
    ("script", "file"), [("settings.py", "settings.md"), ("schema.py", SCHEMA.name)]
)
def test_generated_files_are_current(script, file):
    printed = python((ROOT / "docs" / script).read_text(), forked=True)
    assert printed == (ROOT / "docs" / file).read_text()


def test_the_schema_takes_every_shipped_file_and_refuses_mistakes(schema):
    for file in (*(ROOT / "tune_configs").glob("*.yaml"), *(ROOT / "examples").glob("*.yaml")):
        schema.validate(yaml_io.load(file))
    stop = {"stop": {"env_steps": "100_000"}}
    assert schema.is_valid(stop | {"run": "DT", "config": {"embed_dim": {"choice": [8, 16]}}})
    for config in (
        {"embed_dim": 8},
        {"gamma": 2},
        {"model": {"use_lstm": "yes"}},
        {"lr": {"x": 1}},
    ):
        assert not schema.is_valid(stop | {"config": config})
    study = {"envs": {"Ant-v5": stop, "Hopper-v5": None}, "config": {"tau": 0.1}}
    assert schema.is_valid(study | {"methods": {"a": {"run": "SAC", "config.lr": 0.1}}})
    for entry in ({"confg.lr": 0.1}, {"stop": {"steps": 1}}, "SAC"):
        assert not schema.is_valid(study | {"methods": {"a": entry}})
    assert not schema.is_valid({"env": "Ant-v5"})
