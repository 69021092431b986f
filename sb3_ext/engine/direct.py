"""A plain MLP's forward pass without `nn.Module`, whose calls take longer than a small network's arithmetic."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import Tensor, nn

from sb3_ext.engine.support import NetworkWatch, Unsupported, check_modules, check_observations, require
from sb3_ext.networks.q_network import QNetwork

_IN_PLACE: dict[type, Callable[[Tensor], Tensor]] = {nn.ReLU: torch.relu_, nn.Tanh: torch.tanh_}


class DirectForward:
    """Call a network where no gradient is needed. One that is not plain, or that has changed, is called as usual."""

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


def _plain_layers(network: nn.Module) -> list[tuple[Tensor, Tensor, Callable[[Tensor], Tensor] | None]]:
    """Views of each layer's transposed weight and its bias, and its activation."""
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
        layers.append((linear.weight.detach().t(), linear.bias.detach(), _IN_PLACE.get(type(activation))))
    return layers
