"""The matrix products of a dense layer: tiled in vector registers, or skipping the zeros of sparse inputs.

The sparse products keep the order of the dense ones' sums, so both give the same bits.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.types import Type
from numba.extending import intrinsic

from sb3_ext.engine.kernels import simd
from sb3_ext.engine.kernels.simd import WIDTH, Pointer, add_scaled, fill, lanes, pointer, vector
from sb3_ext.storage.compiled import kernel

Shape: TypeAlias = tuple[int, int, int]  # a layer's outputs, its inputs, and the columns of the batch

LEAST_SPARSE_INPUTS = 128
_SPARSITY = 12  # at most one input in this many is not zero
_GRACE_ROWS = 32  # the first rows may be denser than that


def _tile(n_rows: int, n_vectors: int) -> Callable[..., None]:
    """Make the intrinsic that computes `n_rows` by `n_vectors` vectors of the product."""
    cells = [(row, column) for row in range(n_rows) for column in range(n_vectors)]

    def emit(context: object, builder: ir.IRBuilder, signature: object, arguments: Sequence[ir.Value]) -> None:
        a, a_row, a_step, b, b_row, c, c_row, depth, accumulate = arguments
        index = depth.type

        def address(start: ir.Value, row: ir.Value, stride: ir.Value, column: int) -> ir.Value:
            return simd.vector_address(builder, start, builder.add(builder.mul(row, stride), index(column * WIDTH)))

        sums = {cell: cgutils.alloca_once_value(builder, simd.VECTOR_IR(None)) for cell in cells}
        with cgutils.for_range(builder, depth) as loop:
            right = [builder.load(address(b, loop.index, b_row, column), align=4) for column in range(n_vectors)]
            for row in range(n_rows):
                offset = builder.add(builder.mul(index(row), a_row), builder.mul(loop.index, a_step))
                left = simd.splat(builder, builder.load(builder.gep(a, [offset])))
                for column in range(n_vectors):
                    total = sums[row, column]
                    builder.store(simd.call_llvm(builder, "fmuladd", left, right[column], builder.load(total)), total)
        for row, column in cells:
            result, total = address(c, index(row), c_row, column), builder.load(sums[row, column])
            added = builder.fadd(total, builder.load(result, align=4))
            builder.store(builder.select(accumulate, added, total), result, align=4)

    @intrinsic
    def tile(
        typing: object,
        a: Type,
        a_row: Type,
        a_step: Type,
        b: Type,
        b_row: Type,
        c: Type,
        c_row: Type,
        depth: Type,
        add: Type,
    ) -> tuple[object, Callable[..., None]]:
        data, size = simd.POINTER, types.intp
        return types.void(data, size, size, data, size, data, size, size, types.boolean), emit

    return tile


# Twelve sums, two operands and one broadcast fit the sixteen registers of AVX2, and as halves the 32 of NEON.
_TILE_6_2, _TILE_4_2, _TILE_1_2, _TILE_8_1, _TILE_1_1 = _tile(6, 2), _tile(4, 2), _tile(1, 2), _tile(8, 1), _tile(1, 1)


@kernel(entry=False)
def matmul(
    shape: Shape,
    a: Pointer,
    a_row: int,
    a_step: int,
    b: Pointer,
    b_row: int,
    c: Pointer,
    c_row: int,
    accumulate: bool,
) -> None:
    """c = a @ b, or c += a @ b. `shape` is (rows, depth, columns), with columns a multiple of WIDTH.

    a[i, k] is at i * a_row + k * a_step, so either orientation of a weight matrix can be read in place.
    """
    n_rows, depth, n_columns = shape
    for column in range(0, n_columns, 2 * WIDTH):
        is_wide, right, row = n_columns - column > WIDTH, b + column, 0
        while row < n_rows:
            left, result, remaining = a + row * a_row, c + (row * c_row + column), n_rows - row
            if is_wide and remaining >= 6 and remaining != 8:
                _TILE_6_2(left, a_row, a_step, right, b_row, result, c_row, depth, accumulate)
                row += 6
            elif is_wide and remaining >= 4:
                _TILE_4_2(left, a_row, a_step, right, b_row, result, c_row, depth, accumulate)
                row += 4
            elif is_wide:
                _TILE_1_2(left, a_row, a_step, right, b_row, result, c_row, depth, accumulate)
                row += 1
            elif remaining >= 8:
                _TILE_8_1(left, a_row, a_step, right, b_row, result, c_row, depth, accumulate)
                row += 8
            else:
                _TILE_1_1(left, a_row, a_step, right, b_row, result, c_row, depth, accumulate)
                row += 1


@kernel(entry=False, inline=True)
def weight_gradient(
    shape: Shape, inputs: Pointer, deltas: Pointer, stride: int, of_weight: Pointer, scratch: Pointer
) -> None:
    """of_weight = deltas @ inputs.T. Where a row of that is not whole vectors, it is computed wider and then cut."""
    n_out, n_in, n_columns = shape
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


@kernel(entry=False)
def _nonzeros(shape: Shape, inputs: Pointer, stride: int) -> np.ndarray:
    """Where each input's list ends, then the lists of the columns in which it is not zero. Empty for dense inputs."""
    _, n_in, n_columns = shape
    found, count = np.empty(n_in + (n_in + _GRACE_ROWS) * n_columns // _SPARSITY + n_columns, np.int32), n_in
    for row in range(n_in):
        strip = lanes(inputs + row * stride, WIDTH)
        for step in range(n_columns // WIDTH):
            bits = simd.nonzero_lanes(strip[step])
            while bits:
                found[count] = step * WIDTH + simd.lowest_bit(bits)
                count, bits = count + 1, bits & (bits - 1)
        found[row] = count
        if count - n_in > (row + _GRACE_ROWS) * n_columns // _SPARSITY:
            return found[:0]
    return found


@kernel(entry=False)
def sparse_matmul(shape: Shape, weight: Pointer, inputs: Pointer, outputs: Pointer, stride: int) -> bool:
    """outputs = weight @ inputs. Returns False, with nothing done, if the inputs are dense."""
    nonzeros = _nonzeros(shape, inputs, stride)
    if not len(nonzeros):
        return False
    n_out, n_in, n_columns = shape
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
def sparse_weight_gradient(shape: Shape, inputs: Pointer, deltas: Pointer, stride: int, of_weight: Pointer) -> bool:
    """of_weight = deltas @ inputs.T. Returns False, with nothing done, if the inputs are dense."""
    nonzeros = _nonzeros(shape, inputs, stride)
    if not len(nonzeros):
        return False
    n_out, n_in, n_columns = shape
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
        bits = simd.nonzero_lanes(strip[step])
        while bits:
            row, bits = step * WIDTH + simd.lowest_bit(bits), bits & (bits - 1)
            column[row * stride] = sample[row]
