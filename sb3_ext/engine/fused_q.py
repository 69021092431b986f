"""The DQN family on the fused engine."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch import nn

from sb3_ext.engine.flat import FlatAdam, FlatLayout, aligned_zeros
from sb3_ext.engine.kernels import q_update
from sb3_ext.engine.kernels.held import hold
from sb3_ext.engine.kernels.q_network import act
from sb3_ext.engine.optimizing import non_finite
from sb3_ext.engine.program import noise_table, noisy_layers
from sb3_ext.engine.q_engine import QObjective, UpdateDetails
from sb3_ext.engine.q_plan import DISTRIBUTIONS, FlatNetworks, QPlan
from sb3_ext.engine.support import check_learning, check_modules, check_observations, require
from sb3_ext.engine.threads import MOST_SHARDS, run_update
from sb3_ext.engine.watch import NetworkWatch, watch_classes
from sb3_ext.engine.workspace import Features
from sb3_ext.networks.multitask_q_network import MultiTaskQNetwork
from sb3_ext.networks.q_network import QNetwork
from sb3_ext.policies.dqn import DQNPolicy
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.losses import Huber, Loss, SquaredError

_PLANS_KEPT = 8


class FusedQEngine:
    """Raises `Unsupported`, with the model untouched, where it does not apply.

    `targets` are all the networks that may be bootstrapped from, in the order in which `update` is given them.
    """

    name = "fused"
    needs_modes = False

    def __init__(self, policy: Any, targets: Sequence[nn.Module], loss: Loss) -> None:
        check_observations(policy.observation_space)
        check_modules(policy, known=(DQNPolicy, QNetwork, MultiTaskQNetwork))
        online = policy.q_net
        distribution = type(online.architecture.distribution)
        require(distribution in DISTRIBUTIONS, f"the distribution {distribution.__name__}")
        require(type(loss) in (Huber, SquaredError), f"the loss {type(loss).__name__}")
        require(all(_structure(target) == _structure(online) for target in targets), "a target unlike the network")
        self._policy, trained = (
            policy,
            [(name, p) for name, p in online.named_parameters() if not name.startswith("prior.")],
        )
        check_learning(policy.optimizer, trained)

        networks = [online, *targets]
        self.noise = [[layer.noise for layer in noisy_layers(network)] for network in networks]
        layout, noise_layout = FlatLayout(list(online.parameters())), FlatLayout(self.noise[0])
        self._flat = FlatNetworks(
            layout=layout,
            weights=aligned_zeros(2, len(networks), layout.size),
            noise=aligned_zeros(2, len(networks), noise_layout.size),
            noisy_layers=noise_table(noisy_layers(online), layout, noise_layout),
            gradients=aligned_zeros(MOST_SHARDS, layout.size),
        )
        self._features = Features(policy.observation_space)
        self.plan = lru_cache(_PLANS_KEPT)(partial(QPlan, online, self._flat, self._features.size))
        self.plan(len(online.exists), False)  # finds the layers that do not fit
        for index, network in enumerate(networks):
            layout.move_in(list(network.parameters()), self._flat.weights[0, index])
            noise_layout.move_in(self.noise[index], self._flat.noise[0, index])
        self._adam = FlatAdam(policy.optimizer, layout, self._flat.gradients[0])
        self._online_watch, self._whole_watch = NetworkWatch([online], [policy]), NetworkWatch([policy, *targets[1:]])
        self.classes = watch_classes(policy.modules())
        self._last: tuple[QPlan | None, float] = None, 0.0

    def can_act(self) -> bool:
        return self._online_watch.is_unchanged()

    def can_train(self) -> bool:
        return self._whole_watch.is_unchanged() and self._adam.still_applies(self._policy.optimizer)

    def q_values(self, observations: Any, noisy: bool) -> np.ndarray:
        if noisy:
            for noise in self.noise[0]:
                noise.normal_()
        return act(self.plan(len(observations), False).program, self._features(observations), noisy)

    def update(self, batch: Batch, targets: Sequence[nn.Module], objective: QObjective) -> float:
        if batch.rewards is not None:  # otherwise a shortcut has drawn it into the workspace
            self._load(batch if isinstance(batch.rewards, np.ndarray) else batch.to_arrays())
        plan = self._loaded
        for of_network in self.noise[: 1 + len(targets)]:
            for noise in of_network:
                noise.normal_()
        greedy_backup = q_update.DOUBLE if objective.double else q_update.MAXIMUM
        settings = (
            len(targets),
            greedy_backup if batch.next_policy is None else q_update.GIVEN_POLICY,
            type(objective.loss) is SquaredError,
            getattr(objective.loss, "delta", 0.0),
            objective.max_grad_norm,
            objective.max_grad_value or math.inf,
            plan.scale,
        )
        if settings != plan.settings:
            plan.learning.settings[0] = plan.settings = settings
        adam = self._adam.current()
        plan.held = plan.held or hold((plan.program, plan.learning, adam))
        loss, norm = run_update(q_update.update, plan.n_shards, plan.held)
        if not math.isfinite(loss + norm):
            if plan.learning.results[:, 1].any():
                raise RuntimeError(f"an action in the batch is out of bounds for {self._policy.action_space}")
            raise non_finite("the loss", loss)
        self._last = plan, norm
        return loss

    def expect(self, plan: QPlan) -> None:
        """The next batch goes into this plan's workspace."""
        self._loaded = plan
        if not plan.holds_defaults:
            for name, default in plan.defaults.items():
                plan.ports[name].fill(default)
            plan.holds_defaults = True

    def _load(self, batch: Batch) -> None:
        self.expect(plan := self.plan(len(batch.rewards), True))
        observations = self._features(batch.observations), self._features(batch.next_observations)
        steps = batch.actions, batch.rewards, batch.discounts, batch.terminals
        q_update.load(plan.program.layout, plan.program.values, *observations, *steps)
        choices = batch.next_legal if batch.next_policy is None else batch.next_policy
        for name, given in (("weights", batch.weights), ("head_masks", batch.head_masks), ("next_choices", choices)):
            if given is not None:
                plan.ports[name].write(given)
                plan.holds_defaults = False

    def details(self) -> UpdateDetails | None:
        plan, norm = self._last
        if plan is None:
            return None
        q_taken, q_best, td_errors, losses = plan.ports["details"].read().reshape(plan.batch_size, 4, -1).swapaxes(0, 1)
        return UpdateDetails(q_taken, q_best, td_errors, losses, norm)


def _structure(network: nn.Module) -> list[Any]:
    return [*map(type, network.modules()), *(parameter.shape for parameter in network.parameters())]
