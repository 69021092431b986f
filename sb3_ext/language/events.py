"""What can happen in an env, in words, and how to tell that it just did."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from itertools import chain, product
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ext.envs.observations import rows
from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.language.plan import Plan
from sb3_ext.language.stage_view import BlockView, StageView
from sb3_ext.language.text import plain_sentence
from sb3_ext.storage.imports import import_object, is_import_path

BUILT_IN = {
    "minigrid": "sb3_ext.language.minigrid_events:MiniGridEvents",
    "montezuma": "sb3_ext.language.montezuma_events:MontezumaEvents",
}
MAX_EVENTS = 2000
# An `info` key that has not appeared is taken for a mistake after PATIENCE steps, or at the end of a shorter run.
PATIENCE, MIN_STEPS = 20_000, 1000

EventTest = str | Callable[[Any, Any, Any, dict[str, Any]], object]


class Step(NamedTuple):
    """One step of every env. Where an episode ended, `arrivals` has its last observation."""

    observations: Any
    actions: np.ndarray
    arrivals: Any
    infos: Sequence[dict[str, Any]]


class EventSet(ABC):
    """The events of one kind of env."""

    descriptions: tuple[str, ...]
    critic_scale = 1.0  # of an untrained critic's output; see `quieten_critic`

    @abstractmethod
    def detect(self, step: Step) -> Iterable[tuple[int, Sequence[str]]]:
        """The slot of each env in which something happened, with what did."""

    def attach(self, space: spaces.Space) -> None:  # noqa: B027
        """Prepare for the observations of `space`, or refuse them if the events cannot be told from them."""

    def check_observations(self, observations: Any) -> None:  # noqa: B027
        """Refuse what only the first observations show to be unfit."""

    def close(self) -> None:  # noqa: B027
        """The env has been closed."""

    def deed(self, event: str) -> Hashable:
        """The same for descriptions of one step that differ only in their detail."""
        return event

    def implies(self, event: str, other: str) -> bool:
        """Whether `other` happens whenever `event` does."""
        return event == other

    def with_prerequisites(self, plan: Plan) -> Plan:
        """`plan`, with the stages that its events need and that go without saying."""
        return plan

    @property
    def n_skills(self) -> int:
        return len(self.descriptions)

    def skill(self, event: str) -> int:
        """Where each episode has its own plan, events of one skill share a block of the observation."""
        return self.descriptions.index(event)

    def view(self, space: spaces.Space, n_envs: int, n_blocks: int, plan: Plan | None) -> StageView:
        """What the policy is shown. `plan` is None where each episode has its own."""
        return BlockView(space, n_envs, n_blocks, () if plan else self.descriptions)

    def check_plan(self, plan: Plan) -> Plan:
        for event in plan.events:
            if event not in self.descriptions:
                raise InputError(
                    f"the plan names {event!r}, which is no event.{did_you_mean(event, self.descriptions)}"
                )
        for event, forbidden in product(chain(*plan.stages), plan.avoid):
            if self.implies(event, forbidden):
                raise InputError(
                    f"the plan asks for {event!r}, which cannot happen without the forbidden {forbidden!r}"
                )
        return plan


Events = str | Mapping[str, EventTest] | Sequence[str] | EventSet


def event_set(events: Events) -> EventSet:
    """The set that is meant by a mapping, a list, the name of a built-in set, or the import path of one of those."""
    if isinstance(events, str):
        if events in BUILT_IN:
            return resolve_name(BUILT_IN[events])()
        if not is_import_path(events):
            hint = did_you_mean(events, BUILT_IN)
            raise OptionError("events", f"{events!r} is not {' or '.join(BUILT_IN)}, or an import path.{hint}")
        events = import_object(events)
    if isinstance(events, EventSet):
        return copy(events)
    if isinstance(events, Mapping):
        return DescribedEvents(events)
    if isinstance(events, list | tuple):
        return NamedEvents(events)
    raise OptionError("events", f"expected a mapping from descriptions to tests, or a list, not {events!r:.80}")


class _UsersEvents(EventSet):
    """Events that rely on keys of `info`. A key that the env never gives is reported once."""

    critic_scale = 0.01

    def __init__(self, descriptions: Sequence[str], keys: Iterable[str]) -> None:
        if not 1 <= len(descriptions) <= MAX_EVENTS:
            raise OptionError("events", f"expected between 1 and {MAX_EVENTS} events, not {len(descriptions)}")
        by_words: dict[str, str] = {}
        for description in descriptions:
            if (words := plain_sentence(description, "an event's description")) in by_words:
                raise OptionError("events", f"{by_words[words]!r} and {description!r} have the same words")
            by_words[words] = description
        self.descriptions = tuple(descriptions)
        self._unseen_keys, self._seen_keys, self._steps = frozenset(keys), frozenset[str](), 0

    def _watch_keys(self, infos: Sequence[dict[str, Any]]) -> None:
        if not self._unseen_keys:
            return
        self._seen_keys = self._seen_keys.union(*infos)
        self._unseen_keys -= self._seen_keys
        self._steps += len(infos)
        if self._steps >= PATIENCE:
            self._report_unseen_keys()

    def close(self) -> None:
        self._report_unseen_keys()

    def _report_unseen_keys(self) -> None:
        if self._steps >= MIN_STEPS:
            for key in sorted(self._unseen_keys):
                hint = did_you_mean(key, map(str, self._seen_keys))
                warnings.warn(
                    f"events: the env's info has had no {key!r} in {self._steps:,} steps.{hint}", stacklevel=2
                )
            self._unseen_keys = frozenset()


class DescribedEvents(_UsersEvents):
    """Each event has a key of `info` that is true on its step, or a function of (obs, action, next_obs, info)."""

    def __init__(self, tests: Mapping[str, EventTest]) -> None:
        for description, test in tests.items():
            if not (isinstance(test, str) or callable(test)):
                raise OptionError("events", f"{description!r} needs a key of info or a function, not {test!r:.80}")
        self._keys = {event: test for event, test in tests.items() if isinstance(test, str)}
        self._functions = {event: test for event, test in tests.items() if not isinstance(test, str)}
        super().__init__(list(tests), self._keys.values())

    def detect(self, step: Step) -> Iterable[tuple[int, Sequence[str]]]:
        self._watch_keys(step.infos)
        for slot, info in enumerate(step.infos):
            happened = [event for event, key in self._keys.items() if info.get(key)]
            if self._functions:
                arguments = rows(step.observations, slot), step.actions[slot], rows(step.arrivals, slot), info
                happened.extend(event for event in self._functions if self._test(event, arguments))
            if happened:
                yield slot, happened

    def _test(self, event: str, arguments: tuple[Any, Any, Any, dict[str, Any]]) -> bool:
        try:
            return bool(self._functions[event](*arguments))
        except Exception as error:
            raise InputError(
                f"the test for {event!r}, called with (obs, action, next_obs, info), "
                f"raised {type(error).__name__}: {error}"
            ) from error


class NamedEvents(_UsersEvents):
    """The env lists the descriptions of what happened in `info["events"]`."""

    def __init__(self, descriptions: Sequence[str]) -> None:
        super().__init__(descriptions, ["events"])
        self._known = frozenset(descriptions)

    def detect(self, step: Step) -> Iterable[tuple[int, Sequence[str]]]:
        self._watch_keys(step.infos)
        for slot, info in enumerate(step.infos):
            named = info.get("events")
            if named is not None and len(named):
                happened = [named] if isinstance(named, str) else sorted(map(str, named))
                for unknown in set(happened) - self._known:
                    hint = did_you_mean(unknown, self.descriptions)
                    warnings.warn(f"events: the env names {unknown!r}, which is not listed.{hint}", stacklevel=2)
                    self._known |= {unknown}
                yield slot, happened
