"""The matrix products of a dense layer: tiled in vector registers, or input by input where those are sparse.

The tiled products pass over units that are zero for many samples at once, as ReLU leaves a large share of them. Every
product sums in the same order, so what it skips changes no bit.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_ext.engine.kernels import simd
from sb3_ext.engine.kernels.simd import WIDTH, Lanes, Pointer, add_scaled, copy, fill, lanes, pointer, vector
from sb3_ext.storage.compiled import kernel

Shape: TypeAlias = tuple[int, int, int]  # a layer's outputs, its inputs, and the columns of the batch

LEAST_SPARSE_INPUTS = 128
_SPARSITY = 12  # at most one input in this many is not zero
_GRACE_ROWS = 32  # the first rows may be denser than that

# What becomes of a product: it is stored, added to what is there, or stored with a bias for each row, and then ReLU.
STORE, ACCUMULATE, BIASED, RECTIFIED = range(4)

# A panel is the part of the right operand that stays in the first cache while every row of the left one passes over it.
_PANEL_VECTORS = 4 if WIDTH == 4 else 2
_PANEL_WIDTH, _PANEL_DEPTH = _PANEL_VECTORS * WIDTH, 256
_WORD = 32  # so many of its rows are tested at a time, for a bit each


def _emit_terms(context: object, builder: ir.IRBuilder, *_: object) -> ir.Value:
    """Make room on the stack for two offsets for each row of a panel."""
    return cgutils.alloca_once(builder, cgutils.intp_t, size=2 * _PANEL_DEPTH)


_new_terms: Callable[..., Pointer] = intrinsic(lambda typing: (types.CPointer(types.intp)(), _emit_terms))


def _tile(n_rows: int, n_vectors: int) -> Callable[..., None]:
    """Make the intrinsic that computes `n_rows` by `n_vectors` vectors of a product, from `row` on.

    It takes the tuple `panel` of `matmul`, in which `terms` holds `count` pairs of offsets: into a row of `a`, and of a
    row of `b`. Rows past the `last` repeat that one, so one size of tile serves any number of rows.
    """
    cells = [(row, column) for row in range(n_rows) for column in range(n_vectors)]

    def emit(context: object, builder: ir.IRBuilder, signature: object, arguments: Sequence[ir.Value]) -> None:
        panel, first = arguments
        a, a_row, b, terms, count, c, c_row, last, accumulates, bias, ending = cgutils.unpack_tuple(builder, panel)
        index, zero = cgutils.intp_t, simd.VECTOR_IR(None)
        wanted = [builder.add(first, index(row)) for row in range(n_rows)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in wanted]
        lefts = [builder.gep(a, [builder.mul(row, a_row)]) for row in rows]
        results = [builder.gep(c, [builder.mul(row, c_row)]) for row in rows]
        sums = {cell: cgutils.alloca_once_value(builder, zero) for cell in cells}

        def element(start: ir.Value, offset: ir.Value) -> ir.Value:
            return builder.load(builder.gep(start, [offset]))

        def address(start: ir.Value, column: int) -> ir.Value:
            return simd.vector_address(builder, start, index(column * WIDTH))

        with builder.if_then(accumulates):
            for (row, column), total in sums.items():
                builder.store(builder.load(address(results[row], column), align=4), total)
        with cgutils.for_range(builder, count) as loop:
            term = builder.gep(terms, [builder.mul(loop.index, index(2))])
            step, right = element(term, index(0)), builder.gep(b, [element(term, index(1))])
            vectors = [builder.load(address(right, column), align=4) for column in range(n_vectors)]
            factors = [simd.splat(builder, element(left, step)) for left in lefts]
            for (row, column), total in sums.items():
                added = simd.call_llvm(builder, "fmuladd", factors[row], vectors[column], builder.load(total))
                builder.store(added, total)
        with builder.if_then(builder.icmp_signed(">=", ending, index(BIASED))):
            floor = builder.select(builder.icmp_signed("==", ending, index(RECTIFIED)), zero, simd.VECTOR_IR(-np.inf))
            for (row, _), total in sums.items():
                value = builder.fadd(builder.load(total), simd.splat(builder, element(bias, rows[row])))
                builder.store(simd.if_greater(builder, floor, value, floor, value), total)
        for (row, column), total in sums.items():
            builder.store(builder.load(total), address(results[row], column), align=4)

    return intrinsic(lambda typing, panel, row: (types.void(panel, types.intp), emit))


# Six rows of sums, one of the panel and a broadcast fit the 16 registers of AVX2, and the 32 of NEON.
_WIDE_TILE, _SHORT_TILE, _NARROW_TILE = _tile(6, _PANEL_VECTORS), _tile(4, _PANEL_VECTORS), _tile(8, 1)


@kernel(entry=False)
def matmul(
    shape: Shape,
    left: tuple[Pointer, int, int],
    right: Lanes,
    result: Lanes,
    ending: int,
    bias: Pointer,
    has_zeros: bool,
) -> None:
    """Multiply `left` by `right`. `shape` is (rows, depth, columns), with columns a multiple of WIDTH.

    :param left: (a, row, step), with [i, k] at a + i * row + k * step, so that weights are read either way round
    :param ending: one of STORE, ACCUMULATE, BIASED and RECTIFIED. The last two read `bias`.
    :param has_zeros: whether to look for rows of `right` to skip
    """
    (n_rows, depth, n_columns), (a, a_row, a_step) = shape, left
    terms, column = _new_terms(), 0
    while column < n_columns:
        is_wide, b, c = n_columns - column >= _PANEL_WIDTH, right.start + column, result.start + column
        for first in range(0, depth, _PANEL_DEPTH):
            end, count = min(first + _PANEL_DEPTH, depth), 0
            for start in range(first, end, _WORD):
                size = min(_WORD, end - start)
                bits = _nonzero_rows(lanes(b, right.stride) + start, size, is_wide) if has_zeros else (1 << size) - 1
                while bits:
                    k, bits = start + simd.lowest_bit(bits), bits & (bits - 1)
                    terms[2 * count], terms[2 * count + 1] = k * a_step, k * right.stride
                    count += 1
            accumulates, now = ending == ACCUMULATE or first > 0, ending if end == depth else STORE
            panel, row = (a, a_row, b, terms, count, c, result.stride, n_rows - 1, accumulates, bias, now), 0
            while row < n_rows:
                if not is_wide:
                    _NARROW_TILE(panel, row)
                    row += 8
                elif n_rows - row <= 4 or n_rows - row == 8:
                    _SHORT_TILE(panel, row)
                    row += 4
                else:
                    _WIDE_TILE(panel, row)
                    row += 6
        column += _PANEL_WIDTH if is_wide else WIDTH


@kernel(entry=False, inline=True)
def _nonzero_rows(panel: Lanes, count: int, is_wide: bool) -> int:
    """Return a bit for each row that is not all zeros. Unlike a list, this needs no store that waits for a test."""
    bits = 0
    for row in range(count - 1, -1, -1):
        vectors, flags = lanes((panel + row).start, WIDTH if is_wide else 0), vector(0)
        for index in range(_PANEL_VECTORS):
            flags = simd.either(flags, vectors[index])
        bits = 2 * bits + (simd.nonzero_lanes(flags) != 0)
    return bits


def gradient_scratch(shape: Shape) -> int:
    """Count the floats that `weight_gradient` needs."""
    n_out, n_in, n_columns = shape
    return (n_in + WIDTH + _PANEL_WIDTH) * (n_columns + n_out) + n_out * (n_columns + 1)


@kernel(entry=False)
def weight_gradient(
    shape: Shape, inputs: Pointer, deltas: Pointer, stride: int, of_weight: Pointer, scratch: Pointer, has_zeros: bool
) -> None:
    """of_weight = deltas @ inputs.T, in rows of whole vectors, which then move to their places.

    With `has_zeros`, only the units that have a delta are multiplied.
    """
    n_out, n_in, n_columns = shape
    whole, padded = n_in // WIDTH * WIDTH, (n_in + WIDTH - 1) // WIDTH * WIDTH
    samples = lanes(scratch, padded + _PANEL_WIDTH)  # rows a power of two apart would share the same few cache sets
    live = (samples + n_columns).start
    result = lanes(of_weight if padded == n_in else live + n_out * n_columns, padded)
    is_live = live + n_out * (n_columns + padded)

    for row in range(0, whole, WIDTH):
        for column in range(0, n_columns, WIDTH):
            square = lanes(inputs + (row * stride + column), stride)
            simd.transpose(square, lanes(scratch + row, samples.stride) + column)
    for row in range(whole, n_in):
        for column in range(n_columns):
            scratch[column * samples.stride + row] = inputs[row * stride + column]

    count, left = n_out, (deltas, stride, np.intp(1))
    if has_zeros:
        count, left = 0, (live, n_columns, np.intp(1))
        for unit in range(n_out):
            source, packed = lanes(deltas + unit * stride, WIDTH), lanes(live + count * n_columns, WIDTH)
            flags = vector(0)
            for index in range(n_columns // WIDTH):
                packed[index] = source[index]
                flags = simd.either(flags, source[index])
            is_live[unit] = found = simd.nonzero_lanes(flags) != 0
            count += found
    matmul((count, n_columns, padded), left, samples, result, np.intp(STORE), scratch, np.bool_(False))

    for unit in range(n_out - 1, -1, -1):
        found = not has_zeros or is_live[unit] != 0
        count -= found
        computed, place = (result + count).start, of_weight + unit * n_in
        if padded != n_in:
            for column in range(n_in):
                place[column] = computed[column] if found else 0
        elif not found:
            fill(lanes(place, WIDTH), n_in // WIDTH, vector(0))
        elif count != unit:
            copy(lanes(computed, WIDTH), n_in // WIDTH, lanes(place, WIDTH))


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
