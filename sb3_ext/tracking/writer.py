"""SB3's log rows as W&B's: a writer for SB3's logger, and the callback that attaches one to a model."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import logger as sb3
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.callbacks.periodic import StatelessCallback
from sb3_ext.config.registry import keyword_parameters
from sb3_ext.tracking.session import Session, Tracking, open_run, say_how_to_sync

logger = logging.getLogger("sb3_ext")

_PLAIN = (bool, int, float, str, list, tuple, dict)
_PLACE = ("project", "entity", "group", "name", "job_type", "id")


class WandbWriter(sb3.KVWriter):
    """Logs everything against `env_step`, but for keys recorded with `exclude="wandb"`. Arrays become histograms."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def write(self, key_values: dict[str, object], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if not self.session.is_open:
            return
        row: dict[str, object] = {"env_step": int(step)}
        for key, value in key_values.items():
            if "wandb" not in key_excluded.get(key, ()):
                with self.session.guarded(f"log {key}"):
                    row[key] = _converted(value)
        self.session.log(row)

    def close(self) -> None:
        """Leave the session open: the outcome and the models are still to come."""


class WandbCallback(StatelessCallback):
    """Sends all that the model logs to one W&B run, which a later `learn` with the same callback continues.

    That is the run of your own `wandb.init()` if one is open and `settings` describe no other. It is left open.
    `settings` are those of `Tracking`. W&B's files go in `folder/wandb`, by default under `WANDB_DIR` or here.
    """

    def __init__(self, folder: str | Path | None = None, **settings: Any) -> None:
        super().__init__()
        self._folder, self._tracking = Path(folder or os.environ.get("WANDB_DIR", ".")), Tracking(**settings)
        self._place = {name: settings[name] for name in _PLACE if settings.get(name)}
        self._writer: WandbWriter | None = None
        if self._tracking.video:
            raise TypeError("video needs a run's evaluations. Here, log SB3's Video from a callback of your own.")

    def _on_training_start(self) -> None:
        self._detach(failed=True)  # an error ends `learn` without a word to its callbacks
        values = {name: getattr(self.model, name, None) for name in keyword_parameters(type(self.model))}
        config = {name: value for name, value in values.items() if isinstance(value, _PLAIN)}
        session = Session(self._destination(), self._folder, {"algo": type(self.model).__name__} | config)
        if session.is_open and not session.is_guest:
            self._tracking = session.continuing(self._tracking)
            self._place["id"] = session.id
        self._writer = WandbWriter(session)
        self.logger.output_formats.append(self._writer)

    def _destination(self) -> Tracking:
        """Choose the user's open run, unless the callback's settings describe another."""
        if (run := open_run()) is None:
            return self._tracking
        differing = [name for name, value in self._place.items() if getattr(run, name) != value]
        if differing and run.id != self._tracking.id:
            return self._tracking
        if differing:  # the sweep's run, which must get the metrics wherever it is
            logger.warning(f"WandbCallback logs to the open run {run.id}, which keeps its own {', '.join(differing)}.")
        return replace(self._tracking, id=run.id)

    def _on_training_end(self) -> None:
        assert self._writer is not None
        self._writer.write({**self.logger.name_to_value, **weights_of(self.model)}, {}, self.model.num_timesteps)
        if self._tracking.models:
            with self._writer.session.guarded("store the model"), TemporaryDirectory() as scratch:
                self.model.save(path := Path(scratch, "model.zip"))
                self._writer.session.upload("model", path.parent, [path])
        is_guest = self._writer.session.is_guest
        self._detach(failed=False)
        if not is_guest:
            say_how_to_sync([(self._folder, "")], self._tracking.id or "")

    def _detach(self, failed: bool) -> None:
        if self._writer is not None:
            if self._writer in self.logger.output_formats:
                self.logger.output_formats.remove(self._writer)
            self._writer.session.finish(failed)
            self._writer = None


def weights_of(model: BaseAlgorithm) -> Mapping[str, torch.Tensor]:
    """Name the online networks' weights, for histograms."""
    named = model.policy.named_parameters()
    return {f"weights/{name}": weights for name, weights in named if "target" not in name and weights.numel() > 1}


def _converted(value: object) -> object:
    import wandb

    match value:
        case torch.Tensor():
            return _converted(value.detach().cpu().numpy())
        case np.ndarray() if value.size == 1:
            return value.item()
        case np.ndarray():
            return wandb.Histogram(value[np.isfinite(value)])  # type: ignore[arg-type]
        case sb3.Figure():
            return wandb.Image(value.figure)
        case sb3.Image():
            return wandb.Image(value.image if isinstance(value.image, str) else _pixels(value.image, value.dataformats))
        case sb3.Video():
            return wandb.Video(_as_bytes(value.frames), fps=round(value.fps), format="gif")
        case sb3.HParam():
            return dict(value.hparam_dict)
    return value


def _pixels(image: torch.Tensor | np.ndarray, axes: str) -> np.ndarray:
    pixels = _as_bytes(image)
    return pixels.transpose([axes.index(axis) for axis in "HWC" if axis in axes])


def _as_bytes(pixels: torch.Tensor | np.ndarray) -> np.ndarray:
    """Convert pixels as TensorBoard does, for which SB3's types were made: they are bytes, or floats from 0 to 1."""
    array = torch.as_tensor(pixels).detach().cpu().numpy()
    return array if array.dtype == np.uint8 else (array.clip(0, 1) * 255).astype(np.uint8)
