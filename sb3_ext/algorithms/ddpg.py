"""SB3's DDPG: our TD3 with one critic, no delay and no noise on the target's action."""

from typing import Any

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.td3.policies import TD3Policy

from sb3_ext.algorithms.extension import notes_given_arguments
from sb3_ext.algorithms.options import ActorCriticOptions
from sb3_ext.algorithms.td3 import TD3
from sb3_ext.rules.schedules import ScheduleSpec
from sb3_ext.rules.validation import Choice


class DDPG(TD3, sb3.DDPG):
    """Takes every argument of SB3's DDPG, with its meaning, and the options of `ActorCritic`."""

    options_class = ActorCriticOptions

    @notes_given_arguments
    def __init__(
        self,
        policy: str | type[TD3Policy],
        env: GymEnv | str | None,
        learning_rate: ScheduleSpec = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        target_update: Choice | None = None,
        evaluation_tau: float | None = None,
        replay: Choice = "uniform",
        actor_learning_rate: ScheduleSpec | None = None,
        critic_learning_rate: ScheduleSpec | None = None,
        actor_max_grad_norm: float | None = None,
        critic_max_grad_norm: float | None = None,
        policy_delay: int = 1,
        batch_norm_actor: bool = False,
    ) -> None:
        self._init_as(sb3.DDPG, locals())
