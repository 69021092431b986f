"""A study's history, the importance of each setting, and the score against each."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial

from sb3_ext.runs.plot_style import BLUE, ORANGE, RED, drawing
from sb3_ext.storage.files import atomic_write
from sb3_ext.tuning.finalists import Finalist
from sb3_ext.tuning.ledger import counts, outcome_of
from sb3_ext.tuning.space import Space

_PRUNED: Any = {"facecolors": "none", "edgecolors": "0.6", "s": 22, "label": "pruned, at its last score"}
_COLUMNS = 4
_LEAST_FOR_IMPORTANCES = 4


def write_plots(trials: Sequence[FrozenTrial], space: Space, finalists: Sequence[Finalist], folder: Path) -> list[Path]:
    trials, paths = list(filter(counts, trials)), []
    with drawing({"figure.constrained_layout.use": True}), warnings.catch_warnings(action="ignore"):  # tied scores
        figures = {
            "history": _history(trials, finalists),
            "importances": _importances(trials, space),
            "slices": _slices(trials, space),
        }
        for name, figure in figures.items():
            paths.append(folder / f"{name}.png")
            with atomic_write(paths[-1]) as file:
                figure.savefig(file, format="png", dpi=110)
    return paths


def _ended(trials: Sequence[FrozenTrial], *outcomes: str) -> list[Any]:
    return [trial for trial in trials if outcome_of(trial) in outcomes]


def _history(trials: Sequence[FrozenTrial], finalists: Sequence[Finalist]) -> Figure:
    figure = Figure(figsize=(8, 4.6))
    axes = figure.add_subplot(xlabel="trial", ylabel="score")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y")
    complete = _ended(trials, "complete")
    numbers, values = [trial.number for trial in complete], [trial.value for trial in complete]
    axes.scatter(numbers, values, color=BLUE, s=26, label="complete", zorder=3)
    best = list(accumulate(values, max))
    axes.step([*numbers, trials[-1].number], [*best, best[-1]], where="post", color=BLUE, lw=1, label="best so far")
    for entry in (trial for trial in complete if trial.user_attrs.get("is_entry")):
        axes.axhline(entry.value, color="0.4", ls=":", lw=1, label="the entry's own values")
    if pruned := _ended(trials, "pruned"):
        axes.scatter([trial.number for trial in pruned], [trial.value for trial in pruned], **_PRUNED)
    if lost := [trial.number for trial in _ended(trials, "diverged", "failed", "killed")]:
        bottom = axes.get_xaxis_transform()
        axes.plot(lost, [0.015] * len(lost), "x", color=RED, transform=bottom, label="diverged or failed")
    if fresh := {each.trial.number: each.fresh_score for each in finalists if each.fresh_score is not None}:
        axes.scatter(
            list(fresh), list(fresh.values()), marker="D", color=ORANGE, s=30, label="on fresh seeds", zorder=4
        )
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _importances(trials: Sequence[FrozenTrial], space: Space) -> Figure:
    scratch = optuna.create_study(direction="maximize")
    scratch.add_trials(space.points(_ended(trials, "complete")))
    n_trials = len(scratch.trials)
    figure = Figure(figsize=(7, 1.2 + 0.3 * len(space.dimensions)))
    axes = figure.add_subplot()
    if n_trials < _LEAST_FOR_IMPORTANCES or len({trial.value for trial in scratch.trials}) == 1:
        axes.set_axis_off()
        need = f"{_LEAST_FOR_IMPORTANCES} complete trials, with different scores"
        axes.text(0.5, 0.5, f"Ranking the settings takes {need}", ha="center")
        return figure
    shares = optuna.importance.get_param_importances(scratch)
    axes.bar_label(axes.barh(list(shares), list(shares.values()), color=BLUE), fmt="%.2f", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel(f"importance (PED-ANOVA, {n_trials} complete trials)")
    return figure


def _slices(trials: Sequence[FrozenTrial], space: Space) -> Figure:
    n_columns = min(len(space.dimensions), _COLUMNS)
    n_rows = math.ceil(len(space.dimensions) / n_columns)
    figure = Figure(figsize=(max(3 * n_columns, 5), 0.5 + 2.4 * n_rows))
    grid = list(figure.subplots(n_rows, n_columns, sharey=True, squeeze=False).flat)
    for axes, (key, dimension) in zip(grid, space.dimensions.items(), strict=False):
        _slice(axes, key, dimension.distribution, [trial for trial in trials if key in trial.params])
    for axes in grid[len(space.dimensions) :]:
        axes.set_axis_off()
    figure.supylabel("score", size="medium")
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _slice(axes: Axes, key: str, bounds: Any, trials: Sequence[FrozenTrial]) -> None:
    def place(trial: FrozenTrial) -> float:
        position = trial.distributions[key].to_internal_repr(trial.params[key])
        spread = (trial.number * 0.618 % 1 - 0.5) * 0.3 if isinstance(bounds, CategoricalDistribution) else 0
        return position + spread

    for outcome, style in (("complete", {"color": BLUE, "s": 22, "label": "complete"}), ("pruned", _PRUNED)):
        shown = _ended(trials, outcome)
        axes.scatter([place(trial) for trial in shown], [trial.value for trial in shown], **style)
    axes.set_xlabel(textwrap.fill(key, 36))
    axes.grid(axis="y")
    if isinstance(bounds, CategoricalDistribution):
        labels = [str(choice) if len(str(choice)) <= 24 else f"{str(choice)[:21]}..." for choice in bounds.choices]
        slanted: Any = {"rotation": 25, "ha": "right"} if max(map(len, labels)) * len(labels) > 30 else {}
        axes.set_xticks(range(len(labels)), labels, size="small", **slanted)
        axes.set_xlim(-0.5, len(labels) - 0.5)
        return
    axes.update_datalim([(bounds.low, 0), (bounds.high, 0)], updatey=False)  # what was not tried shows too
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if bounds.log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("{x:g}" if bounds.high < 10 * bounds.low else NullFormatter())
    axes.tick_params(axis="x", which="both", labelsize="small")
