"""Checkpoints from which training continues bit for bit: when they are written, and how one is resumed."""

import logging
import math
import signal
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from time import monotonic
from types import FrameType

import torch
from filelock import BaseFileLock
from sb3_contrib import ARS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from sb3_ext.callbacks.training_state import (
    capture_training,
    exploration_noise,
    make_envs_resumable,
    restore_training,
    set_exploration_noise,
)
from sb3_ext.errors import InputError
from sb3_ext.rules.overrides import is_replaced
from sb3_ext.storage.files import lock_folder
from sb3_ext.storage.migration import read_checkpoint
from sb3_ext.storage.snapshots import DamagedSnapshotError, Snapshot, State, open_snapshot, write_snapshot
from sb3_ext.storage.state import capture, restore, set_global_random_state

logger = logging.getLogger("sb3_ext")
_TRAINING_PER_SAVE = 50  # by time, saves are this many times as far apart as they are long: at most 2% of a run


class Interrupted(KeyboardInterrupt):
    """Training stopped at a signal, after a checkpoint was written."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


def checkpoints_in(folder: Path) -> list[Path]:
    """List the checkpoints in `folder`, oldest first."""
    return sorted(folder.glob("step_*.ckpt"))


class Checkpointer(CallbackList):
    """Saves training to `folder` as it goes. If the folder already holds a checkpoint, training continues from it.

    So a script is resumed by running it again: `model.learn(100_000, callback=Checkpointer("checkpoints"))`.
    SIGINT and SIGTERM write a checkpoint and raise `Interrupted`. Saves happen between rollouts.

    :param callbacks: other callbacks to run; their state is saved and restored too
    :param every_seconds: the time between saves, stretched if saving would take over 2% of it
    :param every_steps: also save each time this many env steps have passed
    :param keep: how many checkpoints to keep
    :param also: further objects to save and restore, by name
    """

    def __init__(
        self,
        folder: str | Path,
        callbacks: Iterable[BaseCallback] = (),
        *,
        every_seconds: float = 60.0,
        every_steps: int | None = None,
        keep: int = 3,
        also: Mapping[str, object] | None = None,
    ) -> None:
        if keep < 1 or every_seconds <= 0 or (every_steps is not None and every_steps < 1):
            raise InputError("keep, every_seconds and every_steps must be above 0")
        super().__init__(list(callbacks))
        self.folder, self.every_seconds, self.every_steps, self.keep = Path(folder), every_seconds, every_steps, keep
        self.horizon: int | None = None  # the budget that schedules run over: the first that `learn` was given
        self._also = dict(also or {})
        self._signals = _DeferredSignals()
        self._lock: BaseFileLock | None = None

    def next_due(self) -> float:
        """It acts between rollouts, and on no step."""
        return math.inf

    def next_rollout_due(self) -> float:
        return 0 if self._signals.received else self._due_step

    def _on_training_start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock or lock_folder(self.folder)
        make_envs_resumable(self.model)
        super()._on_training_start()
        self._in_rollout, self._due_time, self._due_step = False, 0.0, 0
        self._saved_step: int | None = None
        self._drawn_for_rollout: State | None = None
        self._resume()
        self.horizon = self.horizon or self.model._total_timesteps
        if self.horizon < self.model._total_timesteps:
            _hold_schedules_after(self.model, self.horizon)
        self._random_at_loop_top = torch.get_rng_state() if isinstance(self.model, ARS) else None
        self._signals.defer()

    def _on_rollout_start(self) -> None:
        if self._drawn_for_rollout is not None:
            set_exploration_noise(self.model, self._drawn_for_rollout["noise"])
            torch.set_rng_state(self._drawn_for_rollout["torch"])
            self._drawn_for_rollout = None
        if self._signals.received or self.model.num_timesteps >= self._due_step or monotonic() >= self._due_time:
            self._save(exploration_noise(self.model))
        self._in_rollout = True
        super()._on_rollout_start()

    def _on_rollout_end(self) -> None:
        super()._on_rollout_end()
        self._in_rollout = False
        if self._random_at_loop_top is not None:  # ARS draws its perturbations before it announces the next rollout
            self._random_at_loop_top = torch.get_rng_state()

    def _on_training_end(self) -> None:
        super()._on_training_end()
        if not self._in_rollout:  # a callback that stops training leaves its last step half done
            self._save(noise={})
        self.close()

    def close(self) -> None:
        """Give back the signals and the folder. Needed only after `learn` has ended in an error."""
        self._signals.release()
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def _save(self, noise: dict[str, torch.Tensor]) -> None:
        """Write a checkpoint, unless this step has one. Raises `Interrupted` if a signal is waiting."""
        start, received = monotonic(), self._signals.received
        if self.model.num_timesteps != self._saved_step:
            state = capture_training(self.model)
            if self._random_at_loop_top is not None:
                state["random"]["torch"] = self._random_at_loop_top
            others = {name: capture(other) for name, other in self._others().items()}
            path = self.folder / f"step_{self.model.num_timesteps:012d}.ckpt"
            write_snapshot(path, state | {"horizon": self.horizon, "noise": noise, "others": others})
            for old in checkpoints_in(self.folder)[: -self.keep]:
                old.unlink()
        self._schedule_next(seconds_per_save=monotonic() - start)
        if received := received or self._signals.received:
            self.close()
            raise Interrupted(received)

    def _schedule_next(self, seconds_per_save: float) -> None:
        self._saved_step, steps = self.model.num_timesteps, self.every_steps or 2**62
        self._due_step = (self._saved_step // steps + 1) * steps
        self._due_time = monotonic() + max(self.every_seconds, _TRAINING_PER_SAVE * seconds_per_save)

    def _others(self) -> dict[str, object]:
        """Name what is saved beside the model. Callbacks go by class, so one can be added or left out on resuming."""
        seen: Counter[str] = Counter()
        named = dict(self._also)
        for callback in self.callbacks:
            seen[name := type(callback).__name__] += 1
            named[f"{name} {seen[name]}"] = callback
        return named

    def _resume(self) -> None:
        """Restore the newest checkpoint that is whole, if there is one."""
        for partial in self.folder.glob(".*.partial"):  # left by a kill during a save
            partial.unlink()
        damaged: list[Path] = []
        for path in reversed(checkpoints_in(self.folder)):
            try:
                with open_snapshot(path) as snapshot:
                    self._restore(snapshot, path)
                break
            except DamagedSnapshotError as error:
                logger.warning(f"{error}. Falling back to the checkpoint before it.")
                damaged.append(path)
        else:
            if damaged:
                raise InputError(f"every checkpoint in {self.folder} is damaged. Remove them to train from the start.")
        for path in damaged:
            path.replace(path.with_suffix(".damaged"))

    def _restore(self, snapshot: Snapshot, path: Path) -> None:
        try:
            saved = read_checkpoint(snapshot, self.model.device)
            lost = restore_training(self.model, saved)
            for name, other in self._others().items():
                if name in saved["others"]:
                    restore(other, saved["others"][name])
            self.horizon = int(saved["horizon"])
            set_global_random_state(saved["random"])
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} does not fit this run ({type(error).__name__}: {error})") from error
        if saved["noise"]:  # SB3 is about to draw it again
            self._drawn_for_rollout = {"noise": saved["noise"], "torch": saved["random"]["torch"]}
        self.num_timesteps = self.model._num_timesteps_at_start = self.model.num_timesteps
        self._schedule_next(seconds_per_save=0)
        if lost:
            logger.warning(f"The episodes of envs {lost} could not be replayed, so they end here as truncated.")
            self.logger.record("resume/truncated_episodes", len(lost))


def _hold_schedules_after(model: BaseAlgorithm, horizon: int) -> None:
    """Have schedules run over `horizon` steps, and keep their last value from then on."""
    model._current_progress_remaining = max(model._current_progress_remaining, 0.0)
    if hasattr(model, "schedule_horizon") and not is_replaced(model, "_update_current_progress_remaining"):
        model.schedule_horizon = horizon
        return
    # SB3 measures progress against the budget of the current `learn`, with no hook to say otherwise.
    update, excluded = type(model)._update_current_progress_remaining, type(model)._excluded_save_params
    replaced = ("_update_current_progress_remaining", "_excluded_save_params")
    vars(model)[replaced[0]] = lambda steps, _: update(model, min(steps, horizon), horizon)
    vars(model)[replaced[1]] = lambda: [*excluded(model), *replaced]


class _DeferredSignals:
    """Defers SIGINT and SIGTERM until training can be saved. The first goes to `received`; a second acts at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def defer(self) -> None:
        self.received = None
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous.setdefault(number, signal.signal(number, self._note))

    def release(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.release()
        # Callbacks are not told when `learn` ends in an error, so this handler can outlive it.
        if any(caller.f_code.co_name == "learn" for caller, _ in traceback.walk_stack(frame)):
            self.received = number
        else:
            signal.raise_signal(number)
