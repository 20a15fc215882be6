"""Evaluate, record, export and serve saved policies."""

import dataclasses
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollcast.errors import notices

if TYPE_CHECKING:
    from rollcast.settings.overrides import Overrides


@dataclasses.dataclass(frozen=True)
class PolicyChoice:
    """Which saved policy to play, and what to change about how it was evaluated in training."""

    path: str
    policy_id: str | None = None
    target_return: float | None = None
    env_override: str | None = None
    allow_code: bool = False


def evaluate(
    choice: PolicyChoice, episodes: int | None, seed: int, render: bool, video: Path | None
) -> dict[str, Any]:
    """Play greedy episodes with a saved policy."""
    from rollcast.evaluation.saved_policy import PolicyEvaluator

    return PolicyEvaluator.of(seed=seed, **vars(choice)).evaluate(episodes, render, video)


def evaluate_on_data(
    path: str, data: str, overrides: "Overrides", policy_id: str | None, allow_code: bool
) -> dict[str, Any]:
    """Measure the predictions of a saved model on a dataset."""
    from rollcast import registry
    from rollcast.nn.custom_encoder import with_code
    from rollcast.policy.policy import read_policy
    from rollcast.storage.runs import find_policy

    folder = find_policy(path)
    document = with_code(read_policy(folder), None, allow_code)
    description = registry.describe_policy(document["spec"]["kind"])
    errors = description.evaluate_on_data(document, data, overrides, policy_id)
    return {"model": str(folder), **errors}


def collect(
    choice: PolicyChoice,
    out: Path,
    episodes: int,
    seed: int | None,
    explore: bool,
    random_actions: float,
) -> dict[str, Any]:
    """Record a saved policy's episodes as a dataset, and summarise them as `evaluate` does."""
    from rollcast.evaluation.saved_policy import PolicyEvaluator

    seed = secrets.randbits(31) if seed is None else seed
    evaluator = PolicyEvaluator.of(seed=seed, **vars(choice))
    return evaluator.collect(out, episodes, explore, random_actions)


def export(path: str, out: Path, policy_id: str | None, allow_code: bool) -> dict[str, Any]:
    """Write a policy as an ONNX file, and return the graph's inputs and outputs."""
    from rollcast.policy.onnx.export import export
    from rollcast.policy.policy import Policy

    return export(Policy.load(path, allow_code=allow_code).only(policy_id), out)


def serve(
    path: str,
    host: str,
    port: int,
    address: str | None,
    replicas: int | None,
    token_file: Path | None,
    max_body_mb: float,
    allow_code: bool,
    announce: Callable[[str], None],
) -> None:
    """Serve a policy until Ctrl-C or SIGTERM. `announce` gets the URL once requests can be sent."""
    from rollcast.serving import in_process
    from rollcast.serving.app import RequestLimits
    from rollcast.serving.handlers import read_servable

    document = read_servable(path, allow_code)
    limits = RequestLimits.of(max_body_mb, in_process.read_token(token_file))
    if limits.token_sha256 is None and host not in ("127.0.0.1", "localhost", "::1"):
        notices.warning("Whoever can reach %s can use the policy. --token-file limits that.", host)
    if address or replicas:
        from rollcast.serving import on_ray
        from rollcast.serving.encoder_files import EncoderFiles

        encoder = EncoderFiles.of(document)
        if encoder and address:
            encoder = encoder.read(path, token_file)
        on_ray.serve(document, encoder, limits, (host, port), announce, address, replicas or 1)
    else:
        in_process.serve(document, limits, host, port, announce)
