"""Where a run's logs are shown as it trains, and how often they are written."""

import sys
from inspect import signature
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter

from sb3_ext.config import RunConfig
from sb3_ext.runs.logs import ConsoleWriter, TensorBoardWriter
from sb3_ext.runs.progress import ProgressBar
from sb3_ext.runs.progress_plot import ProgressPlot
from sb3_ext.storage.run_folder import RunFolder, env_folder_name, reserve_numbered

_SECONDS_BETWEEN_TABLES = 5.0


def displays(config: RunConfig, folder: RunFolder, budget: int) -> list[KVWriter]:
    settings, name = config.settings, f"{config.algo} on {config.env}"
    writers: list[KVWriter] = [ProgressPlot(folder, name, list(config.recipe.tasks), budget)]
    if settings.tensorboard_log:
        writers.append(TensorBoardWriter(_tensorboard_folder(config, folder)))
    has_bar = settings.progress or (settings.verbose > 0 and sys.stderr.isatty())
    if has_bar:
        writers.append(ProgressBar(budget, name))
    if settings.verbose > 1 or (settings.verbose == 1 and settings.log_interval > 0):
        writers.append(ConsoleWriter(seconds=0))
    elif settings.verbose == 1 and not has_bar:
        writers.append(ConsoleWriter(_SECONDS_BETWEEN_TABLES))
    return writers


def log_interval(config: RunConfig, model: BaseAlgorithm) -> int | None:
    interval = config.settings.log_interval
    if interval == -1:
        return getattr(signature(model.learn).parameters.get("log_interval"), "default", 1)
    return interval if interval > 0 else None


def claimed_tensorboard_folder(tensorboard_log: str, folder: RunFolder) -> Path | None:
    name = folder.read_record().get("tensorboard_run")
    return Path(tensorboard_log, env_folder_name(folder.env_id), env_folder_name(name)) if name else None


def _tensorboard_folder(config: RunConfig, folder: RunFolder) -> Path:
    root = config.settings.tensorboard_log
    claimed = claimed_tensorboard_folder(root, folder)
    if claimed is None:
        claimed = reserve_numbered(Path(root, env_folder_name(config.env)), config.algorithm.__name__)
        folder.update_record(tensorboard_run=claimed.name)
    return claimed
