"""Serves a policy with uvicorn in this process, without Ray."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn

from rollcast.errors import InputError
from rollcast.serving.app import RequestLimits, build_app
from rollcast.serving.handlers import Acting
from rollcast.serving.served_policy import ServedPolicy
from rollcast.serving.watching import Watcher

TOKEN_VARIABLE = "ROLLCAST_SERVE_TOKEN"
_SHUTDOWN_TIMEOUT_S = 3  # for requests under way. Without it, a stalled client blocks the exit


def read_token(file: Path | None) -> str | None:
    """Read the bearer token, if any. An empty one is refused, as it would leave the server open."""
    try:
        token = file.read_text("utf-8-sig") if file else os.environ.get(TOKEN_VARIABLE)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the token from {file}: {error}.") from None
    if token is not None and not token.strip():
        raise InputError(f"The token in {file or TOKEN_VARIABLE} is empty.")
    return token and token.strip()


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(
            f"Cannot listen on {host}:{port}: {cause}. Change --host or --port."
        ) from None


def url_of(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def exit_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def serve(
    document: dict[str, Any],
    limits: RequestLimits,
    host: str,
    port: int,
    announce: Callable[[str], None],
    watcher: Watcher | None,
    acting: Acting,
) -> None:
    """Serve until Ctrl-C or SIGTERM. `announce` gets the URL once requests can be sent."""
    exit_on_sigterm()
    with listen(host, port) as listener:
        served = ServedPolicy(document, bool(watcher), acting)
        if watcher:
            watcher.start(served.switch_to)
        config = uvicorn.Config(
            app := build_app(served, limits),
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
        )
        try:
            announce(url_of(host, listener.getsockname()[1]))
            uvicorn.Server(config).run([listener])
        finally:
            if app.state.log:  # after a second Ctrl-C, uvicorn does not end the app's lifespan
                app.state.log.close()
