"""What is whole in a run's metrics, monitor and evaluation files. What is not is noted."""

import io
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sb3_ext.reports.curves import Curve
from sb3_ext.runs.metric_rows import LARGEST, is_drawable, metric_rows
from sb3_ext.storage.files import read_archive


def read_metrics(path: Path, keys: Collection[str], notes: list[str]) -> dict[str, Curve]:
    """Against steps, for those of `keys` that were logged."""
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


def read_monitor(path: Path, notes: list[str]) -> np.ndarray:
    """[episodes, 3]: the return, the length and the time of each."""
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


def read_evaluations(path: Path, n_tasks: int, notes: list[str]) -> dict[int, Curve]:
    """The mean return of each periodic evaluation, by the task's index. `n_tasks` is 0 for a run without `tasks`."""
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


@contextmanager
def _noting_errors(path: Path, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        notes.append(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}")


def _note_broken_rows(path: Path, n: int, notes: list[str]) -> None:
    if n:
        notes.append(f"{path}: {n:,} {'row is' if n == 1 else 'rows are'} half-written or damaged, and left out")
