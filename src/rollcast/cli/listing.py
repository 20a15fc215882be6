"""`rollcast runs`."""

import datetime
import enum
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from rollcast import metrics
from rollcast.api import runs as api
from rollcast.cli import printing
from rollcast.cli.options import AsJson
from rollcast.errors import notices
from rollcast.formatting import number, parameter

Status = enum.StrEnum("Status", "running finished failed stopped damaged newer")
Order = enum.StrEnum("Order", "date name algorithm env status progress score")
_MOST_NAMES = 3


def runs(
    folder: Annotated[str, typer.Argument(help="A folder or a bucket's URL.")] = "runs",
    algorithm: Annotated[
        list[str] | None, typer.Option(help="Only this algorithm, or any of several.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(help="Only this env, such as 'cartpole*'.")
    ] = None,
    status: Annotated[list[Status] | None, typer.Option(help="Only this status.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="Only runs with every such tag.")] = None,
    sort: Annotated[Order, typer.Option(help="Scores are sorted within each env.")] = Order.date,
    reverse: Annotated[bool, typer.Option("--reverse", help="Print the last first.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the runs in a folder and the folders below it, the newest first."""
    patterns = {"algorithms": algorithm, "envs": env, "status": status, "tags": tag}
    found = api.list_runs(folder, {key: own for key, own in patterns.items() if own}, sort)
    found = found[::-1] if reverse else found
    if as_json:
        printing.as_json(found)
    elif found:
        header = ["run", "algorithm", "env", "status", "progress", "score", "started", "tags"]
        printing.table(header, list(map(_row, found)))
        for run in found:
            if run["problem"]:
                notices.warning("%s", run["problem"])
    else:
        notices.warning("%s has no %sruns.", folder, "such " if any(patterns.values()) else "")


def _row(run: dict[str, Any]) -> list[str]:
    started = run["started"] and datetime.datetime.fromisoformat(run["started"]).astimezone()
    return [
        parameter(run["path"]),
        _names(run["algorithms"]),
        _names(run["envs"]),
        run["status"],
        _progress(run),
        _score(run["score"], run["metric"]),
        f"{started:%Y-%m-%d %H:%M}" if started else "-",
        ", ".join(map(parameter, run["tags"])),
    ]


def _names(names: Sequence[str]) -> str:
    """A file of the user's is shown without its folder."""
    short = [parameter(name.rpartition("/")[2] if ".py:" in name else name) for name in names]
    more = f" and {len(short) - _MOST_NAMES} more" if short[_MOST_NAMES:] else ""
    return ", ".join(short[:_MOST_NAMES]) + more or "-"


def _progress(run: dict[str, Any]) -> str:
    if trials := run["trials"]:
        failed = f", {trials['failed']:,} failed" if trials["failed"] else ""
        return f"{trials['finished']:,}/{trials['expected']:,} trials{failed}"
    if run["env_steps"] is None:
        return "-"
    unit = "updates" if run["updates"] and not run["env_steps"] else "env_steps"
    share = "" if run["progress"] is None else f" ({int(100 * run['progress'])}%)"
    return f"{run[unit]:,} {unit.removeprefix('env_')}{share}"


def _score(score: float | None, metric: str | None) -> str:
    if not metric or metric.endswith(metrics.TRAINING_RETURN):
        return number(score)
    return f"{number(score)} ({parameter(metric.rpartition('/')[2])})"
