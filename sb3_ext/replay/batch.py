"""A batch of transitions, as both engines take it."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

Array = TypeVar("Array")
Samples = ReplayBufferSamples | DictReplayBufferSamples


class Batch(NamedTuple, Generic[Array]):
    """Transitions as arrays or as tensors, whose first axis is the batch. `indices` and `tasks` are always arrays."""

    observations: Any  # one of those, or a dict of them
    actions: Array  # [B, action dimensions]
    next_observations: Any
    rewards: Array  # [B], summed over the n-step window
    discounts: Array  # [B], gamma ** the window's length
    terminals: Array  # [B], 1 where nothing follows; a time limit is not terminal
    weights: Array | None = None  # [B], importance weights
    head_masks: Array | None = None  # [B, heads], which ensemble heads learn from the transition
    next_legal: Array | None = None  # [B, branches, actions]
    next_policy: Array | None = None  # [B, branches, actions], what SARSA bootstraps from
    indices: np.ndarray | None = None  # [B], for `update_priorities`; only our buffer gives these and `tasks`
    tasks: np.ndarray | None = None  # [B], the task that each transition is from

    def to(self, device: torch.device) -> "Batch[torch.Tensor]":
        return Batch._make([*(_as_tensor(field, device) for field in self[:-2]), self.indices, self.tasks])

    def to_arrays(self) -> "Batch[np.ndarray]":
        return Batch._make(map(_as_array, self))

    @staticmethod
    def from_samples(samples: Samples, gamma: float) -> "Batch[torch.Tensor]":
        """Convert what any SB3 buffer's `sample` returns."""
        rewards = samples.rewards.reshape(-1)
        discounts = getattr(samples, "discounts", None)
        discounts = torch.full_like(rewards, gamma) if discounts is None else discounts.reshape(-1)
        terminals = samples.dones.reshape(-1)
        return Batch(samples.observations, samples.actions, samples.next_observations, rewards, discounts, terminals)

    def to_samples(self, device: torch.device, n_step: bool) -> Samples:
        """Convert to what SB3's `sample` returns, which has discounts only for n-step returns."""
        batch = self.to(device)
        return (DictReplayBufferSamples if isinstance(batch.observations, dict) else ReplayBufferSamples)(
            observations=batch.observations,
            actions=batch.actions,
            next_observations=batch.next_observations,
            dones=batch.terminals[:, None],
            rewards=batch.rewards[:, None],
            discounts=batch.discounts[:, None] if n_step else None,
        )


def _as_array(value: object) -> object:
    if isinstance(value, dict):
        return {key: _as_array(part) for key, part in value.items()}
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value


def _as_tensor(value: Any, device: torch.device) -> object:
    if isinstance(value, dict):
        return {key: _as_tensor(part, device) for key, part in value.items()}
    tensor = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    if tensor is None or tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda")
