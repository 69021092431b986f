"""What DDPG, TD3 and SAC share: the loop of updates, and a learning rate, clipping and target rule for each network."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.utils import update_learning_rate
from torch import nn

from sb3_ext.algorithms.extension import sb3_arguments
from sb3_ext.algorithms.off_policy import OffPolicyExtension
from sb3_ext.algorithms.options import ActorCriticOptions
from sb3_ext.learners.actor_critic import ActorCriticLearner
from sb3_ext.learners.replay import ReplaySource
from sb3_ext.policies.actor_critic import with_batch_norm_actor
from sb3_ext.policies.prediction import State
from sb3_ext.rules.schedules import ScheduleSpec
from sb3_ext.rules.target_updates import TargetNetworks, TargetUpdater, copy_network, weight_distance


class ActorCritic(OffPolicyExtension):
    """docs/actor-critic.md describes these options, which every subclass takes after SB3's.

    `load` and `load_replay_buffer` unpickle, as SB3's do; `sb3_ext.load` reads a file that you do not trust.

    :param target_update: hard, polyak, bias_corrected, t_soft, averaged or none, or a mapping of `actor` and `critic`
        to one of those; unset, SB3's own update
    :param evaluation_tau: keep a polyak average of the actor, and use it when `deterministic`
    :param replay: uniform or prioritized
    :param actor_learning_rate: a number or a schedule; unset, `learning_rate`
    :param critic_learning_rate: the same for the critics
    :param actor_max_grad_norm: clip the actor's gradient to this norm
    :param critic_max_grad_norm: the same for the critics, taken together
    :param policy_delay: critic updates for each update of the actor
    :param batch_norm_actor: normalise the actor's input and hidden layers
    """

    options_class: ClassVar[type[ActorCriticOptions]] = ActorCriticOptions
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("_options",)
    _parts = ("_replay", "_learner")

    action_space: spaces.Box
    actor: Any
    critic: ContinuousCritic
    critic_target: ContinuousCritic
    actor_learning_rate: ScheduleSpec | None
    critic_learning_rate: ScheduleSpec | None
    actor_max_grad_norm: float | None
    critic_max_grad_norm: float | None
    policy_delay: int
    batch_norm_actor: bool

    def _init_as(self, parent: Any, arguments: Mapping[str, Any]) -> None:
        """The constructor's body. `parent` is the SB3 class, which takes its own `arguments`."""
        parent.__init__(self, **sb3_arguments(parent, arguments) | {"_init_setup_model": False})
        self.options_class.assign(self, arguments)
        self._options = self.options_class.read(self)
        if (
            "learning_rate" in self._given
            and len(self._options.learning_rates) == 2
            and not self._options.learns_ent_coef
        ):
            warnings.warn("learning_rate has no effect beside both the actor's and the critic's own", stacklevel=4)
        if arguments["_init_setup_model"]:
            self._setup_model()

    @property
    def has_plain_network(self) -> bool:
        return not self.batch_norm_actor

    def _setup_model(self) -> None:
        self._stamp_format()
        self._options = self.options_class.read(self)  # again, since `load` has replaced the attributes
        policy_class = with_batch_norm_actor(self.policy_class) if self.batch_norm_actor else self.policy_class
        with self._with_our_buffer(), self._showing_sb3(policy_class=policy_class):
            super()._setup_model()
        self._setup_targets()
        self._set_own_learning_rates()
        self._setup_parts()

    def _setup_parts(self) -> None:
        self._replay = ReplaySource(self)
        self._learner = self._make_learner()

    def _make_learner(self) -> ActorCriticLearner:
        raise NotImplementedError

    def _setup_targets(self) -> None:
        updates = self._options.target_updates
        if "actor" in updates and self.critic_target.features_extractor is self._target("actor").features_extractor:
            # One extractor under both targets would follow two rules at once.
            self.critic_target.features_extractor = copy_network(self.critic_target.features_extractor)
        self.target_networks = TargetNetworks(
            {
                name: TargetUpdater(updates[name], getattr(self, name), self._target(name), self._clocks)
                for name in updates
            }
        )
        if self.evaluation_tau is not None:
            self.target_networks.average_for_evaluation(self.actor, self.evaluation_tau, self._clocks)

    def _target(self, name: str) -> nn.Module:
        return getattr(self, f"{name}_target")

    def _bootstrap_networks(self, name: str) -> list[nn.Module]:
        updater = self.target_networks.updaters.get(name)
        return updater.networks() if updater else [self._target(name)]

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.actor.optimizer, self.critic.optimizer]

    def _update_learning_rate(self, optimizers: list[torch.optim.Optimizer] | torch.optim.Optimizer) -> None:
        super()._update_learning_rate(optimizers)
        for name, rate in self._set_own_learning_rates().items():
            self.logger.record(f"train/{name}_learning_rate", rate)

    def _set_own_learning_rates(self) -> dict[str, float]:
        rates = {name: schedule(self._clocks()) for name, schedule in self._options.learning_rates.items()}
        for name, rate in rates.items():
            update_learning_rate(getattr(self, name).optimizer, rate)
        return rates

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        specs = (self.learning_rate, self.actor_learning_rate, self.critic_learning_rate)
        may_follow_updates = any(isinstance(spec, Mapping) for spec in specs)
        for step in range(gradient_steps):
            if step == 0 or may_follow_updates:
                self._update_learning_rate(self._optimizers())
            batch = self._replay.draw(batch_size).to(self.device)
            self._learner.update(batch, with_actor=(self._n_updates + 1) % self.policy_delay == 0)
            self._n_updates += 1
            if self.target_update is None:
                self._update_targets_as_sb3(step)
            self.target_networks.advance("gradient_steps")
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, mean in self._learner.steps.take_means().items():
            self.logger.record(f"train/{name}", mean)

    def _update_targets_as_sb3(self, step: int) -> None:
        """`step` counts within one call of `train`."""
        raise NotImplementedError

    def _on_step(self) -> None:
        self.target_networks.advance("env_steps", self.n_envs)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        actions, stored = super()._sample_action(self._random_steps(learning_starts), action_noise, n_envs)
        return self._within_bounds(actions), stored

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, State]:
        """As SB3's. With `evaluation_tau`, deterministic actions come from the averaged actor."""
        averaged: Any = self.target_networks.evaluation_network
        policy = averaged if deterministic and averaged is not None else self.policy
        actions, state = policy.predict(observation, state, episode_start, deterministic)
        return self._within_bounds(actions), state

    def _within_bounds(self, actions: np.ndarray) -> np.ndarray:
        """Rescaling from [-1, 1] can round past a bound that is not symmetric."""
        return actions.clip(self.action_space.low, self.action_space.high)

    def dump_logs(self) -> None:
        for name in self._options.networks_with_targets if self._n_updates else ():
            distance = weight_distance(getattr(self, name), self._target(name))
            self.logger.record(f"train/{name}_target_distance", distance)
        super().dump_logs()
