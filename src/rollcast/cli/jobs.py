"""The commands `submit` and `jobs`."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from rollcast.api import training as api
from rollcast.cli import printing
from rollcast.cli.options import (
    INTERRUPTED,
    AsJson,
    Experiment,
    Overrides,
    output_to_stderr,
    parse_overrides,
)
from rollcast.errors import InputError

if TYPE_CHECKING:
    from rollcast.jobs.client import JobClient

app = typer.Typer(help="Manage submitted jobs.", no_args_is_help=True, rich_markup_mode=None)

Dashboard = Annotated[
    str | None,
    typer.Option("--address", help="The dashboard's URL. By default, RAY_API_SERVER_ADDRESS."),
]
JobId = Annotated[str, typer.Argument(metavar="ID", help="As `submit` printed it.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Print the job's id and return.")]


def _connect(address: str | None) -> "JobClient":
    from rollcast.jobs.client import JobClient

    return JobClient(address)


def submit(
    experiment: Experiment,
    overrides: Overrides = None,
    address: Dashboard = None,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="<path>",
            help="A folder that all nodes see, s3://BUCKET/NAME or gs://BUCKET/NAME.",
        ),
    ] = None,
    no_wait: NoWait = False,
) -> None:
    """Check an experiment here, train it on a cluster, and follow its logs. Prints the job's id."""
    jobs = _connect(address)
    with output_to_stderr():
        job_id = api.submit(jobs, experiment, parse_overrides(overrides), out)
    _follow(jobs, job_id, no_wait)


@app.command()
def resume(
    job_id: JobId, overrides: Overrides = None, address: Dashboard = None, no_wait: NoWait = False
) -> None:
    """Continue or extend a job's run, as a new job."""
    _follow(*api.resume_job(address, job_id, overrides or []), no_wait)


def _follow(jobs: "JobClient", job_id: str, no_wait: bool) -> None:
    print(job_id, flush=True)
    if no_wait:
        return
    try:
        for text in jobs.logs(job_id, follow=True):
            print(text, end="", file=sys.stderr, flush=True)
    except InputError as error:
        command = shlex.join(
            ["rollcast", "jobs", "logs", job_id, "--follow", "--address", jobs.url]
        )
        raise InputError(f"{error} The job may still run. To follow it: {command}") from None
    except KeyboardInterrupt:
        command = shlex.join(["rollcast", "jobs", "stop", job_id, "--address", jobs.url])
        print(f"\nThe job goes on. To stop it: {command}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    ended = jobs.status(job_id)
    print(f"{ended['status']}: {ended['message']}", file=sys.stderr)
    raise typer.Exit(ended["exit_status"])


@app.command("list")
def list_jobs(address: Dashboard = None, as_json: AsJson = False) -> None:
    """List Rollcast's jobs, oldest first."""
    found, columns = _connect(address).all(), ["id", "status", "started", "out"]
    if as_json:
        printing.as_json({"jobs": found})
    else:
        printing.table(columns, [[job[name] for name in columns] for job in found])


@app.command()
def status(job_id: JobId, address: Dashboard = None, as_json: AsJson = False) -> None:
    """Show how a job stands."""
    (printing.as_json if as_json else printing.pairs)(_connect(address).status(job_id))


@app.command()
def logs(
    job_id: JobId,
    address: Dashboard = None,
    follow: Annotated[bool, typer.Option("--follow", help="Until the job ends.")] = False,
) -> None:
    """Print a job's output."""
    for text in _connect(address).logs(job_id, follow):
        print(text, end="", flush=True)


@app.command()
def stop(job_id: JobId, address: Dashboard = None) -> None:
    """Have a job save and stop, and wait for that."""
    jobs = _connect(address)
    jobs.stop(job_id)
    print(jobs.status(job_id)["status"])
