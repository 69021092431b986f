"""PPO's collection loop on the fused engine. Callbacks see the locals of SB3's loop, so the names here are SB3's."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.replay.kernels import estimate_advantages
from sb3_ext.rules.overrides import is_replaced


def collect_fused(
    self: Any, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
) -> bool:
    """`self` is the model. If a callback makes it unfit for the fused engine, torch acts from then on."""
    self.policy.set_training_mode(False)
    rollout_buffer.reset()
    callback.on_rollout_start()
    space = self.action_space
    is_box, is_discrete = isinstance(space, spaces.Box), isinstance(space, spaces.Discrete)

    n_steps = 0
    while n_steps < n_rollout_steps:
        actions, step_values, step_log_probs = self._act(self._last_obs, draws=True)
        clipped_actions = np.minimum(np.maximum(actions, space.low), space.high) if is_box else actions
        new_obs, rewards, dones, infos = env.step(clipped_actions)
        self.num_timesteps += env.num_envs
        if not self._is_alone:
            obs_tensor, values, log_probs = map(torch.from_numpy, (self._last_obs, step_values, step_log_probs))
            callback.update_locals(locals())
            if not callback.on_step():
                return False

        self._update_info_buffer(infos, dones)
        if is_discrete:
            actions = actions.reshape(-1, 1)
        for idx, info in enumerate(infos):
            done = dones[idx]
            if done and info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None:
                final = np.array(info["terminal_observation"])[None]
                terminal_obs, terminal_value = torch.from_numpy(final), torch.from_numpy(self._act(final)[1][0])
                rewards[idx] += self.gamma * terminal_value.item()
        step = self._last_obs, actions, rewards, self._last_episode_starts
        if not self._is_alone and "add" in vars(rollout_buffer):
            rollout_buffer.add(*step, values, log_probs)
        else:
            _store(rollout_buffer, *step, step_values, step_log_probs)
        self._last_obs, self._last_episode_starts = new_obs, dones
        n_steps += 1

    values = torch.from_numpy(self._act(new_obs)[1])
    if is_replaced(rollout_buffer, "compute_returns_and_advantage"):
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
    else:
        _finish(rollout_buffer, values.numpy(), dones)
    callback.update_locals(locals())
    callback.on_rollout_end()
    return True


def _store(buffer: RolloutBuffer, *step: np.ndarray) -> None:
    observations, actions, rewards, episode_starts, values, log_probs = step
    row = buffer.pos
    buffer.observations[row] = observations if observations.ndim > 1 else observations[:, None]
    buffer.actions[row] = actions.reshape(len(actions), -1)
    buffer.rewards[row], buffer.episode_starts[row] = rewards, episode_starts
    buffer.values[row], buffer.log_probs[row] = values[:, 0], log_probs
    buffer.pos += 1
    buffer.full = buffer.pos == buffer.buffer_size


def _finish(buffer: RolloutBuffer, last_values: np.ndarray, dones: np.ndarray) -> None:
    values = np.vstack([buffer.values, last_values.T], dtype=np.float32)
    episode_starts = np.vstack([buffer.episode_starts, dones], dtype=np.float32)
    gamma, gae_lambda = float(buffer.gamma), float(buffer.gae_lambda)
    buffer.advantages = estimate_advantages(buffer.rewards, values, episode_starts, gamma, gae_lambda)
    buffer.returns = buffer.advantages + buffer.values
