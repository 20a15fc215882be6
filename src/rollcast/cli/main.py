"""The commands. Each parses its arguments, calls `rollcast.api` and prints the result."""

import functools
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from rollcast import api
from rollcast.cli import jobs, printing
from rollcast.cli.options import (
    BAD_INPUT,
    FAILED,
    Address,
    AllowCode,
    AsJson,
    Cpus,
    Experiment,
    OtherEnv,
    Overrides,
    PolicyId,
    Saved,
    TargetReturn,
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
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the resolved experiment and start nothing.")
    ] = False,
) -> None:
    """Train an experiment or a sweep, and print its run folder."""
    from rollcast.cli import training

    if dry_run:
        with output_to_stderr():
            text = api.dry_run(experiment, parse_overrides(overrides), out)
        print(text, end="")
        return
    with output_to_stderr():
        result = api.train(
            experiment, parse_overrides(overrides), out, address, cpus, training.display
        )
    raise typer.Exit(training.conclude(result))


@app.command()
def resume(
    run: Annotated[str, typer.Argument(help="The run's folder or URL.")],
    overrides: Overrides = None,
    address: Address = None,
    cpus: Cpus = None,
) -> None:
    """Continue a stopped run, or extend a finished one."""
    from rollcast.cli import training

    with output_to_stderr():
        result = api.resume(run, parse_overrides(overrides), address, cpus, training.display)
    raise typer.Exit(training.conclude(result))


@app.command()
def evaluate(
    path: Saved,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="With --data: data.columns.reward=r."),
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="Measure a dynamics model on this dataset.")
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, help="By default, the run's evaluation_duration.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the first reset.")] = 0,
    env: OtherEnv = None,
    target_return: TargetReturn = None,
    policy_id: PolicyId = None,
    render: Annotated[bool, typer.Option("--render", help="Show the env in a window.")] = False,
    video: Annotated[
        Path | None, typer.Option(help="Record the first episode, as an .mp4 or a .gif file.")
    ] = None,
    allow_code: AllowCode = False,
    as_json: AsJson = False,
) -> None:
    """Play greedy episodes with a saved policy, or measure a dynamics model's errors."""
    if data is not None:
        if episodes or seed or env or render or video or target_return is not None:
            raise InputError("--data plays no episodes, so the options for playing have no effect.")
        errors = api.evaluate_on_data(path, data, parse_overrides(overrides), policy_id, allow_code)
        (printing.as_json if as_json else printing.model_errors)(errors)
        return
    if overrides:
        raise InputError(f"`{overrides[0]}` says how to read a dataset, and there is no --data.")
    choice = api.PolicyChoice(path, policy_id, target_return, env, allow_code)
    with output_to_stderr():
        result = api.evaluate(choice, episodes, seed, render, video)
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
    seed: Annotated[
        int | None, typer.Option(min=0, help="Repeat a recording. By default, a new one is drawn.")
    ] = None,
    env: OtherEnv = None,
    target_return: TargetReturn = None,
    policy_id: PolicyId = None,
    allow_code: AllowCode = False,
) -> None:
    """Record a saved policy's episodes as a dataset, and print its path."""
    choice = api.PolicyChoice(path, policy_id, target_return, env, allow_code)
    with output_to_stderr():
        printing.evaluation(api.collect(choice, out, episodes, seed, explore, random_actions))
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
    found = api.inspect(path, parse_overrides(overrides))
    (printing.as_json if as_json else printing.inspection)(found)


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(help="One run, or several to compare.")],
    out: Annotated[
        Path | None, typer.Option(help="By default, report.html in the first run's folder.")
    ] = None,
) -> None:
    """Write one self-contained HTML page of curves and rankings, and print its path."""
    print(api.report(runs, out))


@app.command()
def export(
    path: Saved,
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    policy_id: PolicyId = None,
    allow_code: AllowCode = False,
) -> None:
    """Write a policy as one ONNX graph, check it in onnxruntime, and print its path."""
    with output_to_stderr():
        printing.exported(api.export(path, out, policy_id, allow_code))
    print(out)


@app.command()
def serve(
    path: Saved,
    host: Annotated[str, typer.Option(help="0.0.0.0 accepts other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    address: Annotated[str | None, typer.Option(help="Use Ray Serve on this Ray head.")] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Use Ray Serve, with so many.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(help="Require this bearer token. Or set ROLLCAST_SERVE_TOKEN.")
    ] = None,
    max_body_mb: Annotated[
        float, typer.Option(min=0.001, max=1024, help="The largest request.")
    ] = 1.0,
    allow_code: AllowCode = False,
) -> None:
    """Answer POST /act with a policy's actions. Prints the URL, and runs until Ctrl-C."""
    announce = functools.partial(print, file=sys.stdout, flush=True)
    with output_to_stderr():
        api.serve(
            path, host, port, address, replicas, token_file, max_body_mb, allow_code, announce
        )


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
    notices.handlers, notices.propagate = [_ToStderr()], False
    try:
        app()
    except Exception as error:
        from rollcast.experiment import failures

        print(f"error: {failures.describe(error)}", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
