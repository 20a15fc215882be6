"""Write a comparison's tables and figures into a folder. No file is named after a user's name."""

import json
import warnings
from pathlib import Path

from rollcast.errors import InputError, notices
from rollcast.report import figures
from rollcast.report.comparison import plots, tables
from rollcast.report.comparison.notes import Methods
from rollcast.storage import atomic
from rollcast.storage.locations import PathOrUrl, is_url

_MARK = "comparison.json"
_NAMES = [
    *(f"{name}.{kind}" for name in ("scores", "improvement") for kind in ("csv", "md", "tex")),
    *(f"{name}.{kind}" for name in plots.CAPTIONS for kind in ("pdf", "png")),
    "trials.csv",
]
_WIDTH = 6.75  # inches: the text of a page with two columns
_FOR_PRINT = {"font.size": 8, "pdf.fonttype": 42, "savefig.dpi": 300}  # journals refuse Type 3


def write(methods: Methods, found: tables.Found, out: PathOrUrl) -> None:
    if is_url(out):
        raise InputError("--out is a URL, but tables and figures are written to a local folder.")
    folder = Path(out).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _clear(folder)
        for name, text in _texts(found).items():
            atomic.replace_file(folder / name, text)
        _draw(methods, found, folder)
    except FileExistsError:
        raise InputError(f"--out should be a folder, and {folder} is a file.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def _draw(methods: Methods, found: tables.Found, folder: Path) -> None:
    with figures.styled(_FOR_PRINT), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, figure in plots.draw(methods, found, _WIDTH).items():
            figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})
            figure.set_layout_engine("none")  # it is laid out now, which takes half of the time
            figure.savefig(folder / f"{name}.png")
    if any("missing from" in str(warning.message) for warning in caught):
        notices.warning(
            "The figures' font lacks some letters of the names. Choose another with `font.family` "
            "in a matplotlibrc file."
        )


def _clear(folder: Path) -> None:
    """Remove an earlier comparison, of which no figure may stay beside the new tables."""
    present = [folder / name for name in (*_NAMES, _MARK) if (folder / name).exists()]
    is_ours = folder / _MARK in present and b'"normalization"' in (folder / _MARK).read_bytes()
    if present and not is_ours:
        raise InputError(f"{present[0]} exists and is not of a comparison. Choose another --out.")
    for file in present:
        file.unlink()


def _texts(found: tables.Found) -> dict[str, str]:
    texts = {_MARK: json.dumps(found, indent=2), "trials.csv": tables.as_csv(found["trials"])}
    verdicts = [pair["verdict"] for pair in found["pairs"]]
    for name, table, records, notes in (
        ("scores", tables.scores(found), tables.score_records(found), found["notes"]),
        ("improvement", tables.improvement(found), tables.pair_records(found), verdicts),
    ):
        if records:
            texts[f"{name}.csv"] = tables.as_csv(records)
            texts[f"{name}.md"] = tables.as_markdown(table, notes)
            texts[f"{name}.tex"] = tables.as_latex(table, notes)
    return texts
