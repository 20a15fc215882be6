"""Results on stdout, for people or as JSON."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any

from rollcast.experiment.wording import interval, number, parameter, short_name


def as_json(data: dict[str, Any]) -> None:
    print(json.dumps(_plain(data), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def pairs(items: Mapping[str, object]) -> None:
    width = max(map(len, items))
    for key, value in items.items():
        if value is not None:
            print(f"{key:<{width}}  {value}")


def evaluation(result: dict[str, Any]) -> None:
    returns = result["returns"]
    pairs(
        {
            "policy": result["policy"],
            "env": result["env"],
            "episodes": f"{result['episodes']}, greedy, from seed {result['seed']}",
            "return": f"{number(result['return_mean'])} ± {number(result['return_std'])}",
            "range": f"{number(min(returns))} to {number(max(returns))}",
        }
    )


def inspection(found: dict[str, Any]) -> None:
    if found["kind"] == "run":
        _run(found)
    elif found["kind"] == "trial":
        _trial(found)
    else:
        _policy(found)


def _run(run: dict[str, Any]) -> None:
    experiment, (first, *resumes) = run["experiment"], run["launches"]
    git = first["git"]
    pairs(
        {
            "run": run["path"],
            "experiment": f"{experiment['run']} on {experiment['env']}",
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
    header = ["trial", "status", "phase", "seed", "env steps", "return"]
    rows = [
        [
            t["id"],
            t["status"],
            t["phase"],
            t["seed"],
            f"{t['env_steps']:,}",
            number(t["episode_return"]),
        ]
        for t in run["trials"]
    ]
    table(header, rows)
    print()
    ranking(run["ranking"])
    for trial in run["trials"]:
        if trial["error"]:
            print(f"\ntrial {trial['id']} failed: {trial['error']}")


def table(header: list[str], rows: list[list[Any]]) -> None:
    lines = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def ranking(found: dict[str, Any], most: int | None = None) -> None:
    settings = found["settings"]
    names = list(dict.fromkeys(name for setting in settings for name in setting["params"]))
    source = "the fresh seeds of the confirmation" if found["confirmed"] else "the search"
    print(f"Ranked by the interquartile mean of {found['metric']} over {source}:")
    header = ["rank", "IQM", "95% interval", "seeds", "best trial", *map(short_name, names)]
    rows = [
        [
            rank,
            number(setting["score"]) + ("" if setting["complete"] else " *"),
            interval(setting["interval"]),
            len(setting["scores"]),
            setting["trials"][0],
            *(parameter(setting["params"].get(name, "-")) for name in names),
        ]
        for rank, setting in enumerate(settings[:most], start=1)
    ]
    table(header, rows)
    if not all(setting["complete"] for setting in settings[:most]):
        print("* stopped early, unfinished or failed, and so ranked below the others")
    if len(rows) < len(settings):
        print(f"and {len(settings) - len(rows)} more, which `rollcast inspect` lists")


def _trial(trial: dict[str, Any]) -> None:
    best = trial["best_checkpoint"]
    pairs(
        {
            "trial": f"{trial['id']} {trial['status']}",
            "env steps": f"{trial['env_steps']:,} in {trial['time_s']:,.0f} s",
            "return": number(trial["episode_return"]),
            "latest": trial["checkpoint"],
            "best": best and f"{best} (return {number(trial['best_episode_return'])})",
            "error": trial["error"],
        }
    )


def _policy(policy: dict[str, Any]) -> None:
    from rollcast.policy import spaces

    is_checkpoint = policy["kind"] == "checkpoint"
    pairs(
        {
            "policy": policy["policy"],
            "trained": f"{policy['algorithm']} on {policy['env']}",
            "env steps": f"{policy['env_steps']:,}" if is_checkpoint else None,
            "return": number(policy["episode_return"]) if is_checkpoint else None,
            "observations": spaces.build(policy["observation_space"]),
            "normalised": "yes" if policy["normalize_observations"] else "no",
            "actions": spaces.build(policy["action_space"]),
            "layers": f"{policy['model']['fcnet_hiddens']} {policy['model']['fcnet_activation']}",
            "parameters": f"{policy['parameters']:,}",
        }
    )
