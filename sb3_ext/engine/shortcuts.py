"""The fused engine bound to one model's explorer and buffer, for the runs in which Python would be most of the cost."""

from collections.abc import Callable
from operator import attrgetter, is_
from typing import Any

import numpy as np

from sb3_ext.engine.fused_q import FusedQEngine
from sb3_ext.engine.kernels import q_shortcuts
from sb3_ext.engine.kernels.launch import pack
from sb3_ext.engine.support import Watch
from sb3_ext.engine.workspace import round_up
from sb3_ext.policies.explorer import Explorer
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.samplers import PrioritizedSampler
from sb3_ext.rules.randomness import global_generator
from sb3_ext.rules.schedules import Clocks

_written_parts = attrgetter("actions", "rewards", "dones", "timeouts", "storage", "sampler")


class Shortcuts:
    @staticmethod
    def apply(engine: Any, explorer: Explorer, buffer: Any) -> bool:
        """For float32 vectors, built-in rules, and a buffer with no masks and no joint tasks."""
        return (
            type(engine) is FusedQEngine
            and not explorer.has_own_scores
            and type(buffer) is ReplayBuffer
            and buffer.n_envs == len(explorer.exists)
            and buffer.arrays() is not None
        )

    def __init__(self, engine: FusedQEngine, explorer: Explorer, buffer: Any, episode_heads: np.ndarray) -> None:
        self.engine, self.buffer, self._episode_heads = engine, buffer, episode_heads
        generator, self.lock = global_generator()
        program = engine.plan(buffer.n_envs, False).program
        self.acting = pack(q_shortcuts.Acting(generator, program, explorer.choosing(), explorer.exists, episode_heads))
        self.noise, self.actions = engine.noise[0], np.zeros(buffer.n_envs, np.int64)

        self._replay = q_shortcuts.Replay(generator, buffer.arrays())
        self.storing = pack(self._replay)
        self._batch_size, self._is_prioritized = 0, type(buffer.sampler) is PrioritizedSampler
        self._watch = Watch([vars(explorer), vars(buffer), vars(buffer.sampler), buffer.columns])
        self._parts, self._n_attributes = _written_parts(buffer), len(vars(buffer))

    def can_store(self) -> bool:
        """The part of `are_for` that is quick enough for every step. A replaced method adds an attribute."""
        buffer = self.buffer
        return len(vars(buffer)) == self._n_attributes and all(map(is_, _written_parts(buffer), self._parts))

    def are_for(self, engine: Any, buffer: Any, episode_heads: np.ndarray) -> bool:
        is_same = engine is self.engine and buffer is self.buffer and episode_heads is self._episode_heads
        return is_same and self._watch.is_unchanged() and global_generator()[1] is self.lock

    def draw(self, batch_size: int, clocks: Callable[[], Clocks]) -> Batch:
        """A batch that is already in the engine's workspace, of which only the indices come back."""
        buffer = self.buffer
        if batch_size != self._batch_size:
            self._plan = plan = self.engine.plan(round_up(batch_size, buffer.n_tasks), True)
            drawn = np.zeros(plan.batch_size, np.int64)
            self._sampling = pack(q_shortcuts.Sampling(self._replay, plan.program.layout, plan.program.values, drawn))
            self._batch, self._batch_size = Batch(None, None, None, None, None, None, indices=drawn), batch_size
        self.engine.expect(self._plan)
        beta = buffer.sampler.beta_at(clocks()) if self._is_prioritized else 0.0
        with self.lock:
            q_shortcuts.sample(self._sampling, buffer.n_steps, buffer.gamma, beta)
        return self._batch
