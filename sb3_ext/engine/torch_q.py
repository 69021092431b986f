"""The DQN update in torch. This is the definition that the fused engine is tested against."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_ext.engine.fast_torch import DirectForward, WideLayers
from sb3_ext.engine.optimizing import Stepper
from sb3_ext.engine.q_engine import QObjective, UpdateDetails
from sb3_ext.engine.support import PLAIN_LAYERS
from sb3_ext.networks.q_network import Architecture, MultiTaskQNetwork, QNetwork, q_outputs
from sb3_ext.networks.small_cnn import SmallCNN
from sb3_ext.replay.batch import Batch
from sb3_ext.rules.backups import at_actions, greedy_actions, mean_of, under_policy
from sb3_ext.rules.overrides import is_replaced

_EXTRACTORS = (NatureCNN, SmallCNN, CombinedExtractor)
_WITHOUT_MODES = (QNetwork, MultiTaskQNetwork, *_EXTRACTORS, nn.Conv2d, nn.ModuleDict, *PLAIN_LAYERS)


class TorchQEngine:
    name = "torch"

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy, self._device = policy, policy.device
        self._stepper = Stepper(policy.optimizer)
        architecture = getattr(policy, "architecture", Architecture())
        self._distribution, self._is_noisy = architecture.distribution, architecture.noisy
        # Switching modes walks every module. It can be left out where none of them has modes.
        self.needs_modes = not all(type(module) in _WITHOUT_MODES for module in policy.q_net.modules())
        self.needs_modes |= is_replaced(policy, "set_training_mode")
        self._on_batches: Any = WideLayers if not self.needs_modes and WideLayers.suit(policy.q_net) else nullcontext
        self._last: tuple[Any, ...] | None = None
        self._direct = lru_cache(maxsize=64)(DirectForward)

    def can_act(self) -> bool:
        return True

    def can_train(self) -> bool:
        return self._policy.optimizer is self._stepper.optimizer

    def q_values(self, observations: Any, noisy: bool, network: Any = None) -> np.ndarray:
        inputs: Any = obs_as_tensor(observations, self._device)
        network = self._policy.q_net if network is None else network
        if getattr(network, "is_plain", True):  # NumPy's views are cheaper than torch's
            return self._direct(network)(inputs).cpu().numpy()[:, None, None]
        if noisy and self._is_noisy:
            network.resample_noise()
        with torch.no_grad():
            outputs = q_outputs(network, inputs, noisy)
            return self._distribution.mean(self._distribution.atoms(outputs)).cpu().numpy()

    def update(self, batch: Batch, targets: Sequence[nn.Module], objective: QObjective) -> float | Tensor:
        batch, online = batch.to(self._device), self._policy.q_net
        if self._is_noisy:
            for network in (online, *targets):
                network.resample_noise()  # type: ignore[operator]
        with self._on_batches():
            with torch.no_grad():
                target_atoms = self._target_atoms(batch, targets, objective.double)
            outputs = q_outputs(online, batch.observations, noisy=True)
        taken = at_actions(outputs, batch.actions.long().unsqueeze(1))
        weighted = losses = self._distribution.loss(taken, target_atoms, objective.loss)  # [B, H, D]
        if batch.weights is not None:
            weighted = weighted * batch.weights[:, None, None]
        if batch.head_masks is not None:
            weighted = weighted * batch.head_masks[:, :, None]
        loss = weighted.mean()
        norm = self._stepper.step(loss, objective.max_grad_norm, objective.max_grad_value)
        self._last = (batch.observations, outputs.detach(), taken.detach(), target_atoms, losses.detach(), norm)
        return loss.item() if loss.is_cpu else loss.detach() + 0 * norm

    def _target_atoms(self, batch: Batch, targets: Sequence[nn.Module], double: bool) -> Tensor:
        """[B, H, 1, N]. Branches share the mean of their next values (Tavakoli et al., 2018)."""
        distribution, observations = self._distribution, batch.next_observations
        atoms = mean_of([self._atoms(target, observations) for target in targets])
        if batch.next_policy is not None:
            following = under_policy(atoms, batch.next_policy)
        else:
            chooser = self._atoms(self._policy.q_net, observations) if double else atoms
            legal = self._existing_actions(observations) if batch.next_legal is None else batch.next_legal.unsqueeze(1)
            following = at_actions(atoms, greedy_actions(distribution.mean(chooser), legal))
        if following.shape[2] > 1:
            following = following.mean(dim=2, keepdim=True)
        discounts = (1 - batch.terminals) * batch.discounts
        return distribution.backup(following, batch.rewards.view(-1, 1, 1, 1), discounts.view(-1, 1, 1, 1))

    def _atoms(self, network: nn.Module, observations: Any) -> Tensor:
        forward = self._direct(network) if getattr(network, "is_plain", True) else network
        return self._distribution.atoms(q_outputs(forward, observations, noisy=True))

    def _existing_actions(self, observations: Any) -> Tensor | None:
        network = self._policy.q_net
        return network.existing_actions(observations) if isinstance(network, QNetwork) else None

    def details(self) -> UpdateDetails | None:
        if self._last is None:
            return None
        observations, outputs, taken, target_atoms, losses, norm = self._last
        distribution = self._distribution
        q_values, q_taken = (distribution.mean(distribution.atoms(tensor)) for tensor in (outputs, taken))
        best = greedy_actions(q_values, self._existing_actions(observations))
        q_best = q_values.gather(-1, best.unsqueeze(-1)).squeeze(-1)
        errors = (distribution.mean(target_atoms) - q_taken).abs()
        q_taken, q_best, errors, losses = torch.stack([q_taken, q_best, errors, losses]).mean(dim=-1).cpu().numpy()
        return UpdateDetails(q_taken, q_best, errors, losses, float(norm))
