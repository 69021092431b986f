"""A tensor method applied to a list of tensors in one call. Any other argument is a number or a list of equal length.

Torch's kernels for this are private, so one that a newer torch lacks becomes a loop.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor


def _foreach(method: str) -> Callable[..., Any]:
    def one_by_one(tensors: Sequence[Tensor], *arguments: object) -> list[Tensor]:
        columns = [argument if isinstance(argument, Sequence) else repeat(argument) for argument in arguments]
        return [getattr(tensor, method)(*row) for tensor, *row in zip(tensors, *columns, strict=False)]

    return getattr(torch, f"_foreach_{method}", one_by_one)


add_, addcmul_, copy_, lerp_, mul_ = map(_foreach, ("add_", "addcmul_", "copy_", "lerp_", "mul_"))
clamp_min_, clamp_max_ = map(_foreach, ("clamp_min_", "clamp_max_"))
div, norm, sub = map(_foreach, ("div", "norm", "sub"))
