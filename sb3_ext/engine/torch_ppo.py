"""The PPO update in torch. This is the definition that the fused engine is tested against."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.engine.optimizing import Stepper
from sb3_ext.engine.peers import Peers, jointly_standardized
from sb3_ext.rules.losses import approximate_kl, clipped_surrogate_loss, standardized, value_loss

MEASURES = ("policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction", "loss")


class PPOObjective(NamedTuple):
    clip_range: float
    clip_range_vf: float | None
    ent_coef: float
    vf_coef: float
    normalize_advantage: bool
    max_grad_norm: float
    kl_limit: float | None  # a batch whose approximate KL is above it ends the epoch, and is not learned from


class Epoch(NamedTuple):
    measures: np.ndarray  # [batches, MEASURES]
    reached_kl_limit: bool


class TorchPPOEngine:
    name = "torch"

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy, self._stepper = policy, Stepper(policy.optimizer)

    def can_act(self) -> bool:
        return True

    def can_train(self) -> bool:
        return self._policy.optimizer is self._stepper.optimizer

    def epochs(
        self, buffer: RolloutBuffer, batch_size: int, objective: PPOObjective, peers: Peers | None = None
    ) -> Iterator[Epoch]:
        """One pass over the buffer for each item that is taken. Each batch is joined with those of the `peers`."""
        self._policy.set_training_mode(True)
        while True:
            rows, stopped = [], False
            for batch in buffer.get(batch_size):
                loss, measures = self._joint_loss(batch, objective, peers) if peers else self._loss(batch, objective)
                rows.append(measures)
                kl = measures[MEASURES.index("approx_kl")]
                if stopped := objective.kl_limit is not None and bool(kl > objective.kl_limit):
                    break
                measures[-1] += 0 * self._stepper.step(loss, objective.max_grad_norm)  # NaN if the step was skipped
            yield Epoch(torch.stack(rows).cpu().numpy(), stopped)

    def _joint_loss(self, batch: Any, objective: PPOObjective, peers: Peers) -> tuple[torch.Tensor, torch.Tensor]:
        """A stand-in with the value and the gradient of the mean of the peers' losses, and the mean of the measures."""
        if objective.normalize_advantage:
            (advantages,) = jointly_standardized([batch.advantages.cpu().numpy()], peers)
            batch = batch._replace(advantages=torch.from_numpy(advantages).to(batch.advantages))
        loss, measures = self._loss(batch, objective._replace(normalize_advantage=False))
        parameters = [parameter for parameter in self._policy.parameters() if parameter.requires_grad]
        found = torch.autograd.grad(loss, parameters, allow_unused=True) if parameters else ()
        own = [measures, measures.new_tensor([gradient is not None for gradient in found])]
        own += [(torch.zeros_like(p) if g is None else g).flatten() for p, g in zip(parameters, found, strict=True)]

        joint = torch.from_numpy(peers.average(torch.cat(own).cpu().numpy())).to(measures.device)
        measures, uses, *gradients = joint.split([len(part) for part in own])
        stand_in = measures[-1].clone()
        for parameter, gradient, is_used in zip(parameters, gradients, uses.tolist(), strict=True):
            if is_used:  # the optimizer leaves the others alone, as it does in one process
                stand_in = stand_in + ((parameter - parameter.detach()).flatten() * gradient).sum()
        return stand_in, measures.clone()

    def _loss(self, batch: Any, objective: PPOObjective) -> tuple[torch.Tensor, torch.Tensor]:
        is_discrete = isinstance(self._policy.action_space, spaces.Discrete)
        actions = batch.actions.long().flatten() if is_discrete else batch.actions
        values, log_probs, entropies = self._policy.evaluate_actions(batch.observations, actions)
        standardizes = objective.normalize_advantage and len(batch.advantages) > 1
        advantages = standardized(batch.advantages) if standardizes else batch.advantages
        log_ratios = log_probs - batch.old_log_prob
        ratios = log_ratios.exp()

        of_policy = clipped_surrogate_loss(ratios, advantages, objective.clip_range)
        of_values = value_loss(values.flatten(), batch.old_values, batch.returns, objective.clip_range_vf)
        of_entropy = log_probs.mean() if entropies is None else -entropies.mean()
        loss = of_policy + objective.ent_coef * of_entropy + objective.vf_coef * of_values
        with torch.no_grad():
            clipped = ((ratios - 1).abs() > objective.clip_range).float().mean()
            return loss, torch.stack([of_policy, of_values, of_entropy, approximate_kl(log_ratios), clipped, loss])
