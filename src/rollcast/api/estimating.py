"""`evaluate --data`: estimate policies' returns from logs, or measure a dynamics model on them."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rollcast import registry, seeding
from rollcast.algorithms.off_policy.evaluation.acting import Candidate
from rollcast.algorithms.off_policy.evaluation.evaluator import Estimate, OffPolicyEvaluator
from rollcast.algorithms.off_policy.evaluation.figures import Figure
from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.data import sources
from rollcast.data.training_set import TrainingSet
from rollcast.engine.saved_data import logs_for, plain_logs
from rollcast.errors import InputError, notices, prefixed, told_once
from rollcast.evaluation.entrants import is_path, told_apart, where_it_fits
from rollcast.evaluation.options import PlayOptions
from rollcast.evaluation.players import FunctionPlayer
from rollcast.experiment.python_values import PythonValues
from rollcast.policy import kinds
from rollcast.policy.documents import locate_policy, read_policy, with_code
from rollcast.policy.policy import Policy, policy_from
from rollcast.settings.data import DataSettings
from rollcast.settings.multi_agent import RANDOM
from rollcast.settings.overrides import Overrides


@dataclasses.dataclass
class _Entry:
    name: str
    player: Any  # a `Policy` or a `FunctionPlayer`
    settings: dict[str, Any]
    """Those that it was trained with, if they are known."""


def evaluate_on_data(
    given: Sequence[Any], data: Any, changes: Mapping[str, Any] | None, options: PlayOptions
) -> dict[str, Any]:
    """Return what `evaluate --data --json` prints. `rollcast.evaluate` describes the arguments."""
    paths, overrides = (
        DataSettings.parse({"paths": data}, "data").paths,
        PythonValues().overrides(changes),
    )
    folders = {n: locate_policy(each) for n, each in enumerate(given) if is_path(each)}
    documents = {n: with_code(read_policy(f), None, options.allow_code) for n, f in folders.items()}
    if models := [n for n in documents if documents[n]["spec"]["kind"] not in kinds.POLICY_CLASSES]:
        if len(given) > 1:
            raise InputError(
                f"{given[models[0]]} is a dynamics model, which has no return to compare. "
                "Evaluate it alone."
            )
        if options.seed or options.explore or options.target_return is not None:
            raise InputError("A dynamics model takes no --seed, --explore or --target-return.")
        description = registry.describe_policy(documents[0]["spec"]["kind"])
        errors = description.evaluate_on_data(documents[0], paths, overrides, options.policy_id)
        return {"model": str(folders[0]), **errors}

    entries = []
    for n, each in enumerate(given):
        if n in documents:
            rng = seeding.generator(options.seed, seeding.Stream.EXPLORATION)
            policy, settings = (
                policy_from(documents[n], rng),
                documents[n]["trained_with"]["settings"],
            )
            entries.append(_Entry(str(folders[n]), policy, settings))
        elif isinstance(each, Policy):
            entries.append(_Entry(type(each).__name__, each, {}))
        else:
            player = FunctionPlayer.of(each, (), "")
            entries.append(_Entry(player.name, player, {}))
    return _estimate(entries, paths, overrides, options)


def _estimate(
    entries: list[_Entry], paths: list[str], overrides: Overrides, options: PlayOptions
) -> dict[str, Any]:
    policies = [each for each in entries if isinstance(each.player, Policy)]
    if options.explore and not policies:
        raise InputError("--explore has no effect on a function.")
    for each in policies:  # the id may also be for the logs alone, if they have several
        if len(each.player.policy_ids) > 1:
            with prefixed(f"For {each.name}:"):
                each.player = each.player.only(options.policy_id)
    read = _read_for_each(entries, paths, overrides, options.policy_id)
    by_logs: dict[Logs, OffPolicyEvaluator] = {}  # policies that read them alike share the fits
    evaluators = [
        by_logs.setdefault(own, OffPolicyEvaluator.shared(own, options.seed))
        for own in map(Logs.of, read)
    ]
    logs = evaluators[0].logs
    if any(not logs.has_episodes_of(own.logs) for own in evaluators):
        raise InputError(
            "These policies learned from logs with other rewards or episodes. To compare them, "
            "say how to read these, as with `data.columns.reward=...` and `data.horizon=...`."
        )
    _tell_of_unfinished(logs)

    players = [each.player for each in entries]
    aimed = where_it_fits(players, options, "target_return", lambda p, t: p.start_episode(t))
    # Bounds that were inferred from logs say only what was done, and not what can be.
    are_bounds_stated = bool(read[0].summary.spaces) or any(
        keys[:2] == ("config", "action_space") for keys in overrides
    )
    candidates = {
        (n, target): Candidate(
            each.player, target, options.explore, options.seed, read[n].columns, are_bounds_stated
        )
        for n, each in enumerate(entries)
        for target in ([options.target_return] if aimed[n] else _targets(each))
    }
    found: dict[tuple[int, Any], Estimate] = {}
    for evaluator in by_logs.values():
        own = {key: each for key, each in candidates.items() if evaluators[key[0]] is evaluator}
        found |= zip(
            own, evaluator.estimate_all([*own.values()], torch.get_num_threads()), strict=True
        )

    names = told_apart([each.name for each in entries])
    rows, figures = [], dict[str, Figure]()
    for n, target in candidates:
        has_others = sum(other == n for other, _ in candidates) > 1
        name = f"{names[n]} at {target:g}" if has_others else names[n]
        estimate = found[n, target]
        rows.append({"policy": name, "target_return": target, **_describe(estimate, evaluators[n])})
        figures |= {name: estimate.figure} if estimate.figure else {}
    known = evaluators[0].data_return
    result = {
        # One policy has its figures on top. Of several targets, those are the first one's.
        **(rows[0] | {"policy": names[0]} if len(entries) == 1 else {}),
        "data": paths[0] if len(paths) == 1 else paths,
        "episodes": len(logs.lengths),
        "steps": len(logs),
        "horizon": logs.horizon,
        "seed": options.seed,
        "acting": "sampling" if options.explore else "greedy",
        "data_return_mean": known and known.mean,
        "data_return_interval": _ends(known)["interval"] if known else None,
    }
    if len(rows) == 1:
        return result
    return result | {
        "policies": rows,
        "best": max(figures, key=lambda name: figures[name].mean, default=None),
        "differences": [
            {"policy": name, "baseline": other, "return": _ends(figures[name] - figures[other])}
            for other, name in itertools.combinations(figures, 2)
        ],
    }


def _read_for_each(
    entries: list[_Entry], paths: list[str], overrides: Overrides, policy_id: str | None
) -> list[TrainingSet]:
    """Read the logs as each policy's own were read. A function gets them as the first policy."""
    read: dict[int, TrainingSet] = {}
    positions = {("data", "log_positions"): sources.log_positions(paths)}  # a served log may grow
    ids = [each.player.policy_ids[0] for each in entries if isinstance(each.player, Policy)]
    with told_once():
        for n, each in enumerate(entries):
            if isinstance(each.player, Policy):
                with prefixed(f"For {each.name}:"):
                    read[n] = logs_for(
                        each.player, each.settings, paths, positions | overrides, policy_id, ids
                    )
    if not read:
        # Only `random` needs bounds.
        is_random = any(each.player.function == RANDOM for each in entries)
        read[0] = plain_logs(paths, overrides, policy_id, bounds_actions=is_random)
    return [read.get(n, read[min(read)]) for n in range(len(entries))]


def _targets(entry: _Entry) -> list[float | None]:
    """Return those with which a return-conditioned policy was evaluated in training."""
    if not isinstance(entry.player, Policy):
        return [None]
    saved = entry.settings.get("target_return")
    saved = saved.get(entry.player.policy_ids[0]) if isinstance(saved, dict) else saved
    return saved if isinstance(saved, list) else [entry.player.actor.target_return]


def _tell_of_unfinished(logs: Logs) -> None:
    count = int((~logs.terminated & (logs.lengths < logs.horizon)).sum())
    if count and not logs.is_loose:
        notices.warning(
            f"{count:,} of {len(logs.lengths):,} episodes stop before step {logs.horizon:,} and "
            "are not marked as terminated. They count as unfinished, so all returns are for "
            "episodes that go on to that step."
        )


def _describe(estimate: Estimate, evaluator: OffPolicyEvaluator) -> dict[str, Any]:
    figure, known, check = estimate.figure, evaluator.data_return, evaluator.check
    importance = estimate.importance
    return {
        "return_mean": estimate.mean,
        "return_interval": figure and [*figure.interval],
        "why_not": estimate.why_not,
        "against_data": figure and known and _ends(figure - known),
        "unseen_share": estimate.unseen_share,
        "check": check and {"return_mean": check.mean, "passed": check.passed},
        "importance_sampling": importance
        and {
            key: _ends(value) if isinstance(value, Figure) else value
            for key, value in importance._asdict().items()
        },
    }


def _ends(figure: Figure) -> dict[str, Any]:
    interval = [*figure.interval] if len(figure.influence) > 1 else None
    return {"mean": figure.mean, "interval": interval}
