"""An off-policy model's transitions, to and from files."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_ext.algorithms.extension import Extension
from sb3_ext.errors import InputError
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.rules.validation import Count, validated
from sb3_ext.storage.files import saving_to
from sb3_ext.storage.snapshots import State
from sb3_ext.storage.state import separate_randomness


class ReplayFiles(Extension, OffPolicyAlgorithm):
    _warm_up_preloaded = 0  # what preloading has taken off `learning_starts`

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """As SB3's, but a failure leaves an existing file as it was."""
        with saving_to(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def dump_replay(self, path: str | Path) -> int:
        """Write the replay buffer's transitions to an HDF5 file, and return their number."""
        from sb3_ext.replay.disk import dump

        return dump(self._built_in_buffer(), path, getattr(self, "task_names", ()))

    def preload_replay(self, path: str | Path) -> int:
        """Add as many of a file's newest transitions as fit, and return their number. They count toward warm-up.

        Nothing in the file is executed. If it is refused, the buffer is unchanged.
        """
        from sb3_ext.replay.disk import preload

        if "next_policy" in self._built_in_buffer().columns:
            raise InputError(f"{type(self).__name__} is on-policy: it cannot learn from preloaded transitions")
        count = preload(self._built_in_buffer(), path, getattr(self, "task_names", ()))
        counted = min(count, self.learning_starts)
        self.learning_starts -= counted
        self._warm_up_preloaded += counted
        return count

    def save_batch_sheet(self, path: str | Path, batch_size: int = 16) -> None:
        """Draw a batch as the network gets it, and save it as a PNG. Training goes on as it would have without."""
        from sb3_ext.replay.batch_figure import save_batch_figure

        if self.replay_buffer is None or not self.replay_buffer.size():
            raise InputError("there is no batch to show, since the replay buffer is empty")
        with separate_randomness(None):
            samples = self.replay_buffer.sample(validated("batch_size", Count, batch_size), self._vec_normalize_env)
        save_batch_figure(samples, path)

    def _built_in_buffer(self) -> ReplayBuffer:
        if not isinstance(self.replay_buffer, ReplayBuffer):
            kind = type(self.replay_buffer).__name__
            raise InputError(f"replay files need the built-in buffer, not a {kind}. Use save_replay_buffer for that.")
        return self.replay_buffer

    def state_dict(self) -> State:
        return super().state_dict() | {"warm_up_preloaded": self._warm_up_preloaded}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._warm_up_preloaded = state["warm_up_preloaded"]

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """A saved model has no buffer, so it has the whole of its warm-up again."""
        if not self._warm_up_preloaded:
            return super().save(path, exclude, include)
        with self._showing_sb3(learning_starts=self.learning_starts + self._warm_up_preloaded, _warm_up_preloaded=0):
            return super().save(path, exclude, include)
