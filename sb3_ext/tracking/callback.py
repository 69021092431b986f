"""W&B for a model that is trained from Python with `learn`."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sb3_ext.callbacks.periodic import StatelessCallback
from sb3_ext.config.registry import keyword_parameters
from sb3_ext.tracking.session import Session, say_how_to_sync
from sb3_ext.tracking.settings import Tracking
from sb3_ext.tracking.starting import open_run
from sb3_ext.tracking.writer import WandbWriter, weights_of

logger = logging.getLogger("sb3_ext")

_PLAIN = (bool, int, float, str, list, tuple, dict)
_PLACE = ("project", "entity", "group", "name", "job_type", "id")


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
