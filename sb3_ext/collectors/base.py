"""What a collector of the DQN family does, and what it may use of its model."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext.collectors.behaviour import Behaviour
from sb3_ext.envs.observations import Info
from sb3_ext.learners.base import LearnerChoice
from sb3_ext.learners.q import QLearner
from sb3_ext.learners.replay import ReplaySource
from sb3_ext.replay.storage import Observations


class OffPolicyModel(Protocol):
    """The counters and hooks of SB3's off-policy algorithms. Users override the hooks, so a collector calls them."""

    env: VecEnv | None
    replay_buffer: buffers.ReplayBuffer | None
    train_freq: int | tuple[int, str]
    warm_up_with_policy: bool
    num_timesteps: int
    _total_timesteps: int
    _episode_num: int
    _last_obs: Observations | None
    _last_original_obs: Observations | None
    _vec_normalize_env: VecNormalize | None

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]: ...

    def _store_transition(
        self,
        replay_buffer: buffers.ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[Info],
    ) -> None: ...

    def _update_info_buffer(self, infos: list[Info], dones: np.ndarray | None = None) -> None: ...

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None: ...

    def _on_step(self) -> None: ...

    def dump_logs(self) -> None: ...


class QModel(OffPolicyModel, Protocol):
    """A model of the DQN family."""

    policy: DQNPolicy
    exploration_rate: float


class Collector:
    """Steps a model's envs under its behaviour policy, and stores the transitions."""

    runs_ahead: ClassVar[bool] = False  # whether the envs go on while the model learns, and follow their own episodes

    def __init__(
        self, model: QModel, behaviour: Behaviour, learners: LearnerChoice[QLearner], replay: ReplaySource
    ) -> None:
        self.model, self.behaviour, self.learners, self.replay = model, behaviour, learners, replay

    def start(self) -> None:
        """`learn` is about to begin, and has not reset the envs yet. Refuse a model that does not suit."""

    def run_stretch(self, log_interval: int | None) -> None:
        """Run rollouts and their updates in place of SB3's loop, for as long as nothing can tell the difference."""

    def collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: buffers.ReplayBuffer,
        learning_starts: int,
        log_interval: int | None,
    ) -> RolloutReturn:
        """Take `train_freq.frequency` steps, as SB3's `collect_rollouts` does."""
        raise NotImplementedError

    def end_step(self, dones: Sequence[object] | np.ndarray, log_interval: int | None) -> int:
        """Advance the model's schedules, targets and logs after a step is stored. Return how many episodes it ended."""
        model, n_ended = self.model, 0
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._on_step()
        for _ in filter(None, dones):
            n_ended += 1
            model._episode_num += 1
            if log_interval is not None and model._episode_num % log_interval == 0:
                model.dump_logs()
        return n_ended
