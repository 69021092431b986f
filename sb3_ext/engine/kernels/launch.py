"""Calling kernels from Python: arguments packed once, and updates that threads share, with denormals flushed."""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from numba import types
from numba.experimental import structref
from numba.extending import intrinsic

from sb3_ext.engine.kernels.team import team_of
from sb3_ext.storage.compiled import kernel

Result = TypeVar("Result")

# An update is one call with all three stages, unless threads share out the shards of the middle one.
PREPARE, DIFFERENTIATE, APPLY = 1, 2, 4
MOST_SHARDS = 8
_LEAST_COLUMNS, _GOOD_COLUMNS = 32, 64  # each shard reads every weight, so narrow ones are worth it only for a pair
_LEAST_WORK_FOR_A_SHARD = 2_000_000  # multiply-adds of a forward pass; a smaller share does not repay the hand-over


@structref.register
class _PackedType(types.StructRef):
    pass


class Packed(structref.StructRefProxy):
    """Arguments that numba has converted once. Inside a kernel, `contents` is what `pack` was given."""

    contents: Any
    _numba_type_: types.Type | None = None  # numba reads it in every call, and the base class has a slow property


structref.define_boxing(_PackedType, Packed)
# The type that packs a value. Numba's own constructor for it would be one more function to compile for each type.
_packed_type: Callable[..., types.Type] = intrinsic(
    lambda typing, contents: (
        types.TypeRef(_PackedType([("contents", contents)]))(contents),
        lambda context, *_: context.get_dummy_value(),
    )
)


def pack(contents: tuple[object, ...]) -> Packed:
    """Convert a kernel's arrays ahead of time. Passing each in every call would cost more than the work itself."""
    packed = _pack(contents)
    packed._numba_type_ = super(Packed, packed)._numba_type_
    return packed


@kernel()
def _pack(contents: tuple[object, ...]) -> Packed:
    packed: Packed = structref.new(_packed_type(contents))  # type: ignore[call-arg]
    packed.contents = contents
    return packed


def count_shards(samples: int, work_per_sample: int) -> int:
    """Choose into how many equal shards a batch is cut.

    Size alone decides, so the order of sums, and every bit of the result, is the same on any number of threads.
    """
    by_columns = min(samples // _LEAST_COLUMNS, max(samples // _GOOD_COLUMNS, 2))
    most = min(samples * work_per_sample // _LEAST_WORK_FOR_A_SHARD, by_columns, MOST_SHARDS)
    return next(count for count in range(max(most, 1), 0, -1) if samples % count == 0)


def run_update(
    update: Callable[..., Result], n_shards: int, *arguments: object, stages: int = PREPARE | DIFFERENTIATE | APPLY
) -> Result:
    """Run `stages` of the kernel `update(stages, first_shard, last_shard, *arguments)`, on threads where that pays.

    Adam's moments decay into denormals, which some CPUs handle a hundred times slower, so those are flushed meanwhile.
    """
    n_threads = 1 if n_shards == 1 else min(n_shards, torch.get_num_threads(), _usable_cores())
    team = team_of(os.getpid()) if n_threads > 1 and stages & DIFFERENTIATE else None
    if not update.overloads:  # type: ignore[attr-defined]
        update(0, 0, 0, *arguments)  # compile in the usual mode; no stage runs
    is_flushing = sys.float_info.min / 2 == 0  # by the user's own choice
    if not is_flushing:
        torch.set_flush_denormal(True)
    try:
        if team is None:
            return update(stages, 0, n_shards, *arguments)
        update(stages & PREPARE, 0, 0, *arguments)
        parts = pairwise(n_shards * thread // n_threads for thread in range(n_threads + 1))
        team.run([partial(update, DIFFERENTIATE, *shards, *arguments) for shards in parts])
        return update(stages & APPLY, 0, 0, *arguments)
    finally:
        if not is_flushing:
            torch.set_flush_denormal(False)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
