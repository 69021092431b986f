"""Faster ways through a torch network, with the same results, for the smallest networks and the widest layers."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sb3_ext.engine.support import NetworkWatch, Unsupported, check_modules, check_observations, require
from sb3_ext.networks.q_network import QNetwork

_IN_PLACE: dict[type, Callable[[Tensor], Tensor]] = {nn.ReLU: torch.relu_, nn.Tanh: torch.tanh_}
_LEAST_WEIGHTS, _MOST_ROWS = 500_000, 64  # where oneDNN's product is the faster


class _PlainLayer(NamedTuple):
    transposed_weight: Tensor
    bias: Tensor
    activation: Callable[[Tensor], Tensor] | None


class DirectForward:
    """Calls a plain MLP without gradients and without `nn.Module`, whose calls outlast a small network's arithmetic.

    A network that is not plain, or that has changed, is called as usual.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        try:
            self._layers = _plain_layers(network)
        except Unsupported:
            self._layers = []
        self._watch = NetworkWatch([network] if self._layers else [])

    def __call__(self, observations: Tensor) -> Tensor:
        if not (self._layers and self._watch.is_unchanged()):
            with torch.no_grad():
                return self._network(observations)
        values = observations.float().flatten(1)
        for weight, bias, activation in self._layers:
            values = torch.addmm(bias, values, weight)
            if activation:
                activation(values)
        return values


def _plain_layers(network: nn.Module) -> list[_PlainLayer]:
    """Read a plain Q-network into views of its weights, or raise `Unsupported`."""
    require(type(network) is QNetwork and network.is_plain, "this network")
    assert isinstance(network, QNetwork)
    require(isinstance(network.observation_space, spaces.Box), "encoded observations")
    check_observations(network.observation_space)
    check_modules(network, [QNetwork])
    require(type(network.features_extractor) is FlattenExtractor, "a features extractor")
    modules: list[Any] = [*network.q_net]
    layers = []
    for linear, activation in zip_longest(modules[::2], modules[1::2]):
        is_dense = type(linear) is nn.Linear and linear.bias is not None
        require(is_dense and (activation is None or type(activation) in _IN_PLACE), "other layers")
        layers.append(_PlainLayer(linear.weight.detach().t(), linear.bias.detach(), _IN_PLACE.get(type(activation))))
    return layers


class WideLayers(TorchFunctionMode):
    """A context that runs the Nature CNN's dense layer on oneDNN, which beats torch's BLAS on small batches.

    Modules are called as usual, hooks and all. A wide one can be differentiated only once.
    """

    @staticmethod
    def suit(network: nn.Module) -> bool:
        """Tell whether the network has such a layer, and this CPU and this torch have the kernel."""
        has_kernels = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
        dense = [module.linear[0] for module in network.modules() if type(module) is NatureCNN]
        is_wide = any(_is_wide(layer.weight) for layer in dense if type(layer) is nn.Linear)
        return has_kernels and is_wide and _has_product_kernel()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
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
    """Try the operator. It is private, so a newer torch may lack it or take other arguments."""
    row = torch.ones(1, 3, dtype=torch.float32, device="cpu")
    try:
        return _times_transposed(row, row).tolist() == [[3]]
    except (AttributeError, TypeError, RuntimeError):
        return False


def _times_transposed(first: Tensor, second: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(first, second, None, "none", [], "")
