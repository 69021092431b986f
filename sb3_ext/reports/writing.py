"""From paths to a report's files."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sb3_ext.errors import InputError
from sb3_ext.reports.collection import collect
from sb3_ext.reports.contents import Contents
from sb3_ext.reports.markup import FORMATS, Picture, as_html, as_markdown
from sb3_ext.runs.plot_style import printable
from sb3_ext.storage.files import atomic_write

logger = logging.getLogger("sb3_ext")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Report:
    page: Path
    markdown: Path
    figures: list[Path]
    table: str  # of scores, in Markdown; empty if there are only a study's trials


def report(paths: PathLike | Iterable[PathLike], out: PathLike = "report", format: str = "png") -> Report:
    """Write `report.html`, `report.md` and the figures to the folder `out`, for every run and study under `paths`."""
    folders = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    out = Path(out).expanduser()
    if not folders:
        raise InputError("give at least one folder of runs")
    if format not in FORMATS:
        raise InputError(f"the figures' format should be {' or '.join(FORMATS)}, not {format!r}")
    if out.suffix.lower() in (".html", ".md", ".png", ".svg"):
        raise InputError(f"{out} names a file. A report is several, so give a folder for them.")
    collection = collect(folders)
    for note in collection.notes:
        logger.warning(f"{printable(note).removesuffix('.')}.")

    contents = Contents(collection, format)
    parts = contents.parts()
    pictures = {out / part.file_name: part.contents for part in parts if isinstance(part, Picture)}
    table = as_markdown([contents.scores]) if contents.scores.rows else ""
    written = Report(out / "report.html", out / "report.md", list(pictures), table)
    texts = {written.markdown: as_markdown(parts).encode(), written.page: as_html(parts).encode()}
    try:
        for path, data in (pictures | texts).items():
            with atomic_write(path) as file:
                file.write(data)
    except OSError as error:
        raise InputError(f"cannot write in {out}: {error.strerror}") from error
    return written
