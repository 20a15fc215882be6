"""Evaluate, record, export and serve saved policies."""

import functools
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from rollcast.errors import InputError, notices

if TYPE_CHECKING:
    from rollcast.evaluation.entrants import Entrant
    from rollcast.policy.policy import Policy

PolicyLike: TypeAlias = "str | os.PathLike[str] | Policy | Callable[..., Any]"
Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def evaluate(
    policy: "PolicyLike | Sequence[PolicyLike]",
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    seed: int = 0,
    *,
    info_metrics: Mapping[str, str] | Sequence[str] | None = None,
    target_return: float | None = None,
    policy_id: str | None = None,
    allow_code: bool = False,
    render: bool = False,
    video: str | os.PathLike[str] | None = None,
    opponent: "PolicyLike | None" = None,
    agents: str | Sequence[Any] = (),
    explore: bool = False,
    data: Paths | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Play greedy episodes, and return what `rollcast evaluate --json` prints.

    `policy` is the path of a run or a checkpoint, a `Policy`, or a function from an observation to
    an action, which can also be named as "rules.py:reorder". A list of several is played from the
    same seeds, and each is compared with the first.

    A path brings the env that its run evaluated in, and the number of `episodes`. Without one,
    `env` is needed: a Gymnasium id, "shop.py:Shop", a class or a function. `env_config` and
    `info_metrics` are laid over the run's own, key by key.

    In an env with several agents, `opponent` is another policy, a function or "random" to play
    against. The two take the sides in turn, unless `agents` names the ids or patterns that
    `policy` plays. With `explore`, saved policies sample their actions, so that their games vary.

    With `data`, one path or several, nothing is played: returns are estimated from those logs.
    `overrides` then say how to read them, as in `{"data.columns.reward": "profit"}`. Without
    `data`, they may only say how the env numbers a policy's categories, in `data.categories`.
    """
    from rollcast.evaluation.options import PlayOptions
    from rollcast.settings import references

    references.expect_edits()
    options = {
        "env": env,
        "env_config": dict(env_config) if isinstance(env_config, Mapping) else env_config,
        "info_metrics": info_metrics,
        "episodes": episodes,
        "seed": seed,
        "target_return": target_return,
        "policy_id": policy_id,
        "allow_code": allow_code,
        "opponent": opponent,
        "agents": [agents] if isinstance(agents, str | int) else agents,
        "explore": explore,
    }
    given = policy if isinstance(policy, list | tuple) else [policy]
    if not given:
        raise InputError("The list of policies is empty.")
    if data is not None:
        from rollcast.api.estimating import evaluate_on_data

        if env or env_config or info_metrics or episodes or render or video or opponent or agents:
            raise InputError("--data plays no episodes, so the options for playing have no effect.")
        return evaluate_on_data(given, data, overrides, PlayOptions.parse(options))
    if explore and opponent is None:
        raise InputError("--explore varies the games of a match, and there is no --opponent.")
    if len(given) > 1 and (render or video):
        raise InputError(f"--{'render' if render else 'video'} shows one policy, not several.")
    first, *others = _entrants(given, options, overrides)
    if not others:
        if video:
            first.evaluator.record_video(first.options.seed, Path(video))
        return first.describe(first.play(render))
    from rollcast.evaluation.comparison import compare

    return compare([first, *others])


def collect(
    policy: PolicyLike,
    out: Path,
    episodes: int,
    seed: int | None = None,
    explore: bool = False,
    random_actions: float = 0.0,
    **options: Any,
) -> dict[str, Any]:
    """Record episodes as a dataset, and summarise them. The `options` are those of `evaluate`."""
    overrides = options.pop("overrides", None)
    options |= {
        "explore": explore,
        "episodes": episodes,
        "seed": secrets.randbits(31) if seed is None else seed,
    }
    (entrant,) = _entrants([policy], options, overrides)
    return entrant.collect(out, random_actions)


def _entrants(
    given: Sequence[Any], options: dict[str, Any], overrides: Mapping[str, Any] | None
) -> list["Entrant"]:
    from rollcast.evaluation.entrants import entrants
    from rollcast.evaluation.options import PlayOptions

    if not overrides:
        return entrants(given, PlayOptions.parse(options))
    from rollcast.engine.renumbering import renumbered
    from rollcast.experiment.python_values import PythonValues

    edit = functools.partial(renumbered, overrides=PythonValues().overrides(overrides))
    return entrants(given, PlayOptions.parse(options), edit)


def export(
    path: str, out: Path, policy_id: str | None, allow_code: bool, agent_id: str | None = None
) -> dict[str, Any]:
    """Write a policy as an ONNX file, and return the graph's inputs and outputs."""
    from rollcast.policy.onnx.export import export
    from rollcast.policy.policy import Policy

    return export(Policy.load(path, allow_code=allow_code).only(policy_id, agent_id), out)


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
    watch: bool = False,
    log: str | None = None,
    random_actions: float = 0.0,
) -> None:
    """Serve a policy until Ctrl-C or SIGTERM. `announce` gets the URL once requests can be sent.

    With `watch`, the server goes over to each new best checkpoint of the run. `log` is the folder
    for its decisions, and `random_actions` the chance that one is a random action.
    """
    from rollcast.serving import in_process
    from rollcast.serving.app import RequestLimits
    from rollcast.serving.handlers import Acting
    from rollcast.serving.watching import Watcher, read_checkpoint

    acting = Acting.of(random_actions, log)
    watcher = Watcher(path, allow_code) if watch else None
    document = watcher.document if watcher else read_checkpoint(path, allow_code)
    limits = RequestLimits.of(max_body_mb, in_process.read_token(token_file))
    if limits.token_sha256 is None and host not in ("127.0.0.1", "localhost", "::1"):
        notices.warning("Whoever can reach %s can use the policy. --token-file limits that.", host)
    if address or replicas:
        from rollcast.serving import on_ray
        from rollcast.serving.encoder_files import EncoderFiles

        def encoder_of(served: dict[str, Any]) -> EncoderFiles | None:
            encoder = EncoderFiles.of(served)
            return encoder.read(path, token_file) if encoder and address else encoder

        where, count = (host, port), replicas or 1
        on_ray.serve(document, encoder_of, limits, where, announce, address, count, watcher, acting)
    else:
        in_process.serve(document, limits, host, port, announce, watcher, acting)
