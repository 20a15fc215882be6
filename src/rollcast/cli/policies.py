"""The commands that use a saved policy: `evaluate`, `collect`, `export` and `serve`."""

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer

from rollcast.api import policies as api
from rollcast.cli import printing
from rollcast.cli.options import (
    AllowCode,
    AsJson,
    OtherEnv,
    PolicyId,
    Saved,
    TargetReturn,
    output_to_stderr,
    parse_overrides,
)
from rollcast.errors import InputError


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
