"""Lay a comparison out as tables, and write those as CSV, Markdown and LaTeX."""

import csv
import dataclasses
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rollcast.formatting import parameter, parameters, printable
from rollcast.report.comparison.notes import NOT_DONE

_MOST_WAITING = 5
Found = dict[str, Any]  # what `scoring.compare` returns


def _greek(letter: str) -> str:
    """pdfLaTeX takes Greek only as maths."""
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.lower() if letter.islower() else name.title()}$"


_IN_LATEX = {
    **{character: "\\" + character for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # after the `\\` of a row, these two would be its arguments
    "*": "{*}",
    **{letter: _greek(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"},
}


@dataclasses.dataclass(frozen=True)
class Estimate:
    value: float | None
    interval: Sequence[float] | None = None
    decimals: int = 2
    remark: str = ""

    def written(self, number: Callable[[str], str] = str) -> str:
        value, *ends = (
            "-" if each is None else number(f"{each:z.{self.decimals}f}")
            for each in (self.value, *(self.interval or ()))
        )
        interval = f" [{ends[0]}, {ends[1]}]" if ends else ""
        return f"{value}{interval} {self.remark}".rstrip()

    def __str__(self) -> str:
        return self.written()


@dataclasses.dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str | Estimate]]
    caption: str

    @property
    def lines(self) -> list[Sequence[str | Estimate]]:
        return [self.header, *self.rows]


def scores(found: Found) -> Table:
    """The methods are the columns, unless the table is narrower with them as the rows."""
    methods, rows = found["methods"].values(), []
    for env, about in found["envs"].items():
        cells = [method["by_env"].get(env) for method in methods]
        largest = max((abs(cell["iqm"] or 0) for cell in cells if cell), default=0) or 1
        decimals = max(0, 2 - math.floor(math.log10(largest)))
        row: list[str | Estimate] = [parameter(env), *(_on_env(c, decimals) for c in cells)]
        rows.append(
            [*row, *(Estimate(e, None, decimals) for e in about["reference"] or [None] * 2)]
        )
    overall = [
        Estimate(m["iqm"], m["interval"], remark=_count([*m["by_env"].values()])) for m in methods
    ]
    cells = [cell for method in methods for cell in method["by_env"].values()]
    counts = sorted({len(cell["seeds"]) for cell in cells if cell["seeds"]}) or [0]
    seeds = " to ".join(map(str, sorted({counts[0], counts[-1]})))
    ways = dict.fromkeys(way for about in found["envs"].values() for way in about["scored_by"])
    caption = [
        f"Interquartile means (IQM) of {seeds} seed{'s' * (seeds != '1')} for each env, with 95% "
        "intervals from a stratified bootstrap, widened for the number of seeds.",
        f"A seed's score is {' or '.join(ways)}, at the end of its training." * bool(ways),
        "So few seeds can all miss a rare failure, which no interval then shows." * (counts[0] < 4),
        found["normalization"],
        "(k/n): k of n seeds have finished with a score." * any(not c["complete"] for c in cells),
    ]
    header: list[str | Estimate] = ["Env", *map(parameter, found["methods"]), "0 is", "1 is"]
    rows = [header, *rows, ["Normalised", *overall, "", ""]]
    if len(methods) > len(found["envs"]) + 1:
        rows = [list(column) for column in zip(["Method", *header[1:]], *rows[1:], strict=True)]
    return Table(list(map(str, rows[0])), rows[1:], " ".join(filter(None, caption)))


def _on_env(cell: dict[str, Any] | None, decimals: int) -> Estimate:
    if cell is None:
        return Estimate(None)
    return Estimate(cell["iqm"], cell["interval"], decimals, _count([cell]))


def _count(cells: list[dict[str, Any]]) -> str:
    finished, wanted = (sum(c[key] for c in cells) for key in ("seeds_finished", "seeds_wanted"))
    return "" if finished == wanted else f"({finished}/{wanted})"


def improvement(found: Found) -> Table:
    rows: list[list[str | Estimate]] = [
        [
            parameter(pair["method"]),
            parameter(pair["other"]),
            Estimate(pair["probability"], pair["interval"]),
            "yes" if pair["distinct"] else "no" if pair["interval"] else "-",
        ]
        for pair in found["pairs"]
    ]
    caption = (
        "The probability of improvement: that a seed of X beats a seed of Y on one of their envs, "
        "with its 95% interval. The seeds tell two methods apart if that leaves out 0.5."
    )
    if len(rows) > 1:
        caption += " Each pair is tested alone, so of 20 equal pairs, one may pass by chance."
    return Table(["X", "Y", "P(X > Y)", "Told apart"], rows, caption)


def left_out(found: Found) -> Table:
    trials = [trial for trial in found["trials"] if not trial["counts"]]
    started = [trial for trial in trials if trial["steps"] or trial["status"] not in NOT_DONE]
    caption = "These trials have no part in the scores."
    if (waiting := len(trials) - len(started)) > _MOST_WAITING:
        trials, caption = started, f"{caption} Nor have {waiting} more, which have not started."
    rows: list[list[str | Estimate]] = [
        [
            *(parameter(trial[key]) for key in ("method", "env")),
            "-" if trial["seed"] is None else str(trial["seed"]),
            trial["status"],
            printable(f"{trial['run']}/trials/{trial['trial']}") if trial["trial"] else "-",
            parameter((trial["error"] or "").strip().rpartition("\n")[2]),
        ]
        for trial in trials
    ]
    header = ["Method", "Env", "Seed", "Status", "Trial", "Error"]
    return Table(header, rows, caption)


def chosen(found: Found) -> Table:
    rows: list[list[str | Estimate]] = [
        [parameter(name), parameter(env), setting]
        for name, method in found["methods"].items()
        for env, cell in method["by_env"].items()
        if (setting := parameters(cell["params"])) not in ("", name)
    ]
    return Table(["Method", "Env", "Setting"], rows, "What each search has chosen.")


def as_markdown(table: Table, notes: Iterable[str] = ()) -> str:
    header, *rows = (
        [str(cell) if isinstance(cell, Estimate) else _in_markdown(cell) for cell in row]
        for row in table.lines
    )
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    paragraphs = ["\n".join(lines), *map(_in_markdown, (table.caption, *notes))]
    return "\n\n".join(paragraphs) + "\n"


def _in_markdown(text: str) -> str:
    """Escape what could begin markup, maths, a link or, at the start of a line, a list."""
    text = re.sub(r"[\\`*_\[\]<>|~$&#@]|:(?=\S)|(?<=www)\.|^[-+]", r"\\\g<0>", text.strip())
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", text)


def as_latex(table: Table, notes: Iterable[str] = ()) -> str:
    """Return a `tabular` to `\\input`, with the caption and the notes as comments above it."""
    header, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in table.lines)
    comments = [r"Needs \usepackage{booktabs}.", *map(_in_latex, (table.caption, *notes))]
    lines = [
        *(f"% {comment}" for comment in comments),
        rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _in_latex(cell: str | Estimate) -> str:
    if isinstance(cell, Estimate):
        return cell.written(lambda number: f"${number}$")
    escaped = cell.translate(str.maketrans(_IN_LATEX))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # two in a row would become one sign


def as_csv(records: Sequence[dict[str, Any]]) -> str:
    """A spreadsheet would run text that begins like a formula, so that gets a `'` before it."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(records[0])
    for record in records:
        writer.writerow(
            re.sub(r"^(?=\s*[-=+@])", "'", printable(cell)) if isinstance(cell, str) else cell
            for cell in record.values()
        )
    return text.getvalue()


def score_records(found: Found) -> list[dict[str, Any]]:
    """Each method's IQM on each env, and with no env its normalised IQM over all."""
    return [
        {"method": name, "env": env, "normalized": env is None, "iqm": own["iqm"], **_ends(own)}
        | {key: own.get(key) for key in ("seeds_finished", "seeds_wanted")}
        for name, method in found["methods"].items()
        for env, own in (*method["by_env"].items(), (None, method))
    ]


def pair_records(found: Found) -> list[dict[str, Any]]:
    return [
        {key: pair[key] for key in ("method", "other", "probability")}
        | _ends(pair)
        | {key: pair[key] for key in ("distinct", "verdict")}
        for pair in found["pairs"]
    ]


def _ends(estimate: dict[str, Any]) -> dict[str, float | None]:
    return dict(zip(("low", "high"), estimate["interval"] or (None, None), strict=True))
