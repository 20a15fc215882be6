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
Seed = Annotated[int, typer.Option(min=0, help="The seed of the first reset.")]
TargetReturn = Annotated[
    float | None, typer.Option(help="DT: the return to ask for. By default, the run's own.")
]
PolicyId = Annotated[str | None, typer.Option(help="Which policy, where there are several.")]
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
    seed: Seed = 0,
    target_return: TargetReturn = None,
    policy_id: PolicyId = None,
    render: Annotated[bool, typer.Option("--render", help="Show the env in a window.")] = False,
    as_json: AsJson = False,
) -> None:
    """Play greedy episodes with a saved policy."""
    from rollcast.cli import printing
    from rollcast.experiment.evaluating import Player

    with contextlib.redirect_stdout(sys.stderr):  # an env may print
        result = Player.of(path, seed, target_return, policy_id).evaluate(episodes, render)
    (printing.as_json if as_json else printing.evaluation)(result)


@app.command()
def collect(
    path: Saved,
    episodes: Annotated[int, typer.Option(min=1, help="How many to record.")],
    out: Annotated[Path, typer.Option(help="A .parquet file, or a folder for a Minari dataset.")],
    explore: Annotated[bool, typer.Option("--explore", help="Sample actions.")] = False,
    random_actions: Annotated[
        float, typer.Option(help="The chance that a step takes a random action.")
    ] = 0.0,
    seed: Seed = 0,
    target_return: TargetReturn = None,
    policy_id: PolicyId = None,
) -> None:
    """Record a saved policy's episodes as a dataset, and print its path."""
    from rollcast.cli import printing
    from rollcast.experiment.evaluating import Player

    with contextlib.redirect_stdout(sys.stderr):
        player = Player.of(path, seed, target_return, policy_id)
        printing.evaluation(player.collect(out, episodes, explore, random_actions))
    print(out)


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
    from rollcast.cli import printing
    from rollcast.experiment import inspecting
    from rollcast.settings import overrides as overriding

    found = inspecting.inspect(path, overriding.parse(overrides or []))
    (printing.as_json if as_json else printing.inspection)(found)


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
    """Each notice once: checking, the driver and every trial may all come upon the same thing."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            # Looked up each time: the live display swaps the stream to print above itself.
            print(f"notice: {message}", file=sys.stderr)


def main() -> None:
    notices.handlers, notices.propagate = [_ToStderr()], False
    try:
        app()
    except Exception as error:
        from rollcast.experiment import failures

        print(f"error: {failures.describe(error)}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
