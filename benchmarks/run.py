"""Run the benchmarks and print Markdown tables. Nothing else should be running."""

import argparse
import importlib

BENCHMARKS = (
    *("training", "runners", "acting", "serving", "memory", "sweep", "long_sweep"),
    *("against_rllib", "command", "variants", "curiosity", "transformer", "reading", "step"),
    *("multi_agent", "start_up", "overlap", "many_runners", "off_policy", "replay_memory"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--seconds", type=float, default=4.0, help="the length of one turn")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    for name in arguments.names or BENCHMARKS:
        benchmark = importlib.import_module(name)
        print(f"\n{benchmark.__doc__}\n", flush=True)
        benchmark.report(arguments.seconds)
