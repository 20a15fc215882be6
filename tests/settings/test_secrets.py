"""A password reaches the env, and nothing that people share."""

import json
import shutil

import pytest

import rollcast
from helpers import write_experiment
from rollcast import InputError, Policy
from rollcast.settings import redaction
from rollcast.settings.experiment import Wandb
from rollcast.storage.runs import RunFolder, find_policy
from rollcast.tracking.client import WandbLogger

SECRET = "hunter2-x9"
SHOP = f"""
from tiny_envs import Paid

class Shop(Paid):
    def __init__(self, password, pay=1):
        if password != {SECRET[::-1]!r}[::-1]:
            raise KeyError("wrong password")
        super().__init__(pay, label=password)
"""


@pytest.fixture
def train(cli, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)

    def train(*overrides, **env_config):
        file = write_experiment(tmp_path, {"env_config": env_config}, env="shop.py:Shop")
        return cli("train", file, "--out", "run", "--local", *overrides)

    return train


def holders(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return [file.name for file in files if SECRET.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "env_config",
    [
        {"password": "x"},
        {"password": 1234},
        {"db": {"apiKey": "x"}},
        {"AWS_SECRET_ACCESS_KEY": "x"},
        {"hf-token": "x"},
        {"headers": {"Authorization": "x"}},
        {"credentials": {"user": ["x"]}},
        {"database": "postgresql://me:x@host/shop"},
    ],
)
def test_what_counts_as_a_secret(env_config):
    assert len(redaction.secrets_in({"config": {"env_config": env_config}})) == 1


def test_what_does_not():
    env_config = {"num_tokens": 5, "pad_token": "<pad>", "secret": 7, "key": "a", "bypass": "a"}
    env_config |= {"token_file": "a", "url": "http://host:80/a@b", "password": {"from_env": "A"}}
    config = {"env_config": env_config, "policy_mapping": {"token": "shared"}}
    assert redaction.redacted({"config": config}) == {"config": config}


def test_a_variable_is_stored_as_written(train, cli, tmp_path, monkeypatch):
    refused = train(password={"from_env": "SHOP_PASSWORD"})
    assert refused.status == 2
    assert "`env_config.password` comes from the environment variable SHOP_PASSWORD" in refused.err

    monkeypatch.setenv("SHOP_PASSWORD", SECRET)
    pays = {"grid_search": [1, -1]}  # the second raises an error that quotes the password
    assert train(password={"from_env": "SHOP_PASSWORD"}, pay=pays).status == 1
    assert rollcast.evaluate("run", episodes=1)["return_mean"] == 1
    monkeypatch.delenv("SHOP_PASSWORD")
    assert cli("report", "run").status == 0
    assert holders(tmp_path / "run") == []


def test_a_written_password_stays_in_the_run(train, cli, tmp_path, monkeypatch):
    done = train(f"config.env_config.password={SECRET}", pay={"grid_search": [1, -1]})
    assert done.status == 1
    cli("resume", "run", "stop.env_steps=160", "--local")
    assert cli("report", "run").status == 0
    assert "cannot pay that" in (tmp_path / "run/report.html").read_text()
    private = {"experiment.yaml", "best.yaml", "run.json", "trial.json", "checkpoint.json"}
    assert set(holders(tmp_path / "run")) == private
    assert rollcast.evaluate("run", episodes=1)["return_mean"] == 1

    shutil.copytree(find_policy("run").path, "shared")
    assert Policy.load("shared").compute_single_action([0.0]) in (0, 1)
    with pytest.raises(InputError, match="ROLLCAST_ENV_CONFIG_PASSWORD, which is not set"):
        rollcast.evaluate("shared")
    monkeypatch.setenv("ROLLCAST_ENV_CONFIG_PASSWORD", SECRET)
    assert rollcast.evaluate("shared", episodes=1)["return_mean"] == 1


def test_a_searched_secret_is_numbered_in_the_report(train, cli, tmp_path):
    train(password={"grid_search": [SECRET, "another-one"]})
    assert cli("report", "run").status == 0
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;secret 2&gt;" in page
    assert SECRET not in page
    assert "another-one" not in page
    compared = cli("compare", "run", "--json").out
    assert "password=<secret 2>" in compared
    assert SECRET not in compared


@pytest.mark.slow
def test_wandb_gets_no_password(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train(password={"grid_search": [SECRET]}, pay={"grid_search": [1, -1]})
    with WandbLogger(Wandb.parse({"mode": "offline", "log_policy": True})) as logger:
        logger.follow(RunFolder(tmp_path / "run"))
    logged = b"".join(file.read_bytes() for file in tmp_path.glob("run/wandb/*/*.wandb"))
    assert b"ROLLCAST_ENV_CONFIG_PASSWORD" in logged
    assert b"cannot pay that" in logged
    assert holders(tmp_path / "run/wandb") == holders(tmp_path / "home") == []


def test_an_encoders_secret_comes_from_its_checkpoint(build, tmp_path):
    (tmp_path / "gated.py").write_text(
        "import torch\n"
        "class Gated(torch.nn.Module):\n"
        "    def __init__(self, shapes, token):\n"
        "        super().__init__()\n"
        "        assert len(token) == 10\n"
        "    def forward(self, inputs):\n"
        "        return inputs['vector']\n"
    )
    encoder = f"{tmp_path}/gated.py:Gated"
    algorithm = build(model={"custom_encoder": encoder, "custom_encoder_config": {"token": SECRET}})
    algorithm.save_to_path(tmp_path / "saved")
    assert holders(tmp_path / "saved/policy") == []
    spec = json.loads((tmp_path / "saved/policy/policy.json").read_text())["spec"]
    assert list(spec["model"]["custom_encoder_config"]["token"]) == ["from_env"]
    Policy.load(tmp_path / "saved", allow_code=True)
    build(tmp_path / "saved", allow_code=True).train()
