"""What our off-policy algorithms share: the one replay buffer, and target networks under a rule."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.algorithms.extension import read_parameters
from sb3_ext.algorithms.options import SB3_BUFFERS, is_our_buffer
from sb3_ext.algorithms.replay_files import ReplayFiles
from sb3_ext.algorithms.target_networks import TargetNetworks
from sb3_ext.processes.ranks import refuse_ranks
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import ReplayBuffer, refill
from sb3_ext.replay.samplers import Sampler, parse_replay
from sb3_ext.rules.overrides import is_replaced
from sb3_ext.rules.validation import Choice


class OffPolicyExtension(ReplayFiles):
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("target_networks",)

    target_update: Choice | None
    evaluation_tau: float | None
    replay: Choice
    target_networks: TargetNetworks
    warm_up_with_policy = False  # before `learning_starts`, explore with the policy and not at random

    def _make_sampler(self) -> Sampler:
        return parse_replay(self.replay)[0]

    @property
    def _has_our_buffer(self) -> bool:
        return is_our_buffer(self.replay_buffer_class)

    def _buffer_options(self) -> dict[str, Any]:
        options = {"n_steps": self.n_steps, "gamma": self.gamma, **self.replay_buffer_kwargs}
        if self.n_steps > 1:
            options["n_steps"] = self.n_steps
        elif self.replay_buffer_class is buffers.NStepReplayBuffer:
            options["n_steps"] = self.replay_buffer_kwargs.get("n_steps", 3)  # that class's default
        sampler, share_frames = parse_replay(self.replay)
        return options | {"sampler": sampler} | ({} if share_frames is None else {"share_frames": share_frames})

    def _make_buffer(self, size: int, n_envs: int) -> ReplayBuffer:
        chosen = self.replay_buffer_class
        buffer_class = chosen if chosen is not None and issubclass(chosen, ReplayBuffer) else ReplayBuffer
        spaces = self.observation_space, self.action_space
        options = self._buffer_options()
        if "env_tasks" in options:  # a loaded buffer may have another number of envs
            options["env_tasks"] = np.resize(options["env_tasks"], n_envs)
        return buffer_class(size, *spaces, self.device, n_envs, self.optimize_memory_usage, **options)

    @contextmanager
    def _with_our_buffer(self) -> Iterator[None]:
        """Wrap SB3's `_setup_model` in this."""
        if not self._has_our_buffer:
            yield
            return
        if self.replay_buffer is None:
            self.replay_buffer = self._make_buffer(self.buffer_size, self.n_envs)
        with self._showing_sb3(replay_buffer_class=ReplayBuffer, n_steps=1):
            yield

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """As SB3's, so it unpickles: load only files that you trust. The transitions take this model's options."""
        super().load_replay_buffer(path, truncate_last_traj)
        self._adopt_replay_buffer()

    def _adopt_replay_buffer(self) -> None:
        stored = self.replay_buffer
        if stored is not None and self._has_our_buffer and type(stored) in (*SB3_BUFFERS, ReplayBuffer):
            buffer = self._make_buffer(stored.buffer_size * stored.n_envs, stored.n_envs)
            refill(buffer, stored)
            self.replay_buffer = buffer
        elif not isinstance(stored, HerReplayBuffer | ReplayBuffer) and self._make_sampler() != Sampler():
            warnings.warn(f"the loaded {type(stored).__name__} samples in its own way, not by `replay`", stacklevel=3)

    def _draw(self, batch_size: int) -> Batch:
        buffer: Any = self.replay_buffer
        if not isinstance(buffer, ReplayBuffer) or is_replaced(buffer, "sample") or is_replaced(buffer, "_get_samples"):
            return Batch.from_samples(buffer.sample(batch_size, env=self._vec_normalize_env), self.gamma)
        self._share_gamma()
        return buffer.draw(batch_size, self._vec_normalize_env, self._clocks())

    def _share_gamma(self) -> None:
        """A callback may have changed it."""
        buffer: Any = self.replay_buffer
        if buffer.gamma != self.gamma and "gamma" not in self.replay_buffer_kwargs:
            buffer.gamma = float(self.gamma)

    def _wants_errors(self, batch: Batch) -> bool:
        return batch.indices is not None and type(self.replay_buffer.sampler) is not Sampler  # type: ignore[union-attr]

    def _update_priorities(self, batch: Batch, errors: np.ndarray) -> None:
        self.replay_buffer.update_priorities(batch.indices, errors)  # type: ignore[union-attr]

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        refuse_ranks(type(self).__name__)
        if reset_num_timesteps:
            self._current_progress_remaining = 1.0
        if reset_num_timesteps or self._last_obs is None:
            self._on_env_reset()
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def _random_steps(self, learning_starts: int) -> int:
        """The number of steps at the start of training whose actions are uniformly random."""
        return 0 if self.warm_up_with_policy else learning_starts

    def _on_env_reset(self) -> None:
        """`learn` is about to reset the envs."""
        if isinstance(self.replay_buffer, ReplayBuffer) and self.replay_buffer.n_steps > 1:
            self.replay_buffer.end_episodes()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, *["target_networks"] * bool(self.target_networks.updaters)], variables

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """As SB3's. The state of target rules is optional, so weights can move between models with other rules."""
        parameters = read_parameters(load_path_or_dict, device)
        state = parameters.pop("target_networks", {})
        if self.target_networks.updaters and (state or "policy" in parameters):
            parameters["target_networks"] = state  # last, since it may start from the policy's new weights
        super().set_parameters(parameters, exact_match, device)
