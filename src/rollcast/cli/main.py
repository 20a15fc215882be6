"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from rollcast.errors import InputError, notices

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

app = typer.Typer(
    help="Reinforcement-learning experiments on Ray, with saved runs you can trust.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as config.lr=1e-3 stop.env_steps=2e5."),
]
Saved = Annotated[Path, typer.Argument(help="A run, a trial, a checkpoint or a policy folder.")]
Address = Annotated[
    str | None, typer.Option(help="A Ray head (HOST:PORT or auto), in place of an embedded Ray.")
]
Cpus = Annotated[
    int | None, typer.Option(min=1, help="CPUs of the embedded Ray. May exceed the machine's.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def train(
    experiment: Annotated[str, typer.Argument(help="A preset's name or a YAML file.")],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. By default, a new one in runs/.")
    ] = None,
    address: Address = None,
    cpus: Cpus = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the resolved experiment and start nothing.")
    ] = False,
) -> None:
    """Train an experiment or a sweep, and print its run folder."""
    from rollcast.cli import running

    raise typer.Exit(running.train(experiment, overrides or [], out, address, cpus, dry_run))


@app.command()
def resume(
    run: Annotated[Path, typer.Argument(help="The run's folder.")],
    overrides: Overrides = None,
    address: Address = None,
    cpus: Cpus = None,
) -> None:
    """Continue a stopped run, or extend a finished one."""
    from rollcast.cli import running

    raise typer.Exit(running.resume(run, overrides or [], address, cpus))


@app.command()
def evaluate(
    path: Saved,
    episodes: Annotated[
        int | None, typer.Option(min=1, help="By default, the run's evaluation_duration.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the first reset.")] = 0,
    render: Annotated[bool, typer.Option("--render", help="Show the env in a window.")] = False,
    as_json: AsJson = False,
) -> None:
    """Play greedy episodes with a saved policy."""
    from rollcast.cli import printing
    from rollcast.experiment import evaluating

    with contextlib.redirect_stdout(sys.stderr):  # an env may print
        result = evaluating.evaluate(path, episodes, seed, render)
    (printing.as_json if as_json else printing.evaluation)(result)


@app.command()
def inspect(path: Saved, as_json: AsJson = False) -> None:
    """Show what a run or a policy holds."""
    from rollcast.cli import printing
    from rollcast.experiment import inspecting

    (printing.as_json if as_json else printing.inspection)(inspecting.inspect(path))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="One run, or several to compare.")],
    out: Annotated[
        Path | None, typer.Option(help="By default, report.html in the first run's folder.")
    ] = None,
) -> None:
    """Write one self-contained HTML page of curves and rankings, and print its path."""
    from rollcast.experiment.report import page

    print(page.write(runs, out))


@app.command()
def presets(name: Annotated[str | None, typer.Argument(help="Print this one.")] = None) -> None:
    """List the built-in experiments, or print one to start your own from."""
    from rollcast.cli import printing
    from rollcast.experiment import presets

    if name:
        print(presets.path_of(name).read_text(), end="")
    else:
        printing.pairs(presets.summaries())


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: the live display swaps the stream to print above itself.
        print(f"notice: {record.getMessage()}", file=sys.stderr)


def main() -> None:
    notices.handlers, notices.propagate = [_ToStderr()], False
    try:
        app()
    except Exception as error:
        from rollcast.experiment import failures

        print(f"error: {failures.describe(error)}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
