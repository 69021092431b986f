"""Runs that share a config as a group, named after what sets it apart, and groups ranked by their scores."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sb3_ext.reports.estimates import Estimate, iqm, probability_of_improvement
from sb3_ext.reports.runs import ReportedRun

LONGEST_LABEL = 64


@dataclass(eq=False)
class Group:
    """The runs of one config.

    No two groups on one task share a label. On different tasks, those that do are taken for one method.
    """

    runs: list[ReportedRun]
    label: str = ""

    @property
    def first(self) -> ReportedRun:
        return self.runs[0]

    @property
    def tasks(self) -> list[str]:
        """Its tasks, and the entry's name if that has curves which are over all tasks."""
        return list(dict.fromkeys([*self.first.tasks, *(task for run in self.runs for task, _ in run.curves)]))

    @property
    def size(self) -> str:
        """The number of runs, with how many of them are unfinished and why."""
        unfinished = Counter(run.status for run in self.runs if not run.is_finished)
        details = ", ".join(f"{n} {status}" for status, n in unfinished.items())
        return f"{len(self.runs)} ({details})" if details else str(len(self.runs))

    def scores(self, task: str) -> list[float]:
        return [run.scores[task].value for run in self.runs if task in run.scores]


def group_runs(runs: Iterable[ReportedRun], finalists: Mapping[Path, str]) -> list[Group]:
    """Group and label `runs`. Those that `finalists` names chose a study's winner, so they stay apart."""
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
    """List the settings that are not the same in all of `groups`."""
    keys = dict.fromkeys(key for group in groups for key in group.first.settings)
    return [key for key in keys if len({group.first.settings.get(key) for group in groups}) > 1]


def by_task(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """List the groups that ran each task, in the order of the tasks' names."""
    tasks = defaultdict(list)
    for group in groups:
        for task in group.tasks:
            tasks[task].append(group)
    return dict(sorted(tasks.items()))


def _label(algo: str, groups: Sequence[Group]) -> None:
    """Label by the settings that vary on some task. What only varies from task to task is each task's tuning."""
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
    """Number equal labels: two entries may differ in their names alone, and two studies may have one name."""
    taken: set[tuple[str, str]] = set()
    for group in groups:
        label, copy = group.label, 1
        while any((task, group.label) in taken for task in group.tasks):
            group.label = f"{label} ({(copy := copy + 1)})"
        taken.update((task, group.label) for task in group.tasks)


@dataclass
class Method:
    """The groups of one label, with their scores on the tasks that are compared."""

    label: str
    groups: list[Group]  # one for each task
    scores: list[list[float]]
    finished: list[bool]  # for each score

    @cached_property
    def iqm(self) -> Estimate:
        return iqm(self.scores)

    def beats(self, other: "Method") -> Estimate:
        """Estimate the probability of improvement. A pair is resampled in one order, so its intervals mirror."""
        if self.label <= other.label:
            return probability_of_improvement(self.scores, other.scores)
        value, interval = other.beats(self)
        return Estimate(1 - value, interval and (abs(1 - interval[1]), abs(1 - interval[0])))


def compare_on(task: str, groups: Sequence[Group]) -> list[Method]:
    """Rank the groups that have a score on `task`, the best first."""
    return _ranked([_method({task: group}, {task: (0, 1)}) for group in groups if group.scores(task)])


def compare_over_tasks(tasks: Mapping[str, Sequence[Group]]) -> tuple[list[str], list[Method]]:
    """Choose the set of tasks that compares the most, and rank the methods that have them all.

    Both lists are empty unless two methods share two tasks.
    """
    methods: defaultdict[str, dict[str, Group]] = defaultdict(dict)
    for task, groups in tasks.items():
        for group in groups:
            if group.scores(task):
                methods[group.label][task] = group

    def covering(names: Sequence[str]) -> list[dict[str, Group]]:
        return [{name: method[name] for name in names} for method in methods.values() if method.keys() >= set(names)]

    choices = [list(method) for method in methods.values() if len(method) > 1 and len(covering(list(method))) > 1]
    if not choices:
        return [], []
    chosen = max(choices, key=lambda names: len(names) * len(covering(names)))
    scales = {task: _scale([score for group in tasks[task] for score in group.scores(task)]) for task in chosen}
    return chosen, _ranked([_method(method, scales) for method in covering(chosen)])


def _scale(scores: Sequence[float]) -> tuple[float, float]:
    """Find the zero and the unit that put the worst run at 0 and the best at 1. Where all tie, all are at 1."""
    unit = max(scores) - min(scores)
    return (min(scores), unit) if unit else (scores[0] - 1, 1)


def _method(groups: Mapping[str, Group], scales: Mapping[str, tuple[float, float]]) -> Method:
    scores = [[(score - scales[task][0]) / scales[task][1] for score in groups[task].scores(task)] for task in groups]
    finished = [run.is_finished for task, group in groups.items() for run in group.runs if task in run.scores]
    return Method(next(iter(groups.values())).label, list(groups.values()), scores, finished)


def _ranked(methods: list[Method]) -> list[Method]:
    return sorted(methods, key=lambda each: -float(f"{each.iqm.value:.12g}"))  # ties keep their order
