"""`FusedNetwork` by itself against autograd, under kernels that leave the loss to the test."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sb3_ext.engine.kernels import network as kernels
from sb3_ext.engine.network import FusedNetwork, Graph
from sb3_ext.engine.support import Unsupported
from sb3_ext.engine.workspace import Workspace
from sb3_ext.networks.layers import Dense, EnsembleLayerNorm, Stack, hidden_layers
from sb3_ext.storage.compiled import kernel


@kernel()
def run_forward(operations, parameters, network, values):
    kernels.add_noise(parameters, network)
    weights = kernels.weights_of(parameters, network, np.bool_(True))
    for shard in range(len(values)):
        kernels.forward(operations, weights, kernels.shard_of(values, shard), values.shape[2])


@kernel()
def run_backward(operations, parameters, values, gradients):
    weights = kernels.weights_of(parameters, np.intp(0), np.bool_(True))
    for shard in range(len(values)):
        kernels.backward(operations, weights, kernels.shard_of(values, shard), values.shape[2], gradients, shard)
    kernels.total_gradient(parameters, gradients)


@kernel()
def run_step(adam, parameters, gradients, max_norm, max_value):
    total = kernels.shard_of(gradients.weights, np.intp(0))
    return kernels.optimizer_step(adam, parameters, total, max_norm, max_value, np.bool_(True))


class Passes:
    """Forward and backward through some tables, with tensors going in and out."""

    def __init__(self, network, space, *tables):
        space.allocate()
        network.take_over()
        for optimizer in network.optimizers:
            optimizer.sync()
        self.network, self.space, self.gradients = network, space, network.gradients(space, *tables)

    def forward(self, table, inputs, network=0):
        for block, tensor in inputs.items():
            self.space.view(block).write(tensor.detach().numpy())
        run_forward(table, self.network.parameters, network, self.space.values)

    def backward(self, table, output_gradients):
        for block, tensor in output_gradients.items():
            self.space.view(block, self.gradients.deltas).write(tensor.numpy())
        run_backward(table, self.network.parameters, self.space.values, self.gradients)

    def step(self, optimizer, max_norm, max_value):
        adam = self.network.optimizers[optimizer].state
        return run_step(adam, self.network.parameters, self.gradients, max_norm, max_value)

    def value(self, block):
        return torch.from_numpy(self.space.view(block).read())

    def gradient(self, block):
        return torch.from_numpy(self.space.view(block, self.gradients.deltas).read())


def assert_close(ours, autograds):
    torch.testing.assert_close(ours, autograds, atol=1e-5, rtol=1e-5)


def gradients_of(module):
    return {name: parameter.grad.clone() for name, parameter in module.named_parameters()}


def shaken(module):
    """Moves a LayerNorm's gain and bias off 1 and 0, where a kernel could ignore them."""
    for layer in module.modules():
        if isinstance(layer, nn.LayerNorm | EnsembleLayerNorm):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.uniform_(layer.bias, -0.5, 0.5)
    return module


def fused(module, **options):
    return FusedNetwork(module, [torch.optim.Adam(module.parameters())], **options)


# Over very few features, a LayerNorm can divide by so small a deviation that rounding alone exceeds the tolerance.
WIDTHS = st.integers(5, 37)
LAYERS = st.lists(st.one_of(WIDTHS, st.sampled_from(["norm", "relu", "tanh"])), max_size=6)
BATCHES = st.tuples(st.integers(1, 21), st.integers(1, 3))  # the samples in a shard, and the shards


def mlp(n_in, layers, n_out):
    """Widths and names in any order, then an output layer."""
    modules = []
    for layer in [*layers, n_out]:
        if isinstance(layer, int):
            modules.append(nn.Linear(n_in, n_in := layer))
        else:
            modules.append(
                nn.LayerNorm(n_in, eps=0.01) if layer == "norm" else {"relu": nn.ReLU, "tanh": nn.Tanh}[layer]()
            )
    return shaken(nn.Sequential(*modules))


@settings(max_examples=150)
@given(st.one_of(WIDTHS, st.just(130)), LAYERS, st.integers(1, 9), BATCHES, st.booleans())
def test_outputs_and_gradients_are_autograds(n_in, layers, n_out, batch, wants_input_gradient):
    torch.manual_seed(0)
    module, size = mlp(n_in, layers, n_out), batch[0] * batch[1]
    reference, network, space = copy.deepcopy(module), fused(module), Workspace(size, n_shards=batch[1])
    graph, source = Graph(network, space), space.block(n_in)
    (result,) = graph.add(module, [source])
    passes = Passes(network, space, table := graph.table(inputs=[source] if wants_input_gradient else []))

    for density in (1, 0.03 if n_in > 100 else 1):  # twice, since nothing may be left over from the first pass
        inputs = (torch.randn(size, n_in) * (torch.rand(size, n_in) < density)).requires_grad_()
        slopes = torch.randn(size, n_out) / size
        reference.zero_grad()
        (outputs := reference(inputs)).backward(slopes)
        passes.forward(table, {source: inputs})
        passes.backward(table, {result: slopes})
        assert_close(passes.value(result), outputs)
        assert_close(gradients_of(module), gradients_of(reference))
        assert_close(passes.gradient(source), inputs.grad * wants_input_gradient)


@settings(max_examples=60)
@given(st.lists(WIDTHS, max_size=2), st.integers(1, 3), st.booleans(), st.booleans(), st.booleans(), BATCHES)
def test_ensembles_with_noise_and_a_target(sizes, members, shares_trunk, noisy, layer_norm, batch):
    def build():
        noise_std, widths = 0.5 if noisy else None, [6, *sizes]
        trunk = hidden_layers(widths, nn.Tanh, 1 if shares_trunk else members, noise_std, layer_norm)
        head = hidden_layers([widths[-1], 7], nn.ReLU, members, noise_std, layer_norm)
        return shaken(Stack(*trunk, *head, Dense(7, 2, members, noise_std)))

    torch.manual_seed(0)
    module, target, size = build(), build(), batch[0] * batch[1]
    network, space = fused(module, targets=[target]), Workspace(size, n_shards=batch[1])
    graph, source = Graph(network, space), space.block(6)
    results = graph.add(module, [source])
    passes = Passes(network, space, table := graph.table(inputs=[source]))
    network.resample_noise(n_targets=1)

    inputs, slopes = torch.randn(size, 6, requires_grad=True), torch.randn(members, size, 2) / size
    for index, each in ((1, target), (0, module)):
        passes.forward(table, {source: inputs}, index)
        assert_close(torch.stack([passes.value(block) for block in results]), outputs := each(inputs, noisy=True))
    passes.backward(table, dict(zip(results, slopes, strict=True)))
    expected = torch.autograd.grad(outputs, [inputs, *module.parameters()], slopes)
    assert_close([passes.gradient(source), *gradients_of(module).values()], expected)


@settings(max_examples=60)
@given(LAYERS, LAYERS, st.integers(1, 4), BATCHES, st.permutations([(100.0, np.inf), (0.05, np.inf), (0.05, 0.01)]))
def test_an_actor_learns_through_twin_critics_with_an_optimizer_for_each(of_actor, of_critic, n_actions, batch, limits):
    """As in TD3, with a penalty on the actions, so that they have a gradient from the loss and from the critics."""
    torch.manual_seed(0)
    actor, size = nn.Sequential(*mlp(5, of_actor, n_actions), nn.Tanh()), batch[0] * batch[1]
    module = nn.ModuleList([actor, nn.ModuleList(mlp(5 + n_actions, of_critic, 1) for _ in range(2))])
    reference = copy.deepcopy(module)
    # With the usual epsilon, Adam turns a mere rounding error into a full step.
    optimizers, torchs = (
        [torch.optim.Adam(part.parameters(), rate, eps=0.01) for part, rate in zip(each, (0.01, 0.003), strict=True)]
        for each in (module, reference)
    )
    network, space = FusedNetwork(module, optimizers), Workspace(size, n_shards=batch[1])
    states, taken, graph = space.block(5), space.block(n_actions), Graph(network, space)
    joined = graph.concatenate([states, taken])
    values = [graph.add(critic, [joined])[0] for critic in module[1]]
    for_critics, graph = graph.table(), Graph(network, space)
    (chosen,) = graph.add(actor, [states])
    joined = graph.concatenate([states, chosen])
    scores = [graph.add(critic, [joined], learns=False)[0] for critic in module[1]]
    for_actor = graph.table(inputs=[states], outputs=[chosen])
    passes = Passes(network, space, for_critics, for_actor)

    def assert_same_step(index, loss):
        parameters, (max_norm, max_value) = list(reference[index].parameters()), limits[index]
        reference.zero_grad()
        loss.backward()
        assert_close(gradients_of(module[index]), gradients_of(reference[index]))
        nn.utils.clip_grad_value_(parameters, max_value)
        norm = nn.utils.clip_grad_norm_(parameters, max_norm)
        torchs[index].step()
        assert passes.step(index, max_norm, max_value) == pytest.approx(norm.item(), abs=1e-5, rel=1e-5)
        assert_close(module.state_dict(), reference.state_dict())

    for _ in range(2):
        observations, actions = torch.randn(size, 5, requires_grad=True), torch.randn(size, n_actions)
        passes.forward(for_critics, {states: observations, taken: actions})
        passes.backward(for_critics, {block: 2 * (passes.value(block) - 1) / size for block in values})
        inputs = torch.cat([observations.detach(), actions], dim=1)
        assert_same_step(1, sum((critic(inputs) - 1).square().mean() for critic in reference[1]))

        passes.forward(for_actor, {})
        of_scores = dict.fromkeys(scores, torch.full((size, 1), -1 / size))
        passes.backward(for_actor, of_scores | {chosen: 2 * passes.value(chosen) / size})
        actions = reference[0](observations)
        inputs = torch.cat([observations, actions], dim=1)
        assert_same_step(0, actions.square().sum() / size - sum(critic(inputs).mean() for critic in reference[1]))
        assert_close(passes.gradient(states), observations.grad)
    assert_close(*([each.state_dict()["state"] for each in both] for both in (optimizers, torchs)))
    assert network.can_train(*optimizers)
    assert not network.can_train(optimizers[0], torchs[1])


def test_a_layer_that_does_not_learn_keeps_its_gradients():
    module, space = mlp(5, [6, "norm", "tanh"], 1), Workspace(3)
    graph, source = Graph(network := fused(module), space), space.block(5)
    (result,) = graph.add(module, [source], learns=False)
    passes = Passes(network, space, table := graph.table(inputs=[source]))
    passes.forward(table, {source: torch.randn(3, 5)})
    passes.backward(table, {result: torch.ones(3, 1)})
    assert passes.gradient(source).any()
    assert not any(gradient.any() for gradient in gradients_of(module).values())


@pytest.mark.parametrize(
    ("layer", "part"),
    [
        (nn.Linear(5, 4), "whose size does not fit"),
        (nn.LayerNorm(5), "whose size does not fit"),
        (nn.LayerNorm((1, 4)), "whose size does not fit"),
        (nn.LayerNorm(4, elementwise_affine=False), "a layer without a bias"),
        (nn.Linear(4, 4, bias=False), "a layer without a bias"),
        (nn.Flatten(), "the module Flatten in its place"),
        (nn.GELU(), "the module GELU"),
    ],
)
def test_a_layer_without_a_kernel_is_named_and_the_weights_stay_where_they_are(layer, part):
    module, space = nn.Sequential(nn.Linear(3, 4), layer), Workspace(1)
    address = module[0].weight.data_ptr()
    with pytest.raises(Unsupported, match=part):
        Graph(fused(module), space).add(module, [space.block(3)])
    assert module[0].weight.data_ptr() == address


def test_wiring_whose_gradients_would_overwrite_each_other_is_refused():
    module, space = nn.Sequential(nn.Linear(2, 2), nn.Linear(4, 1)), Workspace(1)
    with pytest.raises(Unsupported, match="a parameter with two optimizers"):
        FusedNetwork(module, [torch.optim.Adam(part.parameters()) for part in (module, module[0])])

    network, source = fused(module), space.block(4)
    twice, overlapping = Graph(network, space), Graph(network, space)
    twice.add([module[0], module[0]], [source.part(0, 2)])
    with pytest.raises(Unsupported, match="learns in two places"):
        twice.table()
    overlapping.add([module[1]], [source])
    overlapping.add([module[0]], [source.part(2, 2)])
    with pytest.raises(Unsupported, match="partly overlap"):
        overlapping.table(inputs=[source])
