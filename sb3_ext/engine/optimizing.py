"""One optimizer step on the torch path, with as few calls into torch as it takes and no wait for the device."""

import math

import torch
from torch import Tensor

from sb3_ext.engine.support import UNUSUAL_ADAM_SETTINGS, has_step_hooks
from sb3_ext.errors import NonFiniteError
from sb3_ext.rules import foreach


def non_finite(what: str, loss: float) -> NonFiniteError:
    """Make the error for an update that was skipped because its loss or its gradient is not finite."""
    cause = f"{what} is {loss}" if not math.isfinite(loss) else f"the gradient of {what} is not finite"
    return NonFiniteError(
        f"{cause}; this update was not applied. Look for a NaN or an infinity in observations and rewards, "
        "or lower the learning rate."
    )


class Stepper:
    """Runs the backward pass, the clipping and the step of one optimizer.

    A gradient that is not finite never reaches the weights on a CPU, nor with Adam on a GPU, where it shows in the
    returned norm for the caller to check when it next waits for the device.

    :param fuses_adam: switch to torch's single-kernel Adam, which rounds otherwise than the one that SB3 uses
    """

    def __init__(self, optimizer: torch.optim.Optimizer, what: str = "the loss", fuses_adam: bool = True) -> None:
        self.optimizer, self._what, self._fuses_adam = optimizer, what, fuses_adam
        self._state: object = None

    def step(self, loss: Tensor, max_norm: float | None = None, max_value: float | None = None) -> Tensor:
        """Descend `loss`, clipped by `max_value` and then by `max_norm`. Returns the norm between the two clippings."""
        optimizer = self.optimizer
        if optimizer.state is not self._state:  # new, or replaced by load_state_dict
            self._state, self._is_fused = optimizer.state, self._fuses_adam and _use_fused_adam(optimizer)
            self._may_step_directly = self._is_fused and _has_adam_kernel()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter in parameters:
            parameter.grad = None
        if not (parameters := [parameter for parameter in parameters if parameter.requires_grad]):
            return loss.new_zeros(())
        loss.backward(inputs=parameters)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if max_value is not None:
            foreach.clamp_min_(gradients, -max_value)
            foreach.clamp_max_(gradients, max_value)
        norm = torch.linalg.vector_norm(torch.stack(foreach.norm(gradients)))

        if norm.is_cpu:
            size = norm.item()
            if not math.isfinite(size + loss.item()):
                raise non_finite(self._what, loss.item())
            if max_norm is not None and size + 1e-6 > max_norm:
                foreach.mul_(gradients, max_norm / (norm + 1e-6))
        else:
            if max_norm is not None:
                foreach.mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
            if self._is_fused:  # how GradScaler has a step skipped on the device
                vars(optimizer)["found_inf"] = (~(norm + loss.detach()).isfinite()).float()
        if not (self._may_step_directly and norm.is_cpu and _step_directly(optimizer, parameters, gradients)):
            optimizer.step()
        vars(optimizer).pop("found_inf", None)
        return norm


@torch.no_grad()
def _step_directly(optimizer: torch.optim.Optimizer, parameters: list[Tensor], gradients: list[Tensor]) -> bool:
    """Call plain Adam's kernel without `step`'s bookkeeping, which on a small network takes twice as long."""
    group, states = optimizer.param_groups[0], [optimizer.state[parameter] for parameter in parameters]
    is_plain = type(optimizer) is torch.optim.Adam and len(optimizer.param_groups) == 1 and type(group["lr"]) is float
    is_complete = len(gradients) == len(parameters) and all(states) and len({p.dtype for p in parameters}) == 1
    if not (is_plain and is_complete) or any(map(group.get, UNUSUAL_ADAM_SETTINGS)) or has_step_hooks(optimizer):
        return False
    means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
    foreach.add_(steps, 1)
    settings = {"lr": group["lr"], "beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"]}
    settings |= {"weight_decay": group["weight_decay"], "amsgrad": False, "maximize": False}
    torch._fused_adam_(parameters, gradients, means, squares, [], steps, **settings)
    return True


def _has_adam_kernel() -> bool:
    """Whether this torch's private parts work as `_step_directly` expects. A first step moves a weight by the rate."""
    weight = torch.zeros(1, dtype=torch.float32, device="cpu")
    optimizer = torch.optim.Adam([weight], lr=0.5)
    optimizer.state[weight] = {"exp_avg": weight.clone(), "exp_avg_sq": weight.clone(), "step": weight.new_zeros(())}
    try:
        return _step_directly(optimizer, [weight], [torch.ones_like(weight)]) and abs(weight.item() + 0.5) < 1e-4
    except (AttributeError, TypeError, RuntimeError):
        return False


def _use_fused_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Switch to torch's single-kernel Adam, unless the user chose an implementation."""
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    if (
        type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW)
        or not hasattr(torch, "_fused_adam_")
        or any(group["fused"] is False or group["foreach"] is not None or group["differentiable"] for group in groups)
        or not all(p.is_floating_point() and p.is_contiguous() and (p.is_cpu or p.is_cuda) for p in parameters)
    ):
        return False
    for group in groups:
        group["fused"] = True
    for parameter, state in optimizer.state.items():
        if "step" in state:
            state["step"] = state["step"].to(parameter.device, torch.float32)
    return True
