"""Forward and backward through a table of dense layers. One compilation serves every size and every wiring."""

import numpy as np

from sb3_ext.engine.kernels import sparse
from sb3_ext.engine.kernels.functions import tanh
from sb3_ext.engine.kernels.matmul import matmul
from sb3_ext.engine.kernels.simd import WIDTH, Pointer, if_greater, lane_sum, lanes, vector
from sb3_ext.storage.compiled import kernel

# `weight` and `bias` are offsets into the flat weights; `inputs` and `outputs` into the workspace.
_FIELDS = ("weight", "bias", "n_in", "n_out", "inputs", "outputs", "n_columns", "activation", "input_gradient")
LAYER = np.dtype([(name, np.int64) for name in _FIELDS])
IDENTITY, RELU, TANH = range(3)
SKIP, WRITE, ADD = range(3)  # the gradient of the inputs is not needed, is the first of them, or is a further one


@kernel(entry=False)
def forward(layers: np.ndarray, weights: Pointer, values: Pointer, stride: int) -> None:
    for layer in layers:
        outputs, bias, shape = values + layer.outputs, weights + layer.bias, (layer.n_out, layer.n_in, layer.n_columns)
        weight, inputs, activation = weights + layer.weight, values + layer.inputs, layer.activation
        if not (_may_be_sparse(layer) and sparse.product(layer, weight, inputs, outputs, stride)):
            matmul(shape, weight, layer.n_in, np.intp(1), inputs, stride, outputs, stride, np.bool_(False))
        for row in range(layer.n_out):
            unit, offset = lanes(outputs + row * stride, WIDTH), vector(bias[row])
            for step in range(layer.n_columns // WIDTH):
                value = unit[step] + offset
                if activation == RELU:
                    value = if_greater(0, value, 0, value)
                elif activation == TANH:
                    value = tanh(value)
                unit[step] = value


@kernel(entry=False)
def backward(
    layers: np.ndarray,
    weights: Pointer,
    values: Pointer,
    deltas: Pointer,
    stride: int,
    gradients: Pointer,
    scratch: Pointer,
) -> None:
    """`deltas` is laid out as `values` and holds the loss's gradient at the last layers' outputs."""
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        _through_activation(layer, values + layer.outputs, deltas + layer.outputs, stride, gradients + layer.bias)
        inputs, above, of_weight = values + layer.inputs, deltas + layer.outputs, gradients + layer.weight
        if not (_may_be_sparse(layer) and sparse.weight_gradient(layer, inputs, above, stride, of_weight)):
            _weight_gradient(layer, inputs, above, stride, of_weight, scratch)
        if layer.input_gradient != SKIP:
            shape, adds = (layer.n_in, layer.n_out, layer.n_columns), layer.input_gradient == ADD
            below = deltas + layer.inputs
            matmul(shape, weights + layer.weight, np.intp(1), layer.n_in, above, stride, below, stride, adds)


@kernel(entry=False, inline=True)
def _may_be_sparse(layer: np.record) -> bool:
    return layer.n_in >= sparse.LEAST_INPUTS and layer.input_gradient == SKIP


@kernel(entry=False, inline=True)
def _through_activation(layer: np.record, outputs: Pointer, deltas: Pointer, stride: int, of_bias: Pointer) -> None:
    activation = layer.activation
    for row in range(layer.n_out):
        unit, delta, total = lanes(outputs + row * stride, WIDTH), lanes(deltas + row * stride, WIDTH), vector(0)
        for step in range(layer.n_columns // WIDTH):
            if activation == RELU:
                delta[step] = if_greater(unit[step], 0, delta[step], 0)
            elif activation == TANH:
                delta[step] *= 1 - unit[step] * unit[step]
            total += delta[step]
        of_bias[row] = lane_sum(total)


@kernel(entry=False, inline=True)
def _weight_gradient(
    layer: np.record, inputs: Pointer, deltas: Pointer, stride: int, of_weight: Pointer, scratch: Pointer
) -> None:
    """deltas @ inputs.T. Where a row of the weights is not whole vectors, it is computed wider and then cut."""
    n_in, n_out, n_columns = layer.n_in, layer.n_out, layer.n_columns
    padded = (n_in + WIDTH - 1) // WIDTH * WIDTH
    scratch_row = padded + 2 * WIDTH  # rows a power of two apart would share the same few cache sets
    for row in range(n_in):
        for column in range(n_columns):
            scratch[column * scratch_row + row] = inputs[row * stride + column]
    result = of_weight if padded == n_in else scratch + n_columns * scratch_row
    matmul(
        (n_out, n_columns, padded), deltas, stride, np.intp(1), scratch, scratch_row, result, padded, np.bool_(False)
    )
    if padded != n_in:
        for row in range(n_out):
            for column in range(n_in):
                of_weight[row * n_in + column] = result[row * padded + column]


def scratch_size(layers: np.ndarray) -> int:
    """The floats that `backward` needs."""
    return int(((layers["n_in"] + 3 * WIDTH) * (layers["n_columns"] + layers["n_out"])).max())
