"""NumPy's global generator, called from inside kernels.

It is the one that SB3 seeds and that a checkpoint saves. A call to it from Python costs as much as a forward pass.
"""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sb3_ext.storage.compiled import kernel

Generator = tuple[int, int, int]  # the addresses of the state, and of next_uint32 and next_double


def global_generator() -> tuple[Generator, AbstractContextManager[object]]:
    """The generator, and the lock to hold while a kernel draws from it."""
    return _addresses(np.random.get_bit_generator())  # type: ignore[attr-defined]


@lru_cache(1)
def _addresses(bits: np.random.BitGenerator) -> tuple[Generator, AbstractContextManager[object]]:
    functions = (
        ctypes.cast(function, ctypes.c_void_p) for function in (bits.ctypes.next_uint32, bits.ctypes.next_double)
    )
    next_uint32, next_double = (function.value or 0 for function in functions)
    return (bits.ctypes.state_address, next_uint32, next_double), bits.lock


def _caller(result: types.Type) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: object, arguments: Sequence[ir.Value]) -> ir.Value:
        state = ir.IntType(8).as_pointer()
        function = builder.inttoptr(arguments[0], ir.FunctionType(context.get_value_type(result), [state]).as_pointer())
        return builder.call(function, [builder.inttoptr(arguments[1], state)])

    return intrinsic(lambda typing, function, state: (result(function, state), emit))


_call_for_uint32, _call_for_double = _caller(types.uint32), _caller(types.float64)


@kernel(entry=False)
def uniform(generator: Generator) -> float:
    return _call_for_double(generator[2], generator[0])


@kernel(entry=False)
def normal(generator: Generator) -> float:
    """By Box and Muller's transform."""
    return np.sqrt(-2 * np.log(1 - uniform(generator))) * np.cos(2 * np.pi * uniform(generator))


@kernel(entry=False)
def integer_below(generator: Generator, bound: int) -> int:
    """The draw that `np.random.randint(bound)` would make, for a bound within 32 bits."""
    mask = 0
    while mask < bound - 1:
        mask = 2 * mask + 1
    while mask:
        value = int(_call_for_uint32(generator[1], generator[0])) & mask
        if value < bound:
            return value
    return 0
