"""The kernels of `FusedNetwork`: forward and backward through a table of operations, weight noise, and optimizers.

One compilation serves every size and every wiring. An algorithm's own kernel calls these around its loss.
"""

from typing import NamedTuple

import numpy as np

from sb3_ext.engine.kernels.matmul import (
    ACCUMULATE,
    BIASED,
    RECTIFIED,
    STORE,
    gradient_scratch,
    matmul,
    sparse_matmul,
    sparse_weight_gradient,
    weight_gradient,
)
from sb3_ext.engine.kernels.simd import (
    WIDTH,
    Lanes,
    Pointer,
    Vector,
    add_scaled,
    clip,
    copy,
    fill,
    if_greater,
    lane_sum,
    lanes,
    nonzero_lanes,
    pointer,
    sqrt,
    tanh,
    vector,
)
from sb3_ext.storage.compiled import kernel

DENSE, LAYER_NORM, COPY = range(3)  # a concatenation is one copy for each part
IDENTITY, RELU, TANH = range(3)  # every operation ends in an activation; one that stands alone follows a copy
SKIP, WRITE, ADD = range(3)  # the gradient of the inputs is not needed, is the first of them, or is a further one
_LEAST_TO_SKIP = 32  # looking for a zero pays where it would be multiplied by this many weights

OPERATION = np.dtype(
    [
        *((name, np.int64) for name in ("kind", "activation", "n_in", "n_out", "n_columns")),
        *((name, np.int64) for name in ("weight", "bias")),  # offsets into the flat weights
        *((name, np.int64) for name in ("inputs", "outputs")),  # offsets into the workspace
        *((name, np.int64) for name in ("learns", "input_gradient", "may_be_sparse")),
        ("eps", np.float64),
    ]
)
# One row for each member of each noisy layer. `noise` is an offset into the flat noise, the others into the weights.
NOISY_LAYER = np.dtype(
    [(name, np.int64) for name in ("weight", "bias", "weight_sigma", "bias_sigma", "noise", "n_in", "n_out")]
)
ADAM_TENSOR = np.dtype([(name, np.int64) for name in ("start", "n_vectors", "group")])
ADAM, RMSPROP, RMSPROP_TF = range(3)  # RMSprop has no first moment, and its `alpha` is in `beta2`
ADAM_GROUP = np.dtype([(name, np.float64) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")])


class Parameters(NamedTuple):
    """The flat weights of a network, which is number 0, and of its targets, which follow."""

    weights: np.ndarray  # [2, networks, size]: the weights, and room for them with their noise
    noise: np.ndarray  # [2, networks, size]: the normal draws, and room for their factors
    noisy_layers: np.ndarray  # of NOISY_LAYER
    noiseless: np.ndarray  # [tensors, 2]: where each weight of the other layers starts and ends


class Gradients(NamedTuple):
    """The memory of a backward pass. Each shard of the batch has its own."""

    deltas: np.ndarray  # with respect to the workspace's values, and shaped as they are
    weights: np.ndarray  # [shards, size]
    scratch: np.ndarray  # [shards, `scratch_size`]


class AdamState(NamedTuple):
    """One optimizer."""

    tensors: np.ndarray  # of ADAM_TENSOR: those that it trains
    groups: np.ndarray  # of ADAM_GROUP
    steps: np.ndarray  # one for each tensor
    moments: np.ndarray  # [2, size]
    rule: int  # ADAM, RMSPROP or RMSPROP_TF


def scratch_size(operations: np.ndarray) -> int:
    """Count the floats that `backward` needs."""
    return max(map(gradient_scratch, operations[["n_out", "n_in", "n_columns"]].tolist()))


@kernel(entry=False, inline=True)
def shard_of(array: np.ndarray, shard: int) -> Pointer:
    return pointer(array, shard * (array.size // len(array)))


@kernel(entry=False, inline=True)
def weights_of(parameters: Parameters, network: int, noisy: bool) -> Pointer:
    """Point to a network's weights: if `noisy`, as `add_noise` last left them."""
    _, n_networks, size = parameters.weights.shape
    return pointer(parameters.weights, (network + (n_networks if noisy and len(parameters.noisy_layers) else 0)) * size)


@kernel(entry=False)
def forward(operations: np.ndarray, weights: Pointer, values: Pointer, stride: int) -> None:
    """Run the operations in order on one shard of the workspace."""
    follows_relu = False
    for op in operations:
        weight, bias, inputs, outputs = weights + op.weight, weights + op.bias, values + op.inputs, values + op.outputs
        shape, has_zeros = (op.n_out, op.n_in, op.n_columns), follows_relu and op.n_out >= _LEAST_TO_SKIP
        follows_relu, adds_bias = op.activation == RELU, op.kind != COPY
        if op.kind == LAYER_NORM:
            _layer_norm(op, weight, inputs, outputs, stride)
        elif op.kind == COPY:
            _copy_block(op, inputs, outputs, stride, np.bool_(False))
        elif not (op.may_be_sparse and sparse_matmul(shape, weight, inputs, outputs, stride)):
            left, ending = (weight, op.n_in, np.intp(1)), RECTIFIED if op.activation == RELU else BIASED
            matmul(shape, left, lanes(inputs, stride), lanes(outputs, stride), ending, bias, has_zeros)
            if op.activation != TANH:  # the product has done it all
                continue
            adds_bias = False
        _activate(op, bias, adds_bias, outputs, stride)


@kernel(entry=False)
def backward(
    operations: np.ndarray, weights: Pointer, values: Pointer, stride: int, gradients: Gradients, shard: int
) -> None:
    """Take the loss's gradient from the outputs' `deltas` back to the weights, and to the inputs that want one."""
    deltas, scratch = shard_of(gradients.deltas, shard), shard_of(gradients.scratch, shard)
    of_weights = shard_of(gradients.weights, shard)
    for index in range(len(operations) - 1, -1, -1):
        op = operations[index]
        weight, of_weight, inputs = weights + op.weight, of_weights + op.weight, values + op.inputs
        above, below, adds = deltas + op.outputs, deltas + op.inputs, op.input_gradient == ADD
        _activate_backward(op, values + op.outputs, above, stride, of_weights + op.bias)
        if op.kind == DENSE:
            shape, has_zeros = (op.n_out, op.n_in, op.n_columns), op.activation == RELU and op.n_in >= _LEAST_TO_SKIP
            if op.learns and not (op.may_be_sparse and sparse_weight_gradient(shape, inputs, above, stride, of_weight)):
                weight_gradient(shape, inputs, above, stride, of_weight, scratch, has_zeros)
            if op.input_gradient != SKIP:
                shape, left = (op.n_in, op.n_out, op.n_columns), (weight, np.intp(1), op.n_in)
                ending = ACCUMULATE if adds else STORE
                matmul(shape, left, lanes(above, stride), lanes(below, stride), ending, weight, has_zeros)
        elif op.kind == LAYER_NORM:
            _layer_norm_backward(op, weight, inputs, above, below, stride, of_weight, lanes(scratch, WIDTH))
        elif op.input_gradient != SKIP:
            _copy_block(op, above, below, stride, adds)


@kernel(entry=False, inline=True)
def _activate(op: np.record, bias: Pointer, adds_bias: bool, outputs: Pointer, stride: int) -> None:
    """Add the bias, unless the product has, and apply the activation, in place."""
    activation = op.activation
    for row in range(op.n_out):
        unit, offset = lanes(outputs + row * stride, WIDTH), vector(bias[row]) if adds_bias else vector(0)
        for step in range(op.n_columns // WIDTH):
            value = unit[step] + offset
            if activation == RELU:
                value = if_greater(0, value, 0, value)
            elif activation == TANH:
                value = tanh(value)
            unit[step] = value


@kernel(entry=False, inline=True)
def _activate_backward(op: np.record, outputs: Pointer, deltas: Pointer, stride: int, of_bias: Pointer) -> None:
    activation, learns = op.activation, op.learns
    for row in range(op.n_out):
        unit, delta, total = lanes(outputs + row * stride, WIDTH), lanes(deltas + row * stride, WIDTH), vector(0)
        for step in range(op.n_columns // WIDTH):
            if activation == RELU:
                delta[step] *= if_greater(unit[step], 0, 1, 0)  # a choice would become a masked store, which is slow
            elif activation == TANH:
                delta[step] *= 1 - unit[step] * unit[step]
            total += delta[step]
        if learns:
            of_bias[row] = lane_sum(total)


@kernel(entry=False)
def _copy_block(op: np.record, source: Pointer, destination: Pointer, stride: int, adds: bool) -> None:
    for column in range(0, op.n_columns, WIDTH):
        if adds:
            add_scaled(lanes(source + column, stride), vector(1), op.n_in, lanes(destination + column, stride))
        else:
            copy(lanes(source + column, stride), op.n_in, lanes(destination + column, stride))


@kernel(entry=False, inline=True)
def _statistics(op: np.record, features: Lanes) -> tuple[Vector, Vector]:
    """Return each sample's mean, and 1 / its standard deviation."""
    total, squares = vector(0), vector(0)
    for row in range(op.n_in):
        total += features[row]
    mean = total / op.n_in
    for row in range(op.n_in):
        squares += (features[row] - mean) * (features[row] - mean)
    return mean, 1 / sqrt(squares / op.n_in + op.eps)


@kernel(entry=False)
def _layer_norm(op: np.record, gain: Pointer, inputs: Pointer, outputs: Pointer, stride: int) -> None:
    """Standardize each sample's features, and multiply by the gain (Ba et al., 2016)."""
    for column in range(0, op.n_columns, WIDTH):
        features, results = lanes(inputs + column, stride), lanes(outputs + column, stride)
        mean, scale = _statistics(op, features)
        for row in range(op.n_in):
            results[row] = (features[row] - mean) * scale * gain[row]


@kernel(entry=False)
def _layer_norm_backward(
    op: np.record,
    gain: Pointer,
    inputs: Pointer,
    above: Pointer,
    below: Pointer,
    stride: int,
    of_gain: Pointer,
    sums: Lanes,
) -> None:
    """With z the standardized inputs and g their gradient, that of the inputs is (g - mean(g) - z mean(g z)) / std."""
    count = op.n_in
    fill(sums, count, vector(0))
    for column in range(0, op.n_columns, WIDTH):
        features, deltas = lanes(inputs + column, stride), lanes(above + column, stride)
        mean, scale = _statistics(op, features)
        total, weighted = vector(0), vector(0)
        for row in range(count):
            product = deltas[row] * (features[row] - mean) * scale
            sums[row] += product
            total += deltas[row] * gain[row]
            weighted += product * gain[row]
        results, offset, slope = lanes(below + column, stride), total / count, weighted / count * scale
        for row in range(0 if op.input_gradient == SKIP else count):
            delta = (deltas[row] * gain[row] - offset - (features[row] - mean) * slope) * scale
            results[row] = results[row] + delta if op.input_gradient == ADD else delta
    for row in range(count if op.learns else 0):
        of_gain[row] = lane_sum(sums[row])


@kernel(entry=False)
def add_noise(parameters: Parameters, network: int) -> None:
    """Compute a network's noisy weights from its current draws, as `networks.layers.Dense` does."""
    if not len(parameters.noisy_layers):
        return
    _, n_networks, n_draws = parameters.noise.shape
    noise = pointer(parameters.noise, network * n_draws)
    factors = noise + n_networks * n_draws
    weights, noisy_weights = (
        weights_of(parameters, network, np.bool_(False)),
        weights_of(parameters, network, np.bool_(True)),
    )
    for index in range(len(parameters.noiseless)):
        start, end = parameters.noiseless[index, 0], parameters.noiseless[index, 1]
        copy(lanes(weights + start, WIDTH), (end - start) // WIDTH, lanes(noisy_weights + start, WIDTH))
    for layer in parameters.noisy_layers:
        n_in, of_inputs, of_outputs = layer.n_in, factors + layer.noise, factors + (layer.noise + layer.n_in)
        for index in range(layer.noise, layer.noise + n_in + layer.n_out):
            factors[index] = np.copysign(np.sqrt(abs(noise[index])), noise[index])
        for row in range(layer.n_out):
            start, factor = layer.weight + row * n_in, of_outputs[row]
            mean, sigma, result = weights + start, weights + (layer.weight_sigma + row * n_in), noisy_weights + start
            for column in range(n_in):
                result[column] = mean[column] + sigma[column] * (factor * of_inputs[column])
            noisy_weights[layer.bias + row] = weights[layer.bias + row] + weights[layer.bias_sigma + row] * factor


@kernel(entry=False)
def total_gradient(parameters: Parameters, gradients: Gradients) -> Pointer:
    """Add the shards' gradients into the first, always in the same order, and derive those of the noise's sigmas."""
    total, n_vectors = pointer(gradients.weights, 0), gradients.weights.shape[1] // WIDTH
    for shard in range(1, len(gradients.weights)):
        add_scaled(lanes(shard_of(gradients.weights, shard), WIDTH), vector(1), n_vectors, lanes(total, WIDTH))
    factors = pointer(parameters.noise, parameters.noise.size // 2)
    for layer in parameters.noisy_layers:
        n_in, of_inputs, of_outputs = layer.n_in, factors + layer.noise, factors + (layer.noise + layer.n_in)
        for row in range(layer.n_out):
            mean, sigma = total + (layer.weight + row * n_in), total + (layer.weight_sigma + row * n_in)
            factor = of_outputs[row]
            for column in range(n_in):
                sigma[column] = mean[column] * (factor * of_inputs[column])
            total[layer.bias_sigma + row] = total[layer.bias + row] * factor
    return total


@kernel(entry=False)
def optimizer_step(
    adam: AdamState, parameters: Parameters, gradients: Pointer, max_norm: float, max_value: float, allowed: bool
) -> float:
    """Clip one optimizer's gradients by value and then by norm, and step, as `engine.optimizing.Stepper` does.

    Returns the norm between the two clippings. There is no step unless that is finite and the caller `allowed` it.
    """
    total = 0.0
    for tensor in adam.tensors:
        gradient = lanes(gradients + tensor.start, WIDTH)
        for index in range(tensor.n_vectors if max_value < np.inf else 0):
            gradient[index] = clip(gradient[index], -max_value, max_value)
        total += _sum_of_squares(gradient, tensor.n_vectors)
    norm = np.sqrt(total)
    if allowed and np.isfinite(norm):
        weights, scale = pointer(parameters.weights, 0), vector(min(max_norm / (norm + 1e-6), 1.0))
        if adam.rule == ADAM:
            _adam(adam, weights, gradients, scale)
        else:
            _rmsprop(adam, weights, gradients, scale)
    return norm


@kernel(entry=False, inline=True)
def _sum_of_squares(values: Lanes, count: int) -> float:
    """Four sums take turns, so that none waits for its last addition."""
    first = second = third = fourth = vector(0)
    for index in range(count):
        first, second, third, fourth = second, third, fourth, first + values[index] * values[index]
    return lane_sum(first + second + third + fourth)


@kernel(entry=False)
def _adam(adam: AdamState, weights: Pointer, gradients: Pointer, scale: Vector) -> None:
    for position in range(len(adam.tensors)):
        tensor = adam.tensors[position]
        group, start = adam.groups[tensor.group], tensor.start
        adam.steps[position] += 1
        step = np.float64(adam.steps[position])
        rate, correction = vector(group.lr / (1 - group.beta1**step)), vector((1 - group.beta2**step) ** -0.5)
        new_share, keeps, square_share = vector(1 - group.beta1), vector(group.beta2), vector(1 - group.beta2)
        eps, decay = vector(group.eps), vector(group.weight_decay)

        weight, gradient = lanes(weights + start, WIDTH), lanes(gradients + start, WIDTH)
        mean = lanes(pointer(adam.moments, start), WIDTH)
        square = lanes(pointer(adam.moments, adam.moments.shape[1] + start), WIDTH)
        for index in range(tensor.n_vectors):
            gradient[index] = clipped = gradient[index] * scale
            value = clipped + decay * weight[index]
            mean[index] = first = mean[index] + new_share * (value - mean[index])
            square[index] = second = keeps * square[index] + square_share * value * value
            if nonzero_lanes(first):  # a dead unit's weights stay, and the root and the division are most of the work
                weight[index] -= rate * first / (sqrt(second) * correction + eps)


@kernel(entry=False)
def _rmsprop(state: AdamState, weights: Pointer, gradients: Pointer, scale: Vector) -> None:
    """Torch adds epsilon outside the root, and TensorFlow inside."""
    for position in range(len(state.tensors)):
        tensor = state.tensors[position]
        group, start = state.groups[tensor.group], tensor.start
        state.steps[position] += 1
        inner_eps = group.eps if state.rule == RMSPROP_TF else 0.0
        inside, outside, decay = vector(inner_eps), vector(group.eps - inner_eps), vector(group.weight_decay)
        rate, keeps, square_share = vector(group.lr), vector(group.beta2), vector(1 - group.beta2)

        weight, gradient = lanes(weights + start, WIDTH), lanes(gradients + start, WIDTH)
        square = lanes(pointer(state.moments, state.moments.shape[1] + start), WIDTH)
        for index in range(tensor.n_vectors):
            gradient[index] = clipped = gradient[index] * scale
            value = clipped + decay * weight[index]
            square[index] = second = keeps * square[index] + square_share * value * value
            weight[index] -= rate * value / (sqrt(second + inside) + outside)
