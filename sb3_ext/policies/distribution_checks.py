"""Torch checks each distribution's arguments, which waits for the device and cannot be traced."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributions import Distribution


@contextmanager
def unchecked_distributions() -> Iterator[None]:
    checks = getattr(Distribution, "_validate_args", __debug__)  # private; the latter is its default
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(checks)
