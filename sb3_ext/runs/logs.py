"""Writes and shows a run's logs as it trains: the metrics and monitor files, TensorBoard, and the console."""

import csv
import json
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from inspect import signature
from pathlib import Path
from time import monotonic
from typing import Any, Literal

import numpy as np
import torch
from rich import progress
from rich.console import Console
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, TensorBoardOutputFormat
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.callbacks.periodic import EverySteps
from sb3_ext.config import RunConfig
from sb3_ext.errors import InputError
from sb3_ext.runs.progress_plot import ProgressPlot
from sb3_ext.storage.run_folder import RunFolder, env_folder_name, reserve_numbered

Excluded = dict[str, tuple[str, ...]]

_SECONDS_BETWEEN_TABLES = 5.0
_SECONDS_BETWEEN_BARS = 0.2
_STEPS_BETWEEN_BARS = 32
_BAR_LABELS = {"rollout/ep_rew_mean": "return", "eval/score": "evaluation"}


def displays(config: RunConfig, folder: RunFolder, budget: int, stride: int) -> list[KVWriter]:
    """Make the writers that show a run's logs, as its flags ask. `stride` is the env steps of one vector step."""
    settings, name = config.settings, f"{config.algo} on {config.env}"
    writers: list[KVWriter] = [ProgressPlot(folder, name, list(config.recipe.tasks), budget)]
    if settings.tensorboard_log:
        writers.append(TensorBoardWriter(_tensorboard_folder(config, folder)))
    has_bar = settings.progress or (settings.verbose > 0 and sys.stderr.isatty())
    if has_bar:
        writers.append(ProgressBar(name, budget, stride))
    if settings.verbose > 1 or (settings.verbose == 1 and settings.log_interval > 0):
        writers.append(ConsoleWriter(seconds=0))
    elif settings.verbose == 1 and not has_bar:
        writers.append(ConsoleWriter(_SECONDS_BETWEEN_TABLES))
    return writers


def log_interval(config: RunConfig, model: BaseAlgorithm) -> int | None:
    """Give the `log_interval` for `learn`. The flag's -1 is the algorithm's default, and -2 is no logs."""
    interval = config.settings.log_interval
    if interval == -1:
        return getattr(signature(model.learn).parameters.get("log_interval"), "default", 1)
    return interval if interval > 0 else None


# Files


class MetricsWriter(KVWriter):
    """Writes one JSON object for each dump: `step`, then every number and text that was logged. NaN becomes null."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a", encoding="utf-8")

    def write(self, key_values: Mapping[str, object], key_excluded: Excluded, step: int = 0) -> None:
        row: dict[str, object] = {"step": int(step)}
        for key, value in key_values.items():
            if type(value) is int or (type(value) is float and math.isfinite(value)):  # nearly all, and quick to tell
                row[key] = value
                continue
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
        self._writer = csv.writer(self._file, lineterminator="\n")

    def start(self, header: Mapping[str, object]) -> None:
        self._path.write_text(f"#{json.dumps(header)}\n{','.join(self._columns)}\n", encoding="utf-8")

    def write_row(self, episode: Mapping[str, object]) -> None:
        self._writer.writerow(map(episode.__getitem__, self._columns))
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # a row that met a full disk has raised already
            self._file.close()

    def __reduce__(self) -> tuple[object, ...]:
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


# The console


class ConsoleWriter(HumanOutputFormat):
    """Prints SB3's table, at most once in `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(sys.stdout, max_length=60)
        self._seconds, self._due = seconds, 0.0

    def write(self, key_values: dict[str, object], key_excluded: Excluded, step: int = 0) -> None:
        if monotonic() >= self._due and any("stdout" not in excluded for excluded in key_excluded.values()):
            self._due = monotonic() + self._seconds
            super().write(key_values, key_excluded, step)


class ProgressBar(EverySteps, KVWriter):
    """Shows progress and the latest returns. It is both a callback, which moves it, and a writer, which labels it."""

    def __init__(self, name: str, total: int, stride: int) -> None:
        super().__init__(_STEPS_BETWEEN_BARS, stride, self._advance)
        self._due_step = 0.0
        self._drawn_at: tuple[int, float] | None = None  # the step count and the time
        self._name, self._total, self._due = name, total, 0.0
        self._labels: dict[str, str] = {}
        # `-P` asks for a bar even where standard error is no terminal.
        colors: Literal["auto"] | None = "auto" if sys.stderr.isatty() else None
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[labels]}", markup=False),
            console=Console(stderr=True, force_terminal=True, force_jupyter=False, color_system=colors, soft_wrap=True),
            auto_refresh=False,  # a thread would contend with training
            redirect_stdout=sys.stdout.isatty() and sys.stderr.isatty(),  # so that what is printed goes above the bar
            redirect_stderr=False,
        )

    def write(self, key_values: Mapping[str, object], key_excluded: Excluded, step: int = 0) -> None:
        self._labels |= {label: f"{key_values[key]:.4g}" for key, label in _BAR_LABELS.items() if key in key_values}

    def next_due(self) -> float:
        """Skip most of the steps that will come, at the recent speed, before the bar is drawn again."""
        return max(super().next_due(), self._due_step)

    def _on_rollout_start(self) -> None:
        self._advance()  # training may have slowed down, as it does after warm-up

    def _advance(self) -> None:
        steps, now = self.model.num_timesteps, monotonic()
        if now >= self._due:
            last_steps, last_time = self._drawn_at or (steps, now)
            speed = (steps - last_steps) / max(now - last_time, _SECONDS_BETWEEN_BARS)
            self._due, self._due_step = now + _SECONDS_BETWEEN_BARS, steps + speed * _SECONDS_BETWEEN_BARS
            self._drawn_at = steps, now
            self._draw()

    def _draw(self) -> None:
        steps = min(self.model.num_timesteps, self._total)
        if not self._bar.tasks:  # only now is a resumed run's count known
            self._bar.add_task(self._name, total=self._total, completed=steps, labels="")
            self._bar.start()
        [task] = self._bar.tasks
        speed = [f"{task.speed:,.0f} step/s"] if task.speed else []
        labels = ", ".join([*speed, *(f"{label}={value}" for label, value in self._labels.items())])
        self._bar.update(task.id, completed=steps, labels=labels, refresh=True)

    def _on_training_end(self) -> None:
        self._draw()
        self.close()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


# TensorBoard


def check_tensorboard() -> None:
    """Refuse `-tb` before training if TensorBoard is not installed."""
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

    def write(self, key_values: dict[str, object], key_excluded: Excluded, step: int = 0) -> None:
        if self.writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(str(self._folder), purge_step=step)
        super().write(key_values, key_excluded, step)


def claimed_tensorboard_folder(tensorboard_log: str, folder: RunFolder) -> Path | None:
    """Give the folder of events that the run's record names, if it names one."""
    name = folder.read_record().get("tensorboard_run")
    return Path(tensorboard_log, env_folder_name(folder.env_id), env_folder_name(name)) if name else None


def _tensorboard_folder(config: RunConfig, folder: RunFolder) -> Path:
    root = config.settings.tensorboard_log
    claimed = claimed_tensorboard_folder(root, folder)
    if claimed is None:
        claimed = reserve_numbered(Path(root, env_folder_name(config.env)), config.algorithm.__name__)
        folder.update_record(tensorboard_run=claimed.name)
    return claimed
