"""W&B for a model that is trained from Python with `learn`."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sb3_ext.callbacks.periodic import StatelessCallback
from sb3_ext.experiment.registry import keyword_parameters
from sb3_ext.experiment.tracking.session import Session, say_how_to_sync
from sb3_ext.experiment.tracking.settings import Tracking
from sb3_ext.experiment.tracking.writer import WandbWriter, weights_of

_PLAIN = (bool, int, float, str, list, tuple, dict)


class WandbCallback(StatelessCallback):
    """Sends all that the model logs to one W&B run, which a later `learn` with the same callback continues.

    `settings` are those of `Tracking`. W&B's files go in `folder/wandb`.
    """

    def __init__(self, folder: str | Path = ".", **settings: Any) -> None:
        super().__init__()
        self._folder, self._tracking = Path(folder), Tracking(**settings)
        self._writer: WandbWriter | None = None
        if self._tracking.video:
            raise TypeError("video needs a run's evaluations. Here, log SB3's Video from a callback of your own.")

    def _on_training_start(self) -> None:
        self._detach(failed=True)  # an error ends `learn` without a word to its callbacks
        values = {name: getattr(self.model, name, None) for name in keyword_parameters(type(self.model))}
        config = {name: value for name, value in values.items() if isinstance(value, _PLAIN)}
        session = Session(self._tracking, self._folder, {"algo": type(self.model).__name__} | config)
        self._tracking = replace(self._tracking, id=session.id)
        self._writer = WandbWriter(session)
        self.logger.output_formats.append(self._writer)

    def _on_training_end(self) -> None:
        assert self._writer is not None
        self._writer.write({**self.logger.name_to_value, **weights_of(self.model)}, {}, self.model.num_timesteps)
        if self._tracking.models:
            with self._writer.session.guarded("store the model"), TemporaryDirectory() as scratch:
                self.model.save(path := Path(scratch, "model.zip"))
                self._writer.session.upload("model", path.parent, [path])
        self._detach(failed=False)
        say_how_to_sync([(self._folder, "")], self._tracking.id or "")

    def _detach(self, failed: bool) -> None:
        if self._writer is not None:
            if self._writer in self.logger.output_formats:
                self.logger.output_formats.remove(self._writer)
            self._writer.session.finish(failed)
            self._writer = None
