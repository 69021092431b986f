"""How a target network follows its online network. `tau` always weights the online network."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from sb3_ext.rules import foreach
from sb3_ext.rules.validation import Count, Positive

LONG_INTERVAL = 1000


class TargetRule:
    """Subclass this and give the class's import path as the `type` of `target_update`."""

    takes_tau: ClassVar[bool] = True
    default_every: ClassVar[int | None] = None  # None: the algorithm's own

    def update(self, online: list[Tensor], target: list[Tensor], tau: float) -> None:
        """Move the `target` tensors in place. Gradients are off."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What is saved with the model: numbers and tensors, alone or in lists."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Hard(TargetRule):
    takes_tau = False
    default_every = LONG_INTERVAL

    def update(self, online: list[Tensor], target: list[Tensor], tau: float) -> None:
        foreach.copy_(target, online)


class NoTarget(Hard):
    """Bootstraps from the online weights: they are copied each time that the target is about to be used."""


@dataclass
class Averaged(Hard):
    """Bootstraps from the mean output of the last `k` copies (Anschel et al., 2017)."""

    k: Annotated[Count, Field(le=100)] = 5  # each copy costs its memory and a forward pass


class Polyak(TargetRule):
    def update(self, online: list[Tensor], target: list[Tensor], tau: float) -> None:
        foreach.lerp_(target, online, tau)


class BiasCorrected(TargetRule):
    """Polyak's average without the initial weights' share: the k-th step is tau / (1 - (1 - tau)^k)."""

    online_share = 0.0  # 1 - (1 - tau)^k, kept as a running value so that tau may change

    def update(self, online: list[Tensor], target: list[Tensor], tau: float) -> None:
        self.online_share += tau * (1 - self.online_share)
        foreach.lerp_(target, online, tau / self.online_share)

    def state_dict(self) -> dict[str, Any]:
        return {"online_share": self.online_share}


@dataclass
class TSoft(TargetRule):
    """A step per tensor that shrinks when the online weights are unusually far (Kobayashi and Ilboudo, 2021)."""

    nu: Positive = 1.0
    SCALE_FLOOR: ClassVar[float] = 1e-12  # or a tensor that never moves ends in 0 / 0

    def __post_init__(self) -> None:
        self.scale: Tensor | None = None  # s: the usual squared distance
        self.total_weight: Tensor | None = None  # W

    def update(self, online: list[Tensor], target: list[Tensor], tau: float) -> None:
        gaps = foreach.sub(online, target)
        norms = foreach.div(foreach.norm(gaps), [math.sqrt(gap.numel()) for gap in gaps])
        distance = (
            torch.stack(norms).to(torch.float32 if gaps[0].is_mps else torch.float64).square()
        )  # MPS has no other
        if self.scale is None or self.total_weight is None:
            self.scale = distance.clamp(min=self.SCALE_FLOOR)
            self.total_weight = torch.full_like(distance, (1 - tau) / tau)
        scale, total_weight = self.scale.to(distance), self.total_weight.to(distance)

        weight = (self.nu + 1) / (self.nu + distance / scale)
        steps = weight / (total_weight + weight)
        foreach.addcmul_(target, gaps, steps.to(gaps[0].dtype).unbind())
        self.scale = scale.lerp(distance, tau * weight * self.nu / (self.nu + 1)).clamp(min=self.SCALE_FLOOR)
        self.total_weight = (1 - tau) * (total_weight + weight)

    def state_dict(self) -> dict[str, Any]:
        """As plain numbers, since a float64 tensor could not be loaded onto every device."""
        state = {"scale": self.scale, "total_weight": self.total_weight}
        return {name: None if values is None else values.tolist() for name, values in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self.total_weight = (
            None if values is None else torch.as_tensor(values, dtype=torch.float64, device="cpu")
            for values in (state["scale"], state["total_weight"])
        )


TARGET_RULES: dict[str, type[TargetRule]] = {
    "hard": Hard,
    "polyak": Polyak,
    "bias_corrected": BiasCorrected,
    "t_soft": TSoft,
    "averaged": Averaged,
    "none": NoTarget,
}
