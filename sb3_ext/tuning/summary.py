"""The study as one W&B run, beside those of its trials."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_ext.tracking import Session, Tracking
from sb3_ext.tuning.table import Table


def log_summary(
    tracking: Tracking, folder: Path, identity: dict[str, Any], table: Table, facts: dict[str, Any], plots: list[Path]
) -> None:
    """Unless it is given an id it has the study's, so a study that is continued has one summary still."""
    session = Session(replace(tracking, id=tracking.id or identity["id"]), folder, identity, axis="trial")
    header, *rows = table
    best = float("-inf")
    for trial in (dict(zip(header, row, strict=True)) for row in rows):
        if trial["outcome"] == "complete":
            best = max(best, trial["value"])
            session.log({"trial": trial["number"], "study/value": trial["value"], "study/best_value": best})
    with session.guarded("log the trial table and the plots"):
        import wandb

        pictures = {f"study/{path.stem}": wandb.Image(str(path)) for path in plots}
        session.log({"study/trials": wandb.Table(header, _of_one_type_by_column(rows)), **pictures})
    session.summarize(facts)
    session.upload("study", folder, [folder / "best.yml", folder / "trials.csv"])
    session.finish()


def _of_one_type_by_column(rows: Table) -> Table:
    """As W&B's tables must be. A setting's choices may mix numbers and text."""
    columns = []
    for column in zip(*rows, strict=True):
        is_numeric = all(cell is None or type(cell) in (int, float) for cell in column)
        columns.append([cell if is_numeric or cell is None else str(cell) for cell in column])
    return [list(row) for row in zip(*columns, strict=True)]
