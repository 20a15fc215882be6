"""The FastAPI app that serves a policy: its routes, bearer token, body limit and metrics."""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import hmac
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import prometheus_client as prometheus
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from starlette.requests import ClientDisconnect

from rollcast import __version__
from rollcast.errors import InputError
from rollcast.serving.bodies import Answer, Outcome, Receipt, Step
from rollcast.serving.handlers import DECISION, ActHandler
from rollcast.serving.served_policy import ServedPolicy

if TYPE_CHECKING:
    from rollcast.serving.log import Log

_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)
_ERRORS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The body is no JSON object."},
    401: {"description": "The bearer token is missing or wrong."},
    413: {"description": "The body is over the limit."},
    422: {"description": "The request does not fit the policy. `detail` names the cause."},
}
_FEEDBACK_ERRORS = _ERRORS | {
    404: {"description": "The server has no --log."},
    503: {"description": "The log cannot take it now. Send it again later."},
}


@dataclasses.dataclass(frozen=True)
class RequestLimits:
    max_body_bytes: int
    token_sha256: bytes | None = None
    """The digest, so that the token itself is not sent to a cluster."""

    @classmethod
    def of(cls, max_body_mb: float, token: str | None) -> "RequestLimits":
        digest = hashlib.sha256(token.encode()).digest() if token else None
        return cls(int(max_body_mb * 2**20), digest)

    def authorize(self, request: Request) -> None:
        if self.token_sha256 is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(token.strip().encode("latin-1")).digest()
        if scheme.lower() != "bearer" or not hmac.compare_digest(digest, self.token_sha256):
            cause = "This server needs its token, as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, cause, headers={"WWW-Authenticate": "Bearer"})

    async def body_of(self, request: Request) -> dict[str, Any]:
        content = bytearray()
        async for part in request.stream():
            content += part
            if len(content) > self.max_body_bytes:
                cause = f"The body is over the limit of {self.max_body_bytes:,} bytes."
                raise HTTPException(413, cause)
        try:
            body = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(body, dict):
            cause = 'The body should be a JSON object, like {"observation": [...]}.'
            raise HTTPException(400, cause)
        return body


def build_app(policy: ServedPolicy | dict[str, Any], limits: RequestLimits) -> FastAPI:
    """A policy that never changes can be given as its document."""
    served = policy if isinstance(policy, ServedPolicy) else ServedPolicy(policy)
    log = _open_log(served)
    registry = prometheus.CollectorRegistry()
    # Each replica counts for itself, and a scrape reaches any one of them.
    process = f"{os.uname().nodename}:{os.getpid()}"
    shared: dict[str, Any] = {"namespace": "rollcast", "registry": registry}
    requests = prometheus.Counter("requests", "Calls of /act.", ["process", "status"], **shared)
    actions = prometheus.Counter("actions", "Actions answered.", ["process"], **shared)
    actions = actions.labels(process)
    latency = prometheus.Histogram(
        "request_seconds", "Time in /act.", ["process"], buckets=_BUCKETS_S, **shared
    ).labels(process)
    checkpoint = prometheus.Gauge(
        "checkpoint_info", "The checkpoint that answers.", ["process", "checkpoint"], **shared
    )
    feedback_requests = prometheus.Counter(
        "feedback_requests", "Calls of /feedback.", ["process", "status"], **shared
    )
    if log:
        _add_log_metrics(log, process, shared)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        if log:
            log.close()

    # The interactive pages would load their scripts from the internet.
    app = FastAPI(
        title="Rollcast policy",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
    )
    app.state.log = log

    async def answer(body: dict[str, Any]) -> dict[str, Any]:
        handler = served.handler
        try:
            return await answer_with(handler, body)
        except InputError:
            if body.get("state"):  # it may come from a replica that has a newer checkpoint
                await served.catch_up()
            if served.handler is handler:
                raise
        return await answer_with(served.handler, body)

    async def answer_with(handler: ActHandler, body: dict[str, Any]) -> dict[str, Any]:
        if not handler.is_batch(body):
            result = handler.answer(body)
            actions.inc()
            if log:
                result["decision_id"] = log.add_decision(result.pop(DECISION))
            return result
        results = []
        for result in handler.answer_batch(body):
            results.append(result)
            await asyncio.sleep(0)  # so that a large batch holds up no other request
        actions.inc(len(results))
        answers = {key: [result[key] for result in results] for key in ("action", "state")}
        if log:  # only now, since a batch that is refused has decided nothing
            answers["decision_id"] = [log.add_decision(result[DECISION]) for result in results]
        return answers

    async def take_feedback(body: dict[str, Any]) -> dict[str, Any]:
        if log is None:
            raise HTTPException(404, "This server keeps no log. Start it with --log FOLDER.")
        pieces = served.handler.feedback_in(body)
        if not log.add_feedback(pieces):
            cause = "The log cannot be written now. Send this feedback again later."
            raise HTTPException(503, cause, headers={"Retry-After": "60"})
        return {"accepted": len(pieces)}

    async def respond(request: Request, handle: Callable[[Any], Awaitable[object]]) -> Response:
        try:
            limits.authorize(request)
            return _json(await handle(await limits.body_of(request)))
        except HTTPException as error:
            return await http_exception_handler(request, error)
        except InputError as error:
            return _json({"detail": str(error)}, 422)
        except ClientDisconnect:
            return Response(status_code=499)  # nginx's code for it. Only the metrics see it
        except asyncio.CancelledError:  # uvicorn would log a traceback
            return _json({"detail": "The server is shutting down."}, 503)

    @app.post("/act", response_model=Answer, responses=_ERRORS, openapi_extra=_takes(Step))
    async def act(request: Request) -> Response:
        """Answer one observation, or a batch, as `compute_single_action` does."""
        started = time.perf_counter()
        response = await respond(request, answer)
        requests.labels(process, response.status_code).inc()
        latency.observe(time.perf_counter() - started)
        return response

    @app.post(
        "/feedback",
        response_model=Receipt,
        responses=_FEEDBACK_ERRORS,
        openapi_extra=_takes(Outcome),
    )
    async def feedback(request: Request) -> Response:
        """Log the reward of a decision, or its episode's end. Sending it again does no harm."""
        response = await respond(request, take_feedback)
        feedback_requests.labels(process, response.status_code).inc()
        return response

    @app.get("/spaces")
    async def spaces(request: Request) -> Response:
        """Describe the policy's observation and action spaces."""
        limits.authorize(request)
        return _json(served.handler.describe())

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """Report request counts, latencies and the checkpoint, in Prometheus's text format."""
        limits.authorize(request)
        checkpoint.clear()
        checkpoint.labels(process, served.handler.checkpoint).set(1)
        content = prometheus.generate_latest(registry)
        return Response(content, media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/healthz")
    async def healthz() -> Response:
        """Report that the server is up, how its log is, and with --watch its checkpoint.

        This needs no token. A log that fails does not change the status code: the answers go on.
        """
        health: dict[str, Any] = {"status": "ok"}
        if served.is_watched:
            health["checkpoint"] = served.handler.checkpoint
        if log:
            health["log"] = log.health()
            health["status"] = "degraded" if health["log"]["error"] else "ok"
        return _json(health)

    return app


def _open_log(served: ServedPolicy) -> "Log | None":
    if served.acting.log is None:
        return None
    from rollcast.serving.log import Log  # only here, since it imports pyarrow

    return Log(Path(served.acting.log), served.logged_as)


def _add_log_metrics(log: "Log", process: str, shared: dict[str, Any]) -> None:
    rows = prometheus.Gauge("log_rows", "Decisions and feedback.", ["process", "state"], **shared)
    for state in ("written", "waiting", "dropped"):
        rows.labels(process, state).set_function(functools.partial(getattr, log, state))
    failing = prometheus.Gauge("log_failing", "1 if it cannot be written.", ["process"], **shared)
    failing.labels(process).set_function(lambda: bool(log.health()["error"]))


def _takes(body: type[Step | Outcome]) -> dict[str, Any]:
    schema = {"application/json": {"schema": body.model_json_schema()}}
    return {"requestBody": {"required": True, "content": schema}}


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
