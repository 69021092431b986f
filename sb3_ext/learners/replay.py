"""A model's replay buffer, as its learner draws from it."""

from operator import attrgetter, is_
from typing import Protocol

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.engine.kernels import q_replay
from sb3_ext.engine.kernels.launch import pack
from sb3_ext.engine.support import Watch
from sb3_ext.learners.base import Checks
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.kernels import ReplayArrays
from sb3_ext.replay.samplers import Sampler
from sb3_ext.rules.overrides import is_replaced
from sb3_ext.rules.randomness import global_generator
from sb3_ext.rules.schedules import Clocks

_written_parts = attrgetter("actions", "rewards", "dones", "timeouts", "storage", "sampler")


class HasReplay(Protocol):
    """What `ReplaySource` reads of a model. It does so for each batch, since a callback may change any of it."""

    replay_buffer: buffers.ReplayBuffer | None
    replay_buffer_kwargs: dict[str, object]
    gamma: float
    _vec_normalize_env: VecNormalize | None

    def _clocks(self) -> Clocks: ...


class CompiledReplay:
    """A buffer's arrays as the kernels take them, for as long as they are the buffer's own."""

    def __init__(self, buffer: ReplayBuffer, arrays: ReplayArrays) -> None:
        generator, self.lock = global_generator()
        self.buffer, self.arrays = buffer, q_replay.Replay(generator, arrays)
        self.packed = pack(self.arrays)
        self._watch = Watch([vars(buffer), vars(buffer.sampler), buffer.columns])
        self._parts, self._n_attributes = _written_parts(buffer), len(vars(buffer))

    def can_store(self) -> bool:
        """The part of `is_current` that is quick enough for every step. A replaced method adds an attribute."""
        buffer = self.buffer
        return len(vars(buffer)) == self._n_attributes and all(map(is_, _written_parts(buffer), self._parts))

    def is_current(self) -> bool:
        return self._watch.is_unchanged() and global_generator()[1] is self.lock


class ReplaySource:
    """Draws a model's batches from whatever buffer it has, and hands their errors back as priorities."""

    def __init__(self, model: HasReplay) -> None:
        self._model, self.clocks = model, model._clocks
        self._checks: Checks | None = None
        self._compiled: CompiledReplay | None = None

    def draw(self, batch_size: int) -> Batch:
        model = self._model
        buffer, normalizer = model.replay_buffer, model._vec_normalize_env
        assert buffer is not None
        if not isinstance(buffer, ReplayBuffer) or is_replaced(buffer, "sample") or is_replaced(buffer, "_get_samples"):
            return Batch.from_samples(buffer.sample(batch_size, env=normalizer), model.gamma)
        self.share_gamma(buffer)
        return buffer.draw(batch_size, normalizer, self.clocks())

    def share_gamma(self, buffer: ReplayBuffer) -> None:
        """Give the buffer the model's present discount, unless it has one of its own."""
        if buffer.gamma != self._model.gamma and "gamma" not in self._model.replay_buffer_kwargs:
            buffer.gamma = float(self._model.gamma)

    @property
    def wants_errors(self) -> bool:
        buffer = self._model.replay_buffer
        return isinstance(buffer, ReplayBuffer) and type(buffer.sampler) is not Sampler

    def update_priorities(self, indices: np.ndarray, errors: np.ndarray) -> None:
        assert isinstance(self._model.replay_buffer, ReplayBuffer)
        self._model.replay_buffer.update_priorities(indices, errors)

    def start(self, checks: Checks) -> None:
        """`learn` has begun, and from now on the buffer's arrays are on offer."""
        self._checks, self._compiled = checks, None

    def compiled(self) -> CompiledReplay | None:
        """The buffer's arrays, where kernels that store and sample in them give what its own methods would."""
        checks, last, buffer = self._checks, self._compiled, self._model.replay_buffer
        if checks is None or self._model._vec_normalize_env is not None:
            return None
        is_for_buffer = last is not None and last.buffer is buffer
        if (
            last
            and is_for_buffer
            and (last.is_current() if checks.each_step else not checks.each_update or last.can_store())
        ):
            return last
        self._compiled = None
        if isinstance(buffer, ReplayBuffer) and (arrays := buffer.arrays()) and _are_indices(buffer.action_space):
            self._compiled = CompiledReplay(buffer, arrays)
        return self._compiled


def _are_indices(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete) and (space.start, space.dtype) == (0, "int64")
