"""Experiment files as people type them."""

import pytest

from helpers import ENVS
from rollcast.settings import yaml_io

START = "env: CartPole-v1\nstop: {env_steps: 4096}\n"
ANY_ENV = "env: any.py:make\nstop: {env_steps: 4096}\n"


@pytest.fixture
def dry_run(cli, tmp_path):
    (tmp_path / "any.py").write_text("import gymnasium\nmake = lambda _: gymnasium.make('Taxi-v3')")

    def dry_run(text, *overrides):
        (tmp_path / "typed.yaml").write_text(text)
        return cli("train", "typed.yaml", "config.seed=0", *overrides, "--dry-run")

    return dry_run


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("config:\n  gamma:\t0.9", "config: {gamma: 0.9}"),
        ("config:\n  gamma: 0.9\t# the discount", "config: {gamma: 0.9}"),
        ("config:\t\n  gamma: 0.9\t", "config: {gamma: 0.9}"),
        ("config:\n  model:\n    # use_lstm: true", ""),
        ("config:\n  env_config:\n  wrappers:\n  evaluation_config:\ncheckpoint:", ""),
        ("wandb: {tags: [2026, 1.10, no]}", "wandb: {tags: ['2026', '1.10', 'no']}"),
        ("wandb: {project: 007, notes: 1e3}", "wandb: {project: '007', notes: '1e3'}"),
        ("config: {tasks: [{name: 1}, {name: 2}]}", "config: {tasks: [{name: '1'}, {name: '2'}]}"),
    ],
)
def test_it_means_what_the_clean_file_does(dry_run, typed, clean):
    found, expected = dry_run(START + typed), dry_run(START + clean)
    assert (found.status, found.err, found.out) == (0, "", expected.out)


def test_an_override_of_text_stays_text(dry_run):
    printed = dry_run(START, "wandb.tags=[2026.10]").out
    assert yaml_io.loads(printed, "out")["wandb"]["tags"] == ["2026.10"]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("config: {gamma: 0,99}", "line 3: the comma in `0,99` ends the value"),
        ("config:\n  gamma: 0,99", "with a decimal point"),
        ("config:\n  seed: 1\n  gamma:\u00a00.9\n  lr: 1e-3", "Line 5 has a no-break space"),
        ("config:\n  gamma:\u00a00.9", "line 4: 'gamma:\\xa00.9' holds a no-break space"),
        ("config:\n\tgamma: 0.9", "Line 4 is indented with a tab"),
        ("config: {on: 1}", "`config.on` is not a supported setting"),
        ("run: PPO.", "Did you mean `PPO`?"),
        ("a: &a " + "x" * 20_000 + "\nb: [" + "*a, " * 101 + "]", "over 2 MB of text"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_the_refusal_names_the_cause(dry_run, typed, cause):
    done = dry_run(START + typed)
    assert done.status == 2
    assert cause in done.err


@pytest.mark.parametrize(
    ("text", "value", "notice"),
    [
        ("NO", False, "`NO` is read as false"),
        ("007", 7, "`007` is read as the number 7"),
        ("12e456", float("inf"), "`12e456` is read as infinity"),
        ("None", "None", "`None` is read as text"),
        ("(4, 4)", "(4, 4)", "`(4, 4)` is read as text"),
        ("1,5", "1,5", "`1,5` is read as text"),
        ("'NO'", "NO", None),
        ("false", False, None),
        (".inf", float("inf"), None),
    ],
)
def test_a_doubtful_value_for_an_env_keeps_its_meaning_with_a_notice(dry_run, text, value, notice):
    done = dry_run(f"{ANY_ENV}config:\n  env_config:\n    on: {text}")
    assert yaml_io.loads(done.out, "out")["config"]["env_config"] == {"on": value}
    assert f"line 5: {notice}" in done.err if notice else not done.err
    assert not dry_run(done.out).err  # what Rollcast writes leaves no doubt


def test_a_file_with_a_relative_import_is_to_be_named_as_a_module(dry_run, tmp_path):
    (tmp_path / "depot").mkdir()
    (tmp_path / "depot/env.py").write_text("from .parts import make")
    (tmp_path / "depot/parts.py").write_text((tmp_path / "any.py").read_text())
    assert "like `depot.env:Name`" in dry_run(START, "env=depot/env.py:make").err
    assert dry_run(START, "env=depot.env:make").status == 0


def test_a_reset_that_takes_no_seed_is_told_of_gymnasiums_api(dry_run, tmp_path):
    (tmp_path / "old.py").write_text(
        ENVS.read_text() + "class Old(Counter):\n def reset(self): ..."
    )
    done = dry_run(START, "env=old.py:Old")
    assert done.status == 2
    assert "follows the old Gym API" in done.err


def test_escape_codes_in_an_envs_error_do_not_reach_the_terminal(dry_run, tmp_path):
    (tmp_path / "loud.py").write_text(r"def make(): raise OSError('\x1b[31mred\x1b[0m \x1b[2J\r')")
    error = dry_run(START, "env=loud.py:make").err
    assert r"OSError: red \x1b[2J" in error
    assert "\x1b" not in error
