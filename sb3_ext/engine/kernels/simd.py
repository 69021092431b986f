"""Vector types for numba, which LLVM turns into the host's SIMD instructions, and elementary functions of them.

A Vector is WIDTH float32, with arithmetic. Lanes is a strip of memory that wide: `lanes[row]` loads or stores one,
and `lanes + rows` is the strip from that row on. The functions here exist only inside kernels.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import lower_builtin, make_attribute_wrapper, models, register_model, type_callable

from sb3_ext.storage.compiled import kernel, vector_width

WIDTH = vector_width()
# For annotations: these have no Python class, and numba checks their use when it compiles a kernel.
Vector: TypeAlias = Any
Lanes: TypeAlias = Any
Pointer: TypeAlias = Any
_Emitter: TypeAlias = Callable[..., ir.Value]

VECTOR_IR = ir.VectorType(ir.FloatType(), WIDTH)
POINTER = types.CPointer(types.float32)


class _VectorType(types.Type):
    pass


class _LanesType(types.Type):
    pass


_VECTOR, _LANES = _VectorType("Vector"), _LanesType("Lanes")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, VECTOR_IR)


@register_model(_LanesType)
class _LanesModel(models.StructModel):
    def __init__(self, manager: DataModelManager, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, [("start", POINTER), ("stride", types.intp)])


make_attribute_wrapper(_LanesType, "start", "start")
make_attribute_wrapper(_LanesType, "stride", "stride")


def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Emit a vector with `value` in every lane."""
    first = builder.insert_element(VECTOR_IR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


def vector_address(builder: ir.IRBuilder, start: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(start, [offset]), VECTOR_IR.as_pointer())


def call_llvm(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    """Emit a call of one of LLVM's vector intrinsics."""
    kind = ir.FunctionType(VECTOR_IR, [VECTOR_IR] * len(vectors))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32"), vectors)


def _define(result: types.Type, *kinds: type, as_: Sequence[_Emitter] = ()) -> Callable[[_Emitter], _Emitter]:
    """Define a function, or the operators `as_`, by the IR that it emits. A number may stand in for a Vector."""
    accepted = [(_VectorType, types.Number) if kind is _VectorType else (kind,) for kind in kinds]

    def decorate(emit: _Emitter) -> _Emitter:
        def result_type(*given: types.Type) -> types.Type | None:
            fits = all(map(isinstance, given, accepted))
            return result if fits and not (as_ and all(isinstance(one, types.Number) for one in given)) else None

        def lower(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
        ) -> ir.Value:
            items = zip(arguments, signature.args, kinds, strict=True)
            value = emit(builder, *(_converted(context, builder, *item) for item in items))
            return context.get_dummy_value() if value is None else value

        typers: list[Callable[..., types.Type | None]] = [  # numba reads the signature, so no *args
            lambda a: result_type(a),
            lambda a, b: result_type(a, b),
            lambda a, b, c: result_type(a, b, c),
            lambda a, b, c, d: result_type(a, b, c, d),
        ]
        for function in as_ or (emit,):
            type_callable(function)(lambda _: typers[len(kinds) - 1])
            for signature in itertools.product(*accepted):
                if not (as_ and all(kind is types.Number for kind in signature)):
                    lower_builtin(function, *signature)(lower)
        return emit

    return decorate


def _converted(context: BaseContext, builder: ir.IRBuilder, value: ir.Value, given: types.Type, kind: type) -> ir.Value:
    if kind is _VectorType and given != _VECTOR:
        return splat(builder, context.cast(builder, value, given, types.float32))
    if kind is types.Integer:
        return context.cast(builder, value, given, types.intp)
    if kind is types.Array:
        return context.make_array(given)(context, builder, value).data
    return value


def _row_address(builder: ir.IRBuilder, strip: ir.Value, row: ir.Value) -> ir.Value:
    start, stride = cgutils.unpack_tuple(builder, strip, 2)
    return vector_address(builder, start, builder.mul(row, stride))


for _instruction, _operators in {
    "fadd": (operator.add, operator.iadd),
    "fsub": (operator.sub, operator.isub),
    "fmul": (operator.mul, operator.imul),
    "fdiv": (operator.truediv, operator.itruediv),
}.items():
    _define(_VECTOR, _VectorType, _VectorType, as_=_operators)(getattr(ir.IRBuilder, _instruction))


@_define(_VECTOR, _LanesType, types.Integer, as_=(operator.getitem,))
def _load(builder: ir.IRBuilder, strip: ir.Value, row: ir.Value) -> ir.Value:
    return builder.load(_row_address(builder, strip, row), align=4)


@_define(types.none, _LanesType, types.Integer, _VectorType, as_=(operator.setitem,))
def _store(builder: ir.IRBuilder, strip: ir.Value, row: ir.Value, value: ir.Value) -> None:
    builder.store(value, _row_address(builder, strip, row), align=4)


@_define(_LANES, _LanesType, types.Integer, as_=(operator.add,))
def _from_row(builder: ir.IRBuilder, strip: ir.Value, row: ir.Value) -> ir.Value:
    start, stride = cgutils.unpack_tuple(builder, strip, 2)
    return builder.insert_value(strip, builder.gep(start, [builder.mul(row, stride)]), 0)


@_define(POINTER, types.CPointer, types.Integer, as_=(operator.add,))
def _from_element(builder: ir.IRBuilder, start: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.gep(start, [offset])


@_define(POINTER, types.Array, types.Integer)
def pointer(builder: ir.IRBuilder, data: ir.Value, offset: ir.Value) -> ir.Value:
    """pointer(array, offset): the address of that element of a contiguous float32 array."""
    return builder.gep(data, [offset])


@_define(_LANES, types.CPointer, types.Integer)
def lanes(builder: ir.IRBuilder, start: ir.Value, stride: ir.Value) -> ir.Value:
    """lanes(pointer, stride)"""
    return cgutils.make_anonymous_struct(builder, [start, stride])


@_define(_VECTOR, _VectorType)
def vector(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """vector(number): the number in every lane."""
    return value


@_define(_VECTOR, _VectorType, _VectorType, _VectorType, _VectorType)
def if_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """if_greater(a, b, then, otherwise), lane by lane. A NaN in `a` or `b` gives `otherwise`."""
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


@_define(_VECTOR, _VectorType, _VectorType, _VectorType)
def clip(builder: ir.IRBuilder, value: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    """clip(value, low, high). A NaN stays."""
    return if_greater(builder, low, value, low, if_greater(builder, value, high, high, value))


@_define(_VECTOR, _VectorType, _VectorType)
def is_equal(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """is_equal(a, b): 1 or 0."""
    return builder.uitofp(builder.fcmp_ordered("==", a, b), VECTOR_IR)


@_define(_VECTOR, _VectorType)
def power_of_two(builder: ir.IRBuilder, whole: ir.Value) -> ir.Value:
    """power_of_two(n) for whole n from -126 to 127: n + 127 is brought to the low bits, then to the exponent's."""
    integers = ir.VectorType(ir.IntType(32), WIDTH)
    bits = builder.bitcast(builder.fadd(whole, VECTOR_IR(2.0**23 + 127)), integers)
    return builder.bitcast(builder.shl(bits, integers(23)), VECTOR_IR)


@_define(types.float32, _VectorType)
def lane_sum(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return functools.reduce(builder.fadd, [builder.extract_element(value, ir.IntType(32)(i)) for i in range(WIDTH)])


@_define(types.intp, _VectorType)
def nonzero_lanes(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """nonzero_lanes(value): a bit for each lane that is not zero. A NaN is not zero."""
    flags = builder.fcmp_unordered("!=", value, VECTOR_IR(None))
    return builder.zext(builder.bitcast(flags, ir.IntType(WIDTH)), cgutils.intp_t)


@_define(_VECTOR, _VectorType, _VectorType)
def either(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """either(a, b): the union of their bits, which is zero in the lanes where both are."""
    integers = ir.VectorType(ir.IntType(32), WIDTH)
    return builder.bitcast(builder.or_(builder.bitcast(a, integers), builder.bitcast(b, integers)), VECTOR_IR)


@_define(types.intp, types.Integer)
def lowest_bit(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """lowest_bit(bits): the position of the lowest bit that is set."""
    return builder.cttz(bits, cgutils.true_bit)


@_define(types.none, _LanesType, _LanesType)
def transpose(builder: ir.IRBuilder, source: ir.Value, destination: ir.Value) -> None:
    """transpose(source, destination): of a square of WIDTH rows, by swapping ever larger blocks across the diagonal."""
    indices, mask = range(WIDTH), ir.VectorType(ir.IntType(32), WIDTH)
    rows = [_load(builder, source, cgutils.intp_t(row)) for row in indices]
    for size in (2**power for power in range(WIDTH.bit_length() - 1)):
        upper = mask([WIDTH + lane - size if lane & size else lane for lane in indices])
        lower = mask([WIDTH + lane if lane & size else lane + size for lane in indices])
        rows = [
            builder.shuffle_vector(rows[row & ~size], rows[row | size], lower if row & size else upper)
            for row in indices
        ]
    for row in indices:
        _store(builder, destination, cgutils.intp_t(row), rows[row])


def _llvm_function(name: str) -> Callable[[Vector], Vector]:
    return _define(_VECTOR, _VectorType)(lambda builder, value: call_llvm(builder, name, value))


sqrt, log, absolute, nearest = map(_llvm_function, ("sqrt", "log", "fabs", "rint"))

_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4  # the first has so few bits that its multiples are exact


@kernel(entry=False, inline=True)
def exp(x: Vector) -> Vector:
    """Compute e^x as 2^n e^r with |r| <= ln(2) / 2, where seven terms of the series reach float32's precision."""
    x = clip(x, -87.0, 88.0)
    n = nearest(x * _LOG2_E)
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return series * power_of_two(n)


@kernel(entry=False, inline=True)
def tanh(x: Vector) -> Vector:
    return 1 - 2 / (exp(x + x) + 1)


@kernel(entry=False)
def softmax(logits: Lanes, count: int, probabilities: Lanes) -> Vector:
    """Fill `probabilities`, and return the log of the normaliser: a logit minus that is a log-probability."""
    top = logits[0]
    for row in range(1, count):
        top = if_greater(logits[row], top, logits[row], top)
    total = vector(0)
    for row in range(count):
        probabilities[row] = exp(logits[row] - top)
        total += probabilities[row]
    inverse = 1 / total
    for row in range(count):
        probabilities[row] *= inverse
    return top + log(total)


@kernel(entry=False, inline=True)
def fill(rows: Lanes, count: int, value: Vector) -> None:
    for row in range(count):
        rows[row] = value


@kernel(entry=False, inline=True)
def copy(source: Lanes, count: int, destination: Lanes) -> None:
    for row in range(count):
        destination[row] = source[row]


@kernel(entry=False, inline=True)
def add_scaled(source: Lanes, scale: Vector, count: int, destination: Lanes) -> None:
    for row in range(count):
        destination[row] += scale * source[row]
