"""Groups ranked by their scores: on one task, or over several."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from sb3_ext.reports.estimates import Estimate, iqm, probability_of_improvement
from sb3_ext.reports.groups import Group


@dataclass
class Contender:
    label: str
    groups: list[Group]  # one for each task
    scores: list[list[float]]
    finished: list[bool]  # for each score

    @cached_property
    def iqm(self) -> Estimate:
        return iqm(self.scores)

    def beats(self, other: "Contender") -> Estimate:
        """A pair is resampled in one order, so that its two intervals mirror each other."""
        if self.label <= other.label:
            return probability_of_improvement(self.scores, other.scores)
        value, interval = other.beats(self)
        return Estimate(1 - value, interval and (abs(1 - interval[1]), abs(1 - interval[0])))


def compare_on(task: str, groups: Sequence[Group]) -> list[Contender]:
    """Those with a score, the best first."""
    return _ranked([_contender({task: group}, {task: (0, 1)}) for group in groups if group.scores(task)])


def compare_over_tasks(tasks: Mapping[str, Sequence[Group]]) -> tuple[list[str], list[Contender]]:
    """Of the sets of tasks that a method has, the one that compares the most. None, unless two methods share two."""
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
    return chosen, _ranked([_contender(method, scales) for method in covering(chosen)])


def _scale(scores: Sequence[float]) -> tuple[float, float]:
    """The zero and the unit that put the worst run at 0 and the best at 1. Where all tie, all are at 1."""
    unit = max(scores) - min(scores)
    return (min(scores), unit) if unit else (scores[0] - 1, 1)


def _contender(groups: Mapping[str, Group], scales: Mapping[str, tuple[float, float]]) -> Contender:
    scores = [[(score - scales[task][0]) / scales[task][1] for score in groups[task].scores(task)] for task in groups]
    finished = [run.is_finished for task, group in groups.items() for run in group.runs if task in run.scores]
    return Contender(next(iter(groups.values())).label, list(groups.values()), scores, finished)


def _ranked(contenders: list[Contender]) -> list[Contender]:
    return sorted(contenders, key=lambda each: -float(f"{each.iqm.value:.12g}"))  # ties keep their order
