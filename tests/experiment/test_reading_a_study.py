"""A study's `methods` and `envs` combine as the manual says, and a mistake names its place."""

import json
import shutil

import pytest

import recordings
from helpers import ENVS, ROOT
from rollcast import InputError
from rollcast.experiment import resolve
from rollcast.experiment.python_values import PythonValues
from rollcast.jobs.bundle import JobBundle
from rollcast.settings import overrides, redaction, yaml_io

BASE = {"stop": {"env_steps": 50_000}, "seeds": [0, 1]}
ONE = {"env": "CartPole-v1"}
RATES = {"config.lr": {"loguniform": [1e-4, 1e-2]}}


def load(*changes, **values):
    return resolve.load(BASE | values, overrides.parse(changes))[0]


def each(spec, key):
    keys = tuple(key.split("."))
    return {cell.label: overrides.get(spec.values_of(*cell), keys) for cell in spec.cells}


def test_the_method_wins_over_the_env_and_the_command_line_over_both(caplog):
    values = {
        "config": {"lr": 1, "gamma": 0.5, "model": {"fcnet_activation": "relu"}},
        "envs": {"CartPole-v1": None, "a.b": {"env": "Acrobot-v1", "config": {"lr": 2}}},
        "methods": {
            "base": {},
            "own": {"config.lr": 3, "config": {"model": {"fcnet_hiddens": [4]}}},
            "pair": {"config.lr": 3, "envs.a.b.config.lr": 4, "stop": {"iterations": 9}},
        },
    }
    spec = load(**values)
    assert list(each(spec, "config.lr").values()) == [1, 2, 3, 3, 3, 4]
    assert list(each(spec, "env").values()) == ["CartPole-v1", "Acrobot-v1"] * 3
    own = spec.values_of("own", "a.b")["config"]
    assert (own["gamma"], own["model"]["fcnet_activation"]) == (0.5, "relu")
    assert own["model"]["fcnet_hiddens"] == [4]
    assert spec.values_of("pair", "a.b")["stop"] == {"env_steps": 50_000, "iterations": 9}
    assert set(each(load("config.lr=5", **values), "config.lr").values()) == {5}
    assert "`config.lr` replaces that of `own`, `pair`, `a.b`" in caplog.text


def test_a_space_or_a_schedule_replaces_a_value_whole():
    ramp = {"schedule": "cosine", "start": 1, "end": 0.5}
    methods = {"a": {"config.lr": {"schedule": "linear", "start": 2}}, "b": RATES, "c": {}}
    rates = each(load(**ONE, config={"lr": ramp}, methods=methods), "config.lr")
    assert (rates["a"]["end"], rates["b"], rates["c"]["end"]) == (0, RATES["config.lr"], 0.5)


def test_names_stay_text_and_can_be_overridden(tmp_path):
    (file := tmp_path / "s.yaml").write_text(
        "env: CartPole-v1\nstop: {env_steps: 5e4}\nmethods:\n  0.10:\n  no: {config.lr: 1}\n"
        "  '<b>a/b c</b>': {config.lr: 2}\n  lr0: {config.lr: 3}\n  gone: {}\n"
    )
    changes = ["methods.0.10.config.lr=4", "methods.lr0.5.config.lr=5", "methods.gone=null"]
    spec = resolve.load(file, overrides.parse(changes))[0]
    wanted = {"0.10": 4, "no": 1, "<b>a/b c</b>": 2, "lr0": 3, "lr0.5": 5}
    assert each(spec, "config.lr") == wanted
    assert each(load(**yaml_io.loads(spec.as_yaml(), "saved")), "config.lr") == wanted


def test_lists_of_names_and_envs_from_the_command_line():
    spec = load("envs=[Acrobot-v1, MountainCar-v0]", **ONE, methods=["PPO", "DQN"])
    assert list(each(spec, "run").values()) == ["PPO", "PPO", "DQN", "DQN"]
    searched = load(env={"grid_search": ["Acrobot-v1", "MountainCar-v0"]}, methods=["PPO", "DQN"])
    assert list(searched.cells) == list(spec.cells)
    assert not searched.is_searched


def test_a_method_goes_without_the_shared_settings_that_its_algorithm_lacks(caplog, tmp_path):
    recordings.save_csv(logs := tmp_path / "logs.csv", recordings.dial())
    config = {"clip_param": 0.3, "gamma": 0.5, "num_env_runners": 1}
    methods = {"ppo": {}, "dqn": {"run": "DQN"}, "bc": {"run": "BC", "stop.updates": 7}}
    spec = load(**ONE, config=config, data=str(logs), methods=methods)
    assert each(spec, "config.clip_param") == {"ppo": 0.3, "dqn": None, "bc": None}
    assert set(each(spec, "config.gamma").values()) == {0.5}
    assert [own.clock for own in spec.cells.values()] == ["env_steps", "env_steps", "updates"]
    assert "`ppo` trains without `data`" in caplog.text


def test_only_the_searched_methods_get_the_sweep(caplog):
    methods = {"a": {}, "b": RATES, "c": RATES | {"sweep.num_samples": 3, "config.gamma": 0.5}}
    spec = load(**ONE, methods=methods, sweep={"num_samples": 4, "scheduler": "asha"})
    assert each(spec, "sweep.scheduler") == {"a": "none", "b": "asha", "c": "asha"}
    assert (spec.num_search_trials, spec.num_score_trials) == (7, 6)
    assert "different numbers of trials: `b` 4, `c` 3" in caplog.text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"methods": {"m": {"config.lrr": 1}}}, "method `m` on env `Acrobot-v1`: `config.lrr`"),
        ({"methods": ["PPO", "DQN"], "config": {"gama": 1}}, "Did you mean `gamma`"),
        ({"methods": {"m": {"run": "DQN", "config.clip_param": 1}, "PPO": {}}}, "clip_param"),
        ({"methods": {"m": {"confg.lr": 1}}}, "`m` under `methods`: .* Did you mean `config`"),
        ({"methods": {"m": {"config": 3}}}, "method `m` .* should be a mapping"),
        ({"methods": {"m": "DQN"}}, "give overrides"),
        ({"methods": "DQN"}, "should map names"),
        ({"methods": {"m": {"wandb.project": "p"}}}, "for the whole study"),
        ({"methods": {"m": {"envs": {"Other": {}}}}}, "which `envs` lacks"),
        ({"methods": {"m": {"sweep.num_samples": 2}, "n": RATES}}, "`m`.*nothing to search"),
        ({"sweep": {"num_samples": 2}}, "nothing to search"),
        ({"stop": None}, "env `Acrobot-v1`: `stop` needs a limit"),
        (ONE, "takes the place of `env`"),
    ],
)
def test_mistakes(values, message):
    with pytest.raises(InputError, match=message):
        load(envs=["Acrobot-v1"], **values)


def test_a_dry_run_checks_every_cell_and_prints_what_can_be_trained(cli, tmp_path):
    (file := tmp_path / "s.yaml").write_text(json.dumps(BASE | {"envs": ["CartPole-v1"]}))
    printed = cli("train", file, "--dry-run", "methods=[PPO, DQN]").out
    assert "# --- DQN on CartPole-v1 ---" in printed
    assert "#   gamma: 0.99" in printed
    assert len(load(**yaml_io.loads(printed, "printed")).cells) == 2
    failed = cli("train", file, "--out", "run", "methods=[PPO, DQN]", "envs.Pendulum-v1={}")
    assert failed.status == 2
    assert "method `DQN` on env `Pendulum-v1`" in failed.err
    assert not (tmp_path / "run").exists()


def test_a_job_gets_every_cells_files_and_finds_them_from_another_folder(tmp_path):
    for folder in ("file", "module"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "examples/corridor.py", tmp_path / "file")
    shutil.copy(ROOT / "examples/corridor.py", tmp_path / "module/studied_corridor.py")
    envs = ["../file/corridor.py:Corridor", "studied_corridor:Corridor"]
    (file := tmp_path / "module/s.yaml").write_text(json.dumps(BASE | {"envs": envs}))
    spec, trial_specs = resolve.load(file, {})
    assert {f"{tmp_path}/file", f"{tmp_path}/module"} <= set(JobBundle.of(trial_specs, None).paths)
    sent = load(**yaml_io.loads(spec.as_yaml(), "job"))
    assert each(sent, "env") == each(spec, "env")
    assert each(sent, "config.python_path")[envs[1]] == [f"{tmp_path}/module"]


def test_pythons_values_and_secrets_in_an_entry():
    given = {"config.env_config": {"pay": (1, 2), "password": "hunter22"}, "env": f"{ENVS}:Paid"}
    spec = load(**PythonValues().plain({"methods": {"token": given}}))
    assert each(spec, "config.env_config.pay") == {"token": {"$tuple": [1, 2]}}
    assert set(redaction.secrets_in(spec.values).values()) == {"hunter22"}
    assert "hunter22" not in repr(redaction.redacted(spec.values))
