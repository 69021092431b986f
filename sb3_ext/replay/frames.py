"""Stacked images with each frame stored once.

A transition holds the numbers of its frames in a pool. A frame is shared only with one that is equal byte for byte, so
what is read is what was written, whatever the padding, the number of channels in a frame or the way an episode ended.
"""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from sb3_ext.errors import InputError, OptionError

Place = int | tuple[np.ndarray, np.ndarray]  # in a buffer: a whole row, or rows and envs

_BLANK = 0  # the frame of zeros, which pads the start of an episode and stands in unwritten rows
_PAGES = 100  # for as many frames as transitions


class FramePool:
    """Frames by number, each freed when its last use is dropped. It grows by pages, so nothing is ever copied."""

    def __init__(self, frame_bytes: int, page_size: int) -> None:
        self._frame_bytes, self._page_size = frame_bytes, page_size
        self.pages: list[np.ndarray] = []
        self._uses: list[int] = []
        self._free: list[int] = []
        self.add(bytes(frame_bytes))

    def __getitem__(self, number: int) -> np.ndarray:
        page, row = divmod(number, self._page_size)
        return self.pages[page][row]

    def add(self, frame: bytes) -> int:
        number = self._free.pop() if self._free else self._new_number()
        self[number][:] = np.frombuffer(frame, np.uint8)
        return number

    def _new_number(self) -> int:
        self.grow_to(len(self._uses) // self._page_size + 1)
        self._uses.append(0)
        return len(self._uses) - 1

    def grow_to(self, n_pages: int) -> None:
        while len(self.pages) < n_pages:
            self.pages.append(np.zeros((self._page_size, self._frame_bytes), np.uint8))

    def replace_uses(self, old: list[int], new: list[int]) -> None:
        for number in new:
            self._uses[number] += 1
        for number in old:
            if number != _BLANK:
                self._uses[number] -= 1
                if not self._uses[number]:
                    self._free.append(number)

    def recount(self, numbers: np.ndarray) -> None:
        """`numbers` lists every use of a frame."""
        if not 0 <= numbers.min() <= numbers.max() < len(self.pages) * self._page_size:
            raise InputError("the stored replay buffer lacks some of its frames")
        uses = np.bincount(numbers.ravel())
        self._uses, self._free = uses.tolist(), (np.flatnonzero(uses[1:] == 0) + 1).tolist()


class FrameStorage:
    """Stores each frame once, for a Box whose first axis holds the frames, oldest first.

    :param insist: raise at observations that do not slide; otherwise they are stored whole, with one warning
    """

    rows_overwritten_ahead = 0

    def __init__(self, space: spaces.Box, n_rows: int, n_envs: int, insist: bool) -> None:
        self.shape, self.dtype, self._insist = space.shape, np.dtype(space.dtype), insist
        self.numbers = np.zeros((n_rows, n_envs, 2, self.shape[0]), np.int32)  # of an observation and of its successor
        self._frame_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._pool = FramePool(self._frame_bytes, max(n_rows * n_envs // _PAGES, 16))
        self._has_warned = False

    @property
    def observations(self) -> "Stacks":
        return Stacks(self, self.numbers[:, :, 0])

    @property
    def next_observations(self) -> "Stacks":
        return Stacks(self, self.numbers[:, :, 1])

    def write(self, at: Place, observations: object, next_observations: object, dones: np.ndarray) -> None:
        self.put(at, self.checked_frames(observations, next_observations, dones))

    def checked_frames(self, observations: object, next_observations: object, dones: np.ndarray) -> list[list[bytes]]:
        """For each transition, the frames of its observation and then those of its successor."""
        pairs = list(zip(self._split(observations), self._split(next_observations), strict=True))
        # Some callers give the next episode's first observation as the successor of a terminal state.
        if not all(done or _slides(*pair) for pair, done in zip(pairs, np.resize(dones, len(pairs)), strict=True)):
            self._report_not_sliding()
        return [stack + next_stack for stack, next_stack in pairs]

    def put(self, at: Place, transitions: list[list[bytes]]) -> None:
        places = zip(*at, strict=True) if isinstance(at, tuple) else ((at, env) for env in range(self.numbers.shape[1]))
        for (row, env), frames in zip(places, transitions, strict=True):
            self._write_one(row, env, frames)

    def _split(self, observations: object) -> list[list[bytes]]:
        stacks = np.asarray(observations, self.dtype).reshape(-1, *self.shape)
        return [[frame.tobytes() for frame in stack] for stack in stacks]

    def _write_one(self, row: int, env: int, frames: list[bytes]) -> None:
        pool = self._pool
        known = {pool[number].tobytes(): number for number in [*self.numbers[row - 1, env, 1].tolist(), _BLANK]}
        for frame in frames:
            if frame not in known:
                known[frame] = pool.add(frame)
        numbers, place = [known[frame] for frame in frames], self.numbers[row, env].reshape(-1)
        pool.replace_uses(place.tolist(), numbers)
        place[:] = numbers

    def _report_not_sliding(self) -> None:
        problem = f"observations of shape {self.shape} are not a stack of frames that slides along its first axis"
        if self._insist:
            raise OptionError("replay.share_frames", problem)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{problem}, so the replay buffer stores them whole", stacklevel=5)

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self.stack(self.numbers.reshape(-1, 2, self.shape[0])[indices, 0])

    def read_next(self, indices: np.ndarray) -> np.ndarray:
        return self.stack(self.numbers.reshape(-1, 2, self.shape[0])[indices, 1])

    def stack(self, numbers: np.ndarray) -> np.ndarray:
        frames = np.empty((numbers.size, self._frame_bytes), np.uint8)
        for position, number in enumerate(numbers.ravel().tolist()):
            frames[position] = self._pool[number]
        return frames.view(self.dtype).reshape(*numbers.shape, *self.shape[1:])

    def state_dict(self) -> dict[str, np.ndarray]:
        pages = {f"frames.{index}": page.reshape(-1) for index, page in enumerate(self._pool.pages)}
        return {"frame_numbers": self.numbers} | pages

    def make_room(self, names: Iterable[str]) -> None:
        self._pool.grow_to(sum(map(is_page, names)))

    def after_loading(self) -> None:
        self._pool.recount(self.numbers)


class Stacks:
    """Stands in for SB3's array of [row, env, ...], for reading. It rebuilds only what is asked for."""

    def __init__(self, storage: FrameStorage, numbers: np.ndarray) -> None:
        self._storage, self._numbers = storage, numbers
        self.shape, self.dtype = (*numbers.shape[:2], *storage.shape), storage.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        index = index if isinstance(index, tuple) else (index,)
        arrays = [np.asarray(part) for part in index if isinstance(part, np.ndarray | list)]
        n_axes = len(index) + sum(array.ndim - 1 for array in arrays if array.dtype == bool)
        if any(part is Ellipsis or part is None for part in index[:3]) or (arrays and n_axes > 3):
            chosen = np.asarray(self)[index]
        else:  # the numbers have the first three axes
            numbers = np.asarray(self._numbers[index[:3]])
            chosen = self._storage.stack(numbers)[(slice(None),) * numbers.ndim + index[3:]]
        if chosen.ndim and not arrays:  # a view in SB3's array, where a write would reach the buffer
            chosen.flags.writeable = False
        return chosen

    def __setitem__(self, index: object, values: object) -> None:
        raise OptionError("replay.share_frames", "set it to false to write into the buffer's observations")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._storage.stack(self._numbers), dtype)


def is_page(name: str) -> bool:
    """Whether an entry of a buffer's `state_dict` is a page of frames, of which there may be any number."""
    return name.rpartition("/")[2].startswith("frames.")


def _slides(stack: list[bytes], following: list[bytes]) -> bool:
    """By any number of channels, since a colour frame has three."""
    return any(stack[shift:] == following[:-shift] for shift in range(1, len(stack)))
