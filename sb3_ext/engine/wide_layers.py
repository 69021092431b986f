"""The Nature CNN's dense layer on oneDNN, which multiplies a small batch by a wide matrix faster than torch's BLAS."""

from collections.abc import Callable
from typing import Any

import torch
from stable_baselines3.common.torch_layers import NatureCNN
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_LEAST_WEIGHTS, _MOST_ROWS = 500_000, 64


class WideLayers(TorchFunctionMode):
    """In this context modules are called as usual, hooks and all. A wide one can be differentiated only once."""

    @staticmethod
    def suit(network: nn.Module) -> bool:
        has_kernels = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
        dense = [module.linear[0] for module in network.modules() if type(module) is NatureCNN]
        is_wide = any(_is_wide(layer.weight) for layer in dense if type(layer) is nn.Linear)
        return has_kernels and is_wide and _has_product_kernel()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and not kwargs and _gains(*args):
            return _Linear.apply(*args)
        return func(*args, **(kwargs or {}))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _times_transposed(weight, inputs).T.contiguous().add_(bias)  # the second factor is repacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        return _times_transposed(gradient, weight.T), gradient.T @ inputs, gradient.sum(dim=0)


def _gains(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_small_batch = inputs.ndim == 2 and len(inputs) <= _MOST_ROWS
    is_allowed = torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu")
    return bool(is_small_batch and bias is not None and _is_wide(weight) and is_allowed)


def _is_wide(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype is torch.float32 and weight.numel() >= _LEAST_WEIGHTS


def _has_product_kernel() -> bool:
    """The operator is private, so a newer torch may lack it or take other arguments."""
    row = torch.ones(1, 3, dtype=torch.float32, device="cpu")
    try:
        return _times_transposed(row, row).tolist() == [[3]]
    except (AttributeError, TypeError, RuntimeError):
        return False


def _times_transposed(first: Tensor, second: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(first, second, None, "none", [], "")
