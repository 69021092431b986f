"""SB3's A2C on the fused engine."""

from typing import Any, Self

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_ext.algorithms.on_policy import OnPolicyExtension
from sb3_ext.learners.base import Engine
from sb3_ext.learners.ppo import PPOObjective
from sb3_ext.rules.schedules import ScheduleSpec


class A2C(OnPolicyExtension, sb3.A2C):
    """Takes every argument of SB3's A2C, with its meaning, and the three options of our `PPO`.

    `load` unpickles, as SB3's does; `sb3_ext.load` reads a file that you do not trust.
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleSpec = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        actor_learning_rate: ScheduleSpec | None = None,
        critic_learning_rate: ScheduleSpec | None = None,
        engine: Engine = "auto",
    ) -> None:
        self._init_as(sb3.A2C, locals())

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "A2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        with self._learners.learning():
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )

    def train(self) -> None:
        """Make one update on the whole rollout."""
        self._update_learning_rate(self.policy.optimizer)
        objective = PPOObjective(
            clip_range=None,
            clip_range_vf=None,
            ent_coef=self.ent_coef,
            vf_coef=self.vf_coef,
            normalize_advantage=self.normalize_advantage,
            max_grad_norm=self.max_grad_norm,
            kl_limit=None,
        )
        epoch = next(self._learners.for_training().epochs(self.rollout_buffer, None, objective))
        of_policy, of_values, of_entropy, *_ = epoch.measures[-1].tolist()
        self._n_updates += 1
        self._record_update({"policy_loss": of_policy, "value_loss": of_values, "entropy_loss": of_entropy})
