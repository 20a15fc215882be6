"""The arguments that commands share, and their exit statuses."""

import contextlib
import sys
from typing import Annotated, Any

import typer

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

Experiment = Annotated[str, typer.Argument(help="A preset, a YAML file or a trial to repeat.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as config.lr=1e-3 stop.env_steps=2e5."),
]
Saved = Annotated[str, typer.Argument(help="A run, a trial, a checkpoint or a policy folder.")]
Address = Annotated[
    str | None, typer.Option(help="A Ray head (HOST:PORT or auto), in place of an embedded Ray.")
]
Cpus = Annotated[
    int | None, typer.Option(min=1, help="CPUs of the embedded Ray. May exceed the machine's.")
]
Local = Annotated[
    bool, typer.Option("--local", help="Train in this process, where `breakpoint()` stops.")
]
TargetReturn = Annotated[
    float | None, typer.Option(help="The return to ask a return-conditioned policy for.")
]
OtherEnv = Annotated[str | None, typer.Option(help="An env in place of the run's own.")]
PolicyId = Annotated[str | None, typer.Option(help="Which policy, where there are several.")]
AllowCode = Annotated[
    bool, typer.Option("--allow-code", help="Import the custom encoder that the policy names.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_overrides(arguments: list[str] | None) -> dict[tuple[str, ...], Any]:
    from rollcast.settings import overrides  # not at the top, to keep `--help` quick

    return overrides.parse(arguments or [])


def output_to_stderr() -> contextlib.AbstractContextManager[object]:
    """Keep stdout for the command's result, whatever the user's code and Ray print."""
    return contextlib.redirect_stdout(sys.stderr)
