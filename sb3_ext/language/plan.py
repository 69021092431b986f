"""What an instruction asks for: events in order, and events to avoid; and an episode's progress through it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sb3_ext.errors import InputError, did_you_mean

MAX_STAGES = 32
MAX_COUNT = 100
_FIELDS = ("stages", "avoid", "read_from")


@dataclass(frozen=True, init=False)
class Plan:
    """Stages to pass in order, and events to avoid throughout.

    A stage's events may happen in any order, and one that is listed three times must happen three times.
    A stage of one event may be written without its list: `Plan(["got the key", ["rang the bell", "lit the lamp"]])`.
    """

    stages: list[list[str]]
    avoid: list[str]
    read_from: str = field(compare=False)  # its sentence, if it had one: a note that nothing reads again

    def __init__(
        self, stages: Sequence[str | Sequence[str]] = (), avoid: str | Sequence[str] = (), read_from: str = ""
    ) -> None:
        if not isinstance(stages, list | tuple):
            raise InputError(f"a plan's stages are a list, not {stages!r:.80}")
        if len(stages) > MAX_STAGES:
            raise InputError(f"the plan has {len(stages)} stages; the limit is {MAX_STAGES}")
        object.__setattr__(self, "stages", [_descriptions(stage, "a stage") for stage in stages])
        object.__setattr__(self, "avoid", list(dict.fromkeys(_descriptions(avoid, "avoid"))))
        object.__setattr__(self, "read_from", str(read_from))
        self._check()

    def _check(self) -> None:
        if not all(self.stages) or not (self.stages or self.avoid):
            raise InputError("a plan needs a stage or something to avoid, and each stage needs an event")
        for stage in self.stages:
            event, count = Counter(stage).most_common(1)[0]
            if count > MAX_COUNT:
                raise InputError(f"the plan asks for {event!r} {count} times; the limit is {MAX_COUNT}")
            if both := [event for event in stage if event in self.avoid]:
                raise InputError(f"the plan both asks for and forbids {both[0]!r}")

    @property
    def events(self) -> list[str]:
        """Each event that the plan names, once, in order of appearance."""
        return list(dict.fromkeys([*(event for stage in self.stages for event in stage), *self.avoid]))

    @property
    def labels(self) -> list[str]:
        """Each stage as a line of text."""
        return [
            " and ".join(event if n == 1 else f"{event} ({n} times)" for event, n in Counter(stage).items())
            for stage in self.stages
        ]

    def __str__(self) -> str:
        numbered = [f"{number}. {label}" for number, label in enumerate(self.labels, 1)]
        return "\n".join([*numbered, *(f"Avoid: {event}" for event in self.avoid)])

    def to_dict(self) -> dict[str, object]:
        """The plan as YAML and JSON hold it."""
        origin = {"read_from": self.read_from} if self.read_from else {}
        return origin | {"stages": [list(stage) for stage in self.stages], "avoid": list(self.avoid)}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Plan":
        """The inverse of `to_dict`. Any field may be left out."""
        for key in fields:
            if key not in _FIELDS:
                raise InputError(f"a plan has stages and avoid, not {key!r}.{did_you_mean(str(key), _FIELDS)}")
        return cls(**{key: value for key, value in fields.items() if value is not None})


class Progress:
    """How far one episode has come through its plan. It only ever moves forward."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._enter(0)

    def _enter(self, stage: int) -> None:
        self.stage = stage  # the number of stages passed
        self.pending = Counter(self.plan.stages[stage] if stage < len(self.plan.stages) else ())

    @property
    def value(self) -> float:
        """The stages passed, and the share of the current stage's events that have happened."""
        return self.stage + (1 - self.pending.total() / len(self.plan.stages[self.stage]) if self.pending else 0)

    def advance(self, events: Iterable[str], deed: Callable[[str], Hashable]) -> None:
        """Count the events of one step. Those that describe the same `deed` count in one stage only."""
        unused = set(events)
        while due := unused.intersection(self.pending):
            done = set(map(deed, due))
            unused = {event for event in unused if deed(event) not in done}
            self.pending -= Counter(due)
            if self.pending:
                break
            self._enter(self.stage + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"plan": self.plan.to_dict(), "stage": self.stage, "pending": list(self.pending.elements())}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Progress":
        progress = cls(Plan.from_dict(state["plan"]))
        progress.stage, progress.pending = int(state["stage"]), Counter(state["pending"])
        return progress


def _descriptions(events: object, what: str) -> list[str]:
    listed = [events] if isinstance(events, str) else events
    if not isinstance(listed, list | tuple) or not all(isinstance(event, str) and event.strip() for event in listed):
        raise InputError(f"{what} is an event's description or a list of them, not {events!r:.80}")
    return list(listed)
