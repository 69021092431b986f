"""The events of MiniGrid and BabyAI, read from the agent's own view, and that view as a policy's input.

The agent stands at the bottom centre of its view and faces up. Its own cell shows what it carries.
"""

from collections.abc import Iterable, Sequence, Set
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ext.errors import InputError
from sb3_ext.language.events import EventSet, Step
from sb3_ext.language.minigrid import COLORS, OBJECTS, grid_codes
from sb3_ext.language.plan import Plan
from sb3_ext.language.stage_view import Goal, StageView
from sb3_ext.storage.compiled import kernel

FORWARD, TOGGLE = 2, 5  # MiniGrid's actions
AGENT = 10  # its code for an object, which only a view of the whole grid has

# A cell's kind is one of these, or NOTHING. A *thing* is a kind with a colour: kind * len(COLORS) + colour.
KINDS = ("open door", "closed door", "locked door", "key", "ball", "box", "goal", "lava", "wall")
OPEN, CLOSED, LOCKED, KEY, BALL, BOX, GOAL, LAVA, WALL = range(len(KINDS))
NOTHING = -1
N_KINDS, N_COLORS, N_CARRIED, N_DIRECTIONS = len(KINDS), len(COLORS), 3, 4
N_CHANNELS = N_KINDS + 1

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
def _described(verb: int, thing: int, *neighbours: int) -> frozenset[str]:
    """Every description that fits one row of `_detect`."""
    verbs = {verb} | {UNLOCK: {OPEN_UP}, DROP: {PUT}}.get(verb, set())
    beside = sum({1 << neighbour for neighbour in neighbours if neighbour != NOTHING})
    return frozenset(
        description
        for description, meaning in _meanings().items()
        if meaning.verb in verbs and meaning.things >> thing & 1 and (meaning.verb != PUT or meaning.next_to & beside)
    )


class MiniGridEvents(EventSet):
    """Picking up, dropping, going to, opening, unlocking, closing and putting next to, by colour and kind of object."""

    def __init__(self) -> None:
        self.descriptions = tuple(_meanings())

    def check_env(self, space: spaces.Space) -> None:
        grid_codes(_blank_batch(space))

    def check_observations(self, observations: Any) -> None:
        if (grid_codes(observations)[..., 0] == AGENT).any():
            raise InputError("the minigrid events are read from the agent's own view: leave out FullyObsWrapper")

    def deed(self, event: str) -> int:
        return _meanings()[event].verb

    def implies(self, event: str, other: str) -> bool:
        this, that = _meanings()[event], _meanings()[other]
        fits_verb = this.verb == that.verb or (this.verb, that.verb) in [(UNLOCK, OPEN_UP), (PUT, DROP)]
        return fits_verb and not this.things & ~that.things and not (that.next_to and this.next_to & ~that.next_to)

    def detect(self, step: Step) -> Iterable[tuple[int, Set[str]]]:
        found = _detect(grid_codes(step.observations), step.actions, grid_codes(step.arrivals))
        return [(row[0], _described(*row[1:])) for row in found.tolist()]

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


def _blank_batch(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _blank_batch(part) for key, part in space.items()}
    return np.zeros((1, *(space.shape or ())), space.dtype)


class MiniGridView:
    """The agent's view, one-hot by kind, and a block for each goal that marks the cells which the goal names.

    The view has one more channel, for the doors that the carried key fits, and the agent's direction if the env gives
    it. A block also has the kind of the cell ahead and of what is carried. Colours matter in no other way, so what is
    learned about the red ball holds for the blue one. An env in `OneHotView` keeps that view, with its colours.
    """

    def __init__(self, space: spaces.Space, n_envs: int, n_blocks: int, shows_prohibitions: bool) -> None:
        n_cells = grid_codes(_blank_batch(space))[0, ..., 0].size
        self._keeps_view = len(space.shape or ()) == 1
        self._view_size = spaces.flatdim(space) if self._keeps_view else n_cells * N_CHANNELS
        self._has_direction = isinstance(space, spaces.Dict) and "direction" in space.spaces
        # For each block: the times pending, the things marked, and those marked instead while one of them is carried.
        self._goals = np.zeros((n_envs, n_blocks + shows_prohibitions, 3), np.int64)
        self._stages_passed = np.zeros(n_envs, np.uint8)
        self._size = self._view_size + self._goals.shape[1] * (n_cells + N_KINDS + N_CARRIED + 1) + N_DIRECTIONS + 1
        self.space: spaces.Space = spaces.Box(0, 255, (self._size,), np.uint8)

    def set_goals(self, slot: int, goals: Sequence[Goal], stages_passed: int, avoid: Sequence[str]) -> None:
        blocks = [[0, 0, 0] for _ in range(self._goals.shape[1])]
        for block, event, times in [*goals, *(Goal(-1, event) for event in avoid)]:
            _, things, next_to = _meanings()[event] if event else (0, 0, 0)
            old = blocks[block]
            blocks[block] = [min(old[0] + times, 255), old[1] | things, old[2] | (next_to or things)]
        self._goals[slot], self._stages_passed[slot] = blocks, stages_passed

    def __call__(self, observations: Any, slots: np.ndarray) -> np.ndarray:
        shown = np.zeros((len(slots), self._size), np.uint8)
        if self._keeps_view:
            shown[:, : self._view_size] = observations
        grids = grid_codes(observations)
        directions = observations["direction"] if self._has_direction else np.full(len(slots), NOTHING)
        _draw(grids, directions, slots, self._goals, self._stages_passed, not self._keeps_view, self._view_size, shown)
        return shown


def _kind_table() -> np.ndarray:
    """MiniGrid's codes for an object and its state, to our kind."""
    table = np.full((256, 256), NOTHING, np.int8)
    for code, name in enumerate(OBJECTS, start=2):
        if name == "door":
            table[code, :3] = _DOORS
        elif name in KINDS:
            table[code] = KINDS.index(name)
    return table


_KIND_OF = _kind_table()


@kernel(entry=False, inline=True)
def _thing(grids: np.ndarray, env: int, x: int, y: int) -> int:
    kind = _KIND_OF[grids[env, x, y, 0], grids[env, x, y, 2]]
    return NOTHING if kind == NOTHING else kind * N_COLORS + grids[env, x, y, 1] % N_COLORS


@kernel()
def _detect(before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> np.ndarray:
    """A row for each env in which something happened: its slot, the verb, the thing, and a dropped one's neighbours."""
    found, n_found = np.full((len(before), 6), NOTHING, np.int64), 0
    x, y = before.shape[1] // 2, before.shape[2] - 1
    for env in range(len(before)):
        held, holds = _thing(before, env, x, y), _thing(after, env, x, y)
        faced, faces = _thing(before, env, x, y - 1), _thing(after, env, x, y - 1)
        verb, thing, kind = NOTHING, faced, faced // N_COLORS
        if held == NOTHING and holds != NOTHING:
            verb, thing = PICK_UP, holds
        elif held != NOTHING and holds == NOTHING:
            verb, thing = DROP, held
            found[n_found, 3], found[n_found, 4] = _thing(after, env, x - 1, y - 1), _thing(after, env, x + 1, y - 1)
            found[n_found, 5] = _thing(after, env, x, y - 2)
        elif actions[env] == TOGGLE and faces != faced:
            verb = UNLOCK if kind == LOCKED else CLOSE if kind == OPEN else OPEN_UP
        elif actions[env] == FORWARD and GOAL <= kind <= LAVA:
            verb = STEP_ON
        elif OPEN <= faces // N_COLORS <= BOX and faces != faced:
            verb, thing = GO_TO, faces
        if verb != NOTHING:
            found[n_found, 0], found[n_found, 1], found[n_found, 2] = env, verb, thing
            n_found += 1
    return found[:n_found]


@kernel()
def _draw(
    grids: np.ndarray,
    directions: np.ndarray,
    slots: np.ndarray,
    goals: np.ndarray,
    stages_passed: np.ndarray,
    draws_view: bool,
    first_block: int,
    shown: np.ndarray,
) -> None:
    _, width, height, _ = grids.shape
    n_cells, own_cell = width * height, width // 2 * height + height - 1
    things = np.empty(n_cells, np.int64)
    for env, slot in enumerate(slots):
        for x in range(width):
            for y in range(height):
                things[x * height + y] = _thing(grids, env, x, y)
        carried, ahead = things[own_cell], things[own_cell - 1]
        for cell in range(n_cells if draws_view else 0):
            if things[cell] != NOTHING:
                kind, color = divmod(things[cell], N_COLORS)
                shown[env, cell * N_CHANNELS + kind] = 1
                shown[env, cell * N_CHANNELS + N_KINDS] = kind <= LOCKED and carried == KEY * N_COLORS + color
        for block in range(goals.shape[1]):
            times, marked = goals[slot, block, 0], goals[slot, block, 1]
            if not times:
                continue
            if carried != NOTHING and marked >> carried & 1:
                marked = goals[slot, block, 2]
            start = first_block + block * (n_cells + N_KINDS + N_CARRIED + 1)
            for cell in range(n_cells):
                shown[env, start + cell] = things[cell] != NOTHING and marked >> things[cell] & 1
            if ahead != NOTHING:
                shown[env, start + n_cells + ahead // N_COLORS] = 1
            if KEY <= carried // N_COLORS <= BOX:
                shown[env, start + n_cells + N_KINDS + carried // N_COLORS - KEY] = 1
            shown[env, start + n_cells + N_KINDS + N_CARRIED] = times
        if 0 <= directions[env] < N_DIRECTIONS:
            shown[env, -2 - directions[env]] = 1
        shown[env, -1] = stages_passed[slot]
