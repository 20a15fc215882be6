"""Serves a policy from several replicas on Ray Serve."""

import asyncio
import logging
import secrets
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray import serve as ray_serve

from rollcast.distributed import cluster, ray_private
from rollcast.distributed.resources import check_replicas_fit
from rollcast.errors import InputError, notices
from rollcast.serving import in_process
from rollcast.serving.app import RequestLimits, build_app
from rollcast.serving.encoder_files import EncoderFiles
from rollcast.serving.handlers import Acting
from rollcast.serving.served_policy import KEPT, ServedPolicy
from rollcast.serving.updates import Publisher, Subscriber
from rollcast.serving.watching import Watcher, read_checkpoint
from rollcast.storage.formats import SERVED_LOG

_ARGUMENTS = ("path", "replicas", "max_body_mb", "allow_code", "log", "random_actions")
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_FETCH_INTERVAL_S = 1.0
Shipment = tuple[dict[str, Any], EncoderFiles | None]  # all that a replica needs of a checkpoint


class _ReplicaPolicy(ServedPolicy):
    """With `updates`, which is a `Publisher`'s actor, it follows what that publishes."""

    def __init__(self, first: Shipment, updates: Any, acting: Acting) -> None:
        self._copies = tempfile.TemporaryDirectory(prefix="rollcast-encoder-")
        super().__init__(self._installed(first), updates is not None, acting)
        self._subscriber = Subscriber(updates, lambda sent: self.switch_to(self._installed(sent)))
        if self.is_watched:
            self._fetch()
            threading.Thread(target=self._follow, name="rollcast-watch", daemon=True).start()

    def _installed(self, shipment: Shipment) -> dict[str, Any]:
        document, encoder = shipment
        return encoder.install(document, self._copies.name) if encoder else document

    def _follow(self) -> None:
        while True:
            time.sleep(_FETCH_INTERVAL_S)
            self._fetch()

    def _fetch(self) -> None:
        try:
            self._subscriber.fetch()
        except Exception as error:  # of Ray, or of an encoder's code
            notices.warning("Still serving %s. %s", self.handler.checkpoint, error)

    async def catch_up(self) -> None:
        if self.is_watched:
            await asyncio.to_thread(self._fetch)


class _Replica:
    def __init__(
        self, first: Shipment, limits: RequestLimits, updates: Any, acting: Acting, begun_on: str
    ) -> None:
        """`begun_on` is the machine on which the log's folder was made."""
        node = socket.gethostname()
        if acting.log and node != begun_on and not SERVED_LOG.is_in(acting.log):
            raise InputError(f"{node} does not see {acting.log}. --log needs a shared folder.")
        self._served, self._limits = _ReplicaPolicy(first, updates, acting), limits

    def __serve_build_asgi_app__(self) -> Any:
        return build_app(self._served, self._limits)


def _application(
    first: Shipment, limits: RequestLimits, replicas: int, acting: Acting, updates: Any = None
) -> Any:
    """Build the Serve application. It holds the weights, so nodes need no access to the run."""
    options: dict[str, Any] = {"num_replicas": replicas, "max_ongoing_requests": 128}
    ingress: Any = ray_serve.ingress()(type("policy", (_Replica,), {}))
    deployment = ray_serve.deployment(ingress, logging_config=_QUIET, **options)
    return deployment.bind(first, limits, updates, acting, socket.gethostname())


def _check(document: dict[str, Any], acting: Acting) -> None:
    """Refuse here what each replica would, and begin their log."""
    if acting != Acting():
        served = ServedPolicy(document, acting=acting)
        if acting.log:
            from rollcast.serving import log

            log.begin(Path(acting.log), served.logged_as)


def application(arguments: dict[str, Any]) -> Any:
    """The application builder for a Serve config's `import_path`. `_ARGUMENTS` lists its `args`."""
    if unknown := arguments.keys() - set(_ARGUMENTS):
        raise InputError(f"`{min(unknown)}` is not one of {', '.join(_ARGUMENTS)}.")
    document = read_checkpoint(arguments["path"], arguments.get("allow_code") is True)
    limits = RequestLimits.of(float(arguments.get("max_body_mb", 1)), in_process.read_token(None))
    if encoder := EncoderFiles.of(document):
        encoder = encoder.read(arguments["path"], None)
    acting = Acting.of(float(arguments.get("random_actions", 0)), arguments.get("log"))
    _check(document, acting)
    return _application((document, encoder), limits, int(arguments.get("replicas", 1)), acting)


def serve(
    document: dict[str, Any],
    encoder_of: Callable[[dict[str, Any]], EncoderFiles | None],
    limits: RequestLimits,
    where: tuple[str, int],
    announce: Callable[[str], None],
    address: str | None,
    replicas: int,
    watcher: Watcher | None,
    acting: Acting,
) -> None:
    """Serve until Ctrl-C or SIGTERM. On a cluster, `where` is a host and port of the head node."""
    (host, port), first = where, (document, encoder_of(document))
    _check(document, acting)
    if not address or not port:
        with in_process.listen(host, port) as listener:
            port = listener.getsockname()[1]
    if address:
        cluster.connect(address)
        check_replicas_fit(replicas)
        if (present := ray_serve.status()).proxies or present.applications:
            raise InputError(
                "This cluster runs Ray Serve already, with its own host and port. Add "
                "`rollcast.serving.on_ray:application` to its Serve config."
            )
    else:
        cluster.start_embedded(cpus=replicas)
    in_process.exit_on_sigterm()
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    name = f"rollcast-{secrets.token_hex(4)}"
    try:
        with ray_private.without_cluster_output():
            _start_proxy(host, port)
            publisher = Publisher(KEPT) if watcher else None
            updates = publisher.actor if publisher else None
            ray_serve.run(_application(first, limits, replicas, acting, updates), name=name)
        announce(in_process.url_of(host, port))
        while watcher and publisher:
            watcher.poll(lambda newer: publisher.publish((newer, encoder_of(newer))))
            publisher.send()
            time.sleep(watcher.interval_s)
        while True:
            signal.pause()
    finally:
        with ray_private.without_cluster_output():
            if ray_serve.status().applications.keys() - {name}:  # someone has deployed since
                ray_serve.delete(name)
            else:
                ray_serve.shutdown()
            ray.shutdown()


def _start_proxy(host: str, port: int) -> None:
    try:
        ray_serve.start("HeadOnly", {"host": host, "port": port}, logging_config=_QUIET)
    except (RuntimeError, ray.exceptions.RayError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"Ray Serve cannot listen on {host}:{port}: {cause}") from None
