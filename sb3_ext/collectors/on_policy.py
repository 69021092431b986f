"""PPO's collector on the fused engine. On torch, PPO collects with SB3's own loop."""

from typing import Protocol

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.collectors.callbacks import CallbackSchedule
from sb3_ext.envs.lean import fast_step
from sb3_ext.envs.observations import Info
from sb3_ext.learners.base import LearnerChoice
from sb3_ext.learners.ppo import PPOLearner
from sb3_ext.policies.prediction import as_batch
from sb3_ext.replay.kernels import estimate_advantages
from sb3_ext.rules.overrides import is_replaced


class OnPolicyModel(Protocol):
    """The counters and hooks of SB3's on-policy algorithms that a rollout uses."""

    policy: ActorCriticPolicy
    action_space: spaces.Space
    gamma: float
    num_timesteps: int
    _last_obs: np.ndarray
    _last_episode_starts: np.ndarray

    def _update_info_buffer(self, infos: list[Info], dones: np.ndarray | None = None) -> None: ...


class RolloutCollector:
    """SB3's on-policy loop, on arrays. Callbacks see its locals, so the names in `collect` are SB3's."""

    def __init__(self, model: OnPolicyModel, learners: LearnerChoice[PPOLearner]) -> None:
        self.model, self.learners = model, learners

    def collect(self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int) -> bool:
        """Fill the buffer, and say whether training goes on. Once a callback rules the fused engine out, torch acts."""
        model, learner, checks = self.model, self.learners.for_acting, self.learners.checks
        model.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        schedule, step_envs, space = CallbackSchedule(callback, checks), fast_step(env), model.action_space
        is_discrete, box = isinstance(space, spaces.Discrete), space if isinstance(space, spaces.Box) else None

        n_steps = 0
        while n_steps < n_rollout_steps:
            actions, step_values, step_log_probs = learner().act(model._last_obs, draws=True)
            clipped_actions = actions if box is None else np.minimum(np.maximum(actions, box.low), box.high)
            new_obs, rewards, dones, infos = step_envs(clipped_actions)
            model.num_timesteps += env.num_envs
            if model.num_timesteps >= schedule.due:
                obs_tensor = obs_as_tensor(model._last_obs, model.policy.device)
                values, log_probs = torch.from_numpy(step_values), torch.from_numpy(step_log_probs)
                if not schedule.on_step(locals(), model):
                    return False

            model._update_info_buffer(infos, dones)
            if is_discrete:
                actions = actions.reshape(-1, 1)
            for idx, info in enumerate(infos):
                done = dones[idx]
                if done and info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None:
                    final = as_batch(model.policy, info["terminal_observation"])[0]
                    terminal_obs = obs_as_tensor(final, model.policy.device)
                    terminal_value = torch.from_numpy(learner().act(final)[1][0])
                    rewards[idx] += model.gamma * terminal_value.item()
            step = model._last_obs, actions, rewards, model._last_episode_starts
            if checks.each_step and "add" in vars(rollout_buffer):
                rollout_buffer.add(*step, values, log_probs)
            else:
                _store(rollout_buffer, *step, step_values, step_log_probs)
            model._last_obs, model._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            n_steps += 1

        values = torch.from_numpy(learner().act(model._last_obs)[1])
        if is_replaced(rollout_buffer, "compute_returns_and_advantage"):
            rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        else:
            _finish(rollout_buffer, values.numpy(), dones)
        callback.update_locals(locals() | {"self": model})
        callback.on_rollout_end()
        return True


def _store(buffer: RolloutBuffer, *step: np.ndarray) -> None:
    observations, actions, rewards, episode_starts, values, log_probs = step
    row = buffer.pos
    if isinstance(stored := buffer.observations, dict):
        for key, part in stored.items():
            part[row] = observations[key].reshape(part.shape[1:])
    else:
        stored[row] = observations if observations.ndim > 1 else observations[:, None]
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
