"""A run's replay buffer, to and from files: the flags that ask for it."""

import logging
from pathlib import Path
from typing import Any

from sb3_ext.algorithms.replay_files import ReplayFiles
from sb3_ext.config import RunConfig, RunSettings
from sb3_ext.errors import InputError
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.storage.atomic import atomic_write

logger = logging.getLogger("sb3_ext")


def check_replay_flags(model: Any, config: RunConfig) -> None:
    """Before training, since most of them act only at its end."""
    if config.settings.save_replay_buffer and not hasattr(model, "save_replay_buffer"):  # the zoo allows it
        logger.warning(f"{config.algo} has no replay buffer for --save-replay-buffer to write.")
    for name in ("preload_replay", "dump_replay", "batch_sheet"):
        flag = f"--{name.replace('_', '-')}"
        if not getattr(config.settings, name):
            continue
        if not isinstance(model, ReplayFiles):
            raise InputError(f"{flag} needs one of sb3-ext's off-policy algorithms, and {config.algo} is not one")
        if name != "batch_sheet" and not isinstance(model.replay_buffer, ReplayBuffer):
            raise InputError(f"{flag} needs the built-in replay buffer, not a {type(model.replay_buffer).__name__}")


def preload_replay(model: Any, settings: RunSettings) -> None:
    if settings.preload_replay:
        count = model.preload_replay(settings.preload_replay)
        if settings.verbose > 0:
            print(f"Preloaded {count:,} transitions from {settings.preload_replay}")


def save_replay(model: Any, settings: RunSettings, folder: Path) -> None:
    if settings.save_replay_buffer and hasattr(model, "save_replay_buffer"):
        with atomic_write(folder / "replay_buffer.pkl") as file:
            model.save_replay_buffer(file)
    if settings.dump_replay:
        model.dump_replay(folder / "replay.h5")
    if settings.batch_sheet and model.replay_buffer.size():
        model.save_batch_sheet(folder / "batch.png")
