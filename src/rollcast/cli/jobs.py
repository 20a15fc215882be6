"""`submit` and `jobs`."""

import contextlib
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from rollcast.cli.options import INTERRUPTED, AsJson, Experiment, Overrides
from rollcast.errors import notices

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
            metavar="PATH",
            help="A folder that all nodes see, s3://BUCKET/NAME or gs://BUCKET/NAME.",
        ),
    ] = None,
    no_wait: NoWait = False,
) -> None:
    """Check an experiment here, train it on a cluster, and follow its logs. Prints the job's id."""
    jobs = _connect(address)

    from rollcast.cli import running
    from rollcast.experiment.spec import ExperimentSpec
    from rollcast.jobs.bundle import JobBundle

    with contextlib.redirect_stdout(sys.stderr):
        study, plans, run = running.checked(experiment, overrides or [], out, is_here=False)
        run.check_writable()
        location = run.store.name_of(run.path.absolute())
        secret = study.wandb.api_key_file if study.wandb else None
        if secret:
            notices.warning("`wandb.api_key_file` stays here. The job uses the head node's key.")
            study = ExperimentSpec(
                study.values | {"wandb": study.values["wandb"] | {"api_key_file": None}}
            )
        job_id = jobs.train(study.as_yaml(), location, JobBundle.of(plans, secret))
    _hand_over(jobs, job_id, no_wait)


@app.command()
def resume(
    job_id: JobId, overrides: Overrides = None, address: Dashboard = None, no_wait: NoWait = False
) -> None:
    """Continue or extend a job's run, as a new job."""
    from rollcast.settings import overrides as overriding
    from rollcast.settings.experiment import Experiment as Layout

    for keys in overriding.parse(overrides or []):
        Layout.check_has(keys)  # now, since every user of the cluster can read a job's command
    jobs = _connect(address)
    _hand_over(jobs, jobs.resume(job_id, overrides or []), no_wait)


def _hand_over(jobs: "JobClient", job_id: str, no_wait: bool) -> None:
    print(job_id, flush=True)
    if no_wait:
        return
    try:
        for text in jobs.logs(job_id, follow=True):
            print(text, end="", file=sys.stderr, flush=True)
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
    from rollcast.cli import printing

    found, columns = _connect(address).all(), ["id", "status", "started", "out"]
    if as_json:
        printing.as_json({"jobs": found})
    else:
        printing.table(columns, [[job[name] for name in columns] for job in found])


@app.command()
def status(job_id: JobId, address: Dashboard = None, as_json: AsJson = False) -> None:
    """Show how a job stands."""
    from rollcast.cli import printing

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
