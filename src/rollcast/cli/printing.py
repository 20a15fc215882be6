"""Print results on stdout, as text or as JSON."""

import itertools
import json
import math
import shlex
from collections.abc import Mapping
from typing import Any

from rollcast import registry
from rollcast.formatting import estimate_note, interval, number, parameter, parameters, short_name
from rollcast.metrics import ESTIMATE, ESTIMATE_ENDS, HELD_OUT_LOSS, MATCH_RATES

_BAR_WIDTH = 40
_SCORES = ("IQM", "95% interval", "seeds")


def as_json(data: dict[str, Any] | list[dict[str, Any]]) -> None:
    print(json.dumps(_json_safe(data), indent=2, allow_nan=False))


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    return _json_safe(value.tolist()) if hasattr(value, "tolist") else str(value)


def pairs(items: Mapping[str, object]) -> None:
    width = max(map(len, items))
    for key, value in items.items():
        if value is not None:
            print(f"{key:<{width}}  {value}")


def evaluation(result: dict[str, Any]) -> None:
    returns, acting = result["returns"], result.get("acting", "greedy")
    pairs(
        {
            "policy": result["policy"],
            "opponent": result.get("opponent"),
            "env": result["env"],
            "episodes": f"{result['episodes']}, {acting}, from seed {result['seed']}",
            "target": None if result["target_return"] is None else number(result["target_return"]),
            "return": f"{number(result['return_mean'])} ± {number(result['return_std'])}",
            "range": f"{number(min(returns))} to {number(max(returns))}",
            "games": _games(result) if "opponent" in result else None,
            **{f"agent {key}": number(v) for key, v in result.get("agent_returns", {}).items()},
            **{f"info {key}": number(mean) for key, mean in result["info"].items()},
        }
    )
    if result["tasks"]:
        rows = [
            [name, *map(number, (own["episodes"], own["return_mean"], *own["info"].values()))]
            for name, own in result["tasks"].items()
        ]
        table(["task", "episodes", "return", *result["info"]], rows)


def _games(match: dict[str, Any]) -> str:
    won = f"{match['wins']:,} won ({match['win_rate']:.1%})"
    return f"{won}, {match['draws']:,} drawn, {match['losses']:,} lost"


def comparison(result: dict[str, Any]) -> None:
    policies = result["policies"]
    pairs(
        {
            **{f"policy {n}": own["policy"] for n, own in enumerate(policies, start=1)},
            "env": result["env"],
            "episodes": f"{result['episodes']} each, on the same seeds, from seed {result['seed']}",
        }
    )
    header = ["mean", *(f"policy {n + 1}" for n in range(len(policies)))]
    rows = [["return", *(number(own["return_mean"]) for own in policies)]]
    if "opponent" in policies[0]:
        rows += [[key, *(number(own[key]) for own in policies)] for key in MATCH_RATES]
    for agent in policies[0].get("agent_returns", ()):
        means = (own["agent_returns"].get(agent) for own in policies)
        rows.append([f"return of {agent}", *map(number, means)])
    for key in policies[0]["info"]:
        rows.append([key, *(number(own["info"][key]) for own in policies)])
    for task in policies[0]["tasks"]:
        means = (own["tasks"][task]["return_mean"] for own in policies)
        rows.append([f"return in {task}", *map(number, means)])
    print()
    table(header, rows)
    for place, found in enumerate(result["differences"], start=2):
        rows = [
            [key, number(own["mean"]), interval(own["interval"])]
            for key, own in [("return", found["return"]), *found["info"].items()]
        ]
        print()
        table([f"policy {place} - policy 1", "difference", "95% interval"], rows)


def model_errors(result: dict[str, Any]) -> None:
    lines = {name: result[name] for name in ("model", "data")}
    pairs(lines | {"episodes": f"{result['episodes']:,}, with {result['steps']:,} steps"})
    print()
    rows = [
        [ahead, number(result[name]), number(result[f"baseline_{name}"])]
        for ahead, name in ((1, "one_step_mse"), (result["k"], "k_step_mse"))
    ]
    table(["steps ahead", "mean squared error", "if nothing changed"], rows)


def exported(graph: dict[str, Any]) -> None:
    inputs = {f"input {name}": kind for name, kind in graph["inputs"].items()}
    checked = f"in onnxruntime, within {graph['difference']:.1g} of the policy's actions"
    outputs = {"outputs": ", ".join(graph["outputs"])}
    pairs(inputs | outputs | _column_lines(graph) | {"checked": checked})


def inspection(found: dict[str, Any]) -> None:
    printers = {"run": _run, "trial": _trial, "dataset": _dataset}
    printers.get(found["kind"], _policy)(found)


def _run(run: dict[str, Any]) -> None:
    from rollcast.experiment.spec import ExperimentSpec

    experiment, (first, *resumes) = run["experiment"], run["launches"]
    git, spec = first["git"], ExperimentSpec(experiment)
    pairs(
        {
            "run": run["path"],
            "experiment": spec.summary,
            "started": first["started"],
            "command": shlex.join(first["command"]),
            "commit": git and git["commit"] + (" with uncommitted changes" if git["dirty"] else ""),
            **{f"resume {n}": shlex.join(r["command"]) for n, r in enumerate(resumes, start=1)},
        }
    )
    if not run["ranking"]:
        for trial in run["trials"]:
            print()
            _trial(trial)
        return
    print()
    score = "score" if spec.is_study else spec.default_metric or "episode_return"
    if score == ESTIMATE and not any(ESTIMATE in trial for trial in run["trials"]):
        score = HELD_OUT_LOSS  # as in a sweep that is ranked by that
    names = _cell_columns(run["trials"])
    header = ["trial", *names.values(), "status", "phase", "seed", "env steps"]
    header.append(score.removeprefix("episode_"))
    info = _info_names(run["trials"])
    rows = []
    for trial in run["trials"]:
        identity = [trial[key] for key in ("id", *names, "status", "phase", "seed")]
        values = [*map(number, (trial.get(score), *map(trial["info"].get, info)))]
        values[0] += " (estimated)" if spec.is_study and trial["estimate"] else ""
        rows.append([*identity, f"{trial['env_steps']:,}", *values])
    table([*header, *info], rows)
    print()
    ranking(run["ranking"])
    for trial in run["trials"][:1]:
        print(
            f"\nTo repeat trial {trial['id']} alone, or another by its number:\n{trial['repeat']}"
        )
        if trial["repeat_differs"]:
            print(trial["repeat_differs"])
    for trial in run["trials"]:
        if trial["error"]:
            print(f"\ntrial {trial['id']} failed: {trial['error']}")


def _info_names(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["info"]))


def table(header: list[str], rows: list[list[Any]]) -> None:
    lines = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell_columns(rows: list[dict[str, Any]]) -> dict[str, str]:
    titles = {"method": "method", "env_name": "env"}
    return {key: title for key, title in titles.items() if any(row[key] for row in rows)}


def _cells(cells: list[dict[str, Any]], most: int | None) -> None:
    """Print each search's ranking, and then a study's scores. Nothing is ranked across cells."""
    names, rows = _cell_columns(cells), []
    for cell in cells:
        if cell["settings"]:
            print(" on ".join(str(cell[key]) for key in names))
            ranking(cell, most and max(most // len(cells), 3))
            print()
    scores = [cell["scored"] for cell in cells if "scored" in cell]
    if not scores:
        return
    info, is_tuned = _info_names(scores), any(own["params"] for own in scores)
    for cell in sorted(
        cells, key=lambda c: [each["env_name"] for each in cells].index(c["env_name"])
    ):
        rows.append([*(cell[key] for key in names), cell["metric"]])
        own = cell.get("scored")
        rows[-1] += _scores(own, info) if own else ["-", "-", 0, *"-" * (len(info) + 1)]
        rows[-1] += [parameters(own["params"]) if own else ""] * is_tuned
    print("The interquartile mean over the study's seeds:")
    table([*names.values(), "metric", *_SCORES, *info, "best trial", *["tuned"] * is_tuned], rows)
    if not all(own["complete"] for own in scores):
        print("* some seeds are unfinished, have failed or have no score")
    if any(cell["estimated"] for cell in cells):
        print(estimate_note(None))


def _scores(setting: dict[str, Any], info: list[str]) -> list[Any]:
    return [
        number(setting["score"]) + ("" if setting["complete"] else " *"),
        interval(setting["interval"]),
        len(setting["scores"]),
        *(number(setting["info"].get(name)) for name in info),
        setting["trials"][0],
    ]


def ranking(found: dict[str, Any], most: int | None = None) -> None:
    if "cells" in found:
        _cells(found["cells"], most)
        return
    settings = found["settings"]
    names = list(dict.fromkeys(name for setting in settings for name in setting["params"]))
    source = "the fresh seeds of the confirmation" if found["confirmed"] else "the search"
    print(f"Ranked by the interquartile mean of {found['metric']} over {source}:")
    info = _info_names(settings)
    header = ["rank", *_SCORES, *info, "best trial", *map(short_name, names)]
    rows = [
        [
            "-" if setting["score"] is None else rank,
            *_scores(setting, info),
            *(parameter(setting["params"].get(name, "-")) for name in names),
        ]
        for rank, setting in enumerate(settings[:most], start=1)
    ]
    table(header, rows)
    if not all(setting["complete"] for setting in settings[:most]):
        print(
            "* stopped early, unfinished, failed or with no score, and so ranked below the others"
        )
    if found["estimated"]:
        print(estimate_note(found["data_return_mean"]))
    if len(rows) < len(settings):
        print(f"and {len(settings) - len(rows)} more, which `rollcast inspect` lists")


def _trial(trial: dict[str, Any]) -> None:
    from rollcast.report.summary import error_labels

    errors = {label: number(trial[key]) for key, label in error_labels().items() if trial.get(key)}
    has_return = trial["episode_return"] is not None or not (errors or ESTIMATE in trial)
    scores = {"return": "best_episode_return", "estimated return": "best_estimated_return"}
    best = [
        f"{name} {number(trial[key])}" for name, key in scores.items() if trial[key] is not None
    ]
    pairs(
        {
            "trial": f"{trial['id']} {trial['status']}",
            "env steps": f"{trial['env_steps']:,} in {trial['time_s']:,.0f} s",
            "return": number(trial["episode_return"]) if has_return else None,
            **{f"info {name}": number(mean) for name, mean in trial["info"].items()},
            **_estimate(trial),
            **errors,
            "latest": trial["checkpoint"],
            "best": f"{trial['best_checkpoint']} ({best[0]})" if best else None,
            "error": trial["error"],
            "repeat": trial["repeat"],
            "note": trial["repeat_differs"],
        }
    )


def _estimate(trial: dict[str, Any]) -> dict[str, str | None]:
    if ESTIMATE not in trial:
        return {}
    low, high = (trial[key] for key in ESTIMATE_ENDS)
    found = f"{number(trial[ESTIMATE])} ({interval((low, high))})"
    why_not, logged = trial["why_no_estimate"], trial["data_return_mean"]
    return {
        "estimated return": f"none. {why_not}" if why_not else found,
        "the logs' return": None if logged is None else number(logged),
    }


def _trained(algorithm: str, env: object) -> str:
    return f"{algorithm} on {env}" if env else f"{algorithm} with no env"


def _policy(policy: dict[str, Any]) -> None:
    description = registry.describe_policy(policy["network"])
    is_checkpoint = policy["kind"] == "checkpoint"
    estimate = policy.get(ESTIMATE)
    has_return = is_checkpoint and description.has_policy and estimate is None
    lines = {
        "policy": policy["policy"],
        "trained": _trained(policy["algorithm"], policy["env"]),
        "env steps": f"{policy['env_steps']:,}" if is_checkpoint else None,
        "return": number(policy["episode_return"]) if has_return else None,
        "estimated return": None if estimate is None else number(estimate),
        "parameters": f"{policy['parameters']:,}",
    }
    first, *others = (
        {label: parameter(value) for label, value in block.items()}
        for block in description.summarize_policy(policy)
    )
    pairs(lines | first | _column_lines(policy))
    for block in others:
        print()
        pairs(block)


def _column_lines(described: dict[str, Any]) -> dict[str, str]:
    """The columns that the observation and the action are made of, and each one's categories."""
    lines = {}
    for role, fields in described.get("columns", {}).items():
        if len(fields) > 1:
            lines[f"{role} columns"] = ", ".join(field["name"] for field in fields)
        for field in fields:
            if texts := field.get("categories"):
                numbered = (f"{index} = {text or '(blank)'}" for index, text in enumerate(texts))
                lines[f"`{field['name']}`"] = ", ".join(numbered)
    return lines


def _dataset(dataset: dict[str, Any]) -> None:
    from rollcast.engine.description import space_lines

    files = dataset["files"]
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    pairs({"dataset": f"{files[0]}{more} ({', '.join(dataset['formats'])})"})
    for policy_id, own in dataset["policies"].items():
        print()
        name = {"policy id": parameter(policy_id) if len(dataset["policies"]) > 1 else None}
        if own["episodes"] is None:
            steps = f"{own['steps']:,} loose transitions ({own['terminated']:,} terminated)"
            pairs(name | {"steps": steps, **space_lines(own), **_column_lines(own)})
            continue
        endings = f"{own['terminated']:,} terminated, {own['truncated']:,} truncated"
        pairs(
            {
                **name,
                "episodes": f"{own['episodes']:,} ({endings})",
                "steps": f"{own['steps']:,} (at most {own['length_max']:,} an episode)",
                **space_lines(own),
                **_column_lines(own),
                "return": f"mean {number(own['return_mean'])}, best {number(own['return_max'])}",
            }
        )
        print()
        edges, counts = own["histogram"]["edges"], own["histogram"]["counts"]
        bars = ("#" * math.ceil(_BAR_WIDTH * count / max(counts)) for count in counts)
        rows = zip(map(interval, itertools.pairwise(edges)), counts, bars, strict=True)
        table(["return", "episodes", ""], [list(row) for row in rows])
