"""What a run writes as it trains: the metrics file, the monitor files, TensorBoard and the console."""

import csv
import json
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, TensorBoardOutputFormat
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.errors import InputError
from sb3_ext.storage.run_folder import RunFolder

Excluded = dict[str, tuple[str, ...]]


class MetricsWriter(KVWriter):
    """One JSON object for each dump: `step`, then every number and text that was logged. NaN is written as null."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a", encoding="utf-8")

    def write(self, key_values: dict[str, Any], key_excluded: Excluded, step: int = 0) -> None:
        row: dict[str, Any] = {"step": int(step)}
        for key, value in key_values.items():
            if isinstance(value, np.generic) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 0):
                value = value.item()
            if isinstance(value, int | float | str):
                row[key] = None if isinstance(value, float) and not math.isfinite(value) else value
        self._file.write(json.dumps(row) + "\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class MonitorFile:
    """Stands in for Monitor's own writer. Sent to an env's process, it opens its file again there."""

    def __init__(self, path: Path, columns: tuple[str, ...]) -> None:
        self._path, self._columns = path.resolve(), columns
        self._file = self._path.open("a", encoding="utf-8", newline="")  # at once, since the folder may be renamed

    def start(self, header: Mapping[str, Any]) -> None:
        self._path.write_text(f"#{json.dumps(header)}\n{','.join(self._columns)}\n", encoding="utf-8")

    def write_row(self, episode: Mapping[str, Any]) -> None:
        csv.writer(self._file, lineterminator="\n").writerow(episode[column] for column in self._columns)
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # a row that met a full disk has raised already
            self._file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return MonitorFile, (self._path, self._columns)


class LogFiles:
    """The files that only grow. A checkpoint notes their lengths, and resuming cuts off what came after it."""

    def __init__(self, folder: RunFolder, venv: VecEnv, env_ids: list[str], fresh: bool) -> None:
        self._folder, self._monitors = folder, list[MonitorFile]()
        self._names = [folder.metrics.name, *(f"{slot}.monitor.csv" for slot in range(venv.num_envs))]
        if fresh:
            folder.metrics.write_bytes(b"")
        for slot, path in enumerate(self._paths[1:]):
            reset_keys, info_keys, start = (
                venv.get_attr(name, slot)[0] for name in ("reset_keywords", "info_keywords", "t_start")
            )
            needs_header = fresh or not path.exists()
            self._monitors.append(monitor_file := MonitorFile(path, ("r", "l", "t", *reset_keys, *info_keys)))
            if needs_header:
                monitor_file.start({"t_start": start, "env_id": env_ids[slot % len(env_ids)]})
            venv.env_method("set_wrapper_attr", "results_writer", monitor_file, indices=slot)

    @property
    def _paths(self) -> list[Path]:
        return [self._folder.path / name for name in self._names]

    def close(self) -> None:
        for monitor_file in self._monitors:
            monitor_file.close()

    def state_dict(self) -> dict[str, int]:
        lengths = {}
        for path in self._paths:
            with path.open("ab") as file:
                os.fsync(file.fileno())
                lengths[path.name] = file.tell()
        return lengths

    def load_state_dict(self, lengths: dict[str, int]) -> None:
        for path in self._paths:
            if path.stat().st_size > lengths[path.name]:
                os.truncate(path, lengths[path.name])


class ConsoleWriter(HumanOutputFormat):
    """SB3's table, at most once in `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(sys.stdout, max_length=60)
        self._seconds, self._due = seconds, 0.0

    def write(self, key_values: dict[str, Any], key_excluded: Excluded, step: int = 0) -> None:
        if monotonic() >= self._due and any("stdout" not in excluded for excluded in key_excluded.values()):
            self._due = monotonic() + self._seconds
            super().write(key_values, key_excluded, step)


def check_tensorboard() -> None:
    try:
        import tensorboard  # noqa: F401
    except ImportError as error:
        raise InputError("-tb needs TensorBoard. Install it with: pip install 'sb3-ext[tensorboard]'") from error


class TensorBoardWriter(TensorBoardOutputFormat):
    """Opens at its first row, and has TensorBoard hide what an earlier process logged from that step on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.writer: Any = None
        self._is_closed = False

    def write(self, key_values: dict[str, Any], key_excluded: Excluded, step: int = 0) -> None:
        if self.writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(str(self._folder), purge_step=step)
        super().write(key_values, key_excluded, step)
