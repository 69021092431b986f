"""SB3's DQN, with the whole DQN family as options that compose."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_ext.algorithms.dqn_asynchronous import DQNAsynchronous
from sb3_ext.algorithms.dqn_diagnostics import Stopwatch, default_action_names, record_exploration, record_update
from sb3_ext.algorithms.extension import notes_given_arguments, sb3_arguments
from sb3_ext.algorithms.options import DQNOptions, Engine
from sb3_ext.engine.fused_q import FusedQEngine
from sb3_ext.engine.q_engine import QEngine
from sb3_ext.engine.support import require
from sb3_ext.engine.torch_q import TorchQEngine
from sb3_ext.envs.probing import offers
from sb3_ext.errors import OptionError
from sb3_ext.networks.action_layout import ActionLayout
from sb3_ext.networks.q_network import Architecture, QNetwork
from sb3_ext.parallel.hogwild import HogwildEngine
from sb3_ext.parallel.modes import HogwildMode
from sb3_ext.policies.dqn import OUR_POLICY, CnnPolicy, DQNPolicy, MultiInputPolicy
from sb3_ext.rules.schedules import ScheduleSpec
from sb3_ext.rules.target_updates import TARGET_RULES, weight_distance
from sb3_ext.rules.validation import Choice
from sb3_ext.storage.snapshots import State
from sb3_ext.storage.state import load_state


class DQN(DQNAsynchronous, sb3.DQN):
    """Takes every argument of SB3's DQN, with its meaning. docs/dqn.md describes the options below.

    `load` and `load_replay_buffer` unpickle, as SB3's do; `sb3_ext.load` reads a file that you do not trust.

    :param target_update: hard, polyak, bias_corrected, t_soft, averaged or none; unset, SB3's own update
    :param evaluation_tau: keep a polyak average of the network, and use it when `deterministic`
    :param double: choose the next action with the online network
    :param dueling: learn a state value and advantages
    :param noisy: learn noise on the weights, which explores
    :param distribution: scalar, categorical or quantile
    :param loss: huber (the default) or mse
    :param replay: uniform or prioritized
    :param exploration: epsilon, boltzmann, thompson, ucb or greedy
    :param n_heads: the size of the ensemble
    :param shared_trunk: whether the heads share `net_arch`'s layers, or are separate members
    :param prior_scale: the weight of a fixed random network that is added to the outputs
    :param bootstrap_probability: each head's chance of learning from a transition
    :param head_aggregation: mean or vote, for the ensemble's action when `deterministic`
    :param updates_per_batch: gradient steps on each sampled batch
    :param max_grad_value: clip each element of the gradient to this size
    :param action_names: names for the histogram of actions in the log
    :param engine: auto, torch or fused
    :param asynchronous: workers, actors or hogwild; see docs/scaling.md
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DQNPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    options_class: ClassVar[type[DQNOptions]] = DQNOptions
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = ("_options", "_action_keys", "_stopwatch")
    _fused_methods = ("train", "predict", "collect_rollouts", "_sample_action")

    @notes_given_arguments
    def __init__(
        self,
        policy: str | type[sb3.dqn.policies.DQNPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleSpec = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[buffers.ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        target_update: Choice | None = None,
        evaluation_tau: float | None = None,
        double: bool = False,
        dueling: bool = False,
        noisy: bool = False,
        distribution: Choice = "scalar",
        loss: Choice | None = None,
        replay: Choice = "uniform",
        exploration: Choice = "epsilon",
        n_heads: int = 1,
        shared_trunk: bool = True,
        prior_scale: float = 0.0,
        bootstrap_probability: float = 1.0,
        head_aggregation: str = "mean",
        updates_per_batch: int = 1,
        max_grad_value: float | None = None,
        action_names: Sequence[str] | None = None,
        engine: Engine = "auto",
        asynchronous: Choice | None = None,
    ) -> None:
        OffPolicyAlgorithm.__init__(  # and not SB3's DQN.__init__, which admits only Discrete actions
            self,
            **sb3_arguments(OffPolicyAlgorithm, locals()),
            sde_support=False,
            supported_action_spaces=(spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
            support_multi_env=True,
        )
        self.target_update_interval, self.max_grad_norm = target_update_interval, max_grad_norm
        self.exploration_initial_eps, self.exploration_final_eps = exploration_initial_eps, exploration_final_eps
        self.exploration_fraction, self.exploration_rate, self._n_calls = exploration_fraction, 0.0, 0
        self.options_class.assign(self, locals())
        self._options = self.options_class.read(self)
        if _init_setup_model:
            self._setup_model()
            self._explorer.check_envs()

    @property
    def has_plain_network(self) -> bool:
        return not isinstance(self.q_net, QNetwork) or self.q_net.is_plain

    def _architecture(self) -> Architecture:
        return self._options.architecture

    def _setup_model(self) -> None:
        self._stamp_format()
        self._options = self.options_class.read(self)  # again, since `load` has replaced the attributes
        self._actions = ActionLayout(self.action_space)
        self._find_masks()
        self.policy_class = OUR_POLICY.get(self.policy_class, self.policy_class)
        policy_kwargs = dict(self.policy_kwargs)
        is_plain = self._architecture().is_plain and isinstance(self.action_space, spaces.Discrete)
        if not is_plain:
            if not issubclass(self.policy_class, DQNPolicy):
                raise OptionError("policy", "these options change the network, so subclass sb3_ext.DQNPolicy")
            policy_kwargs["architecture"] = self._architecture()
        interval = self.target_update_interval if self.target_update is None else self.n_envs  # unused: no warning
        with self._with_our_buffer(), self._showing_sb3(policy_kwargs=policy_kwargs, target_update_interval=interval):
            super()._setup_model()
        if not is_plain and getattr(self.q_net, "architecture", None) is not self.policy.architecture:
            raise OptionError("policy", "these options change the network, but the policy's make_q_net ignores them")
        self._setup_targets()
        self._setup_exploration(self._options.exploration)
        self._action_keys, self._stopwatch = self._name_actions(), Stopwatch()
        self._choose_engine()

    def _buffer_options(self) -> dict[str, Any]:
        n_heads, probability = self._options.n_heads, self._options.bootstrap_probability
        return super()._buffer_options() | {
            "bootstrap": (n_heads, probability) if probability < 1 else None,
            "next_state_columns": {"next_legal": self._actions.exists} if self._uses_masks else {},
        }

    def _name_actions(self) -> list[list[str]]:
        numbered = default_action_names(self._actions.exists)
        if self._options.action_names is not None and len(set(self._options.action_names)) != len(numbered):
            raise OptionError("action_names", f"expected {len(numbered)} different names")
        names = self._options.action_names or self._action_meanings(0)
        return [[f"actions/{name}" for name in (names if len(names) == len(numbered) else numbered)]]

    def _action_meanings(self, slot: int) -> list[str]:
        """The names that Atari envs give their actions."""
        if self.env is None or not offers(self.env, "get_action_meanings"):
            return []
        return self.env.env_method("get_action_meanings", indices=slot)[0]

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        with self._learning(has_callbacks=callback is not None or progress_bar):
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )

    def _choose_engine(self) -> None:
        if self.q_net is not self.policy.q_net:  # the user has replaced the policy or its network
            self._create_aliases()
            self._setup_targets()
        super()._choose_engine()

    def _fused_engine(self) -> QEngine:
        require(not isinstance(self._options.asynchronous, HogwildMode), "hogwild")
        if (update := self._options.target_update) is not None:  # a user's rule might move the target's tensors
            require(type(update.rule) in TARGET_RULES.values(), f"the target rule {type(update.rule).__name__}")
        return FusedQEngine(self.policy, self._all_targets(), self._options.loss_function)

    def _torch_engine(self) -> QEngine:
        if isinstance(mode := self._options.asynchronous, HogwildMode):
            return HogwildEngine(self.policy, self._all_targets(), mode)
        return TorchQEngine(self.policy)

    def _on_step(self) -> None:
        self._n_calls += 1
        self._targets_after_env_step()
        self._update_exploration()
        self._logger.record("rollout/exploration_rate", self.exploration_rate)

    def state_dict(self) -> State:
        return super().state_dict() | {
            "episode_heads": self._episode_heads,
            "explorer": self._explorer.state_dict(),
            "updates_seen": self._updates_seen,
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._episode_heads, self._updates_seen = state["episode_heads"], state["updates_seen"]
        load_state(self._explorer, state["explorer"])

    def dump_logs(self) -> None:
        if self.logger.output_formats:
            self._record_diagnostics()
        super().dump_logs()

    def _record_diagnostics(self) -> None:
        self._stopwatch.record(self.logger)
        record_exploration(self.logger, self._explorer, self._action_keys)
        if details := self._engine.details():
            record_update(self.logger, details, self.task_names)
            self.logger.record("train/target_distance", weight_distance(self.q_net, self.q_net_target))
