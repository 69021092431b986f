"""The events of MiniGrid and BabyAI, read from the agent's own view, and that view as a policy's input.

The agent stands at the bottom centre of its view and faces up. Its own cell shows what it carries.
"""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ext.errors import InputError
from sb3_ext.language.events import EventSet, Step
from sb3_ext.language.minigrid import COLORS, OBJECTS, GridReader
from sb3_ext.language.plan import Plan
from sb3_ext.language.stage_view import Goal, StageView
from sb3_ext.storage.compiled import kernel

FORWARD, TOGGLE = 2, 5  # MiniGrid's actions
N_CODES, N_STATES = 16, 4  # room for its objects and their states
AGENT = 10  # its code for an object, which only a view of the whole grid has

# A cell's kind is one of these, or NOTHING. A *thing* is a kind with a colour: kind * len(COLORS) + colour.
KINDS = ("open door", "closed door", "locked door", "key", "ball", "box", "goal", "lava", "wall")
OPEN, CLOSED, LOCKED, KEY, BALL, BOX, GOAL, LAVA, WALL = range(len(KINDS))
NOTHING = -1
N_KINDS, N_COLORS, N_CARRIED, N_DIRECTIONS = len(KINDS), len(COLORS), 3, 4
N_CHANNELS = N_KINDS + 1
N_BLOCK_EXTRAS = N_KINDS + N_CARRIED + 1  # after its marks: what is ahead, what is carried, and the times pending

PICK_UP, DROP, GO_TO, OPEN_UP, UNLOCK, CLOSE, STEP_ON, PUT = range(8)
_SKILLS = {PICK_UP: 0, DROP: 1, GO_TO: 2, STEP_ON: 2, OPEN_UP: 3, UNLOCK: 3, CLOSE: 3, PUT: 4}
_DOORS = (OPEN, CLOSED, LOCKED)


class _Meaning(NamedTuple):
    """An event's verb, and the things that it may be done to, as sets of bits."""

    verb: int
    things: int
    next_to: int = 0


def _things(kinds: Sequence[int], color: str = "") -> int:
    return sum(1 << (kind * N_COLORS + index) for kind in kinds for index, c in enumerate(COLORS) if color in ("", c))


def _named(noun: str, kinds: Sequence[int]) -> dict[str, int]:
    return {f"the {color} {noun}" if color else f"the {noun}": _things(kinds, color) for color in ("", *COLORS)}


@cache
def _meanings() -> dict[str, _Meaning]:
    portable = _named("key", [KEY]) | _named("ball", [BALL]) | _named("box", [BOX])
    landmarks = portable | _named("door", _DOORS)
    verbs = [
        ("picked up", PICK_UP, portable),
        ("dropped", DROP, portable),
        ("went to", GO_TO, landmarks),
        ("opened", OPEN_UP, _named("door", [CLOSED, LOCKED]) | _named("box", [BOX])),
        ("unlocked", UNLOCK, _named("door", [LOCKED])),
        ("closed", CLOSE, _named("door", [OPEN])),
        ("reached", STEP_ON, {"the goal": _things([GOAL])}),
        ("stepped on", STEP_ON, {"lava": _things([LAVA])}),
    ]
    simple = {
        f"{words} {name}": _Meaning(verb, things) for words, verb, names in verbs for name, things in names.items()
    }
    pairs = product(portable.items(), landmarks.items())
    return simple | {f"put {a} next to {b}": _Meaning(PUT, moved, beside) for (a, moved), (b, beside) in pairs}


@cache
def _described(deed: int) -> tuple[str, ...]:
    """Every description that fits one result of `_detect`."""
    verb, thing, *neighbours = (byte - 1 for byte in deed.to_bytes(5, "little"))
    beside = sum({1 << neighbour for neighbour in neighbours if neighbour != NOTHING})
    return tuple(event for event, next_to in _done_to(verb, thing) if not next_to or next_to & beside)


@cache
def _done_to(verb: int, thing: int) -> list[tuple[str, int]]:
    """The events that `verb` on `thing` can be, each with what it must be put next to, if anything."""
    verbs = {verb} | {UNLOCK: {OPEN_UP}, DROP: {PUT}}.get(verb, set())
    meanings = sorted(_meanings().items())
    return [(event, each.next_to) for event, each in meanings if each.verb in verbs and each.things >> thing & 1]


class MiniGridEvents(EventSet):
    """Picking up, dropping, going to, opening, unlocking, closing and putting next to, by colour and kind of object."""

    def __init__(self) -> None:
        self.descriptions = tuple(_meanings())

    def attach(self, space: spaces.Space) -> None:
        self._grids = GridReader.of(space).read

    def check_observations(self, observations: Any) -> None:
        if (self._grids(observations)[..., 0] == AGENT).any():
            raise InputError("the minigrid events are read from the agent's own view: leave out FullyObsWrapper")

    def deed(self, event: str) -> int:
        return _meanings()[event].verb

    def implies(self, event: str, other: str) -> bool:
        this, that = _meanings()[event], _meanings()[other]
        fits_verb = this.verb == that.verb or (this.verb, that.verb) in [(UNLOCK, OPEN_UP), (PUT, DROP)]
        return fits_verb and not this.things & ~that.things and not (that.next_to and this.next_to & ~that.next_to)

    def detect(self, step: Step) -> Iterable[tuple[int, Sequence[str]]]:
        deeds = _detect(self._grids(step.observations), step.actions, self._grids(step.arrivals))
        return [(slot, _described(deed)) for slot, deed in enumerate(deeds.tolist()) if deed]

    def with_prerequisites(self, plan: Plan) -> Plan:
        """To be put somewhere, a thing must be picked up."""
        stages: list[list[str]] = []
        for stage in plan.stages:
            if len(stage) == 1 and (meaning := _meanings()[stage[0]]).verb == PUT and not _carries(stages, meaning):
                stages.append([_by_meaning()[_Meaning(PICK_UP, meaning.things)]])
            stages.append(stage)
        return Plan(stages, plan.avoid, plan.read_from)

    @property
    def n_skills(self) -> int:
        return len(set(_SKILLS.values()))

    def skill(self, event: str) -> int:
        return _SKILLS[_meanings()[event].verb]

    def view(self, space: spaces.Space, n_envs: int, n_blocks: int, plan: Plan | None) -> StageView:
        return MiniGridView(space, n_envs, n_blocks, shows_prohibitions=not plan or bool(plan.avoid))


@cache
def _by_meaning() -> dict[_Meaning, str]:
    return {meaning: description for description, meaning in _meanings().items()}


def _carries(stages: list[list[str]], put: _Meaning) -> bool:
    """Whether the last thing that `stages` pick up or let go of is the one to be put."""
    meanings = (_meanings()[event] for stage in reversed(stages) for event in stage)
    last = next((meaning for meaning in meanings if meaning.verb in (PICK_UP, DROP, PUT)), None)
    return last is not None and last.verb == PICK_UP and bool(last.things & put.things)


class MiniGridView:
    """The agent's view, one-hot by kind, and a block for each goal that marks the cells which the goal names.

    The view has one more channel, for the doors that the carried key fits, and the agent's direction if the env gives
    it. A block also has the kind of the cell ahead and of what is carried. Colours matter in no other way, so what is
    learned about the red ball holds for the blue one. An env in `OneHotView` keeps that view, with its colours.
    """

    def __init__(self, space: spaces.Space, n_envs: int, n_blocks: int, shows_prohibitions: bool) -> None:
        self._grids, side = GridReader.of(space)
        n_cells = side * side
        self._keeps_view = len(space.shape or ()) == 1
        self._view_size = spaces.flatdim(space) if self._keeps_view else n_cells * N_CHANNELS
        self._has_direction = isinstance(space, spaces.Dict) and "direction" in space.spaces
        self._goals = np.zeros((n_envs, n_blocks + shows_prohibitions, 3), np.int64)
        self._stages_passed = np.zeros(n_envs, np.uint8)
        size = self._view_size + self._goals.shape[1] * (n_cells + N_BLOCK_EXTRAS) + N_DIRECTIONS + 1
        self.space: spaces.Space = spaces.Box(0, 255, (size,), np.uint8)

    def set_goals(self, slot: int, goals: Sequence[Goal], stages_passed: int, avoid: Sequence[str]) -> None:
        self._goals[slot] = _goal_table(self._goals.shape[1], (*goals, *(Goal(-1, event) for event in avoid)))
        self._stages_passed[slot] = stages_passed

    def __call__(self, observations: Any, slots: np.ndarray) -> np.ndarray:
        directions = observations["direction"] if self._has_direction else np.full(len(slots), NOTHING)
        goals = self._goals, self._stages_passed
        shown = _draw(self._grids(observations), directions, slots, *goals, not self._keeps_view, self._view_size)
        if self._keeps_view:
            shown[:, : self._view_size] = observations
        return shown


@lru_cache(maxsize=4096)
def _goal_table(n_blocks: int, goals: tuple[Goal, ...]) -> np.ndarray:
    """For each block: the times pending, the things marked, and those marked instead while one of them is carried."""
    table = np.zeros((n_blocks, 3), np.int64)
    for block, event, times in goals:
        _, things, next_to = _meanings()[event] if event else (0, 0, 0)
        table[block, 0] = min(table[block, 0] + times, 255)
        table[block, 1:] |= things, next_to or things
    return table


def _kind_table() -> np.ndarray:
    """MiniGrid's codes for an object and its state, to our kind."""
    table = np.full((N_CODES, N_STATES), NOTHING, np.int8)
    for code, name in enumerate(OBJECTS, start=2):
        if name == "door":
            table[code, :3] = _DOORS
        elif name in KINDS:
            table[code] = KINDS.index(name)
    return table


_KIND_OF = _kind_table()


@kernel(entry=False, inline=True)
def _thing(grids: np.ndarray, env: int, x: int, y: int) -> int:
    kind = _KIND_OF[grids[env, x, y, 0] % N_CODES, grids[env, x, y, 2] % N_STATES]
    return NOTHING if kind == NOTHING else kind * N_COLORS + grids[env, x, y, 1] % N_COLORS


@kernel()
def _detect(before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each env 0, or its deed in five bytes: the verb, the thing and a dropped one's neighbours, each plus 1."""
    deeds = np.zeros(len(before), np.int64)
    x, y = before.shape[1] // 2, before.shape[2] - 1
    for env in range(len(before)):
        held, holds = _thing(before, env, x, y), _thing(after, env, x, y)
        faced, faces = _thing(before, env, x, y - 1), _thing(after, env, x, y - 1)
        verb, thing, kind = NOTHING, faced, faced // N_COLORS
        if held == NOTHING and holds != NOTHING:
            verb, thing = PICK_UP, holds
        elif held != NOTHING and holds == NOTHING:
            verb, thing = DROP, held
            for byte, (aside, ahead) in enumerate(((-1, 1), (1, 1), (0, 2))):
                deeds[env] |= (_thing(after, env, x + aside, y - ahead) + 1) << (8 * byte + 16)
        elif actions[env] == TOGGLE and faces != faced:
            verb = UNLOCK if kind == LOCKED else CLOSE if kind == OPEN else OPEN_UP
        elif actions[env] == FORWARD and GOAL <= kind <= LAVA:
            verb = STEP_ON
        elif OPEN <= faces // N_COLORS <= BOX and faces != faced:
            verb, thing = GO_TO, faces
        if verb != NOTHING:
            deeds[env] |= (verb + 1) | (thing + 1) << 8
    return deeds


@kernel()
def _draw(
    grids: np.ndarray,
    directions: np.ndarray,
    slots: np.ndarray,
    goals: np.ndarray,
    stages_passed: np.ndarray,
    draws_view: bool,
    first_block: int,
) -> np.ndarray:
    """The policy's observations, as `MiniGridView` lays them out."""
    _, width, height, _ = grids.shape
    n_cells = width * height
    block_size = n_cells + N_BLOCK_EXTRAS
    shown = np.zeros((len(slots), first_block + goals.shape[1] * block_size + N_DIRECTIONS + 1), np.uint8)
    cells, things = np.empty(n_cells, np.int64), np.empty(n_cells, np.int64)  # of what can be marked
    for env, slot in enumerate(slots):
        carried, ahead = _thing(grids, env, width // 2, height - 1), _thing(grids, env, width // 2, height - 2)
        n_things = 0
        for x in range(width):
            for y in range(height):
                kind, cell = _KIND_OF[grids[env, x, y, 0] % N_CODES, grids[env, x, y, 2] % N_STATES], x * height + y
                shown[env, cell * N_CHANNELS + max(kind, 0)] |= draws_view and kind != NOTHING
                if NOTHING < kind < WALL:
                    cells[n_things], things[n_things] = cell, _thing(grids, env, x, y)
                    n_things += 1
        for index in range(n_things if draws_view else 0):
            kind, color = divmod(things[index], N_COLORS)
            shown[env, cells[index] * N_CHANNELS + N_KINDS] = kind <= LOCKED and carried == KEY * N_COLORS + color
        for block in range(goals.shape[1]):
            times, marked = goals[slot, block, 0], goals[slot, block, 1]
            if not times:
                continue
            if carried != NOTHING and marked >> carried & 1:
                marked = goals[slot, block, 2]
            start = first_block + block * block_size
            for index in range(n_things):
                shown[env, start + cells[index]] = marked >> things[index] & 1
            if ahead != NOTHING:
                shown[env, start + n_cells + ahead // N_COLORS] = 1
            if KEY <= carried // N_COLORS <= BOX:
                shown[env, start + n_cells + N_KINDS + carried // N_COLORS - KEY] = 1
            shown[env, start + n_cells + N_KINDS + N_CARRIED] = times
        if 0 <= directions[env] < N_DIRECTIONS:
            shown[env, -2 - directions[env]] = 1
        shown[env, -1] = stages_passed[slot]
    return shown
