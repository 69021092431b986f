"""The trials as a table."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from sb3_ext.storage.files import atomic_write
from sb3_ext.tuning.finalists import Finalist
from sb3_ext.tuning.ledger import outcome_of

Table = list[list[Any]]  # the first row is the header


def trial_table(trials: Sequence[FrozenTrial], keys: Sequence[str], finalists: Sequence[Finalist] = ()) -> Table:
    """Where Optuna's own table has a column, it has that name here."""
    fresh = {finalist.trial.number: finalist.fresh_score for finalist in finalists}
    keys = list(dict.fromkeys([*keys, *(key for trial in trials for key in trial.params)]))  # of a migrated study
    header = ["number", "state", "outcome", "value", "fresh_value", "seconds", *(f"params_{key}" for key in keys)]
    table: Table = [[*header, "seeds", "scores", "retry_of", "error"]]
    for trial in trials:
        facts, seconds = trial.user_attrs, trial.duration and round(trial.duration.total_seconds(), 2)
        row = [trial.number, trial.state.name, outcome_of(trial), trial.value, fresh.get(trial.number), seconds]
        row += [trial.params.get(key) for key in keys]
        row += [str(facts[name]) if facts.get(name) else None for name in ("seeds", "scores")]
        table.append([*row, facts.get("retry_of"), facts.get("error", "").strip().rpartition("\n")[2] or None])
    return table


def write_csv(table: Table, path: Path) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([map(_inert, row) for row in table])
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
