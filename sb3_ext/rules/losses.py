"""Penalties on a temporal-difference error."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sb3_ext.rules.validation import Positive


class Loss:
    def __call__(self, prediction: Tensor, target: Tensor) -> Tensor:
        """One loss per element."""
        raise NotImplementedError


@dataclass
class Huber(Loss):
    """Quadratic within `delta` of the target and linear outside. With the default it is SB3's smooth L1."""

    delta: Positive = 1.0

    def __call__(self, prediction: Tensor, target: Tensor) -> Tensor:
        return functional.huber_loss(prediction, target, reduction="none", delta=self.delta)


class SquaredError(Loss):
    def __call__(self, prediction: Tensor, target: Tensor) -> Tensor:
        return functional.mse_loss(prediction, target, reduction="none")


LOSSES: dict[str, type[Loss]] = {"huber": Huber, "mse": SquaredError}


def quantile_huber(quantiles: Tensor, targets: Tensor, huber: Huber) -> Tensor:
    """Quantile regression toward each of the `targets` (Dabney et al., 2018). [..., N], [..., M] -> [...]."""
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device).unsqueeze(-1) + 0.5) / count
    quantiles, targets = torch.broadcast_tensors(quantiles.unsqueeze(-1), targets.unsqueeze(-2))
    asymmetry = (levels - (targets < quantiles).float()).abs()
    return (asymmetry * huber(quantiles, targets)).mean(dim=-1).sum(dim=-1) / huber.delta
