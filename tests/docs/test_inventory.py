"""The worked example in examples/inventory, by the commands on its page of the manual."""

import json
import re
import runpy
import shlex
import sys

import numpy as np
import pytest

from helpers import ROOT

EXAMPLE = ROOT / "examples/inventory"


def commands():
    page = (ROOT / "docs/inventory.md").read_text().replace(" examples/", f" {ROOT}/examples/")
    return [
        shlex.split(line)
        for line in re.findall(r"^(?:PYTHONPATH=examples )?rollcast (.*)", page, re.M)
    ]


def compared(cli, smaller=list):
    """Run every command, as `smaller` rewrites it, and return the comparisons."""
    more = {"train": ["--local"], "evaluate": ["--json"]}
    done = [cli(*smaller(words), *more.get(words[0], [])) for words in commands()]
    assert [each.err for each in done if each.status] == []
    pairs = zip(commands(), done, strict=True)
    return [json.loads(each.out) for words, each in pairs if words[0] == "evaluate"]


def test_the_data_is_what_its_script_prints(capsys):
    runpy.run_path(EXAMPLE / "make_demand.py")
    assert capsys.readouterr().out == (EXAMPLE / "demand.csv").read_text()


def test_a_day_by_hand_and_no_episode_leaves_its_years(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLE.parent)])
    from inventory.shop import COURIER, TRUCK, Shop

    shop = Shop(years=[2023])
    assert {shop.dates[day + n].year for day in shop.first_days for n in (0, 55)} == {2023}
    shop.reset(seed=0)
    shop.demand[:] = 60
    orders = [(TRUCK, 90), (COURIER, 5), (0, 200)]
    steps = [shop.step({"supplier": who, "quantity": np.array([n])}) for who, n in orders]
    assert [step[1] for step in steps] == [-(20 + 0.2 * 40), -(15 + 3 * 20), -3 * 55]
    assert [step[0]["stock"][0] for step in steps] == [40, 5, 90]
    assert all(step[0] in shop.observation_space for step in steps)


def test_the_commands_run(cli):
    def smaller(words):
        if words[0] != "train":
            return words + ["--episodes", 2] * ("--episodes" in words)
        words = [word for word in words if not word.startswith("stop.")]
        words += ["config.train_batch_size_per_learner=256", "config.evaluation_duration=1"]
        if words[1].endswith("-bc.yaml"):
            return [*words, "stop.updates=2", "config.min_train_timesteps_per_iteration=1"]
        return [*words, "stop.env_steps=256"]

    policies = [own for found in compared(cli, smaller) for own in found["policies"]]
    assert [own["info"]["cost"] for own in policies] == pytest.approx(
        [-own["return_mean"] for own in policies]
    )
    assert len(policies) == 5


@pytest.mark.slow
def test_the_policies_beat_the_rule_in_the_held_out_year(cli):
    from_nothing, from_logs = compared(cli)
    rule, clone, _ = (own["info"]["cost"] for own in from_logs["policies"])
    assert clone == pytest.approx(rule, rel=0.05)
    assert from_nothing["differences"][0]["info"]["cost"]["interval"][1] < -0.1 * rule
    assert from_logs["differences"][1]["info"]["cost"]["interval"][1] < -0.05 * rule
