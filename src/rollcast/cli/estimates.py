"""Print what `evaluate --data` has estimated."""

from typing import Any

from rollcast.cli.printing import pairs, table
from rollcast.formatting import interval, number


def show(result: dict[str, Any]) -> None:
    rows = result.get("policies", [result])
    data, check = result["data"], next((own["check"] for own in rows if own["check"]), None)
    known = {"mean": result["data_return_mean"], "interval": result["data_return_interval"]}
    lines = {
        "logs": data if isinstance(data, str) else ", ".join(data),
        "episodes": f"{result['episodes']:,}, of up to {result['horizon']:,} steps",
        "logs' return": None if known["mean"] is None else _figure(known),
        "check": check
        and f"{'passed' if check['passed'] else 'FAILED'}: the estimate for the logs' own policy "
        f"is {number(check['return_mean'])}",
    }
    if len(rows) == 1:
        pairs({"policy": result["policy"]} | lines | _lines_of(result))
    else:
        pairs({f"policy {n}": own["policy"] for n, own in enumerate(rows, start=1)} | lines)
        _compared(result)


def _lines_of(own: dict[str, Any]) -> dict[str, str | None]:
    lines = {
        "target": None if own["target_return"] is None else number(own["target_return"]),
        "never shown": None if own["unseen_share"] is None else _share(own) + " of its actions",
    }
    if own["why_not"]:
        return lines | {"no estimate": own["why_not"]}
    lines["estimated return"] = _figure(_return_of(own))
    lines["against the logs"] = _figure(own["against_data"], signed=True)
    if sampling := own["importance_sampling"]:
        if (size := sampling["effective_sample_size"]) is not None:
            lines["effective sample size"] = number(size)
        lines["importance sampling"] = sampling["why_not"] or _figure(sampling["weighted"])
        lines["doubly robust"] = sampling["doubly_robust"] and _figure(sampling["doubly_robust"])
    return lines


def _compared(result: dict[str, Any]) -> None:
    rows = dict(enumerate(result["policies"], start=1))
    print()
    table(
        [
            "policy",
            "estimated return",
            "95% interval",
            "against the logs",
            "95% interval",
            "never shown",
        ],
        [
            [n, *_cells(_return_of(own)), *_cells(own["against_data"], signed=True), _share(own)]
            for n, own in rows.items()
        ],
    )
    if sampled := {n: s for n, own in rows.items() if (s := own["importance_sampling"])}:
        if any(own["weighted"] for own in sampled.values()):
            print()
            table(
                [
                    "policy",
                    "effective sample size",
                    "importance sampling",
                    "95% interval",
                    "doubly robust",
                    "95% interval",
                ],
                [
                    [
                        n,
                        number(own["effective_sample_size"]),
                        *_cells(own["weighted"]),
                        *_cells(own["doubly_robust"]),
                    ]
                    for n, own in sampled.items()
                ],
            )
        else:
            print(f"\nNo importance sampling. {next(iter(sampled.values()))['why_not']}")
    places, best, leads = {own["policy"]: n for n, own in rows.items()}, result["best"], []
    for each in result["differences"]:
        if best in (each["policy"], each["baseline"]):
            is_later, found = best == each["policy"], each["return"]
            other, sign = (each["baseline"], 1) if is_later else (each["policy"], -1)
            lead = {
                "mean": sign * found["mean"],
                "interval": sorted(sign * end for end in found["interval"]),
            }
            leads.append([f"policy {places[other]}", *_cells(lead, signed=True)])
    if leads:
        print()
        table([f"policy {places[best]} against", "difference", "95% interval"], leads)
    reasons: dict[str, list[str]] = {}
    for n, own in rows.items():
        if own["why_not"]:
            reasons.setdefault(own["why_not"], []).append(str(n))
    for reason, numbers in reasons.items():
        print(f"\nNo estimate for policy {', '.join(numbers)}. {reason}")


def _return_of(own: dict[str, Any]) -> dict[str, Any] | None:
    return (
        None if own["why_not"] else {"mean": own["return_mean"], "interval": own["return_interval"]}
    )


def _share(own: dict[str, Any]) -> str:
    return "-" if own["unseen_share"] is None else f"{own['unseen_share']:.1%}"


def _cells(figure: dict[str, Any] | None, signed: bool = False) -> tuple[str, str]:
    if figure is None:
        return "-", "-"
    return "+" * (signed and figure["mean"] > 0) + number(figure["mean"]), interval(
        figure["interval"]
    )


def _figure(figure: Any, signed: bool = False) -> str:
    mean, ends = _cells(figure, signed)
    return f"{mean} (95% interval {ends})" if figure["interval"] else mean
