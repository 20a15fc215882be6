"""The commands that use a saved policy: `evaluate`, `collect`, `export` and `serve`."""

import functools
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from rollcast.api import policies as api
from rollcast.cli import estimates, printing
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

Played = Annotated[
    str,
    typer.Argument(
        help="A run, a trial, a checkpoint, a policy folder, rules.py:function or `random`."
    ),
]


def evaluate(
    path: Played,
    others: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH | KEY=VALUE]...",
            help="More to compare with the first, and overrides such as env_config.year=2022. "
            "With --data: data.columns.reward=r.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="Estimate returns from these logs, or measure a dynamics model on them."),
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
    opponent: Annotated[
        str | None,
        typer.Option(help="With several agents: a run, a function or `random` to play against."),
    ] = None,
    agents: Annotated[
        list[str] | None,
        typer.Option(help="An agent or a pattern to play in a match. By default, sides alternate."),
    ] = None,
    explore: Annotated[
        bool, typer.Option("--explore", help="In a match or with --data, sample actions.")
    ] = False,
    allow_code: AllowCode = False,
    as_json: AsJson = False,
) -> None:
    """Play greedy episodes with a policy or compare several. With --data, judge them by logs."""
    overrides = [each for each in others or () if _is_override(each)]
    paths = [path, *(each for each in others or () if each not in overrides)]
    if data is None:
        changes = _env_changes(overrides)
    else:
        dotted = {".".join(keys): value for keys, value in parse_overrides(overrides).items()}
        changes = {"data": data, "overrides": dotted}
    with output_to_stderr():
        result = api.evaluate(
            paths,
            env=env or None,
            episodes=episodes,
            seed=seed,
            target_return=target_return,
            policy_id=policy_id,
            allow_code=allow_code,
            render=render,
            video=video,
            opponent=opponent,
            agents=agents or (),
            explore=explore,
            **changes,
        )
    as_text = printing.comparison if len(paths) > 1 else printing.evaluation
    if data is not None:
        as_text = printing.model_errors if "model" in result else estimates.show
    (printing.as_json if as_json else as_text)(result)


def _is_override(argument: str) -> bool:
    """A run's name may have an `=` in it too, as in runs/lr=0.1."""
    key, equals, _ = argument.partition("=")
    return bool(equals) and "/" not in key and not os.path.lexists(argument)


def _env_changes(overrides: list[str] | None) -> dict[str, Any]:
    """Sort overrides into the arguments of `evaluate`. `config.` may come first."""
    changes: dict[str, Any] = {"env_config": {}, "info_metrics": {}, "overrides": {}}
    for path, value in parse_overrides(overrides).items():
        name = ".".join(path)
        match path[1:] if path[0] == "config" else path, value:
            case ["env_config", _, *_] as keys, _:
                changes["env_config"][tuple(keys[1:])] = value
            case ["info_metrics", key], _:
                changes["info_metrics"][key] = value
            case ["info_metrics"], list():
                changes["info_metrics"] |= dict.fromkeys(map(str, value), "last")
            case [("env_config" | "info_metrics") as setting], dict():
                changes[setting] |= value
            case ["data", *_], _:
                changes["overrides"][name] = value
            case _:
                raise InputError(
                    f"`{name}` cannot be set here. Overrides are like `env_config.year=2022` or "
                    "`info_metrics.cost=sum`."
                )
    return changes


def collect(
    path: Played,
    episodes: Annotated[int, typer.Option(min=1, help="How many to record.")],
    out: Annotated[Path, typer.Option(help="A .parquet file, or a folder for a Minari dataset.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as env_config.year=2022."),
    ] = None,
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
    """Record the episodes of a policy or a function as a dataset, and print its path."""
    with output_to_stderr():
        result = api.collect(
            path,
            out,
            episodes,
            seed,
            explore,
            random_actions,
            env=env or None,
            target_return=target_return,
            policy_id=policy_id,
            allow_code=allow_code,
            **_env_changes(overrides),
        )
        printing.evaluation(result)
    print(out)


def export(
    path: Saved,
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    policy_id: PolicyId = None,
    agent_id: Annotated[str | None, typer.Option(help="The agent whose policy to write.")] = None,
    allow_code: AllowCode = False,
) -> None:
    """Write a policy as one ONNX graph, check it in onnxruntime, and print its path."""
    with output_to_stderr():
        printing.exported(api.export(path, out, policy_id, allow_code, agent_id))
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
    watch: Annotated[
        bool, typer.Option("--watch", help="Go over to each new best checkpoint of the run.")
    ] = False,
    log: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Log decisions, and POST /feedback, as a dataset."),
    ] = None,
    random_actions: Annotated[
        float, typer.Option(help="The chance that an answer is a random action.")
    ] = 0.0,
) -> None:
    """Answer POST /act with a policy's actions. Prints the URL, and runs until Ctrl-C."""
    announce = functools.partial(print, file=sys.stdout, flush=True)
    with output_to_stderr():
        api.serve(
            path,
            host,
            port,
            address,
            replicas,
            token_file,
            max_body_mb,
            allow_code,
            announce,
            watch,
            log,
            random_actions,
        )
