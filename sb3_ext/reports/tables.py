"""A report's tables."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean

from sb3_ext.reports.comparisons import Contender
from sb3_ext.reports.estimates import Estimate
from sb3_ext.reports.groups import Group, differing_keys
from sb3_ext.reports.markup import Table
from sb3_ext.reports.runs import ReportedRun
from sb3_ext.reports.studies import Study

_RANKING = ("IQM", "95% interval", "Beats the first")


def scores_table(tasks: Mapping[str, Sequence[Group]], rankings: Mapping[str, Sequence[Contender]]) -> Table:
    rows, marked = [], []
    has_success = any(run.success_rates for groups in tasks.values() for group in groups for run in group.runs)
    for task, groups in tasks.items():
        ranking = {each.groups[0]: each for each in rankings[task]}
        for group in [*ranking, *(each for each in groups if each not in ranking and task in each.first.tasks)]:
            sources = dict.fromkeys(run.scores[task].source if task in run.scores else "none" for run in group.runs)
            steps = _span(run.steps // len(run.tasks) for run in group.runs)
            figures = [""] * 4
            if group in ranking:
                figures = [_number(fmean(group.scores(task))), *_ranking_cells(ranking[group], rankings[task][0])]
            if has_success:
                rates = [run.success_rates[task] for run in group.runs if task in run.success_rates]
                figures.append(f"{fmean(rates):.2f}" if rates else "")
            rows.append([task, group.label, group.size, steps, *figures, ", ".join(sources)])
            marked.append(not all(run.is_finished for run in group.runs))
    header = ["Task", "Group", "Runs", "Steps", "Mean", *_RANKING, *["Success rate"] * has_success, "Score from"]
    return Table(header, rows, marked)


def overall_table(ranking: Sequence[Contender]) -> Table:
    rows = []
    for each in ranking:
        size = Group([run for group in dict.fromkeys(each.groups) for run in group.runs]).size
        rows.append([each.label, size, *_ranking_cells(each, ranking[0])])
    return Table(["Group", "Runs", *_RANKING], rows, [not all(each.finished) for each in ranking])


def _ranking_cells(contender: Contender, first: Contender) -> list[str]:
    value, interval = contender.iqm
    against_first = "" if contender is first else _probability(contender.beats(first))
    return [_number(value), " to ".join(map(_number, interval or ())), against_first]


def _probability(estimate: Estimate) -> str:
    value, interval = estimate
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})" if interval else f"{value:.2f}"


def settings_table(groups: Sequence[Group]) -> Table | None:
    """Its longer side runs down the page."""
    if not (keys := differing_keys(groups)):
        return None
    rows = [["Setting", *(group.label for group in groups)]]
    rows += [[key, *(group.first.settings.get(key, "") for group in groups)] for key in sorted(keys)]
    if len(groups) > len(keys):
        rows[0][0] = "Group"
        rows = [list(column) for column in zip(*rows, strict=True)]
    return Table(rows[0], rows[1:])


def trials_table(study: Study) -> Table:
    """The finalists, the other complete trials, then the rest; each by score."""
    keys = list(study.trials[0].values)
    trials = sorted(
        study.trials,
        key=lambda trial: (
            trial.number != study.winner,
            trial.outcome != "complete",
            *(float("inf") if score is None else -score for score in (trial.fresh_score, trial.score)),
        ),
    )
    rows = []
    for trial in trials:
        outcome = "winner" if trial.number == study.winner else trial.outcome
        values = (_rounded(trial.values[key]) for key in keys)
        rows.append([str(trial.number), outcome, _number(trial.score), _number(trial.fresh_score), *values])
    return Table(["Trial", "Outcome", "Score", "On fresh seeds", *keys], rows)


def runs_table(runs: Sequence[tuple[str, ReportedRun]]) -> Table:
    rows = []
    for label, run in runs:
        scores = (f"{f'{task} ' * (len(run.tasks) > 1)}{_number(score.value)}" for task, score in run.scores.items())
        seconds = "" if run.seconds is None else f"{run.seconds:,.1f}"
        steps, seed = f"{run.steps:,} of {run.budget:,}", "" if run.seed is None else str(run.seed)
        rows.append([str(run.path), label, seed, run.status, steps, seconds, ", ".join(scores)])
    header = ["Folder", "Group", "Seed", "Status", "Steps", "Seconds", "Score"]
    return Table(header, rows, [not run.is_finished for _, run in runs])


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.1f}" if 10 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def _rounded(cell: str) -> str:
    """A trial's value, without the apostrophe that guards it from spreadsheets."""
    with suppress(ValueError):
        return cell if float(cell).is_integer() else f"{float(cell):.5g}"
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _span(counts: Iterable[int]) -> str:
    low, *others = sorted(set(counts))
    return f"{low:,} to {others[-1]:,}" if others else f"{low:,}"
