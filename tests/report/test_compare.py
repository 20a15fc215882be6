"""`rollcast compare` scores methods fairly, says what it cannot tell, and keeps names as text."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import rollcast
from helpers import ENVS, files_of, pays, python
from rollcast import InputError
from rollcast.report import figures
from rollcast.report.comparison import methods, plots, scoring, tables
from sweep_helpers import direct
from written_runs import FAILED, MISSING, UNFINISHED, write_run

HOSTILE = "=1+1 | <b>$\\frac$ 50% & [red]x_y{}~ *z*\x1b[2J ../a"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def notes_of(found):
    return "\n".join(found["notes"])


def two_envs():
    """Pooled raw returns would favour `big`, which is far worse on the env with small numbers."""
    return [
        write_run("big-cart", [480, 490, 500, 470, 460], lr=0.1),
        write_run("big-acro", [-9, -8, -7, -10, -9.5], env="Acrobot-v1", lr=0.1),
        write_run("small-cart", [400, 440, 450, 455, 445]),
        write_run("small-acro", [-1, -2, -3, 0, -1.5], env="Acrobot-v1"),
    ]


def test_envs_are_normalised_and_the_last_score_counts(cli):
    runs = two_envs()
    found = json.loads(cli("compare", *runs, "--json").out)
    assert found == rollcast.compare(runs)
    big, small = found["methods"]["big"], found["methods"]["small"]
    assert big["envs"]["CartPole-v1"] == [480, 490, 500, 470, 460]
    assert small["normalized"]["Acrobot-v1"] == pytest.approx([0.9, 0.8, 0.7, 1, 0.85])
    assert big["iqm"] == pytest.approx((0.1 + 0.2 + 0.3 + 0.6 + 0.7 + 0.8) / 6)
    assert small["iqm"] == pytest.approx((0.45 + 0.5 + 0.55 + 0.7 + 0.8 + 0.85) / 6)
    assert found["pairs"][0]["verdict"] == (
        "The seeds cannot tell big and small apart. On CartPole-v1 alone, big wins. "
        "On Acrobot-v1 alone, small wins."
    )
    assert "0 is the worst score of any seed here" in cli("compare", *runs).out
    assert rollcast.compare(runs[::-1])["methods"]["big"]["interval"] == pytest.approx(
        big["interval"], abs=0.01
    )


def test_reference_scores_set_the_scale(cli):
    runs = two_envs()
    Path("ref.yaml").write_text("CartPole-v1: [0, 1000]\nAcrobot-v1: [-20, 0]\nPong: [-21, 21]")
    found = json.loads(cli("compare", *runs, "--reference", "ref.yaml", "--json").out)
    assert found["methods"]["big"]["normalized"]["Acrobot-v1"][:2] == pytest.approx([0.55, 0.6])
    assert "given reference scores" in found["normalization"]
    with pytest.raises(InputError, match="no scores for `Acrobot-v1`.*Did you mean `Acrobot-v0`"):
        rollcast.compare(runs, reference={"CartPole-v1": [0, 1], "Acrobot-v0": [0, 1]})
    for bad in ([1, 1], [1], 5, "12", [0, float("inf")], ["a", "b"]):
        with pytest.raises(InputError, match="needs two different numbers"):
            rollcast.compare(runs[0], reference={"CartPole-v1": bad})


@pytest.mark.parametrize(("seeds", "is_distinct"), [(1, False), (2, False), (3, False), (4, True)])
def test_a_clean_sweep_needs_four_seeds_on_one_env(seeds, is_distinct):
    found = rollcast.compare([write_run("b", range(seeds)), write_run("a", range(9, 9 + seeds))])
    (pair,) = found["pairs"]
    assert (pair["method"], pair["probability"], pair["distinct"]) == ("a", 1, is_distinct)
    too_few = "The seeds cannot tell a and b apart: there are too few for any scores to do so."
    assert pair["verdict"] == ("a beats b." if is_distinct else too_few)
    assert ("a has one seed on CartPole-v1" in notes_of(found)) == (seeds == 1)
    assert (found["methods"]["a"]["interval"] is None) == (seeds == 1)


def test_constant_and_equal_scores():
    found = rollcast.compare([write_run(name, [-7.1] * 5) for name in "ab"])
    assert found["methods"]["a"]["interval"] == [1, 1]
    assert found["methods"]["a"]["by_env"]["CartPole-v1"]["iqm"] == -7.1
    assert found["pairs"][0]["probability"] == 0.5
    assert "On CartPole-v1, all seeds have the same score, which counts as 1." in found["notes"]
    assert "The seeds of a all scored the same" in notes_of(found)


def test_no_trial_is_dropped_silently(cli):
    runs = [
        write_run("a", [1, FAILED, UNFINISHED, MISSING, 2]),
        write_run("b", [UNFINISHED] * 2),
        write_run("c", [FAILED]),
        write_run("d", [None]),
    ]
    found = rollcast.compare(runs)
    assert [own["envs"].get("CartPole-v1") for own in found["methods"].values()] == (
        [[1, 2], [9999, 9999], None, None]
    )
    out = cli("compare", *runs).out
    for expected in (
        "a on CartPole-v1: 2 of 5 seeds count (1 failed, 1 unfinished and 1 missing).",
        "b on CartPole-v1: no seed has finished",
        "This rests on unfinished trials. This leaves out failed trials.",
        "a and c cannot be compared",
        "0 of 1 seeds count (1 no score)",
        "a/trials/00001  ValueError: the env broke",
        "(2/5)",
    ):
        assert expected in out


def test_a_method_that_lacks_an_env_gets_no_iqm_over_the_others():
    runs = [*two_envs(), write_run("dqn", [500] * 5, run="DQN")]
    found = rollcast.compare(runs)
    assert found["methods"]["dqn"]["iqm"] is None
    assert found["methods"]["big"] == rollcast.compare(runs[:4])["methods"]["big"]
    assert "dqn has no score on Acrobot-v1, and so no IQM" in notes_of(found)
    assert "dqn beats small on CartPole-v1, which both have." in str(found["pairs"])
    assert "So there is no IQM" in notes_of(rollcast.compare([runs[1], runs[4]]))


def test_unequal_budgets_and_ways_of_scoring_are_named():
    plain = write_run("a", [1, 2])
    assert rollcast.compare([plain, write_run("same", [1, 2], lr=0.1)])["notes"] == []
    other = write_run("b", [1, 2], steps=3000, evaluation_interval=1, max_episode_steps=9)
    found = rollcast.compare([plain, other])
    assert found["methods"]["b"]["envs"] == {"CartPole-v1": [2, 3]}
    assert found["notes"] == [
        "The budgets differ on CartPole-v1: 1,000 env steps for a; 3,000 env steps for b.",
        "The scores were taken in different ways on CartPole-v1: the mean return of the last 100 "
        "training episodes for a; the mean return of 10 evaluation episodes for b.",
        "The tasks differ on CartPole-v1: beside a, b differs in max_episode_steps.",
    ]


def test_separate_runs_come_together_or_by_name():
    runs = [write_run(f"r/lr={i}", [i], first_seed=i) for i in range(2)]
    runs.append(write_run("r/acro", [5], env="Acrobot-v1", lr=0.5, steps=77))
    dqn = write_run("q", [3], run="DQN")

    def scores(given):
        return {name: own["envs"] for name, own in rollcast.compare(given)["methods"].items()}

    assert scores([*runs, dqn, dqn]) == {
        "PPO": {"CartPole-v1": [0, 1], "Acrobot-v1": [5]},
        "q": {"CartPole-v1": [3]},
    }
    named = {"x=1": {"CartPole-v1": [0]}, "y": {"CartPole-v1": [1]}}
    assert scores(["x=1=r/lr=0", "y=r/lr=1"]) == scores({"x=1": runs[0], "y": runs[1:2]}) == named
    assert scores(["mine=r/lr*"]) == {"mine": {"CartPole-v1": [0, 1]}}
    assert list(scores([write_run("old/run", [1]), write_run("new/run", [1])])) == ["old", "new"]
    mixed = notes_of(rollcast.compare({"m": [runs[0], write_run("again", [7, 8], lr=0.2)]}))
    assert "2 of 3 seeds count (1 repeated)" in mixed
    assert "The runs of m on CartPole-v1 differ in lr." in mixed


def test_bad_input(cli):
    run = write_run("a", [1])
    Path("paper").mkdir()
    Path("paper/scores.tex").write_text("mine")
    for arguments, message in (
        (["nowhere"], "nowhere is not a run"),
        (["x=nowhere"], "error: nowhere is not a run"),
        (["x=a", "y=a"], "given twice"),
        (["=a"], "name for a is empty"),
        ([run, "--out", "paper"], "scores.tex exists and is not of a comparison"),
        ([run, "--out", "paper/scores.tex"], "should be a folder"),
        ([run, "--reference", "none.yaml"], "Cannot read none.yaml"),
    ):
        done = cli("compare", *arguments)
        assert (done.status, message in done.err) == (2, True), done.err
    assert Path("paper/scores.tex").read_text() == "mine"
    for runs in ([], [3], None, {"a": run, "b": []}):
        with pytest.raises(InputError):
            rollcast.compare(runs)


def test_names_stay_text(cli):
    given = {HOSTILE: write_run("a", [-1, -2]), "_b--cλ": write_run("b", [-3, -5])}
    found, shown = rollcast.compare(given), json.dumps(HOSTILE)
    assert "\x1b" not in cli("compare", f"{HOSTILE}=a", "b").out
    html = MarkdownIt("js-default").render(tables.as_markdown(tables.scores(found), ["1. <i>"]))
    assert set(re.findall(r"<(\w+)", html)) == {"table", "thead", "tbody", "tr", "th", "td", "p"}
    cells = [c.replace("&quot;", '"') for c in re.findall("<th>(.*)</th>", html)]
    assert cells[1] == shown.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    latex = tables.as_latex(tables.scores(found))
    assert r"\textbar{} \textless{}b\textgreater{}\$\textbackslash{}" in latex
    assert r"50\% \& {[}red]x\_y\{\}\textasciitilde{} {*}z{*}" in latex
    assert r"& \_b-{}-c$\lambda$ &" in latex
    row = next(csv.DictReader(tables.as_csv(found["trials"]).splitlines()))
    assert (row["method"][:5], row["score"]) == ("'=1+1", "-1.0")


def test_each_env_has_a_panel_and_each_method_one_colour():
    gathered = methods.gather(methods.read(methods.named(two_envs()[1:])))
    with figures.styled():
        drawn = plots.draw(gathered, scoring.compare(gathered), 7)
    for name in ("curves_steps", "curves_time"):
        colors = {a.get_title(): [line.get_color() for line in a.lines] for a in drawn[name].axes}
        first, second = figures.COLORS[:2]
        assert colors == {"Acrobot-v1": [first, second], "CartPole-v1": [second]}
    assert len({plots.color(index) for index in range(40)}) == 40


def test_curves_show_what_is_scored_if_all_have_it():
    evaluated = write_run("a", [5], evaluation_interval=1)
    for runs, label, end in (
        ([evaluated], "evaluation", 6),
        ([evaluated, write_run("b", [1])], "training", 5),
    ):
        gathered = methods.gather(methods.read(methods.named(runs)))
        (axes,) = plots.draw(gathered, scoring.compare(gathered), 7)["curves_steps"].axes
        assert (axes.get_ylabel(), axes.lines[0].get_ydata()[-1]) == (f"{label} return", end)


def test_a_curve_ends_at_the_score_though_seeds_end_at_different_points():
    runs = {"m": [write_run("a", [2]), write_run("b", [4], steps=3000, first_seed=1)]}
    gathered = methods.gather(methods.read(methods.named(runs)))
    (axes,) = plots.draw(gathered, scoring.compare(gathered), 7)["curves_steps"].axes
    assert list(axes.lines[0].get_xydata()[-1]) == [3000, 3]


def test_many_trials_that_have_not_started_are_summed_up(cli):
    out = cli(
        "compare", *(write_run(name, [1, UNFINISHED, MISSING, MISSING]) for name in "abcd")
    ).out
    assert "Many seeds do not count yet (4 unfinished and 8 missing)." in out
    assert "Nor have 8 more, which have not started." in out


def test_a_study_is_scored_on_fresh_seeds_and_its_report_says_the_same(cli, study_of):
    study = study_of(
        env=None,
        stop={"env_steps": 32},
        envs={"short": {"env": f"{ENVS}:Paid"}},
        methods={"plain": {"config.env_config.pay": 2}, "tuned": {"config": pays(1, 3, -1)}},
        seeds=[0, 1],
    )
    direct(study, Path("study"))
    found = rollcast.compare("study")
    assert [own["envs"] for own in found["methods"].values()] == [{"short": [p, p]} for p in (2, 3)]
    assert found["methods"]["tuned"]["by_env"]["short"]["seeds"] == [0, 1]
    assert "no search for plain; the best of 3 settings for tuned" in notes_of(found)
    assert "tuned on short: 1 of the search's 3 trials failed." in found["notes"]
    page = Path(cli("report", "study").out.strip()).read_text()
    for expected in (found["pairs"][0]["verdict"], "3.00 [3.00, 3.00]", "tuned on short"):
        assert expected in page


@pytest.mark.slow
def test_a_grid_alone_compares_its_settings_and_beside_another_run_its_winner(study_of):
    direct(study_of(config=pays(1, 3), seeds=[0, 1]), Path("grid"))
    assert list(rollcast.compare("grid")["methods"]) == ["env_config.pay=1", "env_config.pay=3"]
    found = rollcast.compare(["grid", write_run("other", [1], run="DQN")])
    assert found["methods"]["grid"]["envs"] == {"tiny_envs.py:Paid": [3, 3]}
    assert "scored on the seeds that chose it" in notes_of(found)


@pytest.mark.slow
def test_where_env_is_a_search_space_each_env_has_its_own_winner_and_axes(cli, study_of):
    envs = {"grid_search": ["CartPole-v1", "Pendulum-v1"]}
    config = {"lr": {"loguniform": [1e-4, 1e-2]}, "max_episode_steps": 4}
    direct(study_of(env=envs, config=config, sweep={"num_samples": 2}), Path("run"))
    scores = rollcast.compare("run")["methods"]["run"]["envs"]
    assert scores["CartPole-v1"] == [4]
    assert scores["Pendulum-v1"][0] < 0
    assert cli("report", "run").out == "run/report.html\n"
    page = Path("run/report.html").read_text()
    assert re.findall('class="part">(.*?)<', page) == envs["grid_search"]
    assert page.count("Best setting:") == 2


@pytest.mark.slow
def test_out_is_repeatable_and_replaces_an_earlier_comparison():
    given = {HOSTILE: write_run("a", [-1, -2]), "_b": write_run("b", [-3, -5])}
    rollcast.compare(given, out="one")
    rollcast.compare(given, out="two")
    files = {str(name): content for name, content in files_of("one").items()}
    assert files_of("one") == files_of("two")
    assert sorted(name.partition(".")[2] for name in files) == sorted(
        ["json", *["csv"] * 3, *["md", "tex"] * 2, *["pdf", "png"] * 5]
    )
    assert not any(b"/Type3" in content for content in files.values())
    rollcast.compare("a", out="one")
    assert not list(Path("one").glob("improvement*"))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_runs_of_the_releases_compare_without_torch_or_ray(version):
    for archive in (Path(__file__).parents[1] / "fixtures" / version).glob("runs*.tar.xz"):
        shutil.unpack_archive(archive, "frozen", filter="data")
    code = """
import glob, pathlib, sys, rollcast
runs = [pathlib.Path(file).parent for file in glob.glob("frozen/*/run.json")]
found = rollcast.compare({run.name: run for run in runs})
assert len(found["methods"]) == len(runs) > 10 and found["methods"]["cartpole"]["envs"]
assert not {"torch", "ray", "matplotlib"} & set(sys.modules)
"""
    python(code)
