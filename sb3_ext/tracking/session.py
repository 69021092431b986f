"""One W&B run that never prompts, waits only so long, and lets no error of its own reach the training."""

import glob
import logging
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_ext.storage.run_folder import shell_path
from sb3_ext.tracking.settings import Tracking
from sb3_ext.tracking.starting import open_run, start_run

logger = logging.getLogger("sb3_ext")


class Session:
    """Its files go in `folder/wandb`. Every metric is plotted against the one named `axis`.

    If the user has the run `tracking.id` open, the session is a guest there: it adds to that run and leaves it open.
    """

    def __init__(self, tracking: Tracking, folder: Path, config: Mapping[str, Any], axis: str = "env_step") -> None:
        self._run: Any = None
        self._reported: set[str] = set()
        self._axis, self._known_keys = axis, {axis}
        host = open_run()
        self.is_guest = host is not None and host.id == tracking.id
        with self.guarded("start"):
            if self.is_guest:
                self._run = host
                self._run.config.setdefaults({**config, **tracking.config})
                self._run.tags = tuple(dict.fromkeys([*(self._run.tags or ()), *tracking.tags]))
            else:
                folder.mkdir(parents=True, exist_ok=True)
                self._run = start_run(tracking, folder, {**config, **tracking.config})
                self._run.define_metric(axis)
                self._run.define_metric("*", step_metric=axis)

    def continuing(self, tracking: Tracking) -> Tracking:
        """`tracking` for a later session of the same run. A sweep may have put it in another project."""
        if not self.is_open:
            return tracking
        project, entity = self._run.project or tracking.project, self._run.entity or tracking.entity
        return replace(tracking, id=self.id, project=project, entity=entity, tags=tracking.all_tags())

    @property
    def id(self) -> str | None:
        return self._run and self._run.id

    @property
    def is_open(self) -> bool:
        return self._run is not None

    @contextmanager
    def guarded(self, action: str) -> Iterator[None]:
        """An error in the block is a warning, given once for each kind of action."""
        try:
            yield
        except Exception as error:
            if action not in self._reported:
                logger.warning(f"W&B could not {action}, and the work goes on: {type(error).__name__}: {error}")
            self._reported.add(action)

    def log(self, row: Mapping[str, Any]) -> None:
        if self.is_open:
            with self.guarded("log"):
                if self.is_guest:  # key by key, so that the user's own metrics keep their axis
                    for key in row.keys() - self._known_keys:
                        self._run.define_metric(key, step_metric=self._axis)
                    self._known_keys.update(row)
                self._run.log(dict(row))

    def summarize(self, facts: Mapping[str, Any]) -> None:
        if self.is_open:
            with self.guarded("write its summary"):
                self._run.summary.update(dict(facts))

    def upload(self, kind: str, root: Path, files: Iterable[Path]) -> None:
        if self.is_open:
            with self.guarded(f"store the {kind}"):
                import wandb

                artifact = wandb.Artifact(f"{kind}-{self.id}", type=kind)
                for path in filter(Path.exists, files):
                    artifact.add_file(str(path), path.relative_to(root).as_posix())
                self._run.log_artifact(artifact)

    def finish(self, failed: bool = False) -> None:
        run, self._run = self._run, None
        if run is not None and not self.is_guest:
            with self.guarded("finish"):
                run.finish(exit_code=int(failed))


def say_how_to_sync(places: Iterable[tuple[Path, str]], run_id: str = "") -> None:
    """`places` are roots, each with a pattern for the folders under it. Quiet unless something was recorded offline."""
    of_run = f"{shlex.quote(run_id)}*" if run_id else ""  # a second part in the same second has a suffix
    found = [
        f"{shell_path(root)}/{below}wandb/offline-run-*{of_run}"
        for root, below in places
        if any(root.glob(f"{below}wandb/offline-run-*-{glob.escape(run_id)}*"))
    ]
    if found:
        print(f"W&B recorded offline. To upload: wandb login && wandb sync {' '.join(found)}", file=sys.stderr)
