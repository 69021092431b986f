"""Dumping a replay buffer's transitions to an HDF5 file, and preloading them into a buffer of any shape.

A file holds a description, and tables with a row for each transition: env after env, oldest first. Transitions pass a
block at a time. docs/replay.md describes the format.
"""

import json
import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import h5py
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_ext.envs.tasks import are_in_turn, tasks_in_turn
from sb3_ext.errors import InputError
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.storage import Observations
from sb3_ext.storage import hdf5

FORMAT = 2  # adds `env_tasks`; a buffer whose envs have the tasks in turn is still written in format 1
FORMAT_KEY, DESCRIPTION_KEY = "sb3_ext_replay_format", "description"
_BLOCK_BYTES = 2**25  # of transitions in memory at a time
_REDRAWN = "columns/head_masks"  # the buffer draws them itself where they are missing, or of another ensemble

Block = dict[str, np.ndarray]  # by table, each as [row, env, ...]


class Table(NamedTuple):
    """The shape and type of a row, and for indices and flags their bounds."""

    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray | int | None = None
    high: np.ndarray | int | None = None

    def admits(self, rows: np.ndarray) -> bool:
        if self.low is not None and self.high is not None:
            return bool(((rows >= self.low) & (rows <= self.high)).all())
        return self.dtype.kind != "f" or bool(np.isfinite(rows).all())


class Segment(NamedTuple):
    """Consecutive rows of a file, all played by one env."""

    start: int
    stop: int


# What a file holds


def _tables_of(buffer: ReplayBuffer) -> dict[str, Table]:
    """List the tables that hold a buffer, by their names in the file."""
    space, flag = buffer.observation_space, Table((), np.dtype(np.uint8), 0, 1)
    parts = space.items() if isinstance(space, spaces.Dict) else [(None, space)]
    tables = {
        _table_name(group, key): _table(get_obs_shape(part), part.dtype, part)  # type: ignore[arg-type]
        for group in ("observations", "next_observations")
        for key, part in parts
    }
    tables["actions"] = _table((buffer.action_dim,), buffer.actions.dtype, buffer.action_space)
    tables |= {"rewards": Table((), np.dtype(np.float32)), "dones": flag, "timeouts": flag}
    columns = _named("columns", buffer.columns)
    return tables | {name: _table(column.shape[2:], column.dtype) for name, column in columns.items()}


def _table_name(group: str, key: str | None) -> str:
    """Name the table of one part of a group. Keys are escaped, since HDF5 would take a slash or a dot for a path."""
    return group if key is None else f"{group}/{quote(str(key), safe='').replace('.', '%2E') or '%'}"


def _named(group: str, parts: Observations) -> dict[str, np.ndarray]:
    return {_table_name(group, key): part for key, part in parts.items()} if isinstance(parts, dict) else {group: parts}


def _rows_in_a_block(tables: Mapping[str, Table]) -> int:
    """Choose how many transitions pass at a time: a power of two, so that chunks of many sizes divide it."""
    row_bytes = sum(math.prod(table.shape) * table.dtype.itemsize for table in tables.values())
    return 2 ** int(math.log2(max(_BLOCK_BYTES // row_bytes, 1)))


def _describe(buffer: ReplayBuffer, task_names: Sequence[str]) -> dict[str, object]:
    """Describe what a file and a buffer must have in common, as JSON would read it back."""
    return {
        "observation_space": _describe_space(buffer.observation_space),
        "action_space": _describe_space(buffer.action_space),
        "tasks": list(task_names),
        "layout": "joint" if buffer.is_joint else "separate",
    }


def _table(shape: tuple[int, ...], dtype: DTypeLike, space: spaces.Space | None = None) -> Table:
    dtype = np.dtype(dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return Table(shape, dtype, np.ravel(space.start), np.ravel(space.start + (sizes - 1)))
    if dtype.kind == "b":
        return Table(shape, np.dtype(np.uint8), 0, 1)
    return Table(shape, dtype, 0, 1) if isinstance(space, spaces.MultiBinary) else Table(shape, dtype)


def _describe_space(space: spaces.Space) -> dict[str, object]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {str(key): _describe_space(part) for key, part in space.items()}}
    kinds = {
        spaces.Box: ("low", "high"),
        spaces.Discrete: ("n", "start"),
        spaces.MultiDiscrete: ("nvec", "start"),
        spaces.MultiBinary: (),
    }
    kind = next(kind for kind in kinds if isinstance(space, kind))
    numbers = {name: _compact(getattr(space, name)) for name in kinds[kind]}
    shape, dtype = list(map(int, space.shape or ())), np.dtype(space.dtype).name
    return {"type": kind.__name__, "shape": shape, "dtype": dtype, **numbers}


def _compact(numbers: ArrayLike) -> object:
    """One number where all are alike, as an image's bounds are. JSON has no infinity, so that is None."""
    values = [None if math.isinf(value) else value for value in np.ravel(numbers).tolist()]
    return values[0] if len(set(values)) == 1 else values


# Dumping


def dump(buffer: ReplayBuffer, path: str | Path, task_names: Sequence[str] = ()) -> int:
    """Write the buffer's transitions to a file, and return their number."""
    written, capacity, n_rows = buffer.extent()
    written = written.repeat(buffer.n_envs // len(written))  # envs that act together are counted as one
    lengths = np.minimum(written, capacity)
    ends, tables = lengths.cumsum(), _tables_of(buffer)
    total, block = int(ends[-1]), _rows_in_a_block(tables)
    version, description = 1, _describe(buffer, task_names) | {"lengths": lengths.tolist()}
    if not are_in_turn(buffer.env_tasks, buffer.n_tasks):
        version, description["env_tasks"] = FORMAT, buffer.env_tasks.tolist()
    with hdf5.creating(path) as file:
        file.attrs[FORMAT_KEY], file.attrs[DESCRIPTION_KEY] = version, np.bytes_(json.dumps(description))
        datasets = {name: hdf5.new_table(file, name, (total, *t.shape), t.dtype, block) for name, t in tables.items()}
        for start in range(0, total, block):
            positions = np.arange(start, min(start + block, total))
            envs = np.searchsorted(ends, positions, side="right")
            rows = (written[envs] - (ends[envs] - positions)) % n_rows
            for name, values in _transitions(buffer, rows, envs).items():
                datasets[name][start : start + len(rows)] = values.astype(tables[name].dtype, copy=False)
    return total


def _transitions(buffer: ReplayBuffer, rows: np.ndarray, envs: np.ndarray) -> dict[str, np.ndarray]:
    indices = rows * buffer.n_envs + envs
    steps = {"actions": buffer.actions, "rewards": buffer.rewards, "dones": buffer.dones, "timeouts": buffer.timeouts}
    return (
        _named("observations", buffer.storage.read(indices))
        | _named("next_observations", buffer.storage.read_next(indices))
        | {name: array[rows, envs] for name, array in (steps | _named("columns", buffer.columns)).items()}
    )


# Preloading


def preload(buffer: ReplayBuffer, path: str | Path, task_names: Sequence[str] = ()) -> int:
    """Add a file's transitions to the buffer, and return their number. A file that is refused changes nothing."""
    with hdf5.reading(path) as file:
        lengths, env_tasks = _checked_envs(file, buffer, task_names)
        datasets = _checked_datasets(file, buffer, sum(lengths))
        remaining = distribute(lengths, env_tasks, buffer.env_tasks, buffer.extent().capacity)
        counts = np.array([_n_rows(segments) for segments in remaining])
        if counts.any():
            buffer.end_episodes()
        ends = {stop for segments in remaining for _, stop in segments}
        block_rows = max(_rows_in_a_block(_tables_of(buffer)) // buffer.n_envs, 1)
        for first in range(0, counts.max(), block_rows):
            halves = [_split(segments, block_rows) for segments in remaining]
            _add(buffer, _read(datasets, [taken for taken, _ in halves], ends), counts - first)
            remaining = [rest for _, rest in halves]
    return int(counts.sum())


def _read(datasets: Mapping[str, h5py.Dataset], taken: Sequence[list[Segment]], ends: set[int]) -> Block:
    """Read each env's segments. An episode that is under way at one of the `ends` is cut off, as by a time limit."""
    shape = max(map(_n_rows, taken)), len(taken)
    block = {name: np.zeros(shape + dataset.shape[1:], dataset.dtype) for name, dataset in datasets.items()}
    for env, segments in enumerate(taken):
        row = 0
        for start, stop in segments:
            for name, dataset in datasets.items():
                block[name][row : row + stop - start, env] = dataset[start:stop]
            row += stop - start
            if stop in ends and not block["dones"][row - 1, env]:
                block["dones"][row - 1, env] = block["timeouts"][row - 1, env] = 1
    return block


def _add(buffer: ReplayBuffer, block: Block, counts: np.ndarray) -> None:
    """Give env e the first `counts[e]` rows of its column."""
    space = buffer.observation_space
    keys = space.keys() if isinstance(space, spaces.Dict) else ()
    groups = {group: {key: _table_name(group, key) for key in keys} for group in ("observations", "next_observations")}
    columns = {key: name for key in buffer.columns if (name := _table_name("columns", key)) in block}
    for row in range(len(block["rewards"])):
        envs = None if row < counts.min() else np.flatnonzero(counts > row)
        step = {name: rows[row] if envs is None else rows[row, envs] for name, rows in block.items()}
        obs, next_obs = (_observations(step, group, names) for group, names in groups.items())
        infos = [{"TimeLimit.truncated": timeout} for timeout in step["timeouts"].tolist()]
        extras = {key: step[name] for key, name in columns.items()}
        buffer.add(obs, next_obs, step["actions"], step["rewards"], step["dones"], infos, envs, **extras)


def _observations(step: Block, group: str, names_by_key: Mapping[str, str]) -> Observations:
    return {key: step[name] for key, name in names_by_key.items()} if names_by_key else step[group]


# Checking a file before the buffer is touched


def _checked_envs(file: h5py.File, buffer: ReplayBuffer, task_names: Sequence[str]) -> tuple[list[int], np.ndarray]:
    """Read the number of transitions and the task of each of the file's envs, if it holds what the buffer does."""
    version = file.attrs.get(FORMAT_KEY)
    if not isinstance(version, np.integer) or DESCRIPTION_KEY not in file.attrs:
        raise InputError("it is not a replay file of sb3-ext")
    if version > FORMAT:
        raise InputError(f"it has format {version}, and this sb3-ext reads up to {FORMAT}. Upgrade sb3-ext.")
    stored = json.loads(file.attrs[DESCRIPTION_KEY])
    for key, own in _describe(buffer, task_names).items():
        if stored[key] != own:
            raise InputError(f"its {key.replace('_', ' ')} is {_brief(stored[key])}, not the model's {_brief(own)}")
    lengths, n_tasks = stored["lengths"], buffer.n_tasks
    together = n_tasks if buffer.is_joint else 1
    if (
        not _are_counts(lengths)
        or (version <= 1 and len(lengths) % n_tasks)
        or lengths != [n for n in lengths[::together] for _ in range(together)]
    ):
        raise InputError("the lengths in its description are damaged")
    if version <= 1:
        return lengths, tasks_in_turn(len(lengths), n_tasks)
    env_tasks = stored["env_tasks"]
    if buffer.is_joint or not _are_counts(env_tasks) or len(env_tasks) != len(lengths) or max(env_tasks) >= n_tasks:
        raise InputError("the env_tasks in its description are damaged")
    return lengths, np.array(env_tasks)


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and value >= 0 for value in values)


def _checked_datasets(file: h5py.File, buffer: ReplayBuffer, total: int) -> dict[str, h5py.Dataset]:
    """Find the tables that the buffer has a place for. Each is read through once, which verifies its checksums."""
    tables, datasets = _tables_of(buffer), {}
    for name, table in tables.items():
        dataset, shape = hdf5.own_dataset(file, name), (total, *table.shape)
        if dataset is not None and (dataset.shape, dataset.dtype) == (shape, table.dtype):
            datasets[name] = dataset
        elif name != _REDRAWN:
            found = "missing" if dataset is None else f"{dataset.dtype} of shape {dataset.shape}"
            raise InputError(f"the model needs {name} as {table.dtype} of shape {shape}, but it is {found}")
    for name, dataset in datasets.items():
        _check_values(name, dataset, tables[name], _rows_in_a_block(tables))
    return datasets


def _check_values(name: str, dataset: h5py.Dataset, table: Table, block: int) -> None:
    for start in range(0, len(dataset), block):
        if not table.admits(dataset[start : start + block]):
            raise InputError(f"{name} holds a value that is {'not finite' if table.low is None else 'out of range'}")


def _brief(description: object) -> str:
    return textwrap.shorten(json.dumps(description), 400)


# Fitting a file to another number of envs, or to a smaller buffer


def distribute(
    lengths: Sequence[int], stored_tasks: np.ndarray, env_tasks: np.ndarray, capacity: int
) -> list[list[Segment]]:
    """Share out a file's rows: each env of the buffer gets at most `capacity`, all of its own task.

    `lengths` and `stored_tasks` describe the file's envs. The rows that do not fit are the oldest.
    """
    stored = [Segment(stop - length, stop) for length, stop in zip(lengths, accumulate(lengths), strict=True)]
    shares = []
    for task, n_envs in enumerate(np.bincount(env_tasks).tolist()):
        own = [stored[env] for env in np.flatnonzero(stored_tasks == task)]
        shares.append(iter(_divided(_newest(own, n_envs * capacity), n_envs)))
    return [next(shares[task]) for task in env_tasks]


def _n_rows(segments: Sequence[Segment]) -> int:
    return sum(stop - start for start, stop in segments)


def _split(segments: Sequence[Segment], count: int) -> tuple[list[Segment], list[Segment]]:
    """The first `count` rows, and the rest."""
    first, rest = [], []
    for start, stop in segments:
        cut = min(start + count, stop)
        count -= cut - start
        first += [Segment(start, cut)] * (start < cut)
        rest += [Segment(cut, stop)] * (cut < stop)
    return first, rest


def _newest(segments: Sequence[Segment], room: int) -> list[Segment]:
    """Keep the newest rows that fit. Each segment has an equal share, and what a short one leaves goes to the rest."""
    kept = []
    for position, (start, stop) in enumerate(sorted(segments, key=lambda each: each.stop - each.start)):
        share = min(stop - start, room // (len(segments) - position))
        kept.append(Segment(stop - share, stop))
        room -= share
    return sorted(kept)


def _divided(segments: list[Segment], n_parts: int) -> list[list[Segment]]:
    parts = []
    for remaining in range(n_parts, 0, -1):
        part, segments = _split(segments, -(-_n_rows(segments) // remaining))
        parts.append(part)
    return parts
