"""A run's training episodes, placed in steps and in seconds of training."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from sb3_ext.reports.curves import Curve
from sb3_ext.reports.log_files import read_monitor


class Episodes(NamedTuple):
    """In the order in which they ended. `steps` counts those of every env of the run."""

    returns: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray
    tasks: np.ndarray
    longest: float  # in the same steps

    @classmethod
    def read(cls, run: Path, n_envs: int, n_tasks: int, asynchronous: bool, notes: list[str]) -> "Episodes":
        """Where the envs step together, each file tells the run's steps, even if the others are gone."""
        files = {path: path.name.partition(".")[0] for path in sorted(run.glob("*.monitor.csv")) if path.is_file()}
        n_slots, tables = max(n_envs * n_tasks, len(files)), [np.empty((0, 5))]
        for path, slot in files.items():
            returns, lengths, seconds = read_monitor(path, notes).T
            task = np.full(len(returns), int(slot) % n_tasks if slot.isdecimal() else 0)
            tables.append(np.column_stack([returns, n_slots * lengths.cumsum(), seconds, task, n_slots * lengths]))
        table = np.concatenate(tables)
        returns, steps, seconds, tasks, lengths = table[table[:, 2 if asynchronous else 1].argsort(kind="stable")].T
        if asynchronous:  # each at its own pace, so only their clock puts them in order
            steps = lengths.cumsum() / n_slots
        return cls(returns, steps, seconds - seconds.min(initial=np.inf), tasks, lengths.max(initial=0))

    @property
    def last_step(self) -> float:
        return float(self.steps.max(initial=0))

    def in_agent_steps(self, steps_taken: float) -> "Episodes":
        """Monitor lies under the wrappers, so under one that repeats actions, as Atari's does, it counts frames."""
        repeats = max(round(self.last_step / steps_taken), 1) if steps_taken >= 1 else 1
        return self._replace(steps=self.steps / repeats, longest=self.longest / repeats)

    def without_pauses(self, elapsed: Curve) -> "Episodes":
        """Monitor's clock runs on while a run waits to be resumed. SB3's, which `elapsed` has, starts again."""
        seconds = self.seconds.copy()
        for row in np.flatnonzero(np.diff(elapsed.y) < 0):
            first = max(int(np.searchsorted(self.steps, elapsed.x[row])) - 1, 0)
            last = int(np.searchsorted(self.steps, elapsed.x[row + 1], side="right"))
            if len(gaps := np.diff(seconds[first : last + 1])):
                seconds[first + gaps.argmax() + 1 :] -= gaps.max()
        return self._replace(seconds=seconds)
