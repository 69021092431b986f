"""A wide first layer whose inputs are mostly zeros, as one-hot observations are.

The sums skip the zeros and keep the order of the dense product, so both give the same bits.
"""

import numpy as np

from sb3_ext.engine.kernels.functions import add_scaled, fill
from sb3_ext.engine.kernels.simd import WIDTH, Pointer, lanes, lowest_bit, nonzero_lanes, pointer, vector
from sb3_ext.storage.compiled import kernel

LEAST_INPUTS = 128
_SPARSITY = 12  # at most one input in this many is not zero
_GRACE_ROWS = 32  # the first rows may be denser than that


@kernel(entry=False)
def _nonzeros(layer: np.record, inputs: Pointer, stride: int) -> np.ndarray:
    """Where each input's list ends, then the lists of the columns in which it is not zero. Empty for dense inputs."""
    n_in, n_columns = layer.n_in, layer.n_columns
    found, count = np.empty(n_in + (n_in + _GRACE_ROWS) * n_columns // _SPARSITY + n_columns, np.int32), n_in
    for row in range(n_in):
        strip = lanes(inputs + row * stride, WIDTH)
        for step in range(n_columns // WIDTH):
            bits = nonzero_lanes(strip[step])
            while bits:
                found[count] = step * WIDTH + lowest_bit(bits)
                count, bits = count + 1, bits & (bits - 1)
        found[row] = count
        if count - n_in > (row + _GRACE_ROWS) * n_columns // _SPARSITY:
            return found[:0]
    return found


@kernel(entry=False)
def product(layer: np.record, weight: Pointer, inputs: Pointer, outputs: Pointer, stride: int) -> bool:
    """outputs = weight @ inputs. Returns False, with nothing done, if the inputs are dense."""
    nonzeros = _nonzeros(layer, inputs, stride)
    if not len(nonzeros):
        return False
    n_in, n_out, n_columns = layer.n_in, layer.n_out, layer.n_columns
    n_vectors = (n_out + WIDTH - 1) // WIDTH
    samples = np.zeros((n_columns + 1, n_vectors * WIDTH), np.float32)  # the last row is one input's weights
    strips, first = lanes(pointer(samples, 0), WIDTH), n_in
    for row in range(n_in):
        if nonzeros[row] > first:
            for unit in range(n_out):
                samples[n_columns, unit] = weight[unit * n_in + row]
        for index in range(first, nonzeros[row]):
            column = nonzeros[index]
            value = vector(inputs[row * stride + column])
            add_scaled(strips + n_columns * n_vectors, value, n_vectors, strips + column * n_vectors)
        first = nonzeros[row]
    for unit in range(n_out):
        for column in range(n_columns):
            outputs[unit * stride + column] = samples[column, unit]
    return True


@kernel(entry=False)
def weight_gradient(layer: np.record, inputs: Pointer, deltas: Pointer, stride: int, of_weight: Pointer) -> bool:
    """of_weight = deltas @ inputs.T. Returns False, with nothing done, if the inputs are dense."""
    nonzeros = _nonzeros(layer, inputs, stride)
    if not len(nonzeros):
        return False
    n_in, n_out, n_columns = layer.n_in, layer.n_out, layer.n_columns
    n_vectors = (n_out + WIDTH - 1) // WIDTH
    samples = np.zeros((n_columns + 1, n_vectors * WIDTH), np.float32)  # the last row is one input's gradient
    strips, first = lanes(pointer(samples, 0), WIDTH), n_in
    for unit in range(n_out):
        for column in range(n_columns):
            samples[column, unit] = deltas[unit * stride + column]
    for index in range(n_in * n_out):
        of_weight[index] = 0
    total = strips + n_columns * n_vectors
    for row in range(n_in):
        if nonzeros[row] == first:
            continue
        fill(total, n_vectors, vector(0))
        for index in range(first, nonzeros[row]):
            column = nonzeros[index]
            add_scaled(strips + column * n_vectors, vector(inputs[row * stride + column]), n_vectors, total)
        for unit in range(n_out):
            of_weight[unit * n_in + row] = samples[n_columns, unit]
        first = nonzeros[row]
    return True


@kernel(entry=False, inline=True)
def scatter(sample: Pointer, count: int, column: Pointer, stride: int) -> None:
    """Copy the `count` values of a sample, a whole number of vectors, into a column that holds zeros."""
    strip = lanes(sample, WIDTH)
    for step in range(count // WIDTH):
        bits = nonzero_lanes(strip[step])
        while bits:
            row, bits = step * WIDTH + lowest_bit(bits), bits & (bits - 1)
            column[row * stride] = sample[row]
