"""From a network's outputs to the value of the next state.

Axes: B batch, H ensemble heads, D action branches, A actions, N atoms.
"""

import torch
from torch import Tensor


def dueling(value: Tensor, advantages: Tensor, exists: Tensor | None = None) -> Tensor:
    """Value plus advantage less its mean over the actions that exist (Wang et al., 2016). Actions are axis -2."""
    if exists is None:
        return value + advantages - advantages.mean(dim=-2, keepdim=True)
    share = (exists / exists.sum(dim=-1, keepdim=True)).unsqueeze(-1)
    return value + advantages - (advantages * share).sum(dim=-2, keepdim=True)


def greedy_actions(q_values: Tensor, legal: Tensor | None) -> Tensor:
    """The best legal actions. From the online network, this is Double DQN (van Hasselt et al., 2016).

    [B, H, D, A], [B, 1, D, A] -> [B, H, D].
    """
    return (q_values if legal is None else q_values.masked_fill(~legal, -torch.inf)).argmax(dim=-1)


def at_actions(atoms: Tensor, actions: Tensor) -> Tensor:
    """Pick each action's atoms. [B, H, D, A, N], [B, H or 1, D] -> [B, H, D, N]."""
    batch, heads, branches, _, n_atoms = atoms.shape
    return atoms.gather(3, actions[..., None, None].expand(batch, heads, branches, 1, n_atoms)).squeeze(3)


def under_policy(atoms: Tensor, probabilities: Tensor) -> Tensor:
    """Expected SARSA (van Seijen et al., 2009), or SARSA when one-hot. [B, H, D, A, N], [B, D, A] -> [B, H, D, N]."""
    return (atoms * probabilities[:, None, :, :, None]).sum(dim=3)


def mean_of(tensors: list[Tensor]) -> Tensor:
    """The elementwise mean, as of several target networks' outputs."""
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(dim=0)
