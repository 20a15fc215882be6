"""The `compare` and `report` commands."""

import shutil
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from rollcast.api import comparing as api
from rollcast.cli import printing
from rollcast.cli.options import AsJson

NamedRuns = Annotated[
    list[str],
    typer.Argument(
        metavar="[NAME=]RUN...", help="One run or several. Those with one NAME are one method."
    ),
]
Reference = Annotated[
    str | None,
    typer.Option(
        metavar="<file>",
        help="YAML with each env's scores that count as 0 and 1: `CartPole-v1: [22, 500]`.",
    ),
]


def compare(
    runs: NamedRuns,
    out: Annotated[
        str | None,
        typer.Option(metavar="<folder>", help="Write tables (CSV, LaTeX, Markdown) and figures."),
    ] = None,
    reference: Reference = None,
    as_json: AsJson = False,
) -> None:
    """Compare methods across envs and seeds, with intervals."""
    found = api.compare(runs, out=out, reference=reference)
    (printing.as_json if as_json else _print)(found)
    if out is not None:
        print(f"The tables and figures are in {out}.", file=sys.stderr)


def report(
    runs: NamedRuns,
    out: Annotated[
        Path | None, typer.Option(help="By default, report.html in the first run's folder.")
    ] = None,
    reference: Reference = None,
) -> None:
    """Write one self-contained HTML page of curves and rankings, and print its path."""
    print(api.report(runs, out, reference))


def _print(found: dict[str, Any]) -> None:
    from rollcast.report.comparison import tables

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    verdicts = [pair["verdict"] for pair in found["pairs"]]
    blocks = [
        (tables.scores(found), [f"note: {note}" for note in found["notes"]]),
        (tables.improvement(found), verdicts),
        (tables.chosen(found), []),
        (tables.left_out(found), []),
    ]
    for index, (table, sentences) in enumerate(block for block in blocks if block[0].rows):
        print("\n" * bool(index) + textwrap.fill(table.caption, width), end="\n\n")
        printing.table(table.header, [*map(list, table.rows)])
        if sentences:
            print("", *(textwrap.fill(each, width) for each in sentences), sep="\n")
