"""The events of Montezuma's Revenge, read from the console's RAM."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ext.envs.montezuma import RAM_SIZE, ROOM, SPARE_LIVES, X, Y
from sb3_ext.errors import InputError
from sb3_ext.language.events import EventSet, Step

SCORE, SKULL_X, DYING, INVENTORY, JUMP, FALL = slice(19, 22), 47, 55, 65, 86, 88  # addresses in RAM
KEYS, SWORDS, TORCH, AMULET = 0b00011110, 0b01100000, 0b10000000, 0b00000001  # bits of the inventory
FIRST_ROOM, NOT_JUMPING = 1, 255
FLOOR, LEDGES, TOP = 148, 192, 235  # heights in the first room
SKULL_OFFSET, SKULL_REACH = 33, 10  # the skull's byte counts from another origin than the player's


class _Player(NamedTuple):
    room: int
    x: int
    y: int
    has_footing: bool  # standing or climbing, alive
    skull_x: int
    lives: int
    inventory: int
    score: list[int]  # its digits, in pairs

    @classmethod
    def of(cls, ram: list[int]) -> "_Player":
        has_footing = ram[JUMP] == NOT_JUMPING and not ram[FALL] and not ram[DYING]
        skull_x = ram[SKULL_X] + SKULL_OFFSET
        return cls(ram[ROOM], ram[X], ram[Y], has_footing, skull_x, ram[SPARE_LIVES], ram[INVENTORY], ram[SCORE])

    def is_at(self, x: range, y: range) -> bool:
        return self.room == FIRST_ROOM and self.has_footing and self.x in x and self.y in y

    def count(self, items: int) -> int:
        return (self.inventory & items).bit_count()


_Test = Callable[[_Player, _Player], bool]


def _arrived(x: range, y: range) -> _Test:
    return lambda before, after: after.is_at(x, y) and not before.is_at(x, y)


def _climbed(x: int, start: int, end: int) -> _Test:
    rungs, foot = range(min(start, end) + 1, max(start, end)), range(end, end + 1)
    return lambda before, after: before.is_at(range(x, x + 1), rungs) and after.is_at(range(x - 4, x + 5), foot)


def _gained(items: int) -> _Test:
    return lambda before, after: after.count(items) > before.count(items)


def _is_past_the_skull(player: _Player) -> bool:
    return player.is_at(range(player.skull_x - SKULL_REACH), range(FLOOR, FLOOR + 1))


_LADDERS = {"left": (21, FLOOR, LEDGES), "middle": (77, LEDGES, TOP), "right": (133, FLOOR, LEDGES)}
_TESTS: dict[str, _Test] = {
    **{f"climbed down the {name} ladder": _climbed(x, top, foot) for name, (x, foot, top) in _LADDERS.items()},
    **{f"climbed up the {name} ladder": _climbed(x, foot, top) for name, (x, foot, top) in _LADDERS.items()},
    "jumped onto the rope": _arrived(range(107, 112), range(FLOOR + 1, TOP)),
    "reached the right ledge": _arrived(range(118, 160), range(LEDGES, LEDGES + 1)),
    "passed the skull": lambda before, after: _is_past_the_skull(after) and not _is_past_the_skull(before),
    "picked up the key": _gained(KEYS),
    "picked up the sword": _gained(SWORDS),
    "picked up the torch": _gained(TORCH),
    "picked up the amulet": _gained(AMULET),
    "opened a door": lambda before, after: after.count(KEYS) < before.count(KEYS),
    "entered another room": lambda before, after: after.room != before.room,
    "scored points": lambda before, after: after.score > before.score,
    "lost a life": lambda before, after: after.lives < before.lives,
}


class MontezumaEvents(EventSet):
    """Items, doors, rooms, points and lives anywhere in the game, and the landmarks of its first room."""

    descriptions = tuple(_TESTS)

    def attach(self, space: spaces.Space) -> None:
        if space.shape not in [(RAM_SIZE,), (RAM_SIZE + 2,)]:
            raise InputError(f"the montezuma events are read from RAM, not {space}: make the env with obs_type='ram'")

    def detect(self, step: Step) -> Iterable[tuple[int, Sequence[str]]]:
        for slot, pair in enumerate(zip(_ram(step.observations), _ram(step.arrivals), strict=True)):
            before, after = map(_Player.of, pair)
            if happened := [event for event, test in _TESTS.items() if test(before, after)]:
                yield slot, happened


def _ram(observations: np.ndarray) -> list[list[int]]:
    """ALE gives the bytes, and `MontezumaTask` the bytes over 255."""
    ram = observations[:, :RAM_SIZE]
    return (ram if ram.dtype == np.uint8 else np.rint(ram * 255).astype(int)).tolist()
