"""The code that runs is the user's present code, and a run keeps a copy of what it ran."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import rollcast
from helpers import forking_python, history
from rollcast.settings import references
from rollcast.settings.source_files import is_users
from sweep_helpers import tiny

RETURN = "env_runners/episode_return_mean"
SHOP = """
from tiny_envs import Paid
from prices import PRICE

class Shop(Paid):
    def __init__(self):
        super().__init__(PRICE)
"""


@pytest.fixture(autouse=True)
def project(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("shop.py").write_text(SHOP)
    Path("prices.py").write_text("PRICE = 1\n")
    sys.modules.pop("shop", None)  # other tests have a shop too
    yield
    for name in ("shop", "prices"):
        sys.modules.pop(name, None)


def train(env, out, **options):
    run = rollcast.train(tiny() | {"env": env, "stop": {"iterations": 1}}, out=out, **options)
    return history(run.path)[-1][RETURN], rollcast.evaluate(out, episodes=1)["return_mean"]


@pytest.mark.parametrize("env", ["shop.py:Shop", "shop:Shop"])
def test_one_process_follows_each_edit(env):
    assert train(env, "first", local=True) == (1, 1)
    Path("prices.py").write_text("PRICE = 2\n")
    assert train(env, "second", local=True) == (2, 2)
    Path("shop.py").write_text(SHOP.replace("(PRICE)", "(PRICE * 10)"))
    assert train(env, "third", local=True) == (20, 20)


def test_a_class_that_was_imported_before_an_edit(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", forking_python())
    monkeypatch.syspath_prepend(tmp_path)
    shop = importlib.import_module("shop").Shop
    Path("prices.py").write_text("PRICE = 22\n")
    assert train(shop, "first") == (22, 22)
    Path("prices.py").write_text("PRICE = 33\n")
    assert train(shop, "second", local=True) == (33, 33)


def test_an_edit_that_breaks_the_file_does_not_leave_the_old_code():
    train("shop:Shop", "first", local=True)
    Path("prices.py").write_text("PRICE = (\n")
    for _ in range(2):
        with pytest.raises(SyntaxError):
            rollcast.evaluate("first")


def test_two_projects_keep_their_own_modules():
    Path("other").mkdir()
    Path("other/shop.py").write_text(SHOP)
    Path("other/prices.py").write_text("PRICE = 5\n")
    assert train("shop.py:Shop", "first", local=True) == (1, 1)
    assert train("other/shop.py:Shop", "second", local=True) == (5, 5)


def test_the_files_behind_a_package(tmp_path):
    files = {
        "pack/__init__.py": "import gymnasium, json",
        "pack/env.py": "from . import rules\ndef f():\n    from loose.deep import x",
        "pack/rules.py": "from .env import f\nENTRY = 'prices:PRICE'",
        "pack/unused.py": "",
        "loose/deep.py": "x = 1",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    found = references.files_behind({"env": "pack.env:f"}, [str(tmp_path)])
    expected = files.keys() - {"pack/unused.py"} | {"prices.py"}
    assert {str(file.relative_to(tmp_path)) for file in found} == expected


def test_a_run_keeps_its_files_and_names_those_that_change(cli, tmp_path):
    train("shop.py:Shop", "run", local=True)
    assert "has changed" not in cli("resume", "run", "stop.iterations=2", "--local").err
    Path("prices.py").write_text("PRICE = 2\n")
    told = f"{tmp_path}/prices.py has changed since the run was launched"
    assert told in cli("evaluate", "run", "--episodes", 1).err
    assert told in cli("train", "run/experiment.yaml", "--dry-run").err
    resumed = cli("resume", "run", "stop.iterations=3", "--local").err
    assert told in resumed
    assert "shop.py has changed" not in resumed
    cli("report", "run")
    assert told in Path("run/report.html").read_text()

    assert sorted(folder.name for folder in Path("run/code").iterdir()) == ["0", "2"]
    copies = [next(Path("run/code", n).rglob("prices.py")).read_text() for n in "02"]
    assert copies == ["PRICE = 1\n", "PRICE = 2\n"]


def test_a_file_that_git_ignores_is_not_copied(cli):
    subprocess.run(["git", "init", "-q"], check=True)
    Path(".gitignore").write_text("prices.py\n")
    train("shop.py:Shop", "run", local=True)
    (launch,) = json.loads(Path("run/run.json").read_text())["launches"]
    is_copied = {Path(entry["path"]).name: bool(entry["copy"]) for entry in launch["code"]}
    assert is_copied == {"shop.py": True, "tiny_envs.py": True, "prices.py": False}
    assert not list(Path("run").rglob("prices.py"))


def test_another_env_under_the_same_id_is_noticed(cli, monkeypatch):
    def register(pay):
        spec = gym.envs.registration.EnvSpec("Shop-v0", "tiny_envs:Paid", kwargs={"pay": pay})
        monkeypatch.setitem(gym.registry, spec.id, spec)

    register(5)
    train("Shop-v0", "run", local=True)
    assert "trained on another" not in cli("evaluate", "run", "--episodes", 1).err
    register(1)
    told = "another `Shop-v0`: its `kwargs` was {'pay': 5}, and here it is {'pay': 1}"
    assert told in cli("evaluate", "run", "--episodes", 1).err
    assert told in cli("resume", "run", "stop.iterations=2", "--local").err
    assert rollcast.Run.load("run").trials()["best_checkpoint"][0].endswith("000002")


def test_a_library_that_pip_put_beside_the_users_code_is_not_the_users(tmp_path):
    (tmp_path / "till-1.0.dist-info").mkdir()
    (tmp_path / "till-1.0.dist-info/RECORD").write_text("till/cash.py,sha256=x,1\ntax.py,,\n")
    files = {"till.cash": "till/cash.py", "tax": "tax.py", "shop": "shop.py"}
    assert [name for name, file in files.items() if is_users(name, str(tmp_path / file))] == [
        "shop"
    ]
