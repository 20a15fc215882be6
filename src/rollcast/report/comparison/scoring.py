"""Work out the comparison, as the plain data that `--json` prints and that all tables show."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from rollcast.formatting import parameter
from rollcast.report.comparison import normalizing, notes
from rollcast.report.comparison.normalizing import Reference
from rollcast.report.comparison.notes import Methods, listed
from rollcast.sweep import estimates

ByEnv = dict[str, list[float]]
_THRESHOLDS = 101

_SEED_FIELDS = ("seed", "status", "score", "metric", "steps", "time_s", "run", "trial", "error")


def compare(methods: Methods, reference: Reference | None = None) -> dict[str, Any]:
    envs = list(dict.fromkeys(env for method in methods.values() for env in method.results))
    raw = {
        name: {env: own for env in envs if (own := [s.score or 0.0 for s in method.counted(env)])}
        for name, method in methods.items()
    }
    scored = [env for env in envs if any(env in own for own in raw.values())]
    if reference is None:
        ends = {env: _range(methods, raw, env) for env in scored}
    else:
        ends = normalizing.given_ends(reference, scored)
    normalized = {
        name: {env: normalizing.normalized(scores, *ends[env]) for env, scores in own.items()}
        for name, own in raw.items()
    }
    covered = _covered(raw, scored)
    pooled = {
        name: [own[env] for env in covered]
        for name, own in normalized.items()
        if covered and own.keys() >= set(covered)
    }
    thresholds = _thresholds(pooled)
    return {
        "methods": {
            name: {
                **_aggregates(pooled.get(name), thresholds),
                "envs": raw[name],
                "normalized": normalized[name],
                "by_env": {env: _on_env(methods, name, env, raw[name]) for env in method.results},
                "runs": method.runs,
            }
            for name, method in methods.items()
        },
        "envs": {
            env: {
                "reference": [*ends[env]] if env in ends else None,
                "scored_by": list(dict.fromkeys(how for _, how in notes.measures(methods, env))),
                "in_iqm": env in covered,
            }
            for env in envs
        },
        "normalization": normalizing.BY_RANGE if reference is None else normalizing.BY_REFERENCE,
        "thresholds": thresholds,
        "pairs": [_pair(methods, normalized, *pair) for pair in itertools.combinations(raw, 2)],
        "notes": [
            *_of_ties(ends),
            *_of_the_iqm(raw, scored, covered),
            *notes.caveats(methods, envs),
        ],
        "trials": [
            {"method": name, "env": env, "counts": counts}
            | {field: getattr(seed, field) for field in _SEED_FIELDS}
            for name, method in methods.items()
            for env, seeds in method.seeds.items()
            for seed, counts in seeds
        ],
    }


def _range(methods: Methods, raw: dict[str, ByEnv], env: str) -> tuple[float, float]:
    """Return the worst and the best score."""
    is_error = any(r.is_error for m in methods.values() for r in m.results.get(env, ()))
    scores = sorted((s for own in raw.values() for s in own.get(env, ())), reverse=is_error)
    return scores[0], scores[-1]


def _covered(raw: dict[str, ByEnv], scored: list[str]) -> list[str]:
    """The envs of the IQM: all, so that no failure is hidden, unless no method has them all."""
    if any(len(own) == len(scored) for own in raw.values()):
        return scored
    return [env for env in scored if all(env in own for own in raw.values() if own)]


def _thresholds(pooled: dict[str, list[list[float]]]) -> list[float]:
    scores = [0.0, 1.0, *(score for own in pooled.values() for env in own for score in env)]
    return list(map(float, np.linspace(min(scores), max(scores), _THRESHOLDS)))


def _aggregates(scores: estimates.Scores | None, thresholds: list[float]) -> dict[str, Any]:
    if scores is None:
        return dict.fromkeys(("iqm", "interval", "percentile_interval", "profile"))
    shares, intervals = estimates.profile(scores, thresholds)
    profile = {"shares": shares, "intervals": intervals}
    return dataclasses.asdict(estimates.iqm(scores)) | {"profile": profile}


def _on_env(methods: Methods, name: str, env: str, raw: ByEnv) -> dict[str, Any]:
    counted, seeds = methods[name].counted(env), methods[name].seeds[env]
    found = estimates.iqm([raw[env]], estimates.RESAMPLES_OF_ONE_ENV) if counted else None
    wanted = sum(seed.status != "repeated" for seed, _ in seeds)
    finished = sum(not seed.is_provisional for seed in counted)
    return {
        "iqm": found and found.iqm,
        "interval": found and found.interval,
        "seeds": [seed.seed for seed in counted],
        "seeds_finished": finished,
        "seeds_wanted": wanted,
        "complete": finished == wanted,
        "params": methods[name].results[env][0].params,
    }


def _of_ties(ends: dict[str, tuple[float, float]]) -> list[str]:
    tied = [env for env, (worst, best) in ends.items() if worst == best]
    return [f"On {listed(tied)}, all seeds have the same score, which counts as 1."] if tied else []


def _of_the_iqm(raw: dict[str, ByEnv], scored: list[str], covered: list[str]) -> list[str]:
    found = []
    if covered != scored:
        rest = f"The IQM covers only {listed(covered)}." if covered else "So there is no IQM."
        found.append(f"No method has a score on every env. {rest}")
    for name, own in raw.items():
        name = parameter(name)
        if lacking := [env for env in covered if env not in own]:
            found.append(f"{name} has no score on {listed(lacking)}, and so no IQM over the envs.")
        elif alone := [env for env in covered if len(own[env]) == 1]:
            found.append(f"{name} has one seed on {listed(alone)}, and so no interval.")
        elif covered and all(len(set(own[env])) == 1 for env in covered):
            found.append(
                f"The seeds of {name} all scored the same, so its interval has no width. More "
                "seeds may still score otherwise."
            )
    return found


def _pair(methods: Methods, scores: dict[str, ByEnv], first: str, second: str) -> dict[str, Any]:
    """Compare two methods on the envs that both have. The one that is ahead comes first."""
    envs = [env for env in scores[first] if env in scores[second]]
    if envs and _improvement(scores, first, second, envs)[0] < 0.5:
        first, second = second, first
    pair = {"method": first, "other": second, "envs": envs}
    a, b = parameter(first), parameter(second)
    if not envs:
        verdict = f"{a} and {b} cannot be compared, as no env has scores of both."
        return pair | {"probability": None, "interval": None, "distinct": False, "verdict": verdict}
    probability, interval = _improvement(scores, first, second, envs)
    is_distinct = interval[0] > 0.5
    verdict = f"{a} beats {b}" if is_distinct else f"The seeds cannot tell {a} and {b} apart"
    if envs != list(scores[first]) or envs != list(scores[second]):
        verdict += f" on {listed(envs)}, which both have"
    seeds = [(len(scores[first][env]), len(scores[second][env])) for env in envs]
    is_too_few = estimates.improvement_interval(1.0, seeds)[0] <= 0.5
    verdict += ": there are too few for any scores to do so." if is_too_few else "."
    # Each env is one more chance of a fluke, so they share the 5%.
    alone = {env: _improvement(scores, first, second, [env], 0.05 / len(envs))[1] for env in envs}
    if not is_distinct and (won := [env for env in envs if alone[env][0] > 0.5]):
        verdict += f" On {listed(won)} alone, {a} wins."
    if lost := [env for env in envs if alone[env][1] < 0.5]:
        verdict += f" On {listed(lost)} alone, {b} wins."
    counted = (seed for n in (first, second) for env in envs for seed in methods[n].counted(env))
    if any(seed.is_provisional for seed in counted):
        verdict += " This rests on unfinished trials."
    seeds_of_both = (methods[name].seeds[env] for name in (first, second) for env in envs)
    if any(seed.status == "failed" for own in seeds_of_both for seed, _ in own):
        verdict += " This leaves out failed trials."
    found = {"probability": probability, "interval": interval, "distinct": is_distinct}
    return pair | found | {"verdict": verdict}


def _improvement(
    scores: dict[str, ByEnv], first: str, second: str, envs: list[str], error: float = 0.05
) -> tuple[float, list[float]]:
    a, b = ([scores[name][env] for env in envs] for name in (first, second))
    probability = estimates.probability_of_improvement(a, b)
    seeds = [(len(x), len(y)) for x, y in zip(a, b, strict=True)]
    return probability, estimates.improvement_interval(probability, seeds, error)
