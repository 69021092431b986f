"""Arrays handed to the kernels once. Passing each of them in every call would cost more than the work itself."""

from typing import Any

from numba import types
from numba.experimental import structref

from sb3_ext.storage.compiled import kernel


@structref.register
class _HeldType(types.StructRef):
    pass


class Held(structref.StructRefProxy):
    """Inside a kernel, `contents` is what `hold` was given."""

    contents: Any
    _numba_type_: Any = None  # numba reads it in every call, and the base class has a slow property


structref.define_proxy(Held, _HeldType, ["contents"])


def hold(contents: Any) -> Held:
    held = _hold(contents)
    held._numba_type_ = super(Held, held)._numba_type_
    return held


@kernel()
def _hold(contents: Any) -> Held:
    return Held(contents)
