"""The commands. Each parses its arguments, calls `rollcast.api` and prints the result."""

import atexit
import gc
import io
import logging
import sys
from typing import Annotated

import typer

from rollcast.api import runs as saved_runs
from rollcast.api import training as api
from rollcast.cli import comparing, jobs, listing, policies, printing
from rollcast.cli.options import (
    BAD_INPUT,
    FAILED,
    Address,
    AsJson,
    Cpus,
    Experiment,
    Local,
    Overrides,
    output_to_stderr,
    parse_overrides,
)
from rollcast.errors import InputError, notices
from rollcast.formatting import printable

app = typer.Typer(
    help="Reinforcement-learning experiments on Ray, with saved runs you can trust.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def train(
    experiment: Experiment,
    overrides: Overrides = None,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="<path>",
            help="A folder, s3://BUCKET/NAME or gs://BUCKET/NAME. By default, in runs/.",
        ),
    ] = None,
    address: Address = None,
    cpus: Cpus = None,
    local: Local = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the resolved experiment and start nothing.")
    ] = False,
) -> None:
    """Train an experiment or a sweep, and print its run folder."""
    from rollcast.cli import training

    if dry_run:
        with output_to_stderr():
            text = api.dry_run(experiment, parse_overrides(overrides), out, is_here=not address)
        print(text, end="")
        return
    options = api.LaunchOptions(address, cpus, local)
    with output_to_stderr():
        result = api.train(experiment, parse_overrides(overrides), out, options)
    if not (local or result.controller.spec.sweep.uses_tune_parts):  # no user's code has run here
        atexit.register(gc.freeze)  # or Python would spend 0.3 s on taking torch apart
    raise typer.Exit(training.conclude(result))


@app.command()
def resume(
    run: Annotated[str, typer.Argument(help="The run's folder or URL.")],
    overrides: Overrides = None,
    address: Address = None,
    cpus: Cpus = None,
    local: Local = False,
) -> None:
    """Continue a stopped run, or extend a finished one."""
    from rollcast.cli import training

    options = api.LaunchOptions(address, cpus, local)
    with output_to_stderr():
        result = api.resume(run, parse_overrides(overrides), options)
    raise typer.Exit(training.conclude(result))


app.command()(policies.evaluate)
app.command()(policies.collect)
app.command()(listing.runs)


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(help="A run, trial, checkpoint, policy or dataset.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="For a dataset: data.columns.reward=r."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a run, a policy or a dataset holds."""
    found = saved_runs.inspect(path, parse_overrides(overrides))
    (printing.as_json if as_json else printing.inspection)(found)


app.command()(comparing.report)
app.command()(comparing.compare)
app.command()(policies.export)
app.command()(policies.serve)


@app.command()
def presets(name: Annotated[str | None, typer.Argument(help="Print this one.")] = None) -> None:
    """List the built-in experiments, or print one to start your own from."""
    from rollcast.experiment import presets

    if name:
        print(presets.path_of(name).read_text(encoding="utf-8-sig"), end="")
    else:
        printing.pairs(presets.summaries())


app.command()(jobs.submit)
app.add_typer(jobs.app, name="jobs")


class _ToStderr(logging.Handler):
    """Prints each notice once, since the checks, the driver and each trial may repeat it."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            # Looked up each time: the live display swaps the stream to print above itself.
            print(f"notice: {printable(message)}", file=sys.stderr)


def main() -> None:
    # As in the files, whatever the locale. On stdout, a path that is not UTF-8 keeps its bytes.
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    gc.set_threshold(50_000)  # importing torch makes many objects and no garbage
    notices.handlers, notices.propagate = [_ToStderr()], False
    try:
        app()
    except Exception as error:
        from rollcast.experiment import failures

        print(f"error: {failures.describe(error)}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
