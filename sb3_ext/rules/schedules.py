"""Scheduled values. A schedule is a pure function of the clocks: it keeps no state and never compounds."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from stable_baselines3.common.utils import LinearSchedule

from sb3_ext.errors import OptionError
from sb3_ext.rules.validation import Choice, Finite, NonNegative, Positive, Share, build_choice, validated

ScheduleSpec = float | Choice | Callable[[float], float]


class Clocks(NamedTuple):
    """How far training has come, in each unit that a schedule can follow."""

    env_steps: int = 0
    gradient_steps: int = 0
    episodes: int = 0
    progress: float = 0.0  # the share of the run that is done


class Schedule:
    """A value as a function of the clocks. Give a subclass's import path as a schedule's `type`."""

    def __call__(self, clocks: Clocks) -> float:
        raise NotImplementedError

    def named_values(self) -> dict[str, float]:
        """The values that the settings name, to be checked against the range of the scheduled option."""
        return {name: getattr(self, name) for name in ("value", "start", "end") if hasattr(self, name)}


@dataclass
class Constant(Schedule):
    """The same value throughout."""

    value: Finite

    def __call__(self, clocks: Clocks) -> float:
        return self.value


@dataclass
class OfProgressRemaining(Schedule):
    """SB3's kind of schedule."""

    function: Callable[[float], float]

    def __call__(self, clocks: Clocks) -> float:
        return float(self.function(1 - clocks.progress))


@dataclass(kw_only=True)
class Timed(Schedule):
    """Holds its first value for `delay` ticks of `clock`, and never falls below `floor`."""

    clock: Literal["env_steps", "gradient_steps", "episodes"] = "env_steps"
    delay: NonNegative = 0
    floor: Finite | None = None

    def __call__(self, clocks: Clocks) -> float:
        value = self.at(max(getattr(clocks, self.clock) - self.delay, 0), clocks)
        return value if self.floor is None else max(value, self.floor)

    def at(self, ticks: float, clocks: Clocks) -> float:
        raise NotImplementedError


@dataclass(kw_only=True)
class Linear(Timed):
    """From `start` to `end` in `duration` ticks, or by `fraction` of the run, or over the whole run."""

    start: Finite
    end: Finite = 0.0
    duration: Positive | None = None
    fraction: Share | None = None

    def __post_init__(self) -> None:
        if self.duration is not None and self.fraction is not None:
            raise OptionError("fraction", "give either duration or fraction")
        if self.clock != "env_steps" and self.duration is None:
            raise OptionError("clock", f"the run's length in {self.clock} is not known, so give a duration")

    def at(self, ticks: float, clocks: Clocks) -> float:
        return self.start + (self.end - self.start) * self.share_done(ticks, clocks)

    def share_done(self, ticks: float, clocks: Clocks) -> float:
        if self.duration is not None:
            return min(ticks / self.duration, 1.0)
        if self.delay and not ticks:
            return 0.0
        delay = clocks.progress * self.delay / max(clocks.env_steps, 1)  # as a share of the run
        end = self.fraction or 1.0
        return 1.0 if clocks.progress >= end else (clocks.progress - delay) / (end - delay)


@dataclass(kw_only=True)
class Cosine(Linear):
    """As `Linear`, along half a cosine."""

    def at(self, ticks: float, clocks: Clocks) -> float:
        return self.end + (self.start - self.end) * _half_cosine(self.share_done(ticks, clocks))


@dataclass(kw_only=True)
class Exponential(Timed):
    """Shrinks smoothly, by the factor `rate` in `every` ticks."""

    start: Finite
    rate: Share
    every: Positive = 1

    def at(self, ticks: float, clocks: Clocks) -> float:
        return self.start * self.rate ** (ticks / self.every)


@dataclass(kw_only=True)
class StepDecay(Exponential):
    """Shrinks at once, by the factor `rate` after each `every` ticks."""

    def at(self, ticks: float, clocks: Clocks) -> float:
        return self.start * self.rate ** (ticks // self.every)


@dataclass(kw_only=True)
class Periodic(Timed):
    """A cosine from a peak down to `end` in each period; each peak stands `rate` times as far above `end`."""

    start: Finite
    period: Positive
    end: Finite = 0.0
    rate: Share = 1.0

    def at(self, ticks: float, clocks: Clocks) -> float:
        periods, share = divmod(ticks / self.period, 1)
        return self.end + (self.start - self.end) * self.rate**periods * _half_cosine(share)


@dataclass(kw_only=True)
class Piecewise(Timed):
    """Through `points`, each [tick, value]: in straight lines, or in steps without `interpolate`."""

    points: list[tuple[NonNegative, Finite]]
    interpolate: bool = True

    def __post_init__(self) -> None:
        if not self.points or any(left[0] >= right[0] for left, right in pairwise(self.points)):
            raise OptionError("points", "expected [tick, value] pairs whose ticks increase")

    def at(self, ticks: float, clocks: Clocks) -> float:
        times, values = zip(*self.points, strict=True)
        if self.interpolate:
            return float(np.interp(ticks, times, values))
        return values[max(sum(time <= ticks for time in times) - 1, 0)]

    def named_values(self) -> dict[str, float]:
        return {f"points.{index}": value for index, (_, value) in enumerate(self.points)}


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2


SCHEDULES: dict[str, type[Schedule]] = {
    "constant": Constant,
    "linear": Linear,
    "cosine": Cosine,
    "exponential": Exponential,
    "step": StepDecay,
    "periodic": Periodic,
    "piecewise": Piecewise,
}


def parse_schedule(key: str, spec: ScheduleSpec, within: object = NonNegative) -> Schedule:
    """A number, the zoo's `lin_<x>`, a mapping with `type`, or an SB3 schedule. `within` bounds its values."""
    if isinstance(spec, Schedule):
        return spec
    if callable(spec) and not isinstance(spec, SavedSchedule):
        return OfProgressRemaining(spec)
    if isinstance(spec, str) and spec.startswith("lin_"):
        spec = {"type": "linear", "start": spec.removeprefix("lin_")}
    if not isinstance(spec, Mapping):
        if isinstance(spec, str) and spec[:1].isalpha():
            raise OptionError(key, f"unknown schedule {spec!r}. Write a number, lin_<number> or a mapping with 'type'.")
        return Constant(validated(key, within, spec))
    schedule = build_choice(key, spec, SCHEDULES, Schedule)
    floor = getattr(schedule, "floor", None)
    for name, value in schedule.named_values().items():
        validated(f"{key}.{name}", within, value if floor is None else max(value, floor))
    return schedule


class ProgressSchedule:
    """A schedule for an algorithm that tells it only the progress remaining, as SB3's own do."""

    def __init__(self, key: str, spec: ScheduleSpec, total_steps: int) -> None:
        self.key, self.spec, self.total_steps = key, spec, total_steps
        self._schedule = parse_schedule(key, spec)
        if getattr(self._schedule, "clock", "env_steps") != "env_steps":
            raise OptionError(f"{key}.clock", "this algorithm can schedule only on env_steps")

    def __call__(self, progress_remaining: float) -> float:
        progress = 1 - progress_remaining
        return self._schedule(Clocks(env_steps=round(progress * self.total_steps), progress=min(progress, 1.0)))

    def __reduce__(self) -> tuple[object, ...]:
        if line := as_sb3_line(self._schedule):  # which then loads without this package
            return LinearSchedule, (line.start, line.end, line.end_fraction)
        return ProgressSchedule, (self.key, self.spec, self.total_steps)


class SavedSchedule(Mapping[str, object]):
    """A schedule in a saved model: to our algorithms the mapping that describes it, and to SB3's a callable.

    SB3 tells it only the progress remaining, so there its other clocks stay as they were at the save.
    """

    def __init__(self, spec: Mapping[str, object], total_steps: int, gradient_steps: int, episodes: int) -> None:
        self._spec, self._total_steps, self._counts = dict(spec), total_steps, (gradient_steps, episodes)
        self._schedule = parse_schedule("schedule", self._spec)

    def __call__(self, progress_remaining: float) -> float:
        progress = min(1 - progress_remaining, 1.0)
        return self._schedule(Clocks(round(progress * self._total_steps), *self._counts, progress))

    def __getitem__(self, name: str) -> object:
        return self._spec[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._spec)

    def __len__(self) -> int:
        return len(self._spec)

    def __reduce__(self) -> tuple[object, ...]:
        return SavedSchedule, (self._spec, self._total_steps, *self._counts)


def as_sb3_line(schedule: Schedule) -> LinearSchedule | None:
    """SB3's own schedule with the same values, if there is one."""
    match schedule:
        case Linear(duration=None, delay=0, floor=None) if type(schedule) is Linear:
            return LinearSchedule(schedule.start, schedule.end, schedule.fraction or 1.0)
    return None


def callable_for_sb3(key: str, spec: Choice, total_steps: int, clocks: Clocks) -> float | Callable[[float], float]:
    """What to save in the place of `spec`, so that SB3's `load` takes it as well as ours."""
    schedule = parse_schedule(key, spec)
    if line := as_sb3_line(schedule):
        return line
    if isinstance(spec, str):  # a number in quotes
        return schedule(clocks)
    return SavedSchedule(spec, total_steps, clocks.gradient_steps, clocks.episodes)
