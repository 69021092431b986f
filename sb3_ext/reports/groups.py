"""Runs that share a config, named after what sets them apart from the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sb3_ext.reports.runs import ReportedRun

LONGEST_LABEL = 64


@dataclass(eq=False)
class Group:
    """No two groups on one task share a label. On different tasks, those that do are taken for one method."""

    runs: list[ReportedRun]
    label: str = ""

    @property
    def first(self) -> ReportedRun:
        return self.runs[0]

    @property
    def tasks(self) -> list[str]:
        """With the entry's name, if that has curves which are over all tasks."""
        return list(dict.fromkeys([*self.first.tasks, *(task for run in self.runs for task, _ in run.curves)]))

    @property
    def size(self) -> str:
        unfinished = Counter(run.status for run in self.runs if not run.is_finished)
        details = ", ".join(f"{n} {status}" for status, n in unfinished.items())
        return f"{len(self.runs)} ({details})" if details else str(len(self.runs))

    def scores(self, task: str) -> list[float]:
        return [run.scores[task].value for run in self.runs if task in run.scores]


def group_runs(runs: Iterable[ReportedRun], finalists: Mapping[Path, str]) -> list[Group]:
    """`finalists` names the runs that a study made on fresh seeds. They chose its winner, so they stay apart."""
    by_config: defaultdict[object, list[ReportedRun]] = defaultdict(list)
    for run in runs:
        by_config[run.algo, run.env, frozenset(run.settings.items()), finalists.get(run.path)].append(run)
    groups, by_algo = [Group(members) for members in by_config.values()], defaultdict(list)
    for group in groups:
        if group.first.path in finalists:
            group.label = finalists[group.first.path]
        else:
            by_algo[group.first.algo].append(group)
    for algo, relatives in by_algo.items():
        _label(algo, relatives)
    _tell_apart(groups)
    return groups


def differing_keys(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.first.settings)
    return [key for key in keys if len({group.first.settings.get(key) for group in groups}) > 1]


def by_task(groups: Iterable[Group]) -> dict[str, list[Group]]:
    tasks = defaultdict(list)
    for group in groups:
        for task in group.tasks:
            tasks[task].append(group)
    return dict(sorted(tasks.items()))


def _label(algo: str, groups: Sequence[Group]) -> None:
    """By the settings that vary on some task. What only varies from task to task is each task's tuning."""
    keys = dict.fromkeys(key for rivals in by_task(groups).values() for key in differing_keys(rivals))
    long: defaultdict[str, list[Group]] = defaultdict(list)
    for group in groups:
        settings = group.first.settings
        group.label = " ".join([algo, *(f"{key}:{settings[key]}" for key in keys if key in settings)])
        if len(group.label) > LONGEST_LABEL:
            long[group.label].append(group)
    files = [members[0].first.conf_file for members in long.values()]
    for number, (members, file) in enumerate(zip(long.values(), files, strict=True), start=1):
        by_file = f"{algo} {'/'.join(Path(file).parts[-2:])}"
        is_telling = file and files.count(file) == 1 and len(by_file) <= LONGEST_LABEL
        for group in members:
            group.label = by_file if is_telling else f"{algo} #{number}"


def _tell_apart(groups: Sequence[Group]) -> None:
    """Two entries may differ in their names alone, and two studies may have one name."""
    taken: set[tuple[str, str]] = set()
    for group in groups:
        label, copy = group.label, 1
        while any((task, group.label) in taken for task in group.tasks):
            group.label = f"{label} ({(copy := copy + 1)})"
        taken.update((task, group.label) for task in group.tasks)
