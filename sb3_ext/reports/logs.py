"""Reading a run's metrics, evaluations and monitor files. What is not whole is left out, and noted."""

import io
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sb3_ext.reports.estimates import Curve
from sb3_ext.runs.metric_rows import LARGEST, is_drawable, metric_rows
from sb3_ext.storage.files import read_archive


def read_metrics(path: Path, keys: Collection[str], notes: list[str]) -> dict[str, Curve]:
    """Read a curve against steps for each of `keys` that was logged."""
    pairs: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    n_broken = 0
    with _noting_errors(path, notes):
        for row in metric_rows(path) if path.is_file() else ():
            if row is None:
                n_broken += 1
                continue
            for key in keys:
                if key in row and is_drawable(value := row[key]):
                    pairs[key].extend((row["step"], value))
    _note_broken_rows(path, n_broken, notes)
    return {key: Curve(*np.reshape(flat, (-1, 2)).T) for key, flat in pairs.items()}


def read_evaluations(path: Path, n_tasks: int, notes: list[str]) -> dict[int, Curve]:
    """Read each periodic evaluation's mean return, by task index. `n_tasks` is 0 for a run without `tasks`."""
    curves = {}
    with _noting_errors(path, notes):
        if path.is_file():
            members = read_archive(path)
            steps = _numbers(members, "timesteps").ravel()
            for index, name in enumerate([f"results_{task}" for task in range(n_tasks)] or ["results"]):
                returns = _numbers(members, name).reshape(len(steps), -1)  # rows of fewer episodes end in NaN
                means = np.ma.masked_invalid(returns).mean(axis=1).filled(np.nan)
                if (is_whole := (np.abs([steps, means]) < LARGEST).all(axis=0)).any():
                    curves[index] = Curve(steps[is_whole], means[is_whole])
    return curves


def _numbers(members: dict[str, bytes], name: str) -> np.ndarray:
    if (contents := members.get(f"{name}.npy")) is None:
        raise ValueError(f"it has no {name}")
    try:
        return np.lib.format.read_array(io.BytesIO(contents), allow_pickle=False).astype(float)
    except Exception as error:  # a damaged header can raise nearly anything
        raise ValueError(f"{name} is not an array of numbers") from error


class Episodes(NamedTuple):
    """A run's training episodes, in the order in which they ended. `steps` counts those of all its envs."""

    returns: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray
    tasks: np.ndarray
    longest: float  # in the same steps

    @classmethod
    def read(cls, run: Path, n_envs: int, env_tasks: list[int], asynchronous: bool, notes: list[str]) -> "Episodes":
        """Merge the monitor files. Where the envs step together, each tells the run's steps without the others.

        `env_tasks` has the task of each of the `n_envs` envs, and starts over if it is shorter.
        """
        files = {path: path.name.partition(".")[0] for path in sorted(run.glob("*.monitor.csv")) if path.is_file()}
        n_slots, tables = max(n_envs, len(files)), [np.empty((0, 5))]
        for path, slot in files.items():
            returns, lengths, seconds = _read_monitor(path, notes).T
            task = np.full(len(returns), env_tasks[int(slot) % len(env_tasks)] if slot.isdecimal() else 0)
            tables.append(np.column_stack([returns, n_slots * lengths.cumsum(), seconds, task, n_slots * lengths]))
        table = np.concatenate(tables)
        returns, steps, seconds, tasks, lengths = table[table[:, 2 if asynchronous else 1].argsort(kind="stable")].T
        if asynchronous:  # each at its own pace, so only their clock puts them in order
            steps = lengths.cumsum() / n_slots
        return cls(returns, steps, seconds - seconds.min(initial=np.inf), tasks, lengths.max(initial=0))

    @property
    def last_step(self) -> float:
        return float(self.steps.max(initial=0))

    def in_agent_steps(self, steps_taken: float) -> "Episodes":
        """Convert frames to steps. Monitor counts frames under a wrapper that repeats actions, as Atari's does."""
        repeats = max(round(self.last_step / steps_taken), 1) if steps_taken >= 1 else 1
        return self._replace(steps=self.steps / repeats, longest=self.longest / repeats)

    def without_pauses(self, elapsed: Curve) -> "Episodes":
        """Take out the waits for a resume. Monitor's clock runs on there; SB3's, in `elapsed`, starts again."""
        seconds = self.seconds.copy()
        for row in np.flatnonzero(np.diff(elapsed.y) < 0):
            first = max(int(np.searchsorted(self.steps, elapsed.x[row])) - 1, 0)
            last = int(np.searchsorted(self.steps, elapsed.x[row + 1], side="right"))
            if len(gaps := np.diff(seconds[first : last + 1])):
                seconds[first + gaps.argmax() + 1 :] -= gaps.max()
        return self._replace(seconds=seconds)


def _read_monitor(path: Path, notes: list[str]) -> np.ndarray:
    """Read the return, the length and the time of each episode. [episodes, 3]."""
    flat, n_broken = array("d"), 0
    with _noting_errors(path, notes), path.open("rb") as file:
        for line in file:
            if line.startswith((b"#", b"r,l,t")) or line.isspace():
                continue
            try:
                episode_return, length, seconds = map(float, line.split(b",", 3)[:3])
            except ValueError:
                n_broken += 1
                continue
            if line.endswith(b"\n"):
                flat.extend((episode_return, length, seconds))
            else:  # its last number may be cut short
                n_broken += 1
    episodes = np.reshape(flat, (-1, 3))
    is_whole = (np.abs(episodes) < LARGEST).all(axis=1)
    _note_broken_rows(path, n_broken + int((~is_whole).sum()), notes)
    return episodes[is_whole]


@contextmanager
def _noting_errors(path: Path, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        notes.append(f"{path} cannot be read: {error.strerror or error}")
    except ValueError as error:
        notes.append(f"{path} cannot be read: {error}")


def _note_broken_rows(path: Path, n: int, notes: list[str]) -> None:
    if n:
        notes.append(f"{path}: {n:,} {'row is' if n == 1 else 'rows are'} half-written or damaged, and left out")
