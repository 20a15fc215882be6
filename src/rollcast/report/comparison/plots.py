"""Draw a comparison, with one colour and one kind of line for each method in every figure."""

import colorsys
import math
from typing import Any

import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rollcast.report import figures
from rollcast.report.comparison.notes import Methods
from rollcast.report.comparison.results import have_evaluation_curves
from rollcast.report.comparison.tables import Found

_BANDS = (
    "Lines are the interquartile mean over seeds, and bands run from the lowest to the highest."
)
CAPTIONS = {
    "iqm": "Each method's IQM over all envs and seeds, with its 95% interval.",
    "improvement": "The probability of improvement, with its 95% interval. Grey: not told apart.",
    "profiles": "Performance profiles, with a 95% interval at each score.",
    "curves_steps": f"Learning curves against steps. {_BANDS}",
    "curves_time": f"Learning curves against time, which depends on the machine's load. {_BANDS} "
    "A seed that has finished keeps its last value.",
}
_DASHES = ("-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)))  # for a print without colour
_INK = "#1c2430"
_MOST_PAIRS = 28


def color(index: int) -> str:
    """Past the palette, hues go on by the golden angle, so that none is used twice."""
    if index < len(figures.COLORS):
        return figures.COLORS[index]
    return colors.to_hex(colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.85, 0.4 + index % 3 * 0.2))


def _line(index: int) -> dict[str, Any]:
    return {"color": color(index), "linestyle": _DASHES[index % len(_DASHES)], "linewidth": 1.4}


def _opacity(bands: int) -> float:
    """Many bands on top of each other would hide the lines."""
    return min(0.14, 0.45 / bands)


def draw(methods: Methods, found: Found, width: float) -> dict[str, Figure]:
    """Return the figures that have something to show, by their keys in `CAPTIONS`."""
    drawn = (
        _iqm(found, width),
        _improvement(found, width),
        _profiles(found, width),
        *(_curves(methods, list(found["envs"]), field, width) for field in ("steps", "time_s")),
    )
    return {name: figure for name, figure in zip(CAPTIONS, drawn, strict=True) if figure}


def _bars(rows: list[tuple[str, float | None, Any, str]], width: float) -> tuple[Figure, Axes]:
    """Each row is a label, an estimate, its interval and a colour."""
    figure, (axes,) = figures.grid(1, per_row=1, height=0.6 + 0.27 * len(rows), width=width)
    for place, (_, value, ends, shade) in enumerate(rows):
        if ends:
            axes.barh(place, ends[1] - ends[0], 0.6, ends[0], color=shade, alpha=0.75)
        if value is not None:
            axes.vlines(value, place - 0.36, place + 0.36, color=_INK, linewidth=1.4)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(rows)), [label for label, *_ in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")
    return figure, axes


def _iqm(found: Found, width: float) -> Figure | None:
    if all(method["iqm"] is None for method in found["methods"].values()):
        return None
    rows = []
    for index, (name, own) in enumerate(found["methods"].items()):
        is_complete = all(cell["complete"] for cell in own["by_env"].values())
        remark = " (no IQM)" if own["iqm"] is None else "" if is_complete else " (incomplete)"
        rows.append((figures.clipped(name) + remark, own["iqm"], own["interval"], color(index)))
    figure, axes = _bars(rows, width)
    axes.set_xlabel("IQM of the normalised score")
    return figure


def _improvement(found: Found, width: float) -> Figure | None:
    """Of many methods, only the pairs with the first are drawn. The table has all."""
    names, pairs = list(found["methods"]), [pair for pair in found["pairs"] if pair["interval"]]
    if len(pairs) > _MOST_PAIRS:
        pairs = [pair for pair in pairs if names[0] in (pair["method"], pair["other"])]
    if not pairs:
        return None
    rows = [
        (
            " > ".join(figures.clipped(pair[key], 24) for key in ("method", "other")),
            pair["probability"],
            pair["interval"],
            color(names.index(pair["method"])) if pair["distinct"] else figures.GREY,
        )
        for pair in pairs
    ]
    figure, axes = _bars(rows, width)
    axes.axvline(0.5, color=_INK, linewidth=0.8, linestyle="--")
    axes.set(xlabel="probability of improvement", xlim=(-0.01, 1.01))
    return figure


def _profiles(found: Found, width: float) -> Figure | None:
    shown = {i: name for i, (name, own) in enumerate(found["methods"].items()) if own["profile"]}
    if not shown:
        return None
    figure, (axes,) = figures.grid(1, per_row=1, height=0.38 * width, width=width)
    for index, name in shown.items():
        at, profile = found["thresholds"], found["methods"][name]["profile"]
        low, high = np.transpose(profile["intervals"])
        axes.step(at, profile["shares"], where="post", **_line(index))
        axes.fill_between(
            at, low, high, step="post", color=color(index), alpha=_opacity(len(shown)), lw=0
        )
    axes.set(xlabel="normalised score τ", ylabel="share of seeds with a score > τ")
    axes.margins(x=0.01, y=0.02)
    _add_legend(figure, shown)
    return figure


def _curves(methods: Methods, envs: list[str], field: str, width: float) -> Figure | None:
    curves, evaluated = {}, set()
    for env in envs:
        seeds = {(i, name): own.counted(env) for i, (name, own) in enumerate(methods.items())}
        if have_evaluation_curves([seed for own in seeds.values() for seed in own]):
            evaluated.add(env)
        drawn = {
            key: [c for s in own if (c := s.evaluation_curve if env in evaluated else s.curve)]
            for key, own in seeds.items()
        }
        if any(drawn.values()):
            curves[env] = {key: own for key, own in drawn.items() if own}
    if not curves:
        return None
    per_row = 3 if len(curves) <= 9 else 4
    figure, panels = figures.grid(len(curves), per_row, height=0.9 * width / per_row, width=width)
    for axes, (env, by_method) in zip(panels, curves.items(), strict=True):
        for (index, name), own in by_method.items():
            series = [(getattr(curve, field), curve.values) for curve in own]
            if not any(seed.is_provisional for seed in methods[name].counted(env)):
                end = max(x[-1] for x, _ in series)  # or the fastest seed would cut off the others
                series = [(np.append(x, end), np.append(y, y[-1])) for x, y in series]
            figures.band(axes, series, _opacity(len(by_method)), **_line(index))
        specs = [methods[name].results[env][0].contents.spec for _, name in by_method]
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        figures.label_curves(axes, field, specs)
        if env in evaluated:
            axes.set_ylabel("evaluation return")
        axes.set_title(figures.clipped(env, 84 // per_row), fontsize="medium")
        axes.set_xlim(left=0)
    if len({axes.get_ylabel() for axes in panels}) == 1:
        for axes in panels:
            if (place := axes.get_subplotspec()) and not place.is_first_col():
                axes.set_ylabel("")
    _add_legend(figure, dict(sorted({key for own in curves.values() for key in own})))
    return figure


def _add_legend(figure: Figure, names: dict[int, str]) -> None:
    """Put it below the panels, where it hides nothing, and make the figure as much taller."""
    width, height = figure.get_size_inches()
    labels = [figures.clipped(name, 60) for name in names.values()]
    columns = max(1, int(width / (0.6 + 0.075 * max(map(len, labels)))))
    lines = [Line2D([], [], **_line(index)) for index in names]
    legend = figure.legend(
        lines, ["name"] * len(lines), loc="outside lower center", ncols=columns, frameon=False
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # given to `legend`, a label that begins with `_` may be dropped
    figure.set_size_inches(width, height + 0.1 + 0.18 * math.ceil(len(lines) / columns))
