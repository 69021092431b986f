import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

import sb3_ext
from sb3_ext.engine.fast_torch import DirectForward, WideLayers
from tests.toys import SMALL, noise_env

CHANGES = {
    "nothing": lambda network: None,
    "weights": lambda network: network.q_net[0].weight.data.mul_(2),
    "moved data": lambda network: setattr(network.q_net[0].bias, "data", torch.ones(64)),
    "layer": lambda network: network.q_net.__setitem__(1, nn.Sigmoid()),
    "method": lambda network: setattr(network.q_net[2], "forward", torch.neg),
    "hook": lambda network: network.q_net[2].register_forward_hook(lambda _, __, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.GELU])
@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (2, 3)), spaces.Discrete(4)])
def test_a_direct_forward_gives_what_the_network_gives_whatever_happens_to_that(change, activation, space):
    options = {"engine": "torch", "policy_kwargs": {"activation_fn": activation}}
    network = sb3_ext.DQN("MlpPolicy", noise_env(observations=space), **SMALL | options).q_net
    before, observations = DirectForward(network), torch.as_tensor(noise_env(5, observations=space).reset())
    CHANGES[change](network)
    for direct in (before, DirectForward(network)):
        values = direct(observations)
        assert not values.requires_grad
        torch.testing.assert_close(values, network(observations), atol=1e-6, rtol=0)


@pytest.mark.parametrize("batch", [1, 5])
def test_a_wide_layers_outputs_and_gradients_are_torchs_and_hooks_still_run(batch):
    torch.manual_seed(0)
    network, calls = NatureCNN(spaces.Box(0, 255, (1, 84, 84), np.uint8)), []
    if not WideLayers.suit(network):
        pytest.skip("needs oneDNN on x86")
    network.linear[0].register_forward_hook(lambda module, inputs, outputs: calls.append(outputs.grad_fn.name()))
    screens, weights = torch.rand(batch, 1, 84, 84), torch.randn(batch, 512)
    with WideLayers():
        ours = network(screens)
    results = [(out, torch.autograd.grad(out, [*network.parameters()], weights)) for out in (ours, network(screens))]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
    assert calls == ["_LinearBackward", "AddmmBackward0"]
