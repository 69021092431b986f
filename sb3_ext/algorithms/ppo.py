"""SB3's PPO on the fused engine, with schedules as plain data and a learning rate for the critic."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.extension import Extension, ModelSchedule, read_parameters, sb3_arguments
from sb3_ext.algorithms.options import PPOOptions
from sb3_ext.collectors.callbacks import needed_checks
from sb3_ext.collectors.on_policy import OnPolicyModel, RolloutCollector
from sb3_ext.engine.optimizing import non_finite
from sb3_ext.errors import OptionError
from sb3_ext.language.instruction_reward import quieten_critic
from sb3_ext.learners.base import Engine, LearnerChoice
from sb3_ext.learners.fused_ppo import FusedPPOLearner
from sb3_ext.learners.ppo import MEASURES, PPOLearner, PPOObjective, TorchPPOLearner
from sb3_ext.processes.ranks import Ranks, is_first_rank, join_ranks, own_rank
from sb3_ext.rules.schedules import ScheduleSpec

_CRITIC_MODULES = ("mlp_extractor.value_net.", "value_net.", "vf_features_extractor.")


class PPO(Extension, sb3.PPO):
    """Takes every argument of SB3's PPO, with its meaning.

    `load` unpickles, as SB3's does; `sb3_ext.load` reads a file that you do not trust.
    Under `torchrun` the ranks train one model together: see docs/distributed.md.

    :param actor_learning_rate: replaces `learning_rate` for the actor, and for layers that it shares with the critic
    :param critic_learning_rate: replaces `learning_rate` for the critic's own layers
    :param engine: auto, torch or fused
    """

    options_class = PPOOptions
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("_rate_schedules",)
    _parts = ("_learners", "_collector")

    engine: Engine
    actor_learning_rate: ScheduleSpec | None
    critic_learning_rate: ScheduleSpec | None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleSpec = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: ScheduleSpec = 0.2,
        clip_range_vf: ScheduleSpec | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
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
        super().__init__(**sb3_arguments(sb3.PPO, locals() | {"_init_setup_model": False}))
        self.options_class.assign(self, locals())
        self.options_class.read(self)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._stamp_format()
        for name in ("clip_range", "clip_range_vf"):
            if isinstance(spec := getattr(self, name), str | Mapping):
                setattr(self, name, ModelSchedule(name, spec, self._clocks))
        super()._setup_model()
        if isinstance(value_layer := getattr(self.policy, "value_net", None), torch.nn.Linear):
            quieten_critic(value_layer, self.env)
        self._rate_schedules: list[ModelSchedule | None] = []  # None: `lr_schedule`
        if self.actor_learning_rate is not None or self.critic_learning_rate is not None:
            self._split_optimizer()
        self._setup_parts()

    def _setup_parts(self) -> None:
        self._learners = LearnerChoice[PPOLearner](self, ("train", "collect_rollouts"))
        self._collector = RolloutCollector(cast(OnPolicyModel, self), self._learners)  # fused, it has arrays

    def _make_learner(self, fused: bool) -> PPOLearner:
        return FusedPPOLearner(self.policy, self.rollout_buffer) if fused else TorchPPOLearner(self.policy)

    def _learner_parts(self) -> tuple[object, ...]:
        return self.policy, self.rollout_buffer

    @property
    def active_engine(self) -> str:
        return self._learners.for_training().engine

    def set_random_seed(self, seed: int | None = None) -> None:
        """Under `torchrun`, the ranks' envs get the seeds that they would have side by side in one VecEnv."""
        if not is_first_rank():  # without a seed too, since the script may have seeded every rank alike
            first = np.random.randint(2**31) if seed is None else seed
            seed = (first + own_rank() * vars(self).get("n_envs", 1)) % 2**32
        super().set_random_seed(seed)

    def _split_optimizer(self) -> None:
        """Into two groups: the actor with what is shared, and the critic."""
        policy = self.policy
        groups: dict[str, list[torch.Tensor]] = {"actor": [], "critic": []}
        for name, parameter in policy.named_parameters():
            groups["critic" if name.startswith(_CRITIC_MODULES) else "actor"].append(parameter)
        if not groups["critic"]:
            raise OptionError("critic_learning_rate", "the policy has no value_net, so its critic cannot be told apart")
        for part in groups:
            spec = getattr(self, key := f"{part}_learning_rate")
            self._rate_schedules.append(None if spec is None else ModelSchedule(key, spec, self._clocks))
        by_part = [
            {"params": group, "lr": (rate or self.lr_schedule)(1)}
            for group, rate in zip(groups.values(), self._rate_schedules, strict=True)
        ]
        policy.optimizer = policy.optimizer_class(by_part, **policy.optimizer_kwargs)

    def _update_learning_rate(self, optimizers: list[torch.optim.Optimizer] | torch.optim.Optimizer) -> None:
        if not self._rate_schedules:
            return super()._update_learning_rate(optimizers)
        groups = self.policy.optimizer.param_groups
        for part, group, schedule in zip(("actor", "critic"), groups, self._rate_schedules, strict=True):
            group["lr"] = (schedule or self.lr_schedule)(self._current_progress_remaining)
            self.logger.record(f"train/{part}_learning_rate", group["lr"])
        return None

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """As SB3's. An optimizer that was saved with other groups of parameters starts anew."""
        parameters, own = read_parameters(load_path_or_dict, device), self.policy.optimizer.state_dict()
        groups = parameters.get("policy.optimizer", {}).get("param_groups")
        if groups and len(groups) != len(own["param_groups"]):
            parameters["policy.optimizer"] = own | {"state": {}}
        super().set_parameters(parameters, exact_match, device)

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As SB3's, but atomic. Under `torchrun`, only rank 0 writes to a path."""
        if isinstance(path, str | Path) and not is_first_rank():
            return
        schedules = {
            name: getattr(getattr(self, name), "value_schedule", None) for name in ("clip_range", "clip_range_vf")
        }
        with self._showing_sb3(**{name: s.spec for name, s in schedules.items() if isinstance(s, ModelSchedule)}):
            super().save(path, exclude, include)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "PPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        with ExitStack() as contexts:
            if ranks := join_ranks():
                callback, progress_bar = contexts.enter_context(ranks.learning(self, callback, progress_bar)), False
            contexts.enter_context(self._learners.learning())
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._learners.review()
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        self._learners.start(callback, needed_checks(self, callback))
        return total_timesteps, callback

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        if self.active_engine == "torch" or rollout_buffer is not self.rollout_buffer:
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        return self._collector.collect(env, callback, rollout_buffer, n_rollout_steps)

    def train(self) -> None:
        self._update_learning_rate(self.policy.optimizer)
        learner, ranks = self._learners.for_training(), join_ranks()
        objective, epochs = self._joint_objective(ranks) if ranks else self._objective(), []
        for epoch in islice(learner.epochs(self.rollout_buffer, self.batch_size, objective, ranks), self.n_epochs):
            if not np.isfinite(epoch.measures[:, -1]).all():
                raise non_finite("the loss", float(epoch.measures[:, -1].sum()))
            epochs.append(epoch.measures)
            self._n_updates += 1
            if epoch.reached_kl_limit:
                self.logger.info(f"Stopped in epoch {len(epochs)}: the approximate KL is above 1.5 * target_kl")
                break
        if ranks:
            ranks.copy_from_first(list(self.policy.buffers()))  # such as batch norm's, which no gradient moves
        self._record(epochs, objective)

    def _joint_objective(self, ranks: Ranks) -> PPOObjective:
        """Rank 0's schedules and learning rates hold for all: only it has the checkpoint, and every callback."""
        ranks.require_same({"engine": self.active_engine, "batch_size": self.batch_size, "n_epochs": self.n_epochs})
        groups = self.policy.optimizer.param_groups
        objective, rates = ranks.from_first((self._objective(), [group["lr"] for group in groups]))
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        return objective

    def _objective(self) -> PPOObjective:
        remaining = self._current_progress_remaining
        return PPOObjective(
            clip_range=self.clip_range(remaining),  # type: ignore[operator]
            clip_range_vf=None if self.clip_range_vf is None else self.clip_range_vf(remaining),  # type: ignore[operator]
            ent_coef=self.ent_coef,
            vf_coef=self.vf_coef,
            normalize_advantage=self.normalize_advantage,
            max_grad_norm=self.max_grad_norm,
            kl_limit=None if self.target_kl is None else 1.5 * self.target_kl,
        )

    def _record(self, epochs: list[np.ndarray], objective: PPOObjective) -> None:
        """As SB3 logs them: means over all batches, but the KL of the last epoch and the loss of the last batch."""
        values = dict(zip(MEASURES, np.concatenate(epochs).mean(axis=0).tolist(), strict=True))
        values["approx_kl"] = float(epochs[-1][:, MEASURES.index("approx_kl")].mean())
        values["loss"] = float(epochs[-1][-1, -1])
        buffer = self.rollout_buffer
        values["explained_variance"] = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
        values |= {"clip_range": objective.clip_range, "clip_range_vf": objective.clip_range_vf}
        if hasattr(self.policy, "log_std"):
            values["std"] = self.policy.log_std.exp().mean().item()
        for name, value in values.items():
            if value is not None:
                self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
