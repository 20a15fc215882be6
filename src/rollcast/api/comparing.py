"""Compare methods across envs and seeds, in tables and figures or in an HTML report."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollcast.report.comparison.methods import Runs
    from rollcast.report.comparison.normalizing import Reference
    from rollcast.storage.locations import PathOrUrl


def compare(
    runs: "Runs", *, out: "PathOrUrl | None" = None, reference: "Reference | None" = None
) -> dict[str, Any]:
    """Compare the methods of a study or of separate runs, and return what `compare --json` prints.

    `runs` is a run, a list of them, or a mapping from each method's name to its runs. `out` is a
    folder for tables and figures. `reference` gives each env the scores that count as 0 and as 1,
    in a mapping or a YAML file. This needs neither Ray, torch nor the code that the runs name.
    """
    from rollcast.report.comparison import methods, scoring

    gathered = methods.gather(methods.read(methods.named(runs)))
    found = scoring.compare(gathered, reference)
    if out is not None:
        from rollcast.report.comparison import files  # matplotlib is slow to import

        files.write(gathered, found, out)
    return found


def report(runs: "Runs", out: Path | None, reference: "Reference | None" = None) -> Path:
    """Write one HTML page about the runs, and return its path."""
    from rollcast.report import page

    return page.write(runs, out, reference)
