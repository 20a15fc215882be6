"""Draw the report's figures. Each is returned as a data URL of an SVG image."""

import base64
import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rollcast.experiment.spec import ExperimentSpec
from rollcast.formatting import parameter, short_name, unit
from rollcast.report.contents import Curve, CurvesByName, RunContents, plotted
from rollcast.settings import search
from rollcast.settings.search import Space
from rollcast.sweep import pbt
from rollcast.sweep.estimates import interquartile_mean
from rollcast.sweep.ranking import RankedSetting

COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7b61c9", "#8c6d31")
GREY = "#c3c8cf"
WIDTH = 10.0  # inches
_POINTS = 200
_MOST_FEATURES = 8
_MOST_LABELS = 26
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in a user's name is text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919c",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
}


@contextlib.contextmanager
def styled(changes: dict[Any, Any] | None = None) -> Iterator[None]:
    with matplotlib.rc_context(_STYLE | (changes or {})), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have the full text
        yield


def color(index: int) -> str:
    return COLORS[index] if index < len(COLORS) else GREY


def learning_curves(groups: Sequence[Sequence[Curve]], spec: ExperimentSpec) -> str | None:
    """Plot each group's interquartile mean, in a band from its lowest to its highest seed."""
    if not any(groups):
        return None
    figure, panels = grid(2, per_row=2, height=3.1)
    for axes, field in zip(panels, ("steps", "time_s"), strict=True):
        for index, curves in reversed(list(enumerate(groups))):
            if curves:
                _ranked_band(axes, [(getattr(c, field), c.values) for c in curves], index)
        label_curves(axes, field, [spec])
    return embedded(figure)


def label_curves(axes: Axes, field: str, specs: Sequence[ExperimentSpec]) -> None:
    """Label learning curves of these experiments, against the `steps` or `time_s` of a `Curve`."""
    clock = " or ".join(dict.fromkeys(unit(spec.clock) for spec in specs))
    quantity = " or\n".join(dict.fromkeys(plotted(spec).label for spec in specs))
    axes.set(xlabel=clock if field == "steps" else "seconds of training", ylabel=quantity)
    if field == "steps":
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if all(plotted(spec).log_scale for spec in specs):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())


def metric_curves(
    run: RunContents, by_name: CurvesByName, settings: Sequence[RankedSetting]
) -> str | None:
    """Plot each metric in a panel of its own, as `learning_curves` plots the return."""
    own = {trial.id for ranked in settings for trial in ranked.trials}
    by_name = {name: by_trial for name, by_trial in by_name.items() if own & by_trial.keys()}
    if not by_name:
        return None
    figure, panels = grid(len(by_name), per_row=3, height=2.5)
    for axes, (name, by_trial) in zip(panels, by_name.items(), strict=True):
        for index, ranked in reversed(list(enumerate(settings))):
            if curves := [by_trial[trial.id] for trial in ranked.trials if trial.id in by_trial]:
                _ranked_band(axes, [(curve.steps, curve.values) for curve in curves], index)
        axes.set(xlabel=unit(run.spec.clock), ylabel=clipped(name))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    return embedded(figure)


def _ranked_band(axes: Axes, series: list[tuple[Any, Any]], index: int) -> None:
    is_leading = index < len(COLORS)
    band(axes, series, 0.15 * is_leading, color=color(index), linewidth=1.6 if is_leading else 0.7)


def band(axes: Axes, series: list[tuple[Any, Any]], opacity: float, **style: Any) -> None:
    """Plot the interquartile mean of the series, and fill in from the lowest to the highest."""
    # Only where every seed has data: the band would jump wherever one of them starts or ends.
    start, end = max(x[0] for x, _ in series), min(x[-1] for x, _ in series)
    at = np.unique(np.concatenate([x for x, _ in series]).clip(start, max(start, end)))
    if len(at) > _POINTS:  # with fewer, a line bends only where something was measured
        at = np.linspace(start, end, _POINTS)
    values = np.array([np.interp(at, x, y) for x, y in series])
    axes.plot(at, interquartile_mean(values), marker="." if end <= start else "", **style)
    if len(series) > 1 and opacity:
        axes.fill_between(
            at, values.min(0), values.max(0), color=style["color"], alpha=opacity, lw=0
        )


def intervals(labels: Sequence[str], settings: Sequence[RankedSetting], metric: str) -> str | None:
    if not any(len(ranked.scores) > 1 or ranked.interval for ranked in settings):
        return None
    figure, (axes,) = grid(1, per_row=1, height=0.75 + 0.3 * len(labels))
    for index, ranked in enumerate(settings):
        if ends := ranked.interval:
            axes.plot(ends, [index] * 2, color=color(index), lw=9, alpha=0.3, solid_capstyle="butt")
        if each := ranked.scores:
            axes.plot(each, [index] * len(each), ".", color=color(index))
            axes.plot(interquartile_mean(each), index, "|", color="#1c2430", ms=13, mew=1.8)
    axes.set_yticks(range(len(labels)), [clipped(label) for label in labels])
    axes.set(xlabel=metric, ylim=(len(labels) - 0.5, -0.5))
    return embedded(figure)


def scores_by_setting(contents: RunContents) -> str | None:
    spec = contents.spec
    scored = [t for t in contents.searched if t.score is not None and t.status != "ERROR"]
    if not scored or not spec.spaces:
        return None
    spaces = [(outer, each) for outer in spec.spaces for each in outer.with_nested()]
    figure, panels = grid(len(spaces), per_row=3, height=2.5)
    for axes, (outer, space) in zip(panels, spaces, strict=True):
        for trial in scored:
            fill = COLORS[0] if trial.ended_by == "stop" else "none"
            position = _position(outer, space, trial.latest_params[outer.name])
            axes.plot(position, trial.score or 0.0, "o", mec=COLORS[0], mfc=fill, ms=5, alpha=0.8)
        _scale(axes, "x", space)
        axes.set_ylabel(spec.sweep.metric)
    return embedded(figure)


def pbt_schedule(contents: RunContents) -> str | None:
    """Plot each member's values over the run, highlighting those that led to the winner."""
    spec, winner = contents.spec, contents.ranking.winner
    if not spec.mutations or winner is None:
        return None
    spaces = [(outer, each) for outer in spec.mutations for each in outer.with_nested()]
    figure, panels = grid(len(spaces), per_row=3, height=2.5)
    end = max(contents.steps[trial.id] for trial in contents.trials)
    lines = [(trial.first_params or trial.params, trial.exploits, 0) for trial in contents.searched]
    lines.append((winner.trials[0].params, winner.trials[0].changes, 1))
    for axes, (outer, space) in zip(panels, spaces, strict=True):
        for first, changes, is_winner in lines:
            params = [first, *(change["params"] for change in changes)]
            values = [_position(outer, space, pbt.value_of(spec, each, outer)) for each in params]
            steps = [0, *(change[spec.clock] for change in changes), end]
            style: dict[str, Any] = {"color": COLORS[0], "lw": 2} if is_winner else {"color": GREY}
            axes.step(steps, [*values, values[-1]], where="post", **style)
        _scale(axes, "y", space)
        axes.set_xlabel(unit(spec.clock))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    return embedded(figure)


def predictions(example: dict[str, Any] | None) -> str | None:
    if example is None:
        return None
    shown = min(example["real"]["observations"].shape[1], _MOST_FEATURES)
    figure, panels = grid(shown + 1, per_row=3, height=2.2)
    for (name, own), style in zip(example.items(), ("-", "--"), strict=True):
        columns = [*own["observations"].T[:shown], own["rewards"]]
        for axes, values in zip(panels, columns, strict=True):
            shade = COLORS[1] if name == "predicted" else COLORS[0]
            axes.plot(np.arange(len(values)) + 1, values, style, color=shade, label=name)
    for index, axes in enumerate(panels):
        axes.set(xlabel="steps ahead", ylabel=f"feature {index}" if index < shown else "reward")
    panels[0].legend()
    return embedded(figure)


def match_table(matches: list[dict[str, Any]]) -> str | None:
    """Draw the share of the points that the learner won against each snapshot of self-play."""
    if not matches:
        return None
    periods, opponents = (sorted({each[key] for each in matches}) for key in ("period", "opponent"))
    shares = np.full((len(periods), len(opponents)), np.nan)
    for each in matches:
        wins, draws, losses = each["record"]
        place = (periods.index(each["period"]), opponents.index(each["opponent"]))
        shares[place] = (wins + draws / 2) / (wins + draws + losses)
    figure, (axes,) = grid(1, per_row=1, height=min(1.4 + 0.25 * len(periods), 6))
    mesh = axes.pcolormesh(shares, cmap="RdBu", vmin=0, vmax=1, edgecolors="white", linewidth=0.5)
    for (row, column), share in np.ndenumerate(shares):
        if len(periods) <= _MOST_LABELS and not np.isnan(share):
            ink = "white" if abs(share - 0.5) > 0.3 else "#1c2430"
            axes.text(
                column + 0.5, row + 0.5, f"{share:.0%}", ha="center", va="center", color=ink, size=7
            )
    for axis, names in ((axes.xaxis, opponents), (axes.yaxis, periods)):
        every = math.ceil(len(names) / _MOST_LABELS)
        axis.set_ticks(np.arange(len(names))[::every] + 0.5, list(map(str, names[::every])))
    axes.set(xlabel="opponent: snapshot of iteration", ylabel="learner: from iteration")
    axes.grid(visible=False)
    axes.invert_yaxis()
    figure.colorbar(mesh, format=ticker.PercentFormatter(1), label="learner's share of the points")
    return embedded(figure)


def _position(outer: Space, space: Space, value: Any) -> float:
    """Return where a value of `outer` lies in `space`, which is that space or one nested in it."""
    return float(outer.coordinates(value).get(space.name, math.nan))


def _scale(axes: Axes, which: str, space: Space) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_label_text(clipped(short_name(space.name)))
    if space.kind in search.LISTED:
        labels = [clipped(parameter(value), 16) for value in space.arguments]
        is_crowded = which == "x" and sum(map(len, labels)) > 30
        axis.set_ticks(range(len(labels)), labels, rotation=30 if is_crowded else 0)
        axes.set(**{f"{which}lim": (-0.5, len(labels) - 0.5)})
    elif space.is_logarithmic:
        axes.set(**{f"{which}scale": "log"})
        low, high = axis.get_view_interval()
        axis.set_ticks([float(f"{tick:.2g}") for tick in np.geomspace(low, high, 9)[1::2]])
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axis.set_minor_locator(ticker.NullLocator())


def clipped(text: str, most: int = 36) -> str:
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= most else f"…{text[1 - most :]}"


def grid(
    count: int, per_row: int, height: float, width: float = WIDTH
) -> tuple[Figure, list[Axes]]:
    per_row = 2 if count == 4 else min(per_row, count)
    rows = math.ceil(count / per_row)
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, per_row, index + 1) for index in range(count)]


def embedded(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
