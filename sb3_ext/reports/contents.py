"""What a report says, in order."""

import re
from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from sb3_ext.reports import figures, tables
from sb3_ext.reports.collection import Collection
from sb3_ext.reports.comparisons import compare_on, compare_over_tasks
from sb3_ext.reports.curves import BINS
from sb3_ext.reports.estimates import RESAMPLES
from sb3_ext.reports.groups import by_task
from sb3_ext.reports.markup import Heading, Items, Paragraph, Part, Picture
from sb3_ext.reports.runs import RECENT_EPISODES
from sb3_ext.reports.studies import Study
from sb3_ext.runs.plot_style import drawing

_METHOD = (
    "A group is the runs of one config. Its name has the settings in which it differs from its algorithm's others.",
    "A run's score is the mean return of its final evaluation. Without one it is that of its last periodic evaluation, "
    f"or else of its last {RECENT_EPISODES} training episodes. An unfinished run counts with the score it has so far.",
    "IQM is the interquartile mean: the mean without the lowest and the highest quarter, each rounded down.",
    '"Beats the first" is the probability that a run scores above one of the first group. A tie counts half.',
    f"Intervals and bands are 95% percentile intervals of {RESAMPLES:,} bootstrap resamples of each task's runs "
    "(Agarwal et al., 2021). With fewer than about ten runs they tend to be too narrow.",
    f"A curve is the IQM of the runs, each averaged over {BINS} stretches. It is dashed where a run is missing.",
    "Steps are those of the task alone. Wall time runs from the end of the first episode, without pauses for resuming.",
)


class Contents:
    def __init__(self, collection: Collection, format: str) -> None:
        self._collection, self._format = collection, format
        self._tasks = by_task(collection.groups)
        self._rankings = {task: compare_on(task, groups) for task, groups in self._tasks.items()}
        self._labels = list(dict.fromkeys(group.label for group in collection.groups))
        self._file_stems: set[str] = set()
        self.scores = tables.scores_table(self._tasks, self._rankings)

    def parts(self) -> list[Part]:
        with drawing(figures.STYLE):
            return list(self._parts())

    def _parts(self) -> Iterator[Part]:
        collection, runs = self._collection, self._collection.labelled_runs
        yield Heading("sb3-ext report", level=1)
        n_unfinished = sum(not run.is_finished for _, run in runs)
        yield Paragraph(f"Runs: {len(runs):,}. Unfinished: {n_unfinished:,}. Groups: {len(collection.groups):,}.")
        if self.scores.rows:
            yield from (Heading("Scores"), self.scores)
        if collection.notes:
            yield from (Heading("Warnings"), Items(collection.notes))
        yield from self._over_tasks()
        for task in self._tasks:
            yield from self._task(task)
        for study in collection.studies:
            yield from self._study(study)
        yield from (Heading("Runs"), tables.runs_table(runs), Heading("Method"), Items(_METHOD))

    def _over_tasks(self) -> Iterator[Part]:
        tasks, ranking = compare_over_tasks(self._tasks)
        if tasks:
            yield Heading(title := f"Over {len(tasks)} tasks")
            yield Paragraph(
                f"The groups that have a score on each of {', '.join(tasks)}. On each task, "
                "0 is the score of the worst run in this report and 1 that of the best."
            )
            yield tables.overall_table(ranking)
            colours = self._colours([each.label for each in ranking])
            yield from self._picture("all-tasks", "scores", figures.scores_figure(title, "score", ranking, colours))

    def _task(self, task: str) -> Iterator[Part]:
        groups, ranking = self._tasks[task], self._rankings[task]
        groups = list(dict.fromkeys([*(each.groups[0] for each in ranking), *groups]))
        colours = self._colours([group.label for group in groups])
        yield Heading(task)
        yield from self._picture(task, "learning", figures.curves_figure(task, groups, figures.LEARNING, colours))
        if sum(len(each.finished) for each in ranking) > 1:
            yield from self._picture(task, "scores", figures.scores_figure(task, "return", ranking, colours))
        yield from self._picture(task, "diagnostics", figures.curves_figure(task, groups, figures.DIAGNOSTICS, colours))
        for group in groups[: len(figures.PALETTE)]:
            yield from self._picture(task, "stages", figures.stages_figure(task, group))
        if settings := tables.settings_table(groups):
            yield from (Heading("Settings that differ", level=3), settings)

    def _study(self, study: Study) -> Iterator[Part]:
        yield Heading(f"Study {study.name}")
        if study.winner is None:
            yield Paragraph("This study has not come to an end, so it has no winner.")
        yield from self._picture(study.name, "study", figures.study_figure(study))
        if study.trials:
            yield tables.trials_table(study)

    def _colours(self, best_first: Sequence[str]) -> dict[str, str]:
        """A group has one colour throughout, if there are enough for all. Else the best on each task get them."""
        labels = self._labels if len(self._labels) <= len(figures.PALETTE) else best_first
        return dict(zip(labels, figures.PALETTE, strict=False))

    def _picture(self, subject: str, kind: str, figure: Figure | None) -> Iterator[Picture]:
        if figure is None:
            return
        name = re.sub(r"[^A-Za-z0-9]+", "-", subject)[:80].strip("-") or "task"
        stem, copy = f"{name}-{kind}", 1
        while stem.lower() in self._file_stems:
            stem = f"{name}-{(copy := copy + 1)}-{kind}"
        self._file_stems.add(stem.lower())
        yield Picture(f"{stem}.{self._format}", f"{subject}: {kind}", figures.rendered(figure, self._format))
