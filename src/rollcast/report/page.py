"""Render the report's template, which escapes all text and allows no script or request."""

import collections
import datetime
import shlex
from pathlib import Path
from typing import Any

import jinja2

from rollcast import formatting
from rollcast.errors import InputError
from rollcast.experiment import repeat
from rollcast.report import figures
from rollcast.report.comparison import methods, plots, scoring, tables
from rollcast.report.comparison.methods import NamedRuns, Runs
from rollcast.report.comparison.normalizing import Reference
from rollcast.report.contents import RunContents
from rollcast.report.summary import describe_setting, estimate_basis
from rollcast.storage import atomic
from rollcast.storage.locations import is_url, locate
from rollcast.storage.records import TrialRecord
from rollcast.sweep.ranking import RankedSetting

_MARK = b'<meta name="generator" content="Rollcast">'
_MOST_CURVES = 100


def write(paths: Runs, out: Path | None, reference: Reference | None = None) -> Path:
    named = methods.named(paths)
    runs, first = methods.read(named), locate(named[0][1])
    out = out or (Path(f"{first.name}.html") if is_url(first) else first.path / "report.html")
    if is_url(out):
        raise InputError("--out is a URL, but a report is written to a local file.")
    try:
        if out.exists() and out.stat().st_size and _MARK not in out.read_bytes():
            raise InputError(f"{out} exists and is not a report. Choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        atomic.replace_file(out, render(runs, reference))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None
    return out


def render(runs: NamedRuns, reference: Reference | None = None) -> str:
    name, first = runs[0]
    compares = (
        len(runs) > 1 or first.spec.is_study or len(first.spec.cells) > 1 or name or reference
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = ("number", "interval", "parameter", "parameters", "short_name", "unit")
    for name in (*filters, "estimate_note"):
        environment.filters[name] = getattr(formatting, name)
    with figures.styled():
        return environment.get_template("page.html").render(
            runs=[_section(run) for _, run in runs],
            comparison=_comparison(runs, reference) if compares else None,
            color=figures.color,
            written=datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        )


def _comparison(runs: NamedRuns, reference: Reference | None) -> dict[str, Any]:
    """What `rollcast compare` prints and draws."""
    gathered = methods.gather(runs)
    found = scoring.compare(gathered, reference)
    drawn = plots.draw(gathered, found, figures.WIDTH)
    return {
        "found": found,
        "colors": {formatting.parameter(name): plots.color(i) for i, name in enumerate(gathered)},
        "scores": tables.scores(found),
        "improvement": tables.improvement(found),
        "chosen": tables.chosen(found),
        "left_out": tables.left_out(found),
        "figures": {name: figures.embedded(figure) for name, figure in drawn.items()},
        "captions": plots.CAPTIONS,
    }


def _section(run: RunContents) -> dict[str, Any]:
    """Each method on each env has a part of its own, as only there can trials be ranked."""
    cells, steps = run.spec.cells, collections.Counter[str]()
    for trial in run.trials:
        steps[run.spec.spec_of(trial).clock] += run.steps[trial.id]
    envs = (each.values.get("env", "no env") for each in cells.values())
    parts = (_part(run.of_cell(cell), cell.label, run.spec.is_study) for cell in cells)
    return {
        "name": run.name,
        "spec": run.spec,
        "algorithms": dict.fromkeys(each.experiment.run for each in cells.values()),
        "envs": dict.fromkeys(map(formatting.parameter, envs)),
        "is_live": run.is_live,
        "counts": collections.Counter(map(run.outcome, run.trials)),
        "steps": steps,
        "parts": [part for part in parts if part],
        "failed": [(trial, _repeat(run, trial)) for trial in run.trials if trial.error],
        "repeat": _repeat(run, _example(run)) if run.spec.is_sweep and run.trials else None,
        "launches": run.launches(),
        "changed_files": run.changed_files(),
        "reproduce": shlex.join(["rollcast", "train", str(run.run.experiment_file)]),
    }


def _example(run: RunContents) -> TrialRecord:
    """Return the best trial or, where there are several methods or envs, one that is compared."""
    if len(run.spec.cells) == 1 and not run.spec.is_study and run.ranking.winner:
        return run.ranking.winner.trials[0]
    return next(filter(run.spec.counts_in_comparison, run.trials), run.trials[0])


def _repeat(run: RunContents, trial: TrialRecord) -> dict[str, Any]:
    command = repeat.command(run.run.trial(trial.id))
    return {"id": trial.id, "command": command, "difference": repeat.difference(trial)}


def _part(run: RunContents, label: str, in_study: bool) -> dict[str, Any] | None:
    """Of a study, it has only what the comparison does not show."""
    ranking, spec = run.ranking, run.spec
    stages = [("Search" if spec.is_sweep else "Training", ranking.search)]
    if ranking.confirmed:
        stages.insert(0, ("Confirmation on fresh seeds", ranking.confirmed))
    if in_study:
        stages = stages if ranking.search else []
        scored = [trial for ranked in ranking.scored for trial in ranked.trials]
        others = (*run.info_curves.values(), *run.agent_curves.values())
        if any(trial.id in by_trial for trial in scored for by_trial in others):
            stages.insert(0, ("The seeds that score it", ranking.scored))
    part = {
        "label": label,
        "spec": spec,
        "metric": (None if spec.is_sweep else run.metric_without_return) or spec.sweep.metric,
        **estimate_basis(ranking),
        "why_no_estimate": next(filter(None, (t.why_no_estimate for t in run.trials)), None),
        "is_confirmed": ranking.is_confirmed,
        "has_winner": not in_study,
        "winner": ranking.winner and ranking.winner.as_dict(),
        "stages": [_stage(run, title, ranked_settings) for title, ranked_settings in stages],
        "scores_by_setting": figures.scores_by_setting(run),
        "predictions": figures.predictions(run.example()),
        "match_table": figures.match_table(run.matches()),
        "pbt_schedule": figures.pbt_schedule(run),
        "changes": ranking.winner.trials[0].changes if ranking.winner else [],
    }
    return part if stages or part["predictions"] or part["match_table"] else None


def _stage(run: RunContents, title: str, ranked_settings: list[RankedSetting]) -> dict[str, Any]:
    leading, drawn = ranked_settings[: len(figures.COLORS)], ranked_settings[:_MOST_CURVES]
    labels = [f"rank {rank}" for rank in range(1, len(leading) + 1)]
    settings = [describe_setting(ranked, run.info) for ranked in ranked_settings]
    curves = [run.curves_of(ranked) for ranked in drawn]
    return {
        "title": title,
        "settings": settings,
        "names": list(dict.fromkeys(name for setting in settings for name in setting["params"])),
        "info": list(dict.fromkeys(name for setting in settings for name in setting["info"])),
        "curves": figures.learning_curves(curves, run.spec),
        "estimate_curves": figures.metric_curves(run, run.estimate_curves, drawn),
        "info_curves": figures.metric_curves(run, run.info_curves, drawn),
        "agent_curves": figures.metric_curves(run, run.agent_curves, drawn),
        "intervals": figures.intervals(labels, leading, run.spec.sweep.metric),
    }
