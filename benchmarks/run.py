"""Measure speed and memory beside other libraries, and rewrite the tables in docs/results.md.

Nothing else should be running.
"""

import argparse
import importlib
import os
import platform
import re
import sys
import time
from pathlib import Path

from turns import Plan

BENCHMARKS = (
    *("ppo", "simulators", "command", "against_rllib", "sweep", "packs", "pack_records"),
    *("sac", "transformer", "acting", "serving", "memory", "busy", "listing"),
)
RESULTS = Path(__file__).parent.parent / "docs/results.md"


def machine():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"Measured on {os.cpu_count()} cores of {named[1] if named else platform.machine()}."


def markdown(rows):
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def replace_table(name, text):
    start, end = f"<!-- {name} -->\n", "<!-- end -->"
    before, rest = RESULTS.read_text().split(start)
    RESULTS.write_text(f"{before}{start}{text}\n{rest[rest.index(end) :]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--seconds", type=float, default=Plan.seconds, help="of one turn")
    parser.add_argument("--rounds", type=int, default=Plan.rounds, help="turns of each library")
    parser.add_argument("--alone", action="store_true", help="only Rollcast, as on PYTHONPATH")
    parser.epilog = "With any option, the tables are only printed."
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    plan = Plan(arguments.seconds, arguments.rounds, not arguments.alone)
    for name in arguments.names or BENCHMARKS:
        started = time.perf_counter()
        text = f"{markdown(list(importlib.import_module(name).table(plan)))}\n\n{machine()}"
        print(f"\n## {name}\n\n{text}", flush=True)
        print(f"{name} took {time.perf_counter() - started:.0f} s.", file=sys.stderr)
        if plan == Plan():
            replace_table(name, text)
